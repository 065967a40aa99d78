"""Batches on their way to the devices, each with its digest."""

import collections
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxresume.data.cursor import Cursor, Span
from jaxresume.data.digest import row_digests
from jaxresume.data.order import Numbers, digest_of_records
from jaxresume.data.sources import narrowed, require_within
from jaxresume.data.stream import MASK, Pipeline, Read
from jaxresume.errors import Refused

Batch = dict[str, jax.Array]

_CLOSING_SECONDS = 2


@dataclass(frozen=True)
class DeviceBatch:
    batch: Batch
    span: Span
    digest: int  # of the rows that this host answers for
    share: int | jax.Array  # the same, as `Agreement.vote` takes it
    records: str


class DeviceLoader:
    """Reading, hashing and the copy to the devices all happen on Grain's prefetch thread."""

    def __init__(
        self,
        pipeline: Pipeline,
        sharding: NamedSharding,
        cursor: Cursor,
        share: Callable[[int], int | jax.Array] = int,
    ) -> None:
        self.sharding, self._size, self._share = sharding, pipeline.batching.batch_size, share
        _require_divisible(self._size, sharding)
        self._rows, self._answered_for = _rows_of_this_host(self._size, sharding)
        self._coming: collections.deque[int] = collections.deque()
        self._arrived = threading.Condition()
        self._held: DeviceBatch | None = None
        self._full: jax.Array | None = None
        self._iterator = pipeline.iterator(self._rows, self._prepare, max(1, pipeline.prefetch))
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
        if MASK not in loaded.batch:
            # All full batches share one mask, for as long as no step has donated it.
            if self._full is None or self._full.is_deleted():
                self._full = self._place(MASK, np.ones(len(self._rows), bool))
            loaded.batch[MASK] = self._full
        self._held = loaded
        return loaded

    def next_digest(self, timeout: float) -> int | None:
        """The digest of the batch to come, unless it takes longer than `timeout` seconds."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._coming, timeout)
            return self._coming[0] if self._coming else None

    def close(self) -> None:
        """Grain waits for the read in progress, which nobody needs now, and which may hang."""
        closing = threading.Thread(target=self._iterator.close, daemon=True)
        closing.start()
        closing.join(_CLOSING_SECONDS)

    def _prepare(self, read: Read) -> DeviceBatch:
        shared = MASK if read.span.examples == self._size else None
        batch = {key: self._place(key, x) for key, x in read.batch.items() if key != shared}
        digest = int(row_digests(read.batch, self._rows)[self._answered_for].sum())
        with self._arrived:
            self._coming.append(digest)
            self._arrived.notify()
        return DeviceBatch(
            batch, read.span, digest, self._share(digest), digest_of_records(read.records)
        )

    def _place(self, key: str, column: Any) -> jax.Array:
        if column.dtype.kind not in "biuf" and not jnp.issubdtype(column.dtype, jnp.number):
            raise Refused(
                f"{key} in the records has the type {column.dtype}, and a device takes only "
                "numbers. Encode it, or leave it out, in a transform."
            )
        if limit := narrowed(column.dtype):
            require_within(column, limit[0], f"{key} in this batch", limit[1])
        sharding, shape = _for_rank(self.sharding, column.ndim), (self._size, *column.shape[1:])
        if sharding.is_fully_addressable:
            # `device_put` does the same, and takes three times as long over a small batch.
            return jax.make_array_from_callback(shape, sharding, column.__getitem__)

        def shard(index: Any) -> Any:
            first, stop, _ = index[0].indices(self._size)
            at = int(np.searchsorted(self._rows, first))
            return column[(slice(at, at + stop - first), *index[1:])]

        return jax.make_array_from_callback(shape, sharding, shard)


def _for_rank(sharding: NamedSharding, rank: int) -> NamedSharding:
    if len(sharding.spec) <= rank:
        return sharding
    return sharding.update(spec=PartitionSpec(*sharding.spec[:rank]))


def _rows_of_this_host(size: int, sharding: NamedSharding) -> tuple[Numbers, Any]:
    """The rows that its devices hold; and which of those no host before it holds as well."""
    held, first_holder = np.zeros(size, bool), np.full(size, jax.process_count())
    indices: dict[Any, Any] = dict(_for_rank(sharding, 1).devices_indices_map((size,)))
    for device, index in indices.items():
        held[index] |= device.process_index == jax.process_index()
        first_holder[index] = np.minimum(first_holder[index], device.process_index)
    if not held.any():
        raise Refused("This host has no device in the batch's mesh. Build it from jax.devices().")
    return np.flatnonzero(held), first_holder[held] == jax.process_index()


def _require_divisible(batch_size: int, sharding: NamedSharding) -> None:
    axes = (sharding.spec[0] if len(sharding.spec) else None) or ()
    parts = math.prod(sharding.mesh.shape[axis] for axis in ([axes] if type(axes) is str else axes))
    if batch_size % parts:
        below = batch_size - batch_size % parts
        raise Refused(
            f"batch_size {batch_size} does not divide among {parts} devices. Use a multiple of "
            f"{parts}, such as {below or parts}."
        )
