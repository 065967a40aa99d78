"""A batch size that changes at given steps."""

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral

from jaxresume.errors import Refused

_EXAMPLE = "{1: 64, 1001: 128}"


@dataclass(frozen=True)
class Ramp:
    """`sizes[i]` applies from step `steps[i]` on. Neighbouring sizes differ."""

    steps: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, table: Mapping[int, int]) -> "Ramp | None":
        """Build a ramp from the result of `sizes_by_step`. None if the size never changes."""
        changes = [next(same) for _, same in itertools.groupby(table.items(), lambda x: x[1])]
        return cls(*zip(*changes, strict=True)) if len(changes) > 1 else None

    def to_json(self) -> dict[str, int]:
        return dict(zip(map(str, self.steps), self.sizes, strict=True))

    def size_at(self, step: int) -> int:
        return self.sizes[bisect.bisect(self.steps, step) - 1]

    def change_after(self, step: int) -> int | None:
        """The first later step that has another size."""
        index = bisect.bisect(self.steps, step)
        return self.steps[index] if index < len(self.steps) else None

    def largest_in(self, first: int, last: int) -> int:
        """The largest size from step `first` to step `last` inclusive. 0 for an empty range."""
        steps = (step for step in (first, *self.steps) if first <= step <= last)
        return max(map(self.size_at, steps), default=0)

    def agrees_with(self, other: "Ramp", through: int) -> bool:
        """Whether both ramps give the same size to each step up to and including `through`."""
        steps = (step for step in (*self.steps, *other.steps) if step <= through)
        return all(self.size_at(step) == other.size_at(step) for step in steps)

    def rows_through(self, step: int) -> int:
        """The total rows in the batches of steps 1 to `step`, padding included."""
        ends = (*self.steps[1:], step + 1)
        stretches = zip(self.steps, ends, self.sizes, strict=True)
        return sum(max(0, min(end, step + 1) - first) * size for first, end, size in stretches)


def checked(given: object, batch_size: int) -> Ramp | None:
    """Validate the `batch_ramp` argument of a `Stream`, and build its `Ramp`."""
    if given is None:
        return None
    try:
        table = sizes_by_step(given)
    except ValueError as error:
        raise Refused(f"batch_ramp {error}, not {given!r}.") from None
    if problem := other_end(table, batch_size, prefix=""):
        raise Refused(f"{problem}.")
    return Ramp.of(table)


def sizes_by_step(given: object) -> dict[int, int]:
    """Validate a ramp, and sort it by step. The steps may be strings, as they are in JSON.

    Raises:
        ValueError: Its text says what a ramp must be.
    """
    if not isinstance(given, Mapping):
        raise ValueError(f"must give the batch size from each step on, as in {_EXAMPLE}")
    table = {_step(key): size for key, size in given.items()}
    if len(table) < len(given):
        raise ValueError("must name each step only once")
    if not all(map(_is_count, table.values())):
        raise ValueError("must have whole numbers of 1 or more as its batch sizes")
    if table and 1 not in table:
        raise ValueError(f"must also give the batch size from step 1, as in {_EXAMPLE}")
    return {step: int(table[step]) for step in sorted(table)}


def other_end(table: Mapping[int, int], batch_size: int, prefix: str) -> str | None:
    """An error message if the ramp does not end at `batch_size`. `prefix` goes before each key."""
    if not table or (last := table[max(table)]) == batch_size:
        return None
    return (
        f"{prefix}batch_size is {batch_size}, but it must be the last size of {prefix}batch_ramp, "
        f"which is {last} from step {max(table)}. Set it to {last}, or add a later step with the "
        f"size {batch_size} to the ramp"
    )


def _step(key: object) -> int:
    if isinstance(key, str) and ":" in key:
        raise ValueError(f"must have a space after each colon, as in {_EXAMPLE}")
    step = int(key) if isinstance(key, str) and key.isdecimal() else key
    if not (isinstance(step, Integral) and _is_count(step)):
        raise ValueError("must have steps as its keys, which count from 1")
    return int(step)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) < 2**31
