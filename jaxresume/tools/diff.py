"""Which leaves of two checkpoints differ in their bits, and by how much."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxresume.checkpoint.reading import contents
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.checkpoint.reading.entries import Array, bytes_of, name_of
from jaxresume.checkpoint.reading.selection import Only, names_in, under
from jaxresume.run.checkpoints import StepChoice, choose, despite_pruning, reading
from jaxresume.storage.files import Path, PathLike
from jaxresume.tools.inspect import finite


@dataclass(frozen=True)
class Distance:
    changed: int
    elements: int
    max_abs: float | None  # None if it is not finite
    relative: float | None  # the norm of the difference over the larger of the two norms


@dataclass(frozen=True)
class Difference:
    name: str
    a: str | None  # dtype and shape, or a string's value; None where the leaf is absent
    b: str | None
    distance: Distance | None = None  # for arrays of one shape


@dataclass(frozen=True)
class Diff:
    a: str
    b: str
    leaves: int
    differences: list[Difference]


def diff(
    a: PathLike,
    b: PathLike,
    step_a: StepChoice = "latest",
    step_b: StepChoice = "latest",
    *,
    only: Only = None,
) -> Diff:
    """Compare two checkpoints leaf by leaf, bit for bit. JSON items are not compared."""
    return despite_pruning(lambda: _diff(choose(a, step_a), choose(b, step_b), only))


def _diff(first: Path, second: Path, only: Only) -> Diff:
    a, b = _open(first), _open(second)
    chosen = under([*a.layout.paths(), *b.layout.paths()], names_in(only))
    in_a, in_b = _described(a), _described(b)
    names = [name for name in dict.fromkeys(map(name_of, chosen)) if name in in_a or name in in_b]
    differences = []
    for name in names:
        x, y = a.layout.arrays.get(name), b.layout.arrays.get(name)
        distance = (
            _distance(_pieces(a, name), _pieces(b, name))
            if x and y and x.shape == y.shape
            else None
        )
        if in_a.get(name) != in_b.get(name) or (distance and distance.changed):
            differences.append(Difference(name, in_a.get(name), in_b.get(name), distance))
    return Diff(str(first), str(second), len(names), differences)


def _open(step: Path) -> Contents:
    with reading(step):
        return contents.read_checked(step)


def _pieces(found: Contents, name: str) -> Iterator[Array]:
    with reading(found.path):
        yield from found.pieces(name)


def _described(found: Contents) -> dict[str, str]:
    arrays = {name: str(entry) for name, entry in found.layout.arrays.items()}
    return arrays | {name: repr(text) for name, text in found.layout.texts.items()}


def _distance(first: Iterator[Array], second: Iterator[Array]) -> Distance:
    changed = elements = 0
    largest, squares = np.float64(0), np.zeros(3)
    with np.errstate(all="ignore"):
        # Strict, so that both run to their ends, where the digests are checked.
        for a, b in zip(first, second, strict=True):
            x, y = _widened(a), _widened(b)
            differs = _bits_differ(a, b) if a.dtype == b.dtype else _bits_differ(x, y)
            gaps = np.abs(x[differs] - y[differs])
            changed, elements = changed + gaps.size, elements + a.size
            largest = np.maximum(largest, gaps.max(initial=0))
            # Infinite values, as in a mask, would make every relative difference 0.
            parts = (gaps, x[np.isfinite(x)], y[np.isfinite(y)])
            squares += [np.vdot(part, part).real for part in parts]
        relative = np.sqrt(squares[0] / squares[1:].max()) if squares[0] else 0
    return Distance(changed, elements, finite(largest), finite(relative))


def _widened(piece: Array) -> Array:
    return piece.reshape(-1).astype(np.complex128 if np.iscomplexobj(piece) else np.float64)


def _bits_differ(a: Array, b: Array) -> Any:
    """Which elements differ in their bits. A NaN equals itself, and -0.0 differs from 0.0."""
    if a.dtype != b.dtype:
        return a != b
    word = f"u{min(a.itemsize, 8)}"
    return (bytes_of(a).view(word) != bytes_of(b).view(word)).reshape(a.size, -1).any(axis=1)
