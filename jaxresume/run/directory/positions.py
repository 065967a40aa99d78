"""Where in the data each step of a run was, from the run's own files alone."""

from dataclasses import dataclass, replace

from jaxresume.data import blending
from jaxresume.data.cursor import Batching, Cursor
from jaxresume.data.order import Order
from jaxresume.data.sampler import IndexSampler
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.rows import Row
from jaxresume.run.resume.drift import BATCH_SIZE


@dataclass(frozen=True)
class PastStep:
    row: Row
    attempt: Attempt

    @property
    def sizes(self) -> dict[str, int]:
        """Of a mixture's sources."""
        sources = self.attempt.conditions.data.get("sources", {})
        return {name: source["records"] for name, source in sources.items()}

    @property
    def batching(self) -> Batching:
        stream, data = self.attempt.conditions.stream, self.attempt.conditions.data
        size = blending.ENDLESS if self.sizes else data["records"]
        return Batching(size, stream[BATCH_SIZE], stream["data.tail"], epochs=None)

    @property
    def order(self) -> Order | blending.BlendedOrder:
        seed, shuffle = (self.attempt.conditions.stream[key] for key in ("seed", "data.shuffle"))
        if self.sizes:
            return blending.BlendedOrder(self.sizes, seed, shuffle, self.batching)
        return Order(IndexSampler(self.batching.size, seed, shuffle), self.batching)

    @property
    def start(self) -> Cursor:
        first = Cursor.from_state(self.attempt.cursor) if self.attempt.cursor else Cursor()
        position = (self.row.epoch, self.row.offset)
        ahead = tuple(gap for gap in first.gaps if gap[0] > position)
        return replace(first.moved_to(position), gaps=ahead)


def find(directory: RunDirectory, step: int) -> PastStep | None:
    """None if the surviving history has no such step."""
    row = History(directory).row(step)
    attempt = next((a for a in directory.lineage(directory.latest()) if a.step < step), None)
    return PastStep(row, attempt) if row and attempt and attempt.conditions.stream else None


def last_step(directory: RunDirectory) -> int:
    latest = directory.latest()
    since = directory.last_saved(latest.number) if latest else 0
    return max((row.step for row in History(directory).rows(since)), default=since)
