"""The interface between a run and its data. `stream.py` and `pipeline.py` implement it."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import jax
from jax.sharding import NamedSharding

from jaxresume.data.changes.objects import Group
from jaxresume.data.cursor import Cursor
from jaxresume.data.fingerprint import Watched
from jaxresume.run.loader import Batch, DeviceBatch
from jaxresume.storage.documents import Document

# Turns this host's part of a batch's digest into what `Agreement.vote` takes.
Share = Callable[[int], int | jax.Array]
# Gives the fingerprint of the data of a run that has saved.
RecordedData = Callable[[], Document | None]

# How long a save waits for the next batch, to record its digest.
NEXT_BATCH_SECONDS = 5
# While a batch is late, the loop checks this often whether it should stop.
POLL_SECONDS = 0.5


class Ahead(enum.IntEnum):
    """What comes after the batches taken so far. If hosts disagree, the greatest value wins."""

    BATCH = 0
    NOT_YET = 1
    FAILURE = 2  # `next` raises it.
    END = 3


@dataclass(frozen=True)
class Description:
    """What a resume compares. See `Conditions`."""

    stream: Document
    data: Document
    computes_records: bool  # Code such as a transform runs between the stored bytes and the batch.
    epochs: int | None = None
    objects: Mapping[str, Group] = field(default_factory=dict)


@dataclass(frozen=True)
class Place:
    """Where in the data an attempt starts."""

    step: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    stored: Document = field(default_factory=dict)  # what `Loader.position` gave for that step
    next_batch_is_known: bool = True  # whether its checkpoint noted the digest of the batch to come


class Loader(Protocol):
    """Batches on the devices. All hosts make the same calls, and get the same answers."""

    sharding: NamedSharding
    may_end: bool  # The data may end at a step that is not known in advance.

    def look_ahead(self) -> Ahead:
        """What comes next, after a short wait at most. After `BATCH`, `next` may still block."""

    def __next__(self) -> DeviceBatch: ...

    def first_digest(self) -> str:
        """The digest of the first batch, or `NO_MORE_BATCHES`. It waits, and raises a failure."""

    def first_batch(self) -> Batch:
        """The first batch, without consuming it. Call it after `first_digest`."""

    def coming_digest(self) -> str | None:
        """The digest of the next batch, or `NO_MORE_BATCHES`. None if it is late or has failed."""

    def identity(self, earlier: str) -> str:
        """A digest of this data, and of the data that `earlier` stands for."""

    def position(self, cursor: Cursor) -> Document:
        """What a checkpoint stores. `cursor` is the end of the last batch that was taken."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class PassedOver:
    loader: Loader  # It may be a new one. Then the old one is closed.
    cursor: Cursor
    batches: int  # fewer than were asked for if the data has ended


class Dataset(Protocol):
    @property
    def source(self) -> object:
        """The opened source of records, or None."""

    def describe(self, watched: Watched, recorded_data: RecordedData) -> Description:
        """What a resume compares. Call it first: it also picks the reading that the run used."""

    def adopt(self, cursor: Cursor, step: int) -> Cursor:
        """Adapt the cursor that was saved with `step` to this dataset."""

    def steps_left(self, cursor: Cursor) -> int | None:
        """None if the data has no end, or if only reading it will tell."""

    def for_training(self, sharding: NamedSharding, place: Place, share: Share) -> Loader: ...

    def pass_over(
        self, loader: Loader, place: Place, share: Share, batches: int, watched: Watched
    ) -> PassedOver:
        """Leave out the first batches of `loader`, which is the one for `place`."""

    def one_pass(self, sharding: NamedSharding) -> Loader: ...
