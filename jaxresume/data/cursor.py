"""Where a run is in its data, and how one batch moves it on. Pure arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from jaxresume.errors import Refused, suggest, whole_number

Tail = Literal["pad", "drop", "carry"]
_FORMAT = 1


@dataclass(frozen=True)
class Cursor:
    """The next unread example. It is counted in examples, so it fits any batch size or host."""

    epoch: int = 0
    offset: int = 0
    examples: int = 0  # consumed so far, padding left out

    def to_state(self) -> dict[str, Any]:
        return {"format": _FORMAT, **vars(self)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Cursor":
        if state.get("format") != _FORMAT:
            raise Refused(
                f"This iterator state has format {state.get('format')!r}, and this jaxresume "
                f"reads format {_FORMAT}. Pass what get_state() returned, or upgrade jaxresume."
            )
        fields = ("epoch", "offset", "examples")
        return cls(*(whole_number(f"The cursor's {key}", state.get(key), 0) for key in fields))


@dataclass(frozen=True)
class Span:
    """The stretch of the order that one batch consumes."""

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
    """How `size` records are cut into batches."""

    size: int
    batch_size: int
    tail: Tail
    epochs: int | None

    def __post_init__(self) -> None:
        if self.tail not in get_args(Tail):
            raise Refused(f"Unknown tail {self.tail!r}. {suggest(str(self.tail), get_args(Tail))}")
        if self.tail == "drop" and self.size < self.batch_size:
            raise Refused(
                f"batch_size is {self.batch_size}, but there are only {self.size} records, and "
                "tail 'drop' would leave them all out. Use a smaller batch, or tail 'pad'."
            )

    def span(self, cursor: Cursor) -> Span | None:
        """The batch at `cursor`, or None past the last epoch."""
        start = self._past_dropped_tail(cursor)
        if self.epochs is not None and start.epoch >= self.epochs:
            return None
        taken = self.batch_size
        if self.tail == "pad":
            taken = min(taken, self.size - start.offset)
        epochs, offset = divmod(start.offset + taken, self.size)
        end = Cursor(start.epoch + epochs, offset, start.examples + taken)
        return Span(start, self._past_dropped_tail(end))

    def steps_left(self, cursor: Cursor) -> int | None:
        """How many batches follow `cursor`, or None if there is no last epoch."""
        if self.epochs is None:
            return None
        if cursor.epoch >= self.epochs:
            return 0
        rest, later = self.size - cursor.offset, self.epochs - cursor.epoch - 1
        if self.tail == "carry":
            return self._batches_in(rest + later * self.size)
        return self._batches_in(rest) + later * self._batches_in(self.size)

    def _batches_in(self, examples: int) -> int:
        whole, short = divmod(examples, self.batch_size)
        return whole + (short > 0 and self.tail != "drop")

    def _past_dropped_tail(self, cursor: Cursor) -> Cursor:
        if self.tail == "drop" and self.size - cursor.offset < self.batch_size:
            return Cursor(cursor.epoch + 1, 0, cursor.examples)
        return cursor
