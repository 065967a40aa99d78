"""The part of a checkpoint that a user asks for, in the dtype that they ask for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxresume.checkpoint.reading import schedule_free
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.checkpoint.reading.entries import Array, Keys, Layout, Pieces, joined, name_of
from jaxresume.errors import Refused, suggest

Only = str | Sequence[str] | None


@dataclass(frozen=True)
class Selection:
    contents: Contents
    layout: Layout
    sources: dict[str, str]  # for each array of the layout, its name in the checkpoint
    is_leaf: bool  # One leaf was asked for. It goes by its last key.
    averaged: dict[str, schedule_free.Blend] = field(default_factory=dict)  # by source

    def for_inference(self) -> "Selection":
        """With a schedule-free optimizer's averaged weights in place of those it trains on."""
        return replace(self, averaged=schedule_free.blends(self.contents, [*self.sources.values()]))

    def pieces_of(self, name: str) -> Iterator[Array]:
        dtype = self.layout.arrays[name].dtype
        blend = self.averaged.get(self.sources[name])
        stored = blend.average(self.contents) if blend else self.contents.pieces(self.sources[name])
        for piece in stored:
            yield piece if piece.dtype == dtype else cast_to(self.sources[name], piece, dtype)

    def whole(self, name: str) -> Array:
        entry, source = self.layout.arrays[name], self.sources[name]
        if source in self.averaged or entry.dtype != self.contents.layout.arrays[source].dtype:
            return joined(entry, self.pieces_of(name))
        return self.contents.whole(source)

    def pieces(self) -> Pieces:
        return ((name, piece) for name in self.layout.arrays for piece in self.pieces_of(name))


def select(contents: Contents, only: Only = None, dtype: DTypeLike | None = None) -> Selection:
    """Choose subtrees. A single subtree becomes the root, and several keep their full names."""
    wanted = names_in(only)
    depths = under(contents.layout.paths(), wanted)
    is_leaf = len(wanted) == 1 and all(len(keys) == depth for keys, depth in depths.items())
    if is_leaf:
        moves: dict[Keys, Keys] = {keys: (str(keys[-1]),) for keys in depths}
    elif len(wanted) == 1:
        moves = {keys: keys[depth:] for keys, depth in depths.items()}
    else:
        # A list from which items are left out becomes a dict.
        moves = {keys: (*map(str, keys[:n]), *keys[n:]) for keys, n in depths.items()}
    layout = contents.layout.moved(moves)
    if dtype is not None:
        to = float_type(dtype)
        cast = {
            n: replace(e, dtype=to) for n, e in layout.arrays.items() if e.is_float and not e.scalar
        }
        layout = replace(layout, arrays={**layout.arrays, **cast})
    sources = {name_of(new): name_of(old) for old, new in moves.items()}
    return Selection(contents, layout, sources, is_leaf)


def names_in(only: Only) -> list[str]:
    return [name.strip("/") for name in ([only] if isinstance(only, str) else only or ())]


def under(paths: Sequence[Keys], subtrees: Sequence[str]) -> dict[Keys, int]:
    """The paths in any of the subtrees, each with that subtree's depth. No subtrees means all."""
    depths = {} if subtrees else dict.fromkeys(paths, 0)
    starts = {keys: {name_of(keys[:n]): n for n in range(1, len(keys) + 1)} for keys in paths}
    for subtree in subtrees:
        found = {keys: starts[keys][subtree] for keys in paths if subtree in starts[keys]}
        if not found:
            depth = subtree.count("/") + 1
            choices = {name_of(keys[:depth]) for keys in paths}
            raise Refused(f"The checkpoint has no {subtree!r}. {suggest(subtree, choices)}")
        depths.update(found)
    return depths


def float_type(dtype: DTypeLike) -> np.dtype:
    try:
        found: np.dtype = jnp.dtype(dtype)
        if jnp.issubdtype(found, jnp.floating):
            return found
    except TypeError:
        pass
    raise Refused(f"{dtype!r} is not a floating-point dtype. Give one such as bfloat16 or float32.")


def cast_to(name: str, piece: Array, dtype: np.dtype) -> Array:
    """A piece of the leaf `name` in another type, unless a value would overflow."""
    with np.errstate(over="ignore", invalid="ignore"):
        cast = piece.astype(dtype)
        lost = np.isfinite(piece) & ~np.isfinite(cast)
    if lost.any():
        raise Refused(
            f"{name} holds {float(piece[lost][0]):.4g}, which overflows {dtype}. Choose a dtype "
            "with a wider range, or leave that leaf out."
        )
    return cast
