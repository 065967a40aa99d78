"""Batches on their way to the devices, each with its digest."""

import collections
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxresume.data.cursor import Batching, Cursor, Span
from jaxresume.data.host_rows import take
from jaxresume.data.order import digest_of_records
from jaxresume.data.pytrees import MASK, mask_of
from jaxresume.data.stream import StreamParts
from jaxresume.data.stream_iterator import Read
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run import placing
from jaxresume.run.placing import Batch as Batch

_CLOSING_SECONDS = 2
_ALL_ROWS = object()  # stands for the mask of a full batch until it is handed out


@dataclass(frozen=True)
class DeviceBatch:
    batch: Batch
    span: Span
    digest: int  # of the rows for which this host is the first holder
    share: int | jax.Array  # the same, as `Agreement.vote` takes it
    records: str


class DeviceLoader:
    """Reading, hashing and the copy to the devices all happen on Grain's prefetch thread."""

    def __init__(
        self,
        parts: StreamParts,
        sharding: NamedSharding,
        cursor: Cursor,
        share: Callable[[int], int | jax.Array] = int,
    ) -> None:
        self.sharding, self._share = sharding, share
        _require_divisible(parts.batching, sharding)
        self._held_rows = {x: placing.held_rows(x, sharding) for x in parts.batching.batch_sizes}
        rows = {size: held.numbers for size, held in self._held_rows.items()}
        self._coming: collections.deque[int] = collections.deque()
        self._arrived = threading.Condition()
        self._held: DeviceBatch | None = None
        self._full: jax.Array | None = None
        self._iterator = parts.iterator(rows, self._prepare, max(1, parts.prefetch))
        self._iterator.set_state(cursor.to_state())

    def __iter__(self) -> "DeviceLoader":
        return self

    def __next__(self) -> DeviceBatch:
        loaded, self._held = self.peek(), None
        with self._arrived:
            self._coming.popleft()
        return loaded

    def peek(self) -> DeviceBatch:
        loaded: DeviceBatch = self._held or next(self._iterator)
        if mask_of(loaded.batch) is _ALL_ROWS:
            # Full batches of one size share one mask, for as long as no step has donated it.
            size = loaded.span.examples
            if self._full is None or self._full.is_deleted() or self._full.size != size:
                ones = np.ones(len(self._held_rows[size].numbers), bool)
                self._full = placing.place_leaf(MASK, ones, size, self.sharding)
            loaded.batch[MASK] = self._full
        self._held = loaded
        return loaded

    def next_digest(self, timeout: float) -> int | None:
        """The digest of the batch to come, unless it takes longer than `timeout` seconds."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._coming, timeout)
            return self._coming[0] if self._coming else None

    def close(self) -> None:
        """Close the iterator, but wait for that only briefly."""
        # Grain waits for the read in progress, which nobody needs now, and which may hang.
        closing = threading.Thread(target=self._iterator.close, daemon=True)
        closing.start()
        closing.join(_CLOSING_SECONDS)

    def _prepare(self, read: Read) -> DeviceBatch:
        batch, size, held = read.batch, read.size, self._held_rows[read.size]
        if read.span.examples < size and mask_of(batch) is None:
            size, held = read.span.examples, placing.held_rows(read.span.examples, self.sharding)
            batch = take(batch, held.numbers)
            _tell_if_undivided(size, placing.count_parts(self.sharding))
        if mask_of(batch) is not None and read.span.examples == size:
            columns = {key: value for key, value in batch.items() if key != MASK}
            placed = {**placing.place_rows(columns, size, self.sharding), MASK: _ALL_ROWS}
        else:
            placed = placing.place_rows(batch, size, self.sharding)
        digest = held.digest(batch)
        with self._arrived:
            self._coming.append(digest)
            self._arrived.notify()
        return DeviceBatch(
            placed, read.span, digest, self._share(digest), digest_of_records(read.records)
        )


@functools.cache
def _tell_if_undivided(rows: int, parts: int) -> None:
    if rows % parts:
        log.info(
            f"a last batch of {rows} rows does not divide among {parts} devices, so each gets all "
            "of it; only a batch that is a dict is padded"
        )


def _require_divisible(batching: Batching, sharding: NamedSharding) -> None:
    parts = placing.count_parts(sharding)
    for size in batching.batch_sizes:
        if size % parts:
            raise Refused(
                f"{batching.name_of(size)} does not divide among {parts} devices. Use a multiple "
                f"of {parts}, such as {size - size % parts or parts}."
            )
