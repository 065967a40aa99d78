"""A stored tree, described without its values, and the pieces in which those values travel."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np

from jaxresume.checkpoint.leaves import Tree

Keys = tuple[str | int, ...]  # an int is a place in a list
Array = np.ndarray

# An array comes whole, or as pieces of its own rank that follow one another in row-major order.
Pieces = Iterable[tuple[str, Array]]

_PIECE_ELEMENTS = 2**21


@dataclass(frozen=True)
class Entry:
    """A leaf as it is stored. So a typed key is its uint32 words, with one axis more."""

    keys: Keys
    shape: tuple[int, ...]
    dtype: np.dtype
    key_impl: str | None = None
    scalar: bool = False  # It was a Python number.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    def as_seen(self) -> tuple[str, list[int]]:
        """The dtype and shape that the program saw."""
        if self.key_impl:
            return f"key<{self.key_impl}>", list(self.shape[:-1])
        return self.dtype.name, list(self.shape)

    def __str__(self) -> str:
        return "{}{}".format(*self.as_seen())


@dataclass(frozen=True)
class Layout:
    arrays: dict[str, Entry]  # by name
    # Strings, None and empty containers.
    constants: dict[Keys, object] = field(default_factory=dict)

    @property
    def texts(self) -> dict[str, str]:
        return {name_of(keys): x for keys, x in self.constants.items() if isinstance(x, str)}

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.arrays.values())

    def paths(self) -> list[Keys]:
        return [*(entry.keys for entry in self.arrays.values()), *self.constants]

    def moved(self, moves: Mapping[Keys, Keys]) -> "Layout":
        """What `moves` names, each at its new place."""
        kept = [replace(e, keys=moves[e.keys]) for e in self.arrays.values() if e.keys in moves]
        constants = {moves[keys]: x for keys, x in self.constants.items() if keys in moves}
        return Layout({name_of(entry.keys): entry for entry in kept}, constants)


def name_of(keys: Keys) -> str:
    return "/".join(map(str, keys))


def nested(values: Mapping[Keys, object]) -> Tree:
    """The tree of dicts and lists that has each value at its keys."""
    root: Tree = {}
    for keys, value in values.items():
        *parents, last = ["", *keys]
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, root)[last] = value
    return _with_lists(root.get("", {}))


def _with_lists(node: Tree) -> Tree:
    if not isinstance(node, dict) or not node:
        return node
    if any(isinstance(key, int) for key in node):
        # A list of NNX layers has an empty child with a name. JAX cannot sort such mixed keys.
        node = {key: x for key, x in node.items() if isinstance(key, int) or x is not None}
    if set(node) == set(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}


def piece_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of an array's pieces. Arrays of the same shape are cut in the same way."""
    inner = (math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape)))
    return tuple(max(1, min(n, _PIECE_ELEMENTS // m)) for n, m in zip(shape, inner, strict=True))


def regions(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Where each piece lies. An empty array has none."""
    axes = zip(shape, piece_shape(shape), strict=True)
    cuts = ([slice(at, min(at + step, n)) for at in range(0, n, step)] for n, step in axes)
    return itertools.product(*cuts)


def joined(entry: Entry, pieces: Iterable[Array]) -> Array:
    flat, at = np.empty(entry.size, entry.dtype), 0
    for piece in pieces:
        flat[at : at + piece.size] = piece.reshape(-1)
        at += piece.size
    return flat.reshape(entry.shape)


def bytes_of(piece: Array) -> Array:
    return np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
