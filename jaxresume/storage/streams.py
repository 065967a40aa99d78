"""Read a file or an object from front to back, with no copy on the disk."""

import collections
import io
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from jaxresume.storage.bucket import AT_ONCE
from jaxresume.storage.store import File
from jaxresume.storage.stores import bucket_for, store_for

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

REQUEST_BYTES = 2**23

T = TypeVar("T")
R = TypeVar("R")


class Readable:
    """A file that can be opened several times. Failures are `OSError`s."""

    def __init__(self, file: File) -> None:
        self.path, self.size, self._file = file.path, file.size, file
        self.makes_requests = bucket_for(file.path) is not None
        self._start = b""

    def open(self, part: range | None = None, request: int = REQUEST_BYTES) -> io.BufferedReader:
        """All the bytes, or that `part` of them. Positions count from the file's own start.

        Each request is for at least `request` bytes, unless the part ends sooner.
        """
        if part is None and not self.makes_requests:
            return open(self.path, "rb")
        part = range(self.size) if part is None else part
        return io.BufferedReader(_Requests(self._file, part, request, self._start), 2**13)

    def keep_start(self, count: int) -> None:
        """Hold an object's first bytes in memory, so that they are requested only once."""
        if self.makes_requests and (held := len(self._start)) < min(count, self.size):
            self._start += store_for(self.path).read_part(self._file, held, count - held)

    def forget_start(self) -> None:
        self._start = b""


def several_at_once(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`map`, for a function that waits for requests. It works only a few items ahead."""
    pending: collections.deque[Future[R]] = collections.deque()
    pool = ThreadPoolExecutor(AT_ONCE, "jaxresume-bucket")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Requests(io.RawIOBase):
    def __init__(self, file: File, part: range, request: int, start: bytes) -> None:
        self._file, self._at, self._stop, self._request = file, part.start, part.stop, request
        self._held, self._held_at = memoryview(start), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._stop}[whence]
        return self._at

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target, left = memoryview(buffer).cast("B"), self._stop - self._at
        if left <= 0:
            return 0
        if not 0 <= self._at - self._held_at < len(self._held):
            count = min(max(len(target), self._request), left)
            content = store_for(self._file.path).read_part(self._file, self._at, count)
            self._held, self._held_at = memoryview(content), self._at
        found = self._held[self._at - self._held_at :][: min(len(target), left)]
        target[: len(found)] = found
        self._at += len(found)
        return len(found)
