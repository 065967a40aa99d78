"""A copy on the local disk that can be read while it is being made.

It is two files of their final sizes: the data, and a checksum for each of its pages, which is 0
until the page has arrived. Every read compares the checksums. So neither a kill, nor a power cut,
nor later damage can make it give wrong bytes, and nothing has to be synced.
"""

import collections
import errno
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from jaxresume import background
from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.storage import cache, fetching, lock
from jaxresume.storage.range_client import Extent

_PAGE_BYTES = 4096
_SUM_BYTES = 4
_PARTS_AT_ONCE = 4


class PartialCopy:
    """A copy of `size` bytes in the cache's entry `name`. It raises what `cache.Claim` raises.

    Args:
        extents_of: From a start and a size to the extents of objects that hold those bytes.
        what: The data's name, for messages.
    """

    def __init__(
        self,
        name: str,
        size: int,
        limit: int | None,
        optional: bool,
        extents_of: Callable[[int, int], list[Extent]],
        what: str,
    ) -> None:
        self._size, self._extents_of, self._what = size, extents_of, what
        self._part_bytes = fetching.PART_BYTES
        sums_size = -(-size // _PAGE_BYTES) * _SUM_BYTES
        self._claim = cache.Claim({name: size + sums_size}, limit, optional)
        self._folder = cache.folder() / name
        self.path = self._folder / "data"
        self._data = self._open(self.path, size)
        self._sums = self._open(self._folder / "checksums", sums_size)
        self._has_part = bytearray(-(-size // self._part_bytes))  # as far as this process knows
        self._copying: Future[object] | None = None
        self._paused = threading.Event()
        self._has_failed = self._has_warned = False

    @property
    def is_complete(self) -> bool:
        return 0 not in self._has_part

    def bytes_missing(self) -> int:
        return sum(self._span(part)[1] for part in self._missing())

    def has(self, start: int, size: int) -> bool:
        first, last = start // self._part_bytes, (start + size - 1) // self._part_bytes
        return all(map(self._has, range(first, last + 1)))

    def read(self, start: int, size: int) -> bytes | None:
        """These bytes. None if they have not arrived, or are damaged and must be copied again."""
        if not self.has(start, size):
            return None
        first, stop = start // _PAGE_BYTES, -(-(start + size) // _PAGE_BYTES)
        try:
            pages = os.pread(self._data, (stop - first) * _PAGE_BYTES, first * _PAGE_BYTES)
            noted = os.pread(self._sums, (stop - first) * _SUM_BYTES, first * _SUM_BYTES)
            content = pages[start - first * _PAGE_BYTES :][:size]
            if len(content) == size and _checksums(pages, first) == noted:
                return content
            self._warn_of_damage("does not match its checksums")
            os.pwrite(self._sums, bytes((stop - first) * _SUM_BYTES), first * _SUM_BYTES)
        except OSError as error:
            self._warn_of_damage(f"cannot be used ({error.strerror})")
        for part in range(start // self._part_bytes, (start + size - 1) // self._part_bytes + 1):
            self._has_part[part] = False
        return None

    def go_on(self) -> None:
        """Copy what is missing in the background. It is cheap to call again."""
        self._paused.clear()
        if self._copying and not self._copying.done():
            return
        if self._copying:
            self._copying.result()  # Only a bug ends it with an exception.
        if not self.is_complete and not self._has_failed:
            self._copying = background.start("copy", self._copy_in_background)

    def pause(self) -> None:
        self._paused.set()

    def find_damage(self) -> None:
        """Check all of it now. What is damaged counts as missing from then on."""
        for part in range(len(self._has_part)):
            self.read(*self._span(part))

    def finish(self) -> bool:
        """Copy what is missing now. False if the disk does not take it."""
        if self._has_failed:
            return self.is_complete
        try:
            self._copy(threading.Event(), in_background=False)
        except OSError as error:
            self._give_up(f"{error.strerror}.")
        return self.is_complete

    def _copy_in_background(self) -> None:
        try:
            self._copy(self._paused, in_background=True)
        except OSError as error:
            self._give_up(f"{error.strerror}.")
        except Error as error:  # If the run needs those bytes, its own request fails too.
            self._give_up(str(error))
        if self.is_complete:
            log.info(f"the copy of {self._what} is complete")

    def _copy(self, paused: threading.Event, in_background: bool) -> None:
        coming: collections.deque[tuple[int, list[fetching.Request]]] = collections.deque()
        if self.is_complete:
            return
        with lock.wait_for(self._folder):  # The processes of one machine share one download.
            for part in self._missing():
                if paused.is_set():
                    return
                if in_background and self._claim.is_disk_nearly_full():
                    raise OSError(errno.ENOSPC, "The disk is nearly full")
                extents = self._extents_of(*self._span(part))
                coming.append((part, fetching.submit(extents, in_background)))
                if len(coming) == _PARTS_AT_ONCE:
                    self._write(*coming.popleft())
            while coming:
                self._write(*coming.popleft())

    def _write(self, part: int, requests: list[fetching.Request]) -> None:
        fetching.wait(requests)
        content, start = b"".join([each.result() for each in requests]), part * self._part_bytes
        page = start // _PAGE_BYTES
        _write_all(self._data, content, start)
        _write_all(self._sums, _checksums(content, page), page * _SUM_BYTES)
        self._has_part[part] = True

    def _missing(self) -> list[int]:
        return [part for part in range(len(self._has_part)) if not self._has(part)]

    def _has(self, part: int) -> bool:
        """Whether the part has arrived. An earlier attempt or another process may have got it."""
        if not self._has_part[part]:
            start, size = self._span(part)
            count = -(-size // _PAGE_BYTES) * _SUM_BYTES
            try:
                noted = os.pread(self._sums, count, start // _PAGE_BYTES * _SUM_BYTES)
            except OSError as error:
                self._warn_of_damage(f"cannot be used ({error.strerror})")
                return False
            if len(noted) == count and 0 not in noted[::_SUM_BYTES]:
                self._has_part[part] = True
        return bool(self._has_part[part])

    def _span(self, part: int) -> tuple[int, int]:
        start = part * self._part_bytes
        return start, min(self._part_bytes, self._size - start)

    def _open(self, path: Path, size: int) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.ftruncate(descriptor, size)
        return descriptor

    def _give_up(self, why: str) -> None:
        self._has_failed = True
        log.warning(
            f"Stopped copying {self._what} to {self._folder.parent}: {why} What has not been "
            "copied is read in place."
        )

    def _warn_of_damage(self, how: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The copy of {self._what} in {self._folder} is damaged: a part of it {how}. "
                "Such parts are read from the bucket again."
            )


def _checksums(pages: bytes, first_page: int) -> bytes:
    """A checksum of each page and its number. The first byte is never 0, which means "missing"."""
    view = memoryview(pages)
    sums = [
        zlib.crc32(view[at : at + _PAGE_BYTES], number % 2**32) | 1
        for number, at in enumerate(range(0, len(pages), _PAGE_BYTES), first_page)
    ]
    return struct.pack(f"<{len(sums)}I", *sums)


def _write_all(descriptor: int, content: bytes, at: int) -> None:
    written = 0
    while written < len(content):
        written += os.pwrite(descriptor, memoryview(content)[written:], at + written)
