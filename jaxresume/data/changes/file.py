"""One data file, and whether it still holds what it held when it was opened."""

import errno
import hashlib
import os
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from jaxresume.errors import ReadFailed, Refused

_SAMPLED_BLOCKS, _BLOCK_BYTES = 16, 4096
_CHUNK_BYTES = 2**20
# The clock that dates a write moves in ticks, so a second write within one leaves no trace.
_TICK_SECONDS = 0.01
_WRITER_TIMEOUT_SECONDS = 2
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.EACCES)


class FileStat(NamedTuple):
    """The fields of `os.stat` that show a write to a file."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: str | int) -> "FileStat":
        found = os.stat(file)
        return cls(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


# For the file that is at the path now, and for the opened file if that is a different one.
FileStats = tuple[FileStat | None, FileStat | None]


class WatchedFile:
    """A file whose `FileStat` is checked at each read, and its content after any difference.

    Args:
        whole: Compare all of the content. Otherwise only a sample is compared, and a new
            modification time counts as a change.
        keep_open: Hold a descriptor, so that the file is still watched after a rename.
        mapped: The file is read through a memory map.
    """

    def __init__(self, path: Path, whole: bool, keep_open: bool, mapped: bool) -> None:
        self.path, self._whole, self._mapped = str(path.absolute()), whole, mapped
        self._descriptor: int | None = None
        try:
            if keep_open:
                self._descriptor = os.open(self.path, os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor).atexit = False
            self._first = FileStat.of(self.path)
            if abs(time.time_ns() - self._first.changed) < _TICK_SECONDS * 1e9:
                time.sleep(_TICK_SECONDS)
            self._digest = self._digest_of(self.path)
        except OSError as error:
            raise self._unreadable(error) from error
        self.verified: FileStats = (self._first, None)

    @property
    def size(self) -> int:
        return self._first.size

    def before_read(self) -> FileStats:
        """Call it before a read. The read is valid if `check` returns the same afterwards."""
        # Reading past the end of a mapped file would end the process. A seek is the quickest way
        # to learn the size.
        try:
            if not self._mapped or (
                self._descriptor is not None
                and os.lseek(self._descriptor, 0, os.SEEK_END) == self.size
            ):
                return self.verified
        except OSError as error:
            raise self._unreadable(error) from error
        return self.check()

    def check(self) -> FileStats:
        """The file's present stats. Raises `Refused` if its content has changed."""
        try:
            if (stats := self._stats()) == self.verified:
                return stats
            stats = self._stats_after_writer(stats)
            for file, stat in zip((self.path, self._descriptor), stats, strict=True):
                if file is not None and stat is not None:
                    self._require_same_content(file, stat)
        except OSError as error:
            raise self._unreadable(error) from error
        self.verified = stats
        return stats

    def read(self, at: int, count: int) -> bytes:
        try:
            return _read(self.path if self._descriptor is None else self._descriptor, at, count)
        except OSError as error:
            raise self._unreadable(error) from error

    def _stats(self) -> FileStats:
        try:
            at_path = FileStat.of(self.path)
        except OSError as error:
            if error.errno not in _GONE:
                raise
            at_path = None  # What is mapped or open can still be read.
        if self._descriptor is None or (at_path and at_path.inode == self._first.inode):
            return at_path, None
        return at_path, FileStat.of(self._descriptor)

    def _stats_after_writer(self, stats: FileStats) -> FileStats:
        """Wait briefly for a write in progress, which may be putting the same content back."""
        deadline = time.monotonic() + _WRITER_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(5 * _TICK_SECONDS)
            before, stats = stats, self._stats()
            if stats == before:
                break
        return stats

    def _require_same_content(self, file: str | int, stat: FileStat) -> None:
        start = f"The data file {self.path} has changed since it was opened"
        end = "Nothing that was read after the change has been used."
        put_back = f"{end} Put the original back, and run the same command again."
        if stat.size != self.size:
            raise Refused(f"{start}: it had {self.size} bytes and has {stat.size}. {put_back}")
        if self._digest_of(file) != self._digest:
            raise Refused(f"{start}: it has other content. {put_back}")
        if not self._whole and stat.modified != self._first.modified:
            raise Refused(
                f"{start}: it was written to or touched, and the data is too large to compare. "
                f"{end} Make sure that it is the original, since a resume compares only a sample "
                "of large data. Then run the same command again."
            )

    def _digest_of(self, file: str | int) -> bytes:
        if self._whole:
            starts, count = list(range(0, self.size, _CHUNK_BYTES)), _CHUNK_BYTES
        else:
            last, count = max(0, self.size - _BLOCK_BYTES), _BLOCK_BYTES
            starts = sorted({last * i // (_SAMPLED_BLOCKS - 1) for i in range(_SAMPLED_BLOCKS)})
        digest = hashlib.sha256()
        for at in starts:
            digest.update(_read(file, at, count))
        return digest.digest()

    def _unreadable(self, error: OSError) -> ReadFailed:
        return ReadFailed(f"Could not read {self.path}: {error.strerror}.")

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_descriptor": None}  # It means nothing in another process.


def _read(file: str | int, at: int, count: int) -> bytes:
    if isinstance(file, int):
        return os.pread(file, count, at)
    with open(file, "rb") as stream:
        stream.seek(at)
        return stream.read(count)
