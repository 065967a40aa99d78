"""Read and transform records one by one, and stack them into a batch."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxresume.data.hashing import keys
from jaxresume.data.sources import Batch
from jaxresume.errors import Preempted, Refused

Transform = Callable[[Any, np.random.Generator], Mapping[str, Any]]


def load_record(source: Any, number: int) -> Any:
    return _naming(number, source.__getitem__, number)


def transform_record(transform: Transform, record: Any, seed: int, epoch: int, number: int) -> Any:
    """Apply `transform` with a generator that depends on (seed, epoch, record) alone."""
    generator = np.random.Generator(np.random.Philox(key=keys(2, "transform", seed, epoch, number)))
    # On a copy: a transform that works in place would change what later epochs read, and a
    # resumed run would read the unchanged record instead.
    return _naming(number, transform, copy.deepcopy(record), generator)


def stack(records: Sequence[Any], numbers: Sequence[int]) -> Batch:
    for record, number in zip(records, numbers, strict=True):
        if not isinstance(record, Mapping):
            raise Refused(
                f"Record {number} is a {type(record).__name__}. Each record must be a dict of "
                "arrays or numbers; none can be filtered out."
            )
        if record.keys() != records[0].keys():
            raise Refused(
                f"Record {number} has the keys {list(record)}, but record {numbers[0]} has "
                f"{list(records[0])}. Give every record the same keys."
            )
    return {key: _column(key, [record[key] for record in records], numbers) for key in records[0]}


def _column(key: str, values: Sequence[Any], numbers: Sequence[int]) -> Any:
    arrays = [np.asarray(value) for value in values]
    for array, number in zip(arrays, numbers, strict=True):
        if array.shape != arrays[0].shape:
            raise Refused(
                f"{key} has the shape {array.shape} in record {number}, but {arrays[0].shape} in "
                f"record {numbers[0]}. Pad or crop the records to one shape in a transform."
            )
    return np.stack(arrays)


def _naming(number: int, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Preempted:
        raise
    except (StopIteration, SystemExit) as error:
        # Grain would take the first for the end of the data, and wait forever after the second.
        raise RuntimeError(f"Record {number} raised {type(error).__name__}.") from error
    except Exception as error:
        error.add_note(f"This happened while record {number} was being read.")
        raise
