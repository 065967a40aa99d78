"""What `every: auto` needs from earlier attempts: their lifetimes, save costs and intervals."""

import dataclasses
import math
from collections.abc import Iterator

from jaxresume.messages import log
from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.saving.interval import RECENT_LIVES, Interval, Life, SaveCost, best_interval
from jaxresume.storage import documents


def earlier_lives(directory: RunDirectory, before: int) -> list[Life]:
    """The lifetimes of the latest attempts that made a step, oldest first."""
    lives = []
    for attempt in _latest_first(directory, before):
        if (row := journal.read_last(directory.history(attempt.number))) is None:
            continue
        ending = directory.ending(attempt.number)
        lost_work = ending is None or (
            ending["outcome"] in ("preempted", "failed")
            and ending["step"] > directory.last_saved(attempt.number)
        )
        seconds = _last_seen(directory, attempt, row, ending) - attempt.started
        lives.append(Life(seconds, lost_work))
    return lives[::-1]


def earlier_cost(directory: RunDirectory, before: int) -> SaveCost | None:
    """What a save cost in the latest attempt that measured it."""
    for attempt in _latest_first(directory, before):
        chosen = read_interval(directory, attempt.number)
        if chosen and chosen.save_cost and chosen.save_seconds:
            return SaveCost(chosen.save_cost, chosen.save_seconds)
    return None


def earlier_save_seconds(directory: RunDirectory, before: int) -> float | None:
    """How long the latest save took, with its pause."""
    for attempt in _latest_first(directory, before):
        if save := journal.read_last(directory.saves(attempt.number)):
            return float(save.get("pause", 0) + save.get("seconds", 0))
    return None


def last_seen(directory: RunDirectory) -> float:
    """The time of the last thing that the latest attempt wrote; 0 if there is no attempt."""
    if (attempt := directory.latest()) is None:
        return 0.0
    row = journal.read_last(directory.history(attempt.number))
    return _last_seen(directory, attempt, row, directory.ending(attempt.number))


def write_interval(directory: RunDirectory, number: int, interval: Interval) -> None:
    documents.write(directory.interval(number), dataclasses.asdict(interval))


def read_interval(directory: RunDirectory, number: int) -> Interval | None:
    """What `every: auto` last chose in that attempt."""
    path = directory.interval(number)
    try:
        if (fields := documents.read(path)) is None:
            return None
        found = Interval(
            **{field.name: fields[field.name] for field in dataclasses.fields(Interval)}
        )
        measured = (found.save_cost, found.save_seconds, found.seconds_between_losses)
        times = [found.seconds, *(each for each in measured if each is not None)]
        if isinstance(found.why, str) and all(0 < each < math.inf for each in times):
            return found
    except (documents.Malformed, KeyError, TypeError):
        pass  # This gets the same warning as an impossible value.
    log.warning(f"{path} is damaged. Going on without it.")
    return None


def interval_of(directory: RunDirectory, attempt: Attempt) -> Interval | None:
    """The time between an attempt's timed saves, if it is known to have any."""
    section = attempt.config.get("checkpoint")
    every = section.get("every") if isinstance(section, dict) else None
    if chosen := read_interval(directory, attempt.number):
        return chosen
    if isinstance(every, int | float):
        return Interval(every, "checkpoint.every says so", auto=False)
    if every == "auto":  # It has made no step yet.
        number = attempt.number
        return best_interval(earlier_cost(directory, number), earlier_lives(directory, number))
    return None


def _latest_first(directory: RunDirectory, before: int) -> Iterator[Attempt]:
    """The latest attempts, newest first, without those that a fork has inherited."""
    # An inherited attempt does not record how it really ended.
    fork_step = (directory.forked_from() or {}).get("step", 0)
    numbers = [number for number in directory.numbers() if number < before]
    for number in reversed(numbers[-RECENT_LIVES:]):
        if (attempt := directory.attempt(number)) and attempt.step >= fork_step:
            yield attempt


def _last_seen(directory: RunDirectory, attempt: Attempt, *lines: journal.Line | None) -> float:
    save = journal.read_last(directory.saves(attempt.number))
    return float(max(attempt.started, *((line or {}).get("time", 0) for line in (*lines, save))))
