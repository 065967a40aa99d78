"""A `Stream` as a run's data. Its position is one cursor, and its length is known."""

from concurrent import futures
from dataclasses import replace

from jax.sharding import NamedSharding

from jaxresume import background, hosts
from jaxresume.data import fingerprint
from jaxresume.data.changes import objects
from jaxresume.data.cursor import Cursor
from jaxresume.data.digest import as_text
from jaxresume.data.formats import warn_of_unknown_format
from jaxresume.data.records import is_stored_by_column
from jaxresume.data.stream import Stream, StreamParts
from jaxresume.run.datasets.protocol import (
    NEXT_BATCH_SECONDS,
    POLL_SECONDS,
    Ahead,
    Description,
    Loader,
    PassedOver,
    Place,
    RecordedData,
    Share,
)
from jaxresume.run.loader import Batch, DeviceBatch, DeviceLoader
from jaxresume.run.resume import drift
from jaxresume.storage.documents import Document


class StreamLoader(DeviceLoader):
    may_end = False

    def __init__(
        self, parts: StreamParts, sharding: NamedSharding, cursor: Cursor, share: Share = int
    ) -> None:
        super().__init__(parts, sharding, cursor, share)
        self._source = parts.source
        # Many hosts would need an exchange at each step to agree that a batch is late.
        self._tells_of_delay = hosts.count() == 1 and parts.batching.epochs is None
        self._late: futures.Future[object] | None = None

    def look_ahead(self) -> Ahead:
        if self._late is None:
            if not self._tells_of_delay or self.next_digest(POLL_SECONDS) is not None:
                return Ahead.BATCH
            self._late = background.start("late-batch", super().peek)  # Only this sees a failure.
        if not futures.wait([self._late], POLL_SECONDS).done:
            return Ahead.NOT_YET
        return Ahead.FAILURE if self._late.exception() else Ahead.BATCH

    def peek(self) -> DeviceBatch:
        late, self._late = self._late, None
        if late:
            late.result()
        return super().peek()

    def first_digest(self) -> str:
        own = hosts.together("read the first batch", lambda: self.peek().digest)
        return as_text(sum(hosts.gather("the first batch", own)))

    def first_batch(self) -> Batch:
        return self.peek().batch

    def coming_digest(self) -> str | None:
        parts = hosts.gather("the next batch", self.next_digest(NEXT_BATCH_SECONDS))
        return None if None in parts else as_text(sum(filter(None, parts)))

    def identity(self, earlier: str) -> str:
        return fingerprint.digest(self._source, earlier)

    def position(self, cursor: Cursor) -> Document:
        return cursor.to_state()


class StreamDataset:
    def __init__(self, stream: Stream, train: object = None) -> None:
        self.parts = StreamParts(stream).as_held_out(train)

    @property
    def source(self) -> object:
        return self.parts.source

    def describe(self, watched: fingerprint.Watched, recorded_data: RecordedData) -> Description:
        parts = self.parts = self.parts.as_recorded(recorded_data)
        stream: Document = {
            "seed": parts.sampler.seed,
            "data.shuffle": parts.sampler.shuffle,
            "data.tail": parts.batching.tail,
            drift.BATCH_SIZE: parts.batching.batch_size,
        }
        if parts.batching.ramp:
            stream[drift.BATCH_RAMP] = parts.batching.ramp.to_json()
        if parts.mixture:
            stream |= {drift.weight_key(name): x for name, x in parts.mixture.weights.items()}
        return Description(
            stream,
            fingerprint.fingerprint(parts.source, watched),
            computes_records=bool(parts.transform or parts.collate)
            or not is_stored_by_column(parts.source),
            epochs=parts.batching.epochs,
            objects=objects.groups(parts.source),
        )

    def adopt(self, cursor: Cursor, step: int) -> Cursor:
        return self.parts.adopt(self.parts.batching.after_step(cursor, step))

    def steps_left(self, cursor: Cursor) -> int | None:
        return self.parts.batching.steps_left(cursor)

    def for_training(self, sharding: NamedSharding, place: Place, share: Share) -> StreamLoader:
        # Even the last checkpoint notes the batch that comes next, in case the run is extended.
        return StreamLoader(self.parts.without_end(), sharding, place.cursor, share)

    def pass_over(
        self, loader: Loader, place: Place, share: Share, batches: int, watched: fingerprint.Watched
    ) -> PassedOver:
        loader.close()
        # The gap may reach beyond the last epoch, in case the run is extended later.
        cursor = self.parts.batching.passing_over(place.cursor, batches)
        left = self.steps_left(place.cursor)
        return PassedOver(
            self.for_training(loader.sharding, replace(place, cursor=cursor), share),
            cursor,
            batches if left is None else min(batches, left),
        )

    def one_pass(self, sharding: NamedSharding) -> StreamLoader:
        warn_of_unknown_format(self.parts.source)
        return StreamLoader(self.parts, sharding, Cursor())
