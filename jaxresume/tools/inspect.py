"""The tree of one checkpoint, and on request the statistics of its values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxresume.checkpoint import orbax_io
from jaxresume.checkpoint.reading import contents, read
from jaxresume.checkpoint.reading.entries import Array
from jaxresume.checkpoint.reading.selection import Only, names_in, under
from jaxresume.run.checkpoints import StepChoice, choose, despite_pruning, reading
from jaxresume.storage.files import Path, PathLike


@dataclass(frozen=True)
class Statistics:
    """Over the finite values, or their magnitudes if they are complex."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    not_finite: int


@dataclass(frozen=True)
class Leaf:
    name: str
    dtype: str
    shape: list[int]
    bytes: int
    statistics: Statistics | None
    frozen: bool = False  # It is stored in the run's frozen copy.


@dataclass(frozen=True)
class Inspection:
    path: str
    bytes: int
    elements: int
    leaves: list[Leaf]
    strings: dict[str, str]
    iterator: dict[str, Any] | None
    items: dict[str, Any]  # any other JSON, by file


def inspect(
    path: PathLike, step: StepChoice = "latest", *, only: Only = None, statistics: bool = False
) -> Inspection:
    """Describe a checkpoint's leaves and JSON items. Only `statistics` reads the values."""
    return despite_pruning(lambda: _inspect(choose(path, step), only, statistics))


def _inspect(step: Path, only: Only, statistics: bool) -> Inspection:
    with reading(step):
        found = contents.read_checked(step)
        chosen = under(found.layout.paths(), names_in(only))
        layout = found.layout.moved({keys: keys for keys in chosen})
        found.require(layout.arrays)
        leaves = []
        for name, entry in layout.arrays.items():
            values = _statistics(found.pieces(name)) if statistics and not entry.key_impl else None
            is_frozen = name in found.frozen_leaves
            leaves.append(Leaf(name, *entry.as_seen(), entry.nbytes, values, is_frozen))
        others, iterator = dict(found.items.documents), None
        if found.manifest:  # A pipeline's state may be too large to be among the documents.
            iterator = others.pop(orbax_io.DATA_FILE, None) or read.iterator_state(step)
    elements = sum(math.prod(leaf.shape) for leaf in leaves)
    return Inspection(str(step), layout.nbytes, elements, leaves, layout.texts, iterator, others)


def _statistics(pieces: Iterable[Array]) -> Statistics:
    parts, not_finite = [], 0
    with np.errstate(over="ignore", invalid="ignore"):
        for piece in pieces:
            values = (np.abs(piece) if np.iscomplexobj(piece) else piece).astype(np.float64)
            values = values[np.isfinite(values)]
            not_finite += piece.size - values.size
            if values.size:
                parts.append((values.size, values.min(), values.max(), values.mean(), values.var()))
        if not parts:
            return Statistics(None, None, None, None, not_finite)
        counts, lows, highs, means, variances = np.array(parts).T
        mean = np.average(means, weights=counts)
        std = np.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
    return Statistics(float(lows.min()), float(highs.max()), finite(mean), finite(std), not_finite)


def finite(value: Any) -> float | None:
    """None for what JSON cannot hold."""
    return float(value) if math.isfinite(value) else None
