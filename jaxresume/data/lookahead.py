"""Fetch the next records from a bucket, before their batches are asked for."""

import collections
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jaxresume import messages
from jaxresume.data.cursor import Batching, Span
from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.joined import Expected
from jaxresume.data.mixture import Mixed
from jaxresume.data.order import Numbers
from jaxresume.data.sources import Columns, Source
from jaxresume.errors import ReadFailed
from jaxresume.messages import log
from jaxresume.storage import cache, remote
from jaxresume.storage.remote import RemoteBytes

# The look-ahead begins at two batches, and doubles whenever a batch is late. What it holds when the
# run ends is wasted. So above `_FIRST_RECORDS`, it is limited to a share of the records read.
_FIRST_RECORDS, _SHARE_OF_READ, _MOST_RECORDS = 256, 1 / 32, 2048
_MOST_BYTES = 128 * 2**20
_POLL_SECONDS = 0.1
# Waiting is reported when it comes to this share of the time and to this many seconds.
_WAITING_SHARE, _WAITING_SECONDS = 0.1, 1.0
_WINDOW_SECONDS, _REPEAT_SECONDS = 60.0, 600.0

_Fetching = Columns | ImageFolder
_announced: weakref.WeakSet[RemoteBytes] = weakref.WeakSet()


def in_buckets(source: Source) -> list[RemoteBytes]:
    """What the batches of an opened source or mixture read from buckets."""
    return [content for member in _in_use(source) for content in member.in_buckets()]


def expect(source: Source, records: Numbers) -> Expected:
    """Begin to fetch these records of any opened source. Hold the result until they are read."""
    if not isinstance(source, Mixed):
        return source.expect(records) if isinstance(source, _Fetching) else []
    expected = []
    for name, member in source.members.items():
        numbers = source.numbers_of(name)
        own = records[(records >= numbers.start) & (records < numbers.stop)]
        expected += expect(member, own - numbers.start) if len(own) else []
    return expected


@dataclass(frozen=True)
class _Batch:
    span: Span
    expected: Expected
    size: int  # in bytes


class LookAhead:
    """Fetches ahead for one iterator over data in buckets, and drives the background copies.

    Args:
        records_of: From a batch's span to this host's records. None if they are read in other
            processes, which cannot use what this one fetches.
    """

    def __init__(
        self, source: Source, batching: Batching, records_of: Callable[[Span], Numbers] | None
    ) -> None:
        self._source, self._batching, self._records_of = source, batching, records_of
        self._contents = in_buckets(source)
        self._watched = [content for member in _in_use(source) for content in member.watch.remote]
        self._coming: collections.deque[_Batch] = collections.deque()
        self._bytes = self._batches_read = self._rows = 0
        self._depth = 2
        self._closed = threading.Event()
        self._is_at_end = False
        self.seconds_waited = 0.0
        for content in self._contents:
            _announce(content)

    @contextlib.contextmanager
    def arrived(self, span: Span) -> Iterator[None]:
        """Wait for the data of this batch. Read the batch inside the `with` block."""
        try:
            self._wait_for(span)
            yield
        except BaseException:
            self.forget()
            for content in self._watched:
                content.forget()
            raise
        if self._coming:
            self._bytes -= self._coming.popleft().size
        self._batches_read += 1
        # Only now, so that a copy never delays the first batch.
        for content in self._contents if not self._closed.is_set() else ():
            content.keep_copying()

    def _wait_for(self, span: Span) -> None:
        """Ask for this batch and those after it, and wait until this one has arrived."""
        self._is_at_end = False
        for content in self._watched:
            content.require_unchanged()
        if self._coming and self._coming[0].span != span:
            self.forget()
        self._ask_ahead(span)
        if self._coming and not remote.wait(self._coming[0].expected, timeout=0):
            self._deepen()
            self._ask_ahead(span)
            began = time.monotonic()
            while not remote.wait(self._coming[0].expected, _POLL_SECONDS):
                if self._closed.is_set():
                    raise ReadFailed("The iterator was closed while it waited for data.")
            self.seconds_waited += time.monotonic() - began

    def at_end(self) -> None:
        """Let the copy continue after `interrupt`: data read to its end is often read again."""
        self._is_at_end = True

    def forget(self) -> None:
        self._coming, self._bytes = collections.deque(), 0

    def interrupt(self) -> None:
        """End the current wait, and pause the background copies. Any thread may call it."""
        if not self._closed.is_set():
            self._closed.set()
            for content in self._contents if not self._is_at_end else ():
                content.pause_copy()

    def _ask_ahead(self, now: Span) -> None:
        while self._records_of and len(self._coming) < self._depth and self._bytes < _MOST_BYTES:
            span = self._batching.span(self._coming[-1].span.end) if self._coming else now
            if span is None:
                return
            records = self._records_of(span)
            expected, self._rows = expect(self._source, records), len(records)
            self._coming.append(_Batch(span, expected, sum(piece.size for piece in expected)))
            self._bytes += self._coming[-1].size

    def _deepen(self) -> None:
        records = max(_FIRST_RECORDS, _SHARE_OF_READ * self._batches_read * self._rows)
        most = math.ceil(min(records, _MOST_RECORDS) / self._rows)
        self._depth = max(self._depth, min(2 * self._depth, most))


class WaitingAlarm:
    """Warns when the caller of an iterator spends its time waiting for a bucket."""

    def __init__(self, look_ahead: LookAhead) -> None:
        self._look_ahead = look_ahead
        self._since: float | None = None
        self._waited = self._fetching_before = self._quiet_until = 0.0

    def note(self, began: float, now: float) -> None:
        """Record a wait for a batch, by the monotonic clock. The first wait does not count."""
        self._waited += now - began
        if self._since is not None:
            # Both must have waited: the caller may be waiting for a slow transform, and the
            # prefetch thread may wait for the bucket without holding up the caller.
            waited = min(self._waited, self._look_ahead.seconds_waited - self._fetching_before)
            passed = now - self._since
            if waited >= max(_WAITING_SECONDS, _WAITING_SHARE * passed) and now > self._quiet_until:
                self._quiet_until = now + _REPEAT_SECONDS
                log.warning(
                    f"Steps are waiting for data from the bucket: {waited / passed:.0%} of the "
                    f"last {messages.duration(passed)}. Keep the bucket in this machine's region, "
                    "or let data.cache_limit and the disk hold a copy."
                )
            if passed < _WINDOW_SECONDS:
                return
        self._since, self._waited = now, 0.0
        self._fetching_before = self._look_ahead.seconds_waited


def _in_use(source: Source) -> list[_Fetching]:
    """The source, or those of a mixture whose weight is not 0, if they can read from a bucket."""
    members = [source]
    if isinstance(source, Mixed):
        members = [member for name, member in source.members.items() if source.weights[name]]
    return [member for member in members if isinstance(member, _Fetching)]


def _announce(content: RemoteBytes) -> None:
    """Decide whether `content` is copied or read in place, and log that once."""
    if content in _announced:
        return
    _announced.add(content)
    what, missing = f"{content.name} ({messages.size(content.size)})", content.plan_copy()
    if missing is None:
        log.info(f"reading {what} in place, because {content.why_in_place}")
    elif missing:
        left = f"the last {messages.size(missing)} of " if missing < content.size else ""
        log.info(f"copying {left}{what} to {cache.folder()} in the background")
    else:
        log.info(f"reading {what} from its copy in {cache.folder()}")
