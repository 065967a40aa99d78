"""Batches and records as pytrees: their leaves, the leaves' names, and their rows."""

import collections
import functools
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef, SequenceKey

from jaxresume.errors import Refused

MASK = "example_mask"
BARE = "the array"  # the name of a leaf that is the whole tree

# Any pytree. Its leaves are arrays, or what `as_array` makes arrays of.
Tree = Any

_PLAIN = (bool, int, float, complex, str, bytes)


def is_list_of_values(value: object) -> bool:
    """A list of Python's own numbers, or of such lists, is one array and not many leaves."""
    return type(value) is list and is_plain(value)


def is_plain(value: object) -> bool:
    """Whether `value` is a Python number or text, or a list or tuple with one at both ends."""
    if type(value) is list or type(value) is tuple:
        return not value or (is_plain(value[0]) and is_plain(value[-1]))
    return type(value) in _PLAIN


def is_node(value: object) -> bool:
    """Whether `value` holds leaves, or is None. Any mapping does, though JAX knows only dicts."""
    return isinstance(value, Mapping) or not jax.tree_util.all_leaves([value])


def flatten(tree: Tree) -> tuple[list[object], PyTreeDef]:
    """As JAX flattens it, but a list of numbers is a leaf, and a mapping of any type a dict."""
    leaves, structure = jax.tree.flatten(tree, is_list_of_values)
    if any(isinstance(leaf, Mapping) for leaf in leaves):
        with_dicts = (dict(x) if isinstance(x, Mapping) else x for x in leaves)
        return flatten(jax.tree.unflatten(structure, with_dicts))
    return leaves, structure


@functools.lru_cache(maxsize=64)
def names(structure: PyTreeDef) -> tuple[str, ...]:
    """A name for each leaf, such as `image/depth`, for messages."""
    paths = [path for path, _ in jax.tree.leaves_with_path(_filled(structure))]
    return tuple(map(_name_of, paths))


def named(tree: Tree) -> list[tuple[str, Any]]:
    """Each leaf with its name."""
    leaves, structure = jax.tree.flatten(tree)
    return list(zip(names(structure), leaves, strict=True))


def rebuilt(structure: PyTreeDef | None, columns: Mapping[str, object]) -> Tree:
    """Build a tree from `columns`, which are keyed by `names`. With no structure, return them."""
    if structure is None:
        return columns
    return structure.unflatten(columns[name] for name in names(structure))


def _filled(structure: PyTreeDef) -> Tree:
    return structure.unflatten([np.zeros(0)] * structure.num_leaves)


def _name_of(path: tuple[object, ...]) -> str:
    if not path:
        return BARE
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    return f"item {name}" if isinstance(path[0], SequenceKey) else name


@functools.lru_cache(maxsize=64)
def describe(structure: PyTreeDef) -> str:
    """The structure as text, such as `tuple(*, dict['a'](*))`. Batch digests include it.

    JAX's own text may hold addresses, and may change with its version.
    """
    if (node := structure.node_data()) is None:
        return "*"
    kind, static = node
    if kind is type(None):
        return "None"
    known = ", ".join(_plain_values(getattr(kind, "_fields", static)))
    children = ", ".join(map(describe, structure.children()))
    return f"{kind.__name__}{f'[{known}]' if known else ''}({children})"


def _plain_values(static: object) -> list[str]:
    """The keys and static fields of a node, as far as they are the same in every launch."""
    if isinstance(static, list | tuple):
        return [text for item in static for text in _plain_values(item)]
    return [repr(static)] if type(static) in _PLAIN else []


def as_array(value: Any, name: str) -> np.ndarray:
    """A leaf as a NumPy array, which may share its memory."""
    if type(value) is np.ndarray:
        return value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.dtype == torch.bfloat16:  # NumPy has no such type of its own.
            bits: np.ndarray = np.asarray(value.view(torch.int16)).view(jnp.bfloat16)
            return bits
    elif isinstance(value, jax.Array):
        _require_readable(value, name)
    try:
        return np.asarray(value)
    except ValueError as error:
        if not isinstance(value, list | tuple):
            raise
        raise Refused(
            f"{name} is a {type(value).__name__} whose items differ in length, so it cannot become "
            "an array. Pad them to one length."
        ) from error


def _require_readable(array: jax.Array, name: str) -> None:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise Refused(f"{name} is a typed random key. Give its numbers: jax.random.key_data(key).")
    if not array.is_fully_addressable:
        raise Refused(
            f"{name} is spread over several hosts already. Give this host's rows, and leave it to "
            "the run to put them on the devices."
        )


def is_flat(batch: Tree) -> bool:
    """Whether `batch` is a dict of NumPy arrays."""
    return type(batch) is dict and all(isinstance(x, np.ndarray) for x in batch.values())


def mask_of(batch: Tree) -> Any:
    """The batch's `example_mask`, or None. Only a dict has a place for one."""
    return batch.get(MASK) if isinstance(batch, Mapping) else None


def count_rows(batch: Tree) -> int:
    """The length of the mask, or else the most common length of a leaf. The first wins a tie."""
    if (mask := mask_of(batch)) is not None:
        if np.ndim(mask) != 1:
            raise Refused(f"{MASK} marks padding, so it must hold one value for each row.")
        return len(mask)
    lengths = collections.Counter(x.shape[0] for x in jax.tree.leaves(batch) if x.ndim)
    return max(lengths, key=lengths.__getitem__, default=1)


def outline(batch: Tree) -> dict[str, str]:
    """All that decides how a step is compiled: the structure, and each leaf's type and shape."""
    shapes = {name: f"{leaf.dtype.name}{list(leaf.shape)}" for name, leaf in named(batch)}
    return {"its structure": describe(jax.tree.structure(batch)), **shapes}
