"""Make one batch of a list of records."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.tree_util import PyTreeDef

from jaxresume.data import pytrees
from jaxresume.data.pytrees import Tree
from jaxresume.data.shards.shard import USE_A_GLOB
from jaxresume.errors import Refused
from jaxresume.messages import log

Collate = Callable[[list[Any]], Tree]

_SIMPLE = (np.ndarray, np.generic, int, float)


def stack(records: Sequence[Any], numbers: Sequence[int]) -> Tree:
    """Stack each leaf along a new first axis. The batch has the records' structure."""
    kinds = set(map(type, records))
    paths = {kind for kind in kinds if kind is str or issubclass(kind, os.PathLike)}
    if no_records := kinds & {type(None), bytes, *paths}:
        at = next(at for at, record in enumerate(records) if type(record) in no_records)
        raise Refused(
            f"Record {numbers[at]} is a {type(records[at]).__name__}. Each record must be a dict "
            "of arrays or numbers, or another pytree of them; none can be filtered out."
            + (f" Is the source a list of paths? {USE_A_GLOB}" if paths else "")
        )
    if all(issubclass(kind, Mapping) for kind in kinds):
        _require_same_keys(records, numbers)
        if all(_is_one_array(key, value) for key, value in records[0].items()):
            return {key: _column(key, [x[key] for x in records], numbers) for key in records[0]}
        records = list(map(dict, records))
    leaves, structures = zip(*map(pytrees.flatten, records), strict=True)
    _require_same_structure(structures, numbers)
    names = pytrees.names(structures[0])
    if not names:
        raise Refused(f"Record {numbers[0]} holds no array.")
    columns = zip(names, zip(*leaves, strict=True), strict=True)
    batch = structures[0].unflatten([_column(name, values, numbers) for name, values in columns])
    if isinstance(batch, np.ndarray) and batch.dtype.hasobject:
        raise Refused(
            f"Record {numbers[0]} is a {type(records[0]).__name__}, which is not an array or a "
            "pytree. Convert it to a dict in a transform, or register its class, as with "
            "jax.tree_util.register_dataclass."
        )
    return batch


def collated(collate: Collate, records: list[Any], numbers: Sequence[int]) -> Tree:
    """Call the user's `collate`, and check its batch. The leaves become NumPy arrays."""
    try:
        batch = collate(records)
    except (StopIteration, SystemExit) as error:
        # Grain would take the first for the end of the data, and wait forever after the second.
        raise RuntimeError(f"collate raised {type(error).__name__}.") from error
    except Exception as error:
        error.add_note(
            f"This happened in collate, for the batch that begins with record {numbers[0]}."
        )
        raise
    leaves, structure = pytrees.flatten(dict(batch) if isinstance(batch, Mapping) else batch)
    names = pytrees.names(structure)
    # Copies, since the function may fill the same buffer again while this batch waits its turn.
    arrays = [pytrees.as_array(x, name).copy() for name, x in zip(names, leaves, strict=True)]
    if not any(array.ndim for array in arrays):
        raise Refused("collate returned no array. It must return the batch.")
    for name, array in zip(names, arrays, strict=True):
        if array.ndim and len(array) != len(numbers):
            raise Refused(
                f"collate was given {len(numbers)} records, but {name} in its batch has "
                f"{len(array)} rows. Each array must have one row for each record."
            )
    return structure.unflatten(arrays)


def _is_one_array(key: str, value: Any) -> bool:
    """Whether a value in a record's dict is stacked as one array, and not as a subtree."""
    # A list or tuple of values of one shape is one array. The batches of existing runs need that.
    if not isinstance(value, list | tuple):
        return isinstance(value, np.ndarray | np.generic) or not pytrees.is_node(value)
    if pytrees.is_plain(value):
        return type(value) is list or all(np.shape(x) == np.shape(value[0]) for x in value)
    try:
        is_regular = not np.asarray(value).dtype.hasobject
    except (ValueError, TypeError):
        return False
    if is_regular and (isinstance(value, tuple) or np.ndim(value[0])):
        _warn_of_stacking(key, type(value).__name__)
    return is_regular


@functools.cache
def _warn_of_stacking(key: str, kind: str) -> None:
    log.warning(
        f"{key} in the records is a {kind} of arrays of one shape, in a dict that is otherwise "
        "flat, so it becomes one array. To keep its items apart, make it a dict. "
        "If one array is what you mean, use np.stack."
    )


def _require_same_keys(records: Sequence[Mapping[str, object]], numbers: Sequence[int]) -> None:
    for record, number in zip(records, numbers, strict=True):
        if record.keys() != records[0].keys():
            raise Refused(
                f"Record {number} has the keys {list(record)}, but record {numbers[0]} has "
                f"{list(records[0])}. Give every record the same keys."
            )


def _require_same_structure(structures: Sequence[PyTreeDef], numbers: Sequence[int]) -> None:
    first = structures[0]
    for structure, number in zip(structures, numbers, strict=True):
        if structure != first:
            only_in_one = sorted({*pytrees.names(structure)} ^ {*pytrees.names(first)})
            where = f" Only one of them has {only_in_one[0]}." if only_in_one else ""
            raise Refused(
                f"Record {number} is {pytrees.describe(structure)}, but record {numbers[0]} is "
                f"{pytrees.describe(first)}.{where} Give every record the same structure."
            )


def _column(name: str, values: Sequence[object], numbers: Sequence[int]) -> np.ndarray:
    if all(issubclass(kind, _SIMPLE) for kind in set(map(type, values))):
        arrays = list(map(np.asarray, values))
    else:
        arrays = [pytrees.as_array(value, name) for value in values]
    for array, number in zip(arrays, numbers, strict=True):
        if array.shape != arrays[0].shape:
            as_columns = " If the source is a list of columns, make it a tuple."
            raise Refused(
                f"{name} has the shape {array.shape} in record {number}, but {arrays[0].shape} in "
                f"record {numbers[0]}. Pad or crop the records to one shape in a transform, or "
                "pad each batch to its longest record in a function given as collate=."
                f"{as_columns if name == pytrees.BARE else ''}"
            )
    return np.stack(arrays)
