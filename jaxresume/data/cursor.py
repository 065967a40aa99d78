"""Where a run is in its data, and how one batch moves it on. Pure arithmetic."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

from jaxresume.data.ramp import Ramp
from jaxresume.errors import Refused, suggest, whole_number
from jaxresume.storage.documents import Document

Tail = Literal["pad", "drop", "carry"]
_FORMAT = 1
_COUNTS = ("epoch", "offset", "examples")

Position = tuple[int, int]  # epoch and offset
Gap = tuple[Position, Position]  # the first example to pass over, and the first to read again


@dataclass(frozen=True)
class Blend:
    """A mixture's quotas from offset `since` on, and the records drawn from each source before."""

    since: int
    quotas: dict[str, int]
    drawn: dict[str, int]


@dataclass(frozen=True)
class Cursor:
    """The next unread example. It is counted in examples, so it fits any batch size or host."""

    epoch: int = 0
    offset: int = 0
    examples: int = 0  # consumed so far, padding left out
    gaps: tuple[Gap, ...] = ()  # those still ahead, in order
    blend: Blend | None = None
    step: int | None = None  # the batches consumed so far; only a ramp needs and counts them

    @property
    def position(self) -> Position:
        return self.epoch, self.offset

    def moved_to(self, position: Position) -> "Cursor":
        return replace(self, epoch=position[0], offset=position[1])

    def past_gap(self) -> "Cursor":
        return replace(self.moved_to(max(self.position, self.gaps[0][1])), gaps=self.gaps[1:])

    def to_state(self) -> Document:
        state: Document = {"format": _FORMAT, **{key: getattr(self, key) for key in _COUNTS}}
        if self.gaps:
            state["gaps"] = [[list(start), list(end)] for start, end in self.gaps]
        if self.blend:
            state["blend"] = asdict(self.blend)
        if self.step is not None:
            state["step"] = self.step
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Cursor":
        if state.get("format") != _FORMAT:
            raise Refused(
                f"This iterator state has format {state.get('format')!r}, and this jaxresume "
                f"reads format {_FORMAT}. Pass what get_state() returned, or upgrade jaxresume."
            )
        epoch, offset, examples = (
            whole_number(f"The cursor's {key}", state.get(key), 0) for key in _COUNTS
        )
        gaps = tuple((tuple(start), tuple(end)) for start, end in state.get("gaps", ()))
        blend = Blend(**state["blend"]) if "blend" in state else None
        step = whole_number("The cursor's step", state["step"], 0) if "step" in state else None
        return cls(epoch, offset, examples, gaps, blend, step)


@dataclass(frozen=True)
class Span:
    """The range of examples that one batch consumes."""

    start: Cursor
    end: Cursor

    @property
    def examples(self) -> int:
        return self.end.examples - self.start.examples

    @property
    def ends_epoch(self) -> bool:
        return self.end.epoch > self.start.epoch


@dataclass(frozen=True)
class Batching:
    """How `size` records are cut into batches. With a ramp, `batch_size` is its last size."""

    size: int
    batch_size: int
    tail: Tail
    epochs: int | None
    ramp: Ramp | None = None

    def __post_init__(self) -> None:
        if self.tail not in get_args(Tail):
            raise Refused(f"Unknown tail {self.tail!r}. {suggest(str(self.tail), get_args(Tail))}")
        if self.tail == "drop" and self.size < (largest := max(self.batch_sizes)):
            what = "batch_ramp reaches" if self.ramp else "batch_size is"
            raise Refused(
                f"{what} {largest}, but there are only {self.size} records, and "
                "tail 'drop' would leave them all out. Use a smaller batch, or tail 'pad'."
            )

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return self.ramp.sizes if self.ramp else (self.batch_size,)

    def name_of(self, size: int) -> str:
        """Words that name one of `batch_sizes` at the start of a message."""
        return f"batch_size {size}" if size == self.batch_size else f"The size {size} in batch_ramp"

    def batch_size_at(self, cursor: Cursor) -> int:
        """The rows of the batch that begins at `cursor`, padding included."""
        return self.ramp.size_at(_next_step(cursor)) if self.ramp else self.batch_size

    def after_step(self, cursor: Cursor, step: int) -> Cursor:
        """`cursor` with the number of steps done, if there is a ramp that needs it."""
        return replace(cursor, step=step if self.ramp else None)

    def span(self, cursor: Cursor) -> Span | None:
        """The batch at `cursor`, or None past the last epoch."""
        start = self._settled(cursor)
        if self.epochs is not None and start.epoch >= self.epochs:
            return None
        return Span(start, self._settled(self.after_batch(start)))

    def spans(self, cursor: Cursor) -> Iterator[Span]:
        """The batches from `cursor` on."""
        while span := self.span(cursor):
            yield span
            cursor = span.end

    def passing_over(self, cursor: Cursor, batches: int) -> Cursor:
        """The cursor after skipping `batches` batches, even beyond the last epoch.

        They do not count as examples or steps. Each has the size that its step would have had.
        """
        *_, last = itertools.islice(replace(self, epochs=None).spans(cursor), batches)
        end = self.after_batch(last.start)
        return self._settled(replace(end, examples=cursor.examples, step=cursor.step))

    def after_batch(self, start: Cursor) -> Cursor:
        taken = self.batch_size_at(start)
        if self.tail == "pad":
            taken = min(taken, self.size - start.offset)
        epochs, offset = divmod(start.offset + taken, self.size)
        return replace(
            start,
            epoch=start.epoch + epochs,
            offset=offset,
            examples=start.examples + taken,
            step=_next_step(start) if self.ramp else None,
        )

    def steps_left(self, cursor: Cursor) -> int | None:
        """How many batches follow `cursor`, or None if there is no last epoch."""
        if self.epochs is None:
            return None
        if self.ramp is None:
            return self._steps_of_one_size(cursor, self.epochs)
        first = step = _next_step(cursor)
        while True:
            even = replace(self, batch_size=self.ramp.size_at(step), ramp=None)
            left, change = (
                even._steps_of_one_size(cursor, self.epochs),
                self.ramp.change_after(step),
            )
            if change is None or step + left < change:
                return step + left - first
            # Not settled: whether a tail is dropped depends on the size that comes next.
            cursor, step = even.after_batch(even._start_of(cursor, change - step - 1)), change

    def _steps_of_one_size(self, cursor: Cursor, epochs: int) -> int:
        steps = 0
        while True:
            left = self._batches_between(cursor.position, (epochs, 0), part_counts=True)
            gap = cursor.gaps[0][0] if cursor.gaps else None
            before = left if gap is None else self._batches_between(cursor.position, gap)
            if before >= left:
                return steps + left
            steps, cursor = steps + before, cursor.past_gap()

    def _start_of(self, cursor: Cursor, later: int) -> Cursor:
        """The position that is `later` batches after `cursor`, if all batches have one size."""
        while cursor.gaps:
            before = self._batches_between(cursor.position, cursor.gaps[0][0])
            if later < before:
                break
            later, cursor = later - before, cursor.past_gap()
        if self.tail == "carry":
            epochs, offset = divmod(cursor.offset + later * self.batch_size, self.size)
        elif later < (in_this_epoch := self._batches_in(self.size - cursor.offset)):
            epochs, offset = 0, cursor.offset + later * self.batch_size
        else:
            whole, batches = divmod(later - in_this_epoch, self._batches_in(self.size))
            epochs, offset = whole + 1, batches * self.batch_size
        return cursor.moved_to((cursor.epoch + epochs, offset))

    def _batches_between(self, start: Position, end: Position, part_counts: bool = False) -> int:
        if start >= end:
            return 0
        epochs = end[0] - start[0]
        if self.tail == "carry" or epochs == 0:
            whole, part = divmod(epochs * self.size + end[1] - start[1], self.batch_size)
            return whole + (part_counts and part > 0)
        later = (epochs - 1) * self._batches_in(self.size) + end[1] // self.batch_size
        return self._batches_in(self.size - start[1]) + later

    def _batches_in(self, examples: int) -> int:
        whole, short = divmod(examples, self.batch_size)
        return whole + (short > 0 and self.tail != "drop")

    def _settled(self, cursor: Cursor) -> Cursor:
        """Move `cursor` past a dropped tail, and past each gap that the next batch would touch."""
        while True:
            if self.tail == "drop" and self.size - cursor.offset < self.batch_size_at(cursor):
                cursor = cursor.moved_to((cursor.epoch + 1, 0))
            if not cursor.gaps or self.after_batch(cursor).position <= cursor.gaps[0][0]:
                return cursor
            cursor = cursor.past_gap()


def _next_step(cursor: Cursor) -> int:
    assert cursor.step is not None, "Under a ramp, a cursor comes from `Batching.after_step`."
    return cursor.step + 1
