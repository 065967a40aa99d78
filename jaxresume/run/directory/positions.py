"""Where in the data each step of a run was, from the run's own files alone."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxresume.data import blending
from jaxresume.data.cursor import Batching, Cursor, Span
from jaxresume.data.order import Order
from jaxresume.data.sampler import IndexSampler
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.recoveries import LeftOut
from jaxresume.run.directory.rows import Row
from jaxresume.run.resume.drift import BATCH_SIZE, ramp_of
from jaxresume.storage.documents import Document


class PastRecord(NamedTuple):
    source: str | None  # in a mixture
    record: int  # in its source
    epoch: int


@dataclass(frozen=True)
class Arrangement:
    """How a stream orders its records and cuts them into batches. See `Conditions`."""

    stream: Document
    data: Document

    @property
    def sizes(self) -> dict[str, int]:
        """The number of records in each source of a mixture. Empty for a single source."""
        return {name: source["records"] for name, source in self.data.get("sources", {}).items()}

    @property
    def batching(self) -> Batching:
        size = blending.ENDLESS if self.sizes else self.data["records"]
        tail, ramp = self.stream["data.tail"], ramp_of(self.stream)
        return Batching(size, self.stream[BATCH_SIZE], tail, epochs=None, ramp=ramp)

    @property
    def order(self) -> Order | blending.BlendedOrder:
        seed, shuffle = self.stream["seed"], self.stream["data.shuffle"]
        if self.sizes:
            return blending.BlendedOrder(self.sizes, seed, shuffle, self.batching)
        return Order(IndexSampler(self.batching.size, seed, shuffle), self.batching)

    def records_of(self, spans: Iterable[Span]) -> Iterator[PastRecord]:
        """The records of these batches, in order and without padding."""
        order, firsts = self.order, blending.first_numbers(self.sizes)
        for span in spans:
            epochs, numbers = (each[: span.examples].tolist() for each in order.of(span))
            for epoch, number in zip(epochs, numbers, strict=True):
                source, own = blending.locate(firsts, number) if firsts else (None, number)
                yield PastRecord(source, own, epoch)


@dataclass(frozen=True)
class PastStep(Arrangement):
    row: Row
    attempt: Attempt

    @property
    def start(self) -> Cursor:
        first = Cursor.from_state(self.attempt.cursor) if self.attempt.cursor else Cursor()
        position = (self.row.epoch, self.row.offset)
        ahead = tuple(gap for gap in first.gaps if gap[0] > position)
        start = replace(first.moved_to(position), gaps=ahead)
        return self.batching.after_step(start, self.row.step - 1)


def find(directory: RunDirectory, step: int) -> PastStep | None:
    """None if the surviving history has no such step."""
    row = History(directory).row(step)
    attempt = next((a for a in directory.lineage(directory.latest()) if a.step < step), None)
    if not (row and attempt and attempt.conditions.stream):
        return None
    return PastStep(attempt.conditions.stream, attempt.conditions.data, row, attempt)


def records_in(gap: LeftOut) -> list[PastRecord]:
    """The records that a recovery left out, in their order."""
    arrangement = Arrangement(gap.stream, gap.data)
    spans = arrangement.batching.spans(Cursor.from_state(gap.cursor))
    return list(arrangement.records_of(itertools.islice(spans, gap.batches)))


def name(records: Sequence[PastRecord], most: int) -> str:
    """The first `most` records, as text for a message."""
    names = (f"{x.source} {x.record}" if x.source else str(x.record) for x in records[:most])
    more = len(records) - most
    rest = f" and {more} more, which `jaxresume status --json` lists" if more > 0 else ""
    return f"the records {', '.join(names)}{rest}"


def last_step(directory: RunDirectory) -> int:
    latest = directory.latest()
    since = directory.last_saved(latest.number) if latest else 0
    return max((row.step for row in History(directory).rows(since)), default=since)
