"""Hundreds of ranged requests at once, on one thread, each with a timeout and retries.

The caller must keep a reference to a request. One that is dropped before its turn is never sent.
"""

import asyncio
import atexit
import collections
import contextlib
import errno
import importlib
import os
import random
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from concurrent import futures

from jaxresume import messages
from jaxresume.errors import Error
from jaxresume.storage import files
from jaxresume.storage.range_client import (
    Extent,
    RangeClient,
    Retryable,
    changed,
    share_of_descriptors,
)
from jaxresume.storage.stores import store_for

# The most that one request should ask for.
PART_BYTES = 4 * 2**20
# How long a request that keeps failing is tried again, counted from its first failure.
RETRY_SECONDS = 60.0

# The module with each provider's `Client`. They are imported on first use.
_CLIENTS = {"gs:": "jaxresume.storage.gcs.ranged", "s3:": "jaxresume.storage.s3.ranged"}
# A program that changes one of these gets new clients.
_VARIABLES = (
    "STORAGE_EMULATOR_HOST",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_PROFILE",
    "AWS_ACCESS_KEY_ID",
)
_AT_ONCE, _BYTES_AT_ONCE = 512, 64 * 2**20
_IN_BACKGROUND_AT_ONCE = 32
# A try may take 10 seconds, plus one second for each 100 kB.
_TIMEOUT_SECONDS, _BYTES_PER_SECOND = 10.0, 100_000
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 8.0
_CLOSING_SECONDS = 1.0

Request = futures.Future[bytes]
_Waiting = tuple[Extent, weakref.ref[Request]]


def submit(extents: Sequence[Extent], background: bool = False) -> list[Request]:
    """Begin to read these extents of objects, in this order. None may be empty.

    Requests in the `background` are few at a time, and no other request waits for them.
    """
    requests = [Request() for _ in extents]
    if requests:
        _fetcher().add([*zip(extents, map(weakref.ref, requests), strict=True)], background)
    return requests


def wait(requests: Iterable[Request], timeout: float | None = None) -> bool:
    """Whether all have arrived. Raises the first failure, as `ReadFailed` or `Refused`."""
    open_or_failed = [each for each in requests if not each.done() or each.exception()]
    done, left = futures.wait(open_or_failed, timeout, futures.FIRST_EXCEPTION)
    for request in done:
        request.result()
    return not left


class _Fetcher:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._clients: dict[tuple[object, ...], RangeClient] = {}
        self._settings: tuple[str | None, ...] = ()
        # Each request in flight has a connection, and the run needs descriptors for other things.
        at_once = share_of_descriptors(1 / 3, _AT_ONCE)
        self._lanes = {
            False: _Lane(self, at_once),
            True: _Lane(self, min(at_once, _IN_BACKGROUND_AT_ONCE)),
        }
        threading.Thread(target=self._loop.run_forever, name="jaxresume-fetch", daemon=True).start()

    def add(self, waiting: list[_Waiting], background: bool) -> None:
        self._settings = tuple(map(os.environ.get, _VARIABLES))
        self._loop.call_soon_threadsafe(self._lanes[background].add, waiting)

    def close(self) -> None:
        """Cancel the requests and close the connections, so that Python does not warn at exit."""
        closing = asyncio.run_coroutine_threadsafe(self._close(), self._loop)
        futures.wait([closing], _CLOSING_SECONDS)

    async def _close(self) -> None:
        await asyncio.gather(*(lane.close() for lane in self._lanes.values()))
        for client in self._clients.values():
            client.close()
        await asyncio.sleep(0)  # The sockets are closed in the next turn of the loop.

    async def serve(self, extent: Extent, owner: weakref.ref[Request]) -> None:
        try:
            content = await self._read(extent, owner)
        except Exception as error:
            if request := owner():
                request.set_exception(_explained(error, extent))
        else:
            if request := owner():
                request.set_result(content)

    async def _read(self, extent: Extent, owner: weakref.ref[Request]) -> bytes:
        client = self._client_for(extent.file.path)
        timeout = _TIMEOUT_SECONDS + extent.size / _BYTES_PER_SECOND
        deadline, pause = None, _FIRST_PAUSE_SECONDS
        while owner():
            try:
                async with asyncio.timeout(timeout):
                    content = await client.read(extent)
                if len(content) == extent.size:
                    return content
                cause = f"{len(content)} of {extent.size} bytes arrived"
            except Retryable as error:
                cause = str(error.strerror)
            except TimeoutError:
                cause = f"no answer within {messages.duration(timeout)}"
                timeout += _TIMEOUT_SECONDS  # The link may be slow, and not broken.
            deadline = deadline or time.monotonic() + RETRY_SECONDS
            if (left := deadline - time.monotonic()) <= 0:
                tried = messages.duration(RETRY_SECONDS)
                raise OSError(errno.EIO, f"{cause} (still, after {tried} of retries)")
            # The request keeps its place meanwhile, so a store that throttles gets fewer of them.
            await asyncio.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return b""

    def _client_for(self, url: str) -> RangeClient:
        scheme, _, bucket = url.split("/", 3)[:3]
        if (key := (scheme, bucket, self._settings)) not in self._clients:
            module = _CLIENTS.get(scheme)
            made = importlib.import_module(module).Client(bucket) if module else _Plain()
            self._clients[key] = made
        return self._clients[key]


class _Lane:
    """A queue of requests, of which only so many are in flight. It is used on the loop's thread."""

    def __init__(self, fetcher: _Fetcher, at_once: int) -> None:
        self._fetcher, self._at_once = fetcher, at_once
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._senders: set[asyncio.Task[None]] = set()
        self._bytes = 0  # in flight

    def add(self, waiting: list[_Waiting]) -> None:
        self._waiting.extend(waiting)
        for _ in range(min(len(self._waiting), self._at_once - len(self._senders))):
            self._senders.add(asyncio.create_task(self._send()))

    async def close(self) -> None:
        self._at_once = 0
        for task in self._senders:
            task.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)

    async def _send(self) -> None:
        while self._waiting and self._bytes < _BYTES_AT_ONCE:
            extent, owner = self._waiting.popleft()
            self._bytes += extent.size
            await self._fetcher.serve(extent, owner)
            self._bytes -= extent.size
            if self._bytes < _BYTES_AT_ONCE <= self._bytes + extent.size:
                self.add([])  # Restart the senders that stopped at the byte limit.
        self._senders.discard(asyncio.current_task())


class _Plain:
    """For a provider that has no client for ranges: its usual requests, on a few threads."""

    async def read(self, extent: Extent) -> bytes:
        try:
            return await asyncio.to_thread(store_for(extent.file.path).read_part, *extent)
        except FileNotFoundError:
            raise changed(extent.file) from None

    def close(self) -> None:
        pass


def _explained(error: Exception, extent: Extent) -> Exception:
    if isinstance(error, Error) or not isinstance(error, OSError):
        return error
    explained = files.read_failed(extent.file.path, error)
    explained.__cause__ = error
    return explained


# By process id, since a forked child has no such thread.
_fetchers: dict[int, _Fetcher] = {}
_starting = threading.Lock()


def _fetcher() -> _Fetcher:
    if os.getpid() not in _fetchers:
        with _starting:
            if os.getpid() not in _fetchers:
                _fetchers[os.getpid()] = _Fetcher()
    return _fetchers[os.getpid()]


@atexit.register
def _close() -> None:
    with contextlib.suppress(KeyError):
        _fetchers[os.getpid()].close()
