"""Read and transform records."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from jaxresume.data import pytrees
from jaxresume.data.blending import seed_of
from jaxresume.data.hashing import keys
from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.mixture import Mixed, members_of, structure_of
from jaxresume.data.order import Numbers
from jaxresume.data.pytrees import Tree
from jaxresume.data.sources import Columns, HostBatch, Source
from jaxresume.errors import Preempted

Transform = Callable[[Any, np.random.Generator], Tree]


class Identity(NamedTuple):
    """A record's seed and number in its own source. A new source in a mixture changes neither."""

    seed: int
    number: int
    label: str


def load_record(source: Source, number: int) -> object:
    return _call_for_record(_label(source, number), source.__getitem__, number)


def load_records(source: Source, numbers: list[int]) -> list[object]:
    """Load these records, with one call if the source supports that."""
    if is_stored_by_column(source):
        batch, structure = read_columns(source, np.array(numbers)), structure_of(source)
        rows = ({key: column[row] for key, column in batch.items()} for row in range(len(numbers)))
        return [pytrees.rebuilt(structure, row) for row in rows]
    if hasattr(source, "__getitems__"):
        try:
            records = source.__getitems__(numbers)
        except Exception as error:
            _find_failing_record(source, numbers, error)
            raise
        if isinstance(records, list | tuple) and len(records) == len(numbers):
            return list(records)
    return [load_record(source, number) for number in numbers]


def is_stored_by_column(source: Source) -> TypeGuard[Columns | Mixed]:
    return isinstance(source, Columns) or (isinstance(source, Mixed) and source.by_columns)


def is_read_here(source: Source) -> bool:
    """Whether its files are read in this process, even where the readers are other processes."""
    return all(isinstance(member, Columns | ImageFolder) for member in members_of(source))


def load_undecoded(source: Source, numbers: list[int]) -> list[object]:
    """The same records as `load_records` gives, but with each image as an `EncodedImage`."""
    if isinstance(source, ImageFolder):
        return [*source.read_encoded(numbers)]
    if not isinstance(source, Mixed):
        return load_records(source, numbers)
    located = map(source.locate, numbers)
    return [load_undecoded(source.members[name], [own])[0] for name, own in located]


def read_columns(source: Columns | Mixed, numbers: Numbers) -> HostBatch:
    try:
        return source.read(numbers)
    except Exception as error:
        _find_failing_record(source, numbers, error)
        raise


def _find_failing_record(source: Source, numbers: Iterable[int], error: Exception) -> None:
    """After a read of many records has failed, read them singly so that the error names one."""
    for number in numbers:
        load_record(source, int(number))
    if isinstance(error, StopIteration):
        raise RuntimeError("Reading a batch raised StopIteration.") from error


def identify(source: Source, seed: int, number: int) -> Identity:
    if not isinstance(source, Mixed):
        return Identity(seed, number, str(number))
    name, own = source.locate(number)
    return Identity(seed_of(seed, name), own, _label(source, number))


def transform_record(transform: Transform, record: object, epoch: int, who: Identity) -> object:
    """Apply `transform` with a generator that depends on (seed, epoch, record) alone."""
    key = keys(2, "transform", who.seed, epoch, who.number)
    generator = np.random.Generator(np.random.Philox(key=key))
    # On a copy: a transform that works in place would change what later epochs read, and a
    # resumed run would read the unchanged record instead.
    return _call_for_record(who.label, transform, copy.deepcopy(record), generator)


def _label(source: Source, number: int) -> str:
    return "{1} of {0}".format(*source.locate(number)) if isinstance(source, Mixed) else str(number)


def _call_for_record(label: str, function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except Preempted:
        raise
    except (StopIteration, SystemExit) as error:
        # Grain would take the first for the end of the data, and wait forever after the second.
        raise RuntimeError(f"Record {label} raised {type(error).__name__}.") from error
    except Exception as error:
        error.add_note(f"This happened while record {label} was being read.")
        raise
