"""Where a run's time went. Pure functions of the times that its attempts wrote down."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

Period = tuple[float, float]  # its start and its end

# The parts of the wall time, with their names for people.
PARTS = {
    "useful": "useful",
    "startup": "start-up",
    "saves": "saves",
    "repeated": "repeated steps",
    "downtime": "downtime",
}


@dataclass(frozen=True)
class Times:
    """An attempt's moments, by the clock of the machine that it ran on."""

    launched: float
    first_step: float | None
    last_kept_step: float | None  # set if what came later was superseded
    last_seen: float
    saving: Sequence[Period]  # when training waited for a save


@dataclass(frozen=True)
class Goodput:
    """Seconds, of which the five parts add up to `wall`."""

    wall: float
    useful: float
    startup: float
    saves: float
    repeated: float
    downtime: float
    fraction: float | None  # useful / wall


@dataclass(frozen=True)
class Span:
    """Seconds since the first launch. `attempt` is an index; downtime belongs to the next one."""

    attempt: int
    part: str
    start: float
    end: float


def timeline(attempts: Sequence[Times]) -> list[Span]:
    """The attempts' spans, laid end to end. Clock skew cannot cause an overlap or a gap."""
    spans: list[Span] = []
    now, last_seen = 0.0, None
    for index, times in enumerate(attempts):
        gap = 0.0 if last_seen is None else times.launched - last_seen
        for part, seconds in [("downtime", gap), *_pieces(times)]:
            if seconds > 0:
                spans.append(Span(index, part, now, now + seconds))
                now += seconds
        last_seen = times.last_seen
    return spans


def add_up(spans: Iterable[Span]) -> Goodput:
    parts = dict.fromkeys(PARTS, 0.0)
    for span in spans:
        parts[span.part] += span.end - span.start
    wall = sum(parts.values())
    return Goodput(wall, fraction=parts["useful"] / wall if wall else None, **parts)


def _pieces(times: Times) -> Iterator[tuple[str, float]]:
    end = times.last_seen
    moments = [times.launched, times.first_step, times.last_kept_step, end]
    # A clock that was set back counts as one that stood still.
    marks = list(itertools.accumulate((end if at is None else at for at in moments), max))
    saving = sorted(times.saving)
    for part, (now, until) in zip(
        ("startup", "useful", "repeated"), itertools.pairwise(marks), strict=True
    ):
        for paused, resumed in saving:
            paused, resumed = max(paused, now), min(resumed, until)
            if paused < resumed:
                yield part, paused - now
                yield "saves", resumed - paused
                now = resumed
        yield part, until - now
