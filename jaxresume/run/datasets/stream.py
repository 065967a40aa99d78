"""A `Stream` as a run's data. Its position is one cursor, and its length is known."""

from jax.sharding import NamedSharding

from jaxresume import hosts
from jaxresume.data import fingerprint
from jaxresume.data.cursor import Cursor
from jaxresume.data.digest import as_text
from jaxresume.data.formats import warn_of_unknown_format
from jaxresume.data.records import is_stored_by_column
from jaxresume.data.stream import Pipeline, Stream
from jaxresume.run.datasets.protocol import NEXT_BATCH_SECONDS, Ahead, Description, Place, Share
from jaxresume.run.loader import DeviceLoader
from jaxresume.run.resume import drift
from jaxresume.storage.documents import Document


class StreamLoader(DeviceLoader):
    def __init__(
        self, parts: Pipeline, sharding: NamedSharding, cursor: Cursor, share: Share = int
    ) -> None:
        super().__init__(parts, sharding, cursor, share)
        self._source = parts.source

    def look_ahead(self) -> Ahead:
        return Ahead.BATCH

    def first_digest(self) -> str:
        own = hosts.together("read the first batch", lambda: self.peek().digest)
        return as_text(sum(hosts.gather("the first batch", own)))

    def coming_digest(self) -> str | None:
        parts = hosts.gather("the next batch", self.next_digest(NEXT_BATCH_SECONDS))
        return None if None in parts else as_text(sum(filter(None, parts)))

    def identity(self, earlier: str) -> str:
        return fingerprint.digest(self._source, earlier)

    def position(self, cursor: Cursor) -> Document:
        return cursor.to_state()


class StreamDataset:
    def __init__(self, stream: Stream) -> None:
        self.parts = Pipeline(stream)

    @property
    def source(self) -> object:
        return self.parts.source

    def describe(self, watched: fingerprint.Watched) -> Description:
        parts = self.parts
        stream: Document = {
            "seed": parts.sampler.seed,
            "data.shuffle": parts.sampler.shuffle,
            "data.tail": parts.batching.tail,
            drift.BATCH_SIZE: parts.batching.batch_size,
        }
        if parts.mixture:
            stream |= {drift.weight_key(name): x for name, x in parts.mixture.weights.items()}
        return Description(
            stream,
            fingerprint.fingerprint(parts.source, watched),
            computes_records=parts.transform is not None or not is_stored_by_column(parts.source),
            epochs=parts.batching.epochs,
        )

    def adopt(self, cursor: Cursor) -> Cursor:
        return self.parts.adopt(cursor)

    def steps_left(self, cursor: Cursor) -> int | None:
        return self.parts.batching.steps_left(cursor)

    def for_training(self, sharding: NamedSharding, place: Place, share: Share) -> StreamLoader:
        # Even the last checkpoint notes the batch that comes next, in case the run is extended.
        return StreamLoader(self.parts.without_end(), sharding, place.cursor, share)

    def one_pass(self, sharding: NamedSharding) -> StreamLoader:
        warn_of_unknown_format(self.parts.source)
        return StreamLoader(self.parts, sharding, Cursor())
