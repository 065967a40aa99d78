"""Watch a source's files. A read is valid only if they were the same before and after it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxresume.data.changes import bus_error
from jaxresume.data.changes.file import WatchedFile
from jaxresume.errors import ReadFailed
from jaxresume.storage.remote import RemoteBytes

# Data of up to this many bytes is compared in full after a change. Arrays of this size are also
# copied into memory, where no write can reach them.
SMALL_UP_TO = 64 * 2**20
# With more files than this, none is kept open, and a batch does not check them all.
_MANY_FILES = 64
FEW_FILES = 4
_TRIES = 10

T = TypeVar("T")


class Watch:
    """The watched files of one source."""

    def __init__(self) -> None:
        self.files: list[WatchedFile] = []
        self.remote: list[RemoteBytes] = []  # Each request for these names its generation.
        self._records_in_files: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None
        self._next_in_turn = 0

    def add(
        self, paths: Sequence[Path], mapped: bool = False, keep_open: bool = True
    ) -> list[WatchedFile]:
        """Watch files that are read in place. Call it before they are read."""
        whole = are_small(paths)
        keep_open = keep_open and len(self.files) + len(paths) <= _MANY_FILES
        files = [WatchedFile(path, whole, keep_open, mapped) for path in paths]
        self.files += files
        for file in files if mapped else ():
            bus_error.explain_for(file)
        return files

    def add_array(self, path: Path, map_file: Callable[[], np.ndarray]) -> np.ndarray:
        """Watch the file that `map_file` maps. Returns the array, or a copy if it is small."""
        if not are_small([path]):
            self.add([path], mapped=True)
            return np.asarray(map_file())
        file = WatchedFile(path, whole=True, keep_open=False, mapped=False)
        self.files.append(file)
        return read_unchanged([file], lambda: np.array(map_file()))

    def set_records(self, first: ArrayLike, last: ArrayLike) -> None:
        """Say which records each file holds, so that a batch checks only its own files."""
        self._records_in_files = np.asarray(first), np.asarray(last)

    def read(self, read: Callable[[], T]) -> T:
        """Call `read`, and check all the files, since it may read any record."""
        return read_unchanged(self.files, read)

    def files_of(self, records: NDArray[np.int64]) -> list[WatchedFile]:
        """The files to check for a batch of these records."""
        if self._records_in_files and len(self.files) > FEW_FILES:
            first, last = self._records_in_files
            starts = np.searchsorted(last, records).tolist()
            stops = np.searchsorted(first, records, side="right").tolist()
            spans = itertools.starmap(range, set(zip(starts, stops, strict=True)))
            return [self.files[number] for number in set().union(*spans)]
        if len(self.files) <= _MANY_FILES:
            return self.files
        start = self._next_in_turn
        self._next_in_turn = start + _MANY_FILES if start + _MANY_FILES < len(self.files) else 0
        return self.files[start : start + _MANY_FILES]


class BatchGuard:
    """Reads batches from one source, or from the sources of a mixture.

    Args:
        watches: The record numbers of each source, with its watch.
    """

    def __init__(self, watches: Sequence[tuple[range, Watch]]) -> None:
        self._watches = [(numbers, watch) for numbers, watch in watches if watch.files]
        self._is_mixture = len(watches) > 1
        # With few files, it is quicker to check them all than to find those of a batch.
        files = [file for _, watch in watches for file in watch.files]
        self._few = files if len(files) <= FEW_FILES else None

    def read(self, records: NDArray[np.int64], read: Callable[[], T]) -> T:
        files = list(self._files_of(records)) if self._few is None else self._few
        return read_unchanged(files, read) if files else read()

    def _files_of(self, records: NDArray[np.int64]) -> Iterator[WatchedFile]:
        for numbers, watch in self._watches:
            own = records
            if self._is_mixture:
                own = records[(records >= numbers.start) & (records < numbers.stop)] - numbers.start
            if len(own):
                yield from watch.files_of(own)


def are_small(paths: Sequence[Path]) -> bool:
    return total_size(paths) <= SMALL_UP_TO


def total_size(paths: Sequence[Path]) -> int:
    try:
        return sum(path.stat().st_size for path in paths)
    except OSError as error:
        raise ReadFailed(f"Could not read {error.filename}: {error.strerror}.") from error


def read_unchanged(files: Sequence[WatchedFile], read: Callable[[], T]) -> T:
    """Call `read`, and call it again if a file was touched in the meantime."""
    # Equal content afterwards is not enough: the file may have been changed and changed back.
    for _ in range(_TRIES):
        before = [file.before_read() for file in files]
        try:
            result = read()
        except Exception:
            if [file.check() for file in files] == before:
                raise
            continue
        if [file.check() for file in files] == before:
            return result
    touched = next((f for f, old in zip(files, before, strict=True) if f.verified != old), files[0])
    raise ReadFailed(
        f"The data file {touched.path} was touched or written again during each of {_TRIES} reads. "
        "Stop the program that does this, and run the same command again."
    )
