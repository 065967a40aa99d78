"""The Grain iterator of a `Stream`: it reads the batch at the cursor, and moves the cursor on."""

import contextlib
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grain

from jaxresume.data.cursor import Cursor, Span
from jaxresume.data.host_rows import HostRows
from jaxresume.data.lookahead import LookAhead, WaitingAlarm, in_buckets
from jaxresume.data.order import Numbers
from jaxresume.data.pytrees import Tree
from jaxresume.data.readers import Readers
from jaxresume.data.records import is_read_here
from jaxresume.storage.documents import Document

if TYPE_CHECKING:
    from jaxresume.data.stream import StreamParts

# For each batch size, the rows of a global batch that one host gives.
RowsBySize = Mapping[int, Numbers]


@dataclass(frozen=True)
class Read:
    """One host's rows of a batch, and where the global batch came from."""

    batch: Tree
    span: Span
    records: Numbers
    rows: Numbers  # the global rows that `batch` has; all of them for a short batch

    @property
    def size(self) -> int:
        """The rows of the global batch, padding included."""
        return len(self.records)


class _QuietAtExit:
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Grain would close an iterator after its own imports are gone, and print a traceback."""
        if not is_finalizing():
            super().__del__()  # type: ignore[misc]


class Prefetched(_QuietAtExit, grain.experimental.ThreadPrefetchDatasetIterator):  # type: ignore[misc]
    def __init__(self, batches: "Batches", prefetch: int) -> None:
        self._look_ahead = batches.look_ahead
        self._alarm = self._look_ahead and WaitingAlarm(self._look_ahead)
        super().__init__(batches, prefetch)

    def __next__(self) -> object:
        began = time.monotonic()
        try:
            element = super().__next__()
        except StopIteration as end:
            # Grain's frame holds `end`, whose traceback holds every caller's frame. That cycle
            # would keep the state of each evaluation in memory until the next collection.
            end.__traceback__ = None
            raise StopIteration from None
        if self._alarm:
            self._alarm.note(began, time.monotonic())
        return element

    def close(self) -> None:
        if self._look_ahead:
            self._look_ahead.interrupt()  # Grain waits for the read in progress.
        super().close()


class Batches(_QuietAtExit, grain.DatasetIterator):  # type: ignore[misc]
    def __init__(
        self, parts: "StreamParts", rows: RowsBySize, finish: Callable[[Read], object]
    ) -> None:
        super().__init__()
        self._parts, self._finish = parts, finish
        self._order, self._cursor = parts.order(), parts.adopt(Cursor())
        self._readers = Readers(
            parts.source,
            parts.transform,
            parts.sampler.seed,
            parts.readers,
            parts.reader_processes,
            parts.collate,
        )
        self._host_rows = {size: HostRows(own, size, self._readers) for size, own in rows.items()}
        to_read = {size: own.to_read for size, own in self._host_rows.items()}
        self.look_ahead = _look_ahead(parts, to_read)

    def __next__(self) -> object:
        span = self._parts.batching.span(self._cursor)
        if span is None:
            if self.look_ahead:
                self.look_ahead.at_end()
            raise StopIteration
        epochs, records = self._order.of(span)

        def read(rows: Numbers) -> Tree:
            wanted = records[rows]
            return self._parts.guard.read(wanted, lambda: self._readers.read(epochs[rows], wanted))

        with self.look_ahead.arrived(span) if self.look_ahead else contextlib.nullcontext():
            batch, rows = self._host_rows[len(records)].read(read, span.examples)
        element = self._finish(Read(batch, span, records, rows))
        self._cursor = span.end
        return element

    def get_state(self) -> Document:
        return self._cursor.to_state()

    def set_state(self, state: Document) -> None:
        self._cursor = self._parts.adopt(Cursor.from_state(state))

    def close(self) -> None:
        super().close()
        self._readers.close()
        if self.look_ahead:
            self.look_ahead.forget()


def _look_ahead(parts: "StreamParts", rows: RowsBySize) -> LookAhead | None:
    source = parts.source
    if not in_buckets(source):
        return None
    if parts.reader_processes and not is_read_here(source):
        return LookAhead(source, parts.batching, None)
    order = parts.order()  # Its own, since an order keeps one block at a time.

    def records_of(span: Span) -> Numbers:
        _, records = order.of(span)
        return records[rows[len(records)]]

    return LookAhead(source, parts.batching, records_of)
