"""Several sources with weights, and the same sources once they are opened."""

import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.tree_util import PyTreeDef

from jaxresume.data import blending, pytrees
from jaxresume.data.order import Numbers
from jaxresume.data.sources import Arrays, Columns, Format, HostBatch, Source
from jaxresume.data.tokens.source import Conversations, with_chat_columns
from jaxresume.errors import Refused

# What a user may name as data. The last stands for any pytree of arrays, or of their paths.
Data = str | os.PathLike[str] | Source | pytrees.Tree


@dataclass(frozen=True)
class Mixture:
    """A source that draws from several, each with its own epochs and its own shuffle.

    Args:
        sources: Maps a name to anything that a `Stream` takes. The name seeds the source's shuffle.
        weights: Maps each name to its share of the examples. The shares need not add up to 1.
        formats: Maps a name to that source's `format`, if it differs from the `Stream`'s.

    Raises:
        Refused: The names of the sources and the weights differ, a weight is negative or not
            finite, or all weights are 0.

    Example:
        >>> sources = {"web": {"x": np.zeros(100)}, "code": {"x": np.ones(10)}}
        >>> mixture = jr.Mixture(sources, weights={"web": 3, "code": 1})
        >>> stream = jr.Stream(mixture, batch_size=8)  # A quarter of the examples are code.
    """

    sources: Mapping[str, Data]
    weights: Mapping[str, float]
    formats: Mapping[str, Format] = field(default_factory=dict)

    def __post_init__(self) -> None:
        named = isinstance(self.sources, Mapping) and isinstance(self.weights, Mapping)
        if not named or set(self.sources) != set(self.weights):
            raise Refused("A mixture needs sources and weights under the same names, in two dicts.")
        if not isinstance(self.formats, Mapping) or not set(self.formats) <= set(self.sources):
            raise Refused("A mixture's formats must be a dict by the names of its sources.")
        for name, weight in self.weights.items():
            if not isinstance(name, str):
                raise Refused(f"The name of a mixture's source must be text, not {name!r}.")
            if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
                raise Refused(f"The weight of {name} must be 0 or more, not {weight!r}.")
        if not any(self.weights.values()):
            raise Refused("A mixture needs a source with a weight above 0.")


class Mixed:
    """A `Mixture` whose sources have been opened. It numbers all their records in one range."""

    name = "the mixture"

    def __init__(
        self,
        members: Mapping[str, Source],
        weights: Mapping[str, float],
        formats: Mapping[str, str],
    ) -> None:
        self.formats = formats
        self.members = {name: members[name] for name in sorted(members)}
        self.weights = {name: float(weights[name]) for name in self.members}
        self.sizes = {name: len(source) for name, source in self.members.items()}
        self._first = blending.first_numbers(self.sizes)
        self._columns = {name: x for name, x in self.members.items() if isinstance(x, Columns)}
        self.by_columns = len(self._columns) == len(members)
        self._has_chat = any(isinstance(source, Conversations) for source in members.values())
        self.structure = _common_structure(self._columns) if self.by_columns else None
        self._types = _common_types(self._first_records()) if self.by_columns else {}

    def __len__(self) -> int:
        return sum(self.sizes.values())

    def locate(self, record: int) -> tuple[str, int]:
        return blending.locate(self._first, record)

    def numbers_of(self, name: str) -> range:
        """The numbers that the mixture gives to the records of this source."""
        return range(self._first[name], self._first[name] + self.sizes[name])

    def __getitem__(self, record: int) -> object:
        if self.by_columns:
            row = {key: column[0] for key, column in self.read(np.array([record])).items()}
            return pytrees.rebuilt(self.structure, row)
        name, own = self.locate(record)
        return self.members[name][own]

    def read(self, records: Numbers) -> HostBatch:
        batch = {k: np.empty((len(records), *x.shape), x.dtype) for k, x in self._types.items()}
        for name, source in self._columns.items():
            own = records - self._first[name]
            if (rows := (own >= 0) & (own < self.sizes[name])).any():
                for key, column in self._read_from(source, own[rows]).items():
                    batch[key][rows] = column
        return batch

    def _read_from(self, source: Columns, records: Numbers) -> HostBatch:
        batch = source.read(records)
        return with_chat_columns(batch) if self._has_chat else batch

    def _first_records(self) -> dict[str, HostBatch]:
        first = np.zeros(1, np.int64)
        return {name: self._read_from(source, first) for name, source in self._columns.items()}


def members_of(source: object) -> list[Any]:
    """The sources of a mixture, or the source alone. The caller knows what kind they are."""
    return list(source.members.values()) if isinstance(source, Mixed) else [source]


def structure_of(source: Columns | Mixed) -> PyTreeDef | None:
    """The pytree structure of the source's records. None if they are flat dicts."""
    return source.structure if isinstance(source, Arrays | Mixed) else None


def _common_structure(sources: Mapping[str, Columns]) -> PyTreeDef | None:
    structures = {name: structure_of(source) for name, source in sources.items()}
    first, *others = structures
    for name in others:
        if structures[name] != structures[first]:
            pair = (structures[first], structures[name])
            one, other = (pytrees.describe(x) if x else "a flat dict" for x in pair)
            raise Refused(
                f"The records of a mixture must be alike, but those of {first} are {one} and "
                f"those of {name} are {other}."
            )
    return structures[first]


def _common_types(batches: Mapping[str, HostBatch]) -> HostBatch:
    """An empty record whose types can hold the values of every source."""
    # Chosen once, so that a batch's types do not depend on which sources a host's rows come from.
    shapes = {name: {key: x.shape[1:] for key, x in one.items()} for name, one in batches.items()}
    first, *others = shapes
    for name in others:
        if shapes[name] != shapes[first]:
            raise Refused(
                f"The records of a mixture must be alike, but {first} has {shapes[first]} and "
                f"{name} has {shapes[name]}."
            )
    return {
        key: np.empty(shape, np.result_type(*(one[key].dtype for one in batches.values())))
        for key, shape in shapes[first].items()
    }
