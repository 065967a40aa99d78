"""Many small files, each of which is a record and is read whole: on a disk or in a bucket."""

import os
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from jaxresume.data.changes.watch import Watch
from jaxresume.errors import Refused
from jaxresume.storage import cache, ranged
from jaxresume.storage.files import reading
from jaxresume.storage.remote import Piece, Range, RemoteBytes
from jaxresume.storage.store import File


class RecordFiles(Protocol):
    def __len__(self) -> int: ...

    def read(self, numbers: ArrayLike) -> list[bytes]:
        """The content of these files. Raises `Refused` for one that has changed."""

    def expect(self, numbers: ArrayLike) -> list[Piece]:
        """Begin to fetch these files. Hold the result until they have been read."""


def open_files(files: Sequence[File], watch: Watch) -> RecordFiles:
    """Open files that are all on a disk, or all in buckets. This makes no request yet."""
    if any(map(ranged.is_remote, files)):
        return _InBucket(files, watch)
    return _OnDisk(files)


class _InBucket:
    def __init__(self, files: Sequence[File], watch: Watch) -> None:
        self._starts = np.cumsum([0, *(file.size for file in files)])
        self._content = RemoteBytes([*map(ranged.Extent.of, files)], cache.current_limit())
        watch.remote.append(self._content)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def read(self, numbers: ArrayLike) -> list[bytes]:
        ranges = self._ranges(numbers)
        contents = iter(self._content.read([each for each in ranges if each[1]]))
        return [next(contents) if size else b"" for _, size in ranges]

    def expect(self, numbers: ArrayLike) -> list[Piece]:
        return self._content.expect([each for each in self._ranges(numbers) if each[1]])

    def _ranges(self, numbers: ArrayLike) -> list[Range]:
        wanted = np.asarray(numbers, np.int64)
        starts, stops = self._starts[wanted], self._starts[wanted + 1]
        return list(zip(starts.tolist(), (stops - starts).tolist(), strict=True))


class _OnDisk:
    """Local files. There may be millions, so only size and modification time are compared."""

    def __init__(self, files: Sequence[File]) -> None:
        self._paths = [os.path.abspath(file.path) for file in files]
        with reading(self._paths[0] if files else ""):
            self._sizes_and_times = np.array(
                [_size_and_time(path) for path in self._paths], np.int64
            )

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, numbers: ArrayLike) -> list[bytes]:
        return [self._read(number) for number in np.asarray(numbers).tolist()]

    def expect(self, numbers: ArrayLike) -> list[Piece]:
        return []

    def _read(self, number: int) -> bytes:
        path = self._paths[number]
        with reading(path), open(path, "rb", buffering=0) as file:
            content = file.readall()
            if _size_and_time(file.fileno()) == self._sizes_and_times[number].tolist():
                return content
        raise Refused(
            f"The data file {path} has changed since it was opened: it was written to or touched. "
            "Nothing that was read after the change has been used. Make sure that it is the "
            "original, and run the same command again."
        )


def _size_and_time(file: str | int) -> list[int]:
    found = os.stat(file)
    return [found.st_size, found.st_mtime_ns]
