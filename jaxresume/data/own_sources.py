"""Look inside a source that the user built: for the files behind it, and for fixed random draws."""

import collections
import itertools
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
import numpy as np

from jaxresume.data.changes import watch as watching
from jaxresume.data.changes.watch import BatchGuard, Watch
from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.mixture import Mixed
from jaxresume.data.sources import Columns, Source
from jaxresume.data.tables import DatasetRecords

# A source may be a list of a million records, so only so much of it is looked at.
_MOST_OBJECTS, _MOST_ITEMS = 4096, 256


def guard_for(source: Source) -> BatchGuard:
    """A guard over the files behind any opened source."""
    if not isinstance(source, Mixed):
        return BatchGuard([(range(len(source)), _watch_of(source))])
    members = source.members.items()
    return BatchGuard([(source.numbers_of(name), _watch_of(member)) for name, member in members])


def _watch_of(source: Source) -> Watch:
    """Watch the `np.memmap`s, ArrayRecord files and Hugging Face datasets that `source` holds."""
    if isinstance(source, Columns | DatasetRecords | ImageFolder):
        return source.watch
    watch = Watch()
    mapped: dict[Path, None] = {}
    for part in parts_of(source):
        if isinstance(part, np.ndarray) and (memmap := _memmap_behind(part)) is not None:
            mapped[_flushed(memmap)] = None
        elif _is_dataset(part):
            mapped |= {Path(file["filename"]): None for file in part.cache_files}
        elif isinstance(part, grain.sources.ArrayRecordDataSource):
            paths = [*map(Path, part.paths)]
            if all(map(os.path.isfile, paths)):
                watch.add(paths)
                # Its own count of the records up to the end of each file.
                if part is source and (ends := getattr(part, "_prefix_sums", None)):
                    watch.set_records([0, *ends[:-1]], np.array(ends) - 1)
    watch.add([*filter(os.path.isfile, mapped)], mapped=True)
    return watch


def watched_column(value: Any, watch: Watch) -> object:
    """A column that the user passed, with its file added to `watch` if it has one."""
    memmap = _memmap_behind(value)
    if memmap is None:
        return value
    # A view with overlapping rows can be far larger than its file.
    if memmap.mode == "r" and value.nbytes <= watching.SMALL_UP_TO:
        return watch.add_array(_flushed(memmap), lambda: value)
    watch.add([_flushed(memmap)], mapped=True)
    return value


def has_random_map(source: Source) -> bool:
    """Whether `source` holds a Grain `random_map`, which draws by the record's index alone."""
    datasets = (part for part in parts_of(source) if isinstance(part, grain.MapDataset))
    return any(type(part).__name__ == "RandomMapMapDataset" for part in datasets)


def _memmap_behind(array: object) -> np.memmap | None:
    """The mapping that `array` is a view of, if its file can be found."""
    outermost = None
    while array is not None:
        if isinstance(array, np.memmap):
            outermost = array
        array = getattr(array, "base", None)
    return outermost if os.path.isfile(getattr(outermost, "filename", None) or "") else None


def _flushed(memmap: np.memmap) -> Path:
    """Its path. A network file system would date earlier writes later, when it stores them."""
    if memmap.mode in ("r+", "w+"):
        memmap.flush()
    return Path(str(memmap.filename))


def _is_dataset(part: object) -> bool:
    return isinstance(part, getattr(sys.modules.get("datasets"), "Dataset", ()))


def parts_of(source: object) -> Iterator[Any]:
    """The source, and what it holds in attributes, lists and dicts, the nearest first."""
    waiting, seen = collections.deque([source]), {id(source)}
    while waiting:
        yield (part := waiting.popleft())
        for inner in itertools.islice(_held_by(part), _MOST_ITEMS):
            if id(inner) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(inner))
                waiting.append(inner)


def _held_by(part: object) -> Iterator[object]:
    if isinstance(part, list | tuple):
        return iter(part)
    if isinstance(part, dict):
        return iter(part.values())
    if isinstance(part, type | types.ModuleType | grain.sources.ArrayRecordDataSource):
        return iter(())
    return iter(() if _is_dataset(part) else [*getattr(part, "__dict__", {}).values()])
