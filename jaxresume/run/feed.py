"""Batches on their way to the devices, each with its digest."""

import collections
import hashlib
import math
import threading
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxresume.data.cursor import Cursor, Span
from jaxresume.data.digest import row_digests
from jaxresume.data.sources import narrowed, require_within
from jaxresume.data.stream import Pipeline, Read
from jaxresume.errors import Refused


@dataclass(frozen=True)
class Fed:
    batch: dict[str, jax.Array]
    span: Span
    digest: int
    records: str  # a digest of the record numbers, which no transform can change


class Feed:
    """Reading, hashing and the copy to the devices all happen on Grain's prefetch thread."""

    def __init__(self, pipeline: Pipeline, sharding: NamedSharding, cursor: Cursor) -> None:
        self._sharding, self._size = sharding, pipeline.batching.batch_size
        _require_divisible(self._size, sharding)
        self._rows = np.arange(self._size)
        self._coming: collections.deque[int] = collections.deque()
        self._arrived = threading.Condition()
        self._held: Fed | None = None
        self._iterator = pipeline.iterator(self._rows, self._prepare, max(1, pipeline.prefetch))
        self._iterator.set_state(cursor.to_state())

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Fed:
        fed: Fed = self._held or next(self._iterator)
        self._held = None
        with self._arrived:
            self._coming.popleft()
        return fed

    def peek(self) -> Fed | None:
        self._held = self._held or next(self._iterator, None)
        return self._held

    def next_digest(self, patience: float) -> int | None:
        """The digest of the batch to come, unless it takes longer than `patience` seconds."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._coming, patience)
            return self._coming[0] if self._coming else None

    def close(self) -> None:
        self._iterator.close()

    def _prepare(self, read: Read) -> Fed:
        batch = {key: self._place(key, column) for key, column in read.batch.items()}
        digest = int(row_digests(read.batch, self._rows).sum())
        with self._arrived:
            self._coming.append(digest)
            self._arrived.notify()
        records = hashlib.sha256(read.records.astype("<i8").data).hexdigest()[:8]
        return Fed(batch, read.span, digest, records)

    def _place(self, key: str, column: Any) -> jax.Array:
        if column.dtype != bool and not jnp.issubdtype(column.dtype, jnp.number):
            raise Refused(
                f"{key} in the records has the type {column.dtype}, and a device takes only "
                "numbers. Encode it, or leave it out, in a transform."
            )
        if limit := narrowed(column.dtype):
            require_within(column, limit[0], f"{key} in this batch", limit[1])
        sharding = self._sharding
        if len(sharding.spec) > column.ndim:
            sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: column.ndim]))
        placed: jax.Array = jax.device_put(column, sharding)
        return placed


def _require_divisible(batch_size: int, sharding: NamedSharding) -> None:
    axes = (sharding.spec[0] if len(sharding.spec) else None) or ()
    parts = math.prod(sharding.mesh.shape[axis] for axis in ([axes] if type(axes) is str else axes))
    if batch_size % parts:
        below = batch_size - batch_size % parts
        raise Refused(
            f"batch_size {batch_size} does not divide among {parts} devices. Use a multiple of "
            f"{parts}, such as {below or parts}."
        )
