"""A summary of each attempt of a run. Only the ends of each attempt's history are read."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jaxresume.run.directory import inbox, journal
from jaxresume.run.directory.attempts import Attempt, InferredAttempt, RunDirectory
from jaxresume.run.directory.goodput import Period, Times
from jaxresume.run.directory.history import History, warn_of_missing
from jaxresume.run.directory.journal import Line
from jaxresume.run.directory.rows import Row, read_rows
from jaxresume.run.directory.step_record import CodeCheck, StepRecord
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

_SAVE_FIELDS = {"time", "seconds", "pause"}


@dataclass(frozen=True)
class ReplayCheck:
    """Steps that were run again, and how they compared with the earlier attempt's."""

    first: int
    last: int
    verdict: str


@dataclass(frozen=True)
class Summary:
    number: int
    outcome: str  # an `Outcome`, or alive, killed or inherited
    reason: str
    from_step: int
    to_step: int
    superseded_steps: int
    launched: float
    seconds: float
    devices: str
    process: str
    replays: list[ReplayCheck]
    code: CodeCheck | None  # None where there was nothing to compare


@dataclass(frozen=True)
class AttemptSummary:
    attempt: Attempt
    summary: Summary
    times: Times
    saved_steps: list[int]  # without the saves that a later resume superseded


def survey(directory: RunDirectory) -> list[AttemptSummary]:
    """A summary of each attempt, oldest first."""
    attempts = directory.attempts()
    reach = History(directory, attempts[-1].number).reach() if attempts else {}
    fork_step = (directory.forked_from() or {}).get("step", 0)
    surveyed, furthest = [], 0
    for attempt in attempts:
        if attempt.step < fork_step:
            ending: Document = {"outcome": "inherited"}
        else:
            ending = _ending(directory, attempt.number, attempt is attempts[-1])
        kept = reach.get(attempt.number, attempt.step)
        surveyed.append(_survey_one(directory, attempt, ending, kept, furthest))
        furthest = max(furthest, surveyed[-1].summary.to_step)
    return surveyed


def _ending(directory: RunDirectory, number: int, latest: bool) -> Document:
    # In this order: an attempt writes its ending, and only then closes its inbox.
    alive = latest and inbox.is_open(directory, number)
    return {"outcome": "alive" if alive else "killed", **(directory.ending(number) or {})}


def _survey_one(
    directory: RunDirectory, attempt: Attempt, ending: Document, kept: int | None, furthest: int
) -> AttemptSummary:
    """`kept` is the attempt's last surviving step. `furthest` is how far earlier attempts came."""
    history, first = directory.history(attempt.number), attempt.step + 1
    saves = [x for x in journal.read(directory.saves(attempt.number)) if x.keys() >= _SAVE_FIELDS]
    # An ending is read before the history, and a step is in the history before it is saved.
    known = [attempt.step, kept or 0, *(save["step"] for save in saves[-1:])]
    if ending["outcome"] in ("finished", "stopped"):
        known.append(ending["step"])
    written = (journal.read_last(history) or {"step": attempt.step})["step"]
    to_step = max(written, *known)
    warn_of_missing(directory, written + 1, to_step)
    kept = to_step if kept is None else min(kept, to_step)
    last_row = _time_from(history, written)
    seen = [attempt.started, last_row, ending.get("time"), *(x["time"] for x in saves[-1:])]
    times = Times(
        launched=attempt.launched,
        first_step=_time_from(history, first),
        last_kept_step=_time_from(history, max(kept, first)) if kept < to_step else None,
        last_seen=max(time for time in seen if time is not None),
        saving=[wait for save in saves for wait in _waits(save, last_row, "time" in ending)],
    )
    environment = attempt.conditions.environment
    hosts = f" on {environment['hosts']} hosts" if environment.get("hosts", 1) > 1 else ""
    summary = Summary(
        number=attempt.number,
        outcome=ending["outcome"],
        reason=ending.get("reason", ""),
        from_step=attempt.step,
        to_step=to_step,
        superseded_steps=to_step - kept,
        launched=attempt.launched,
        seconds=max(0.0, times.last_seen - attempt.launched),
        devices=f"{environment.get('devices')} x {environment.get('device')}{hosts}",
        process=attempt.process,
        replays=_replays(read_rows(history, first, furthest)) if furthest >= first else [],
        code=_code_check(attempt),
    )
    return AttemptSummary(attempt, summary, times, [x["step"] for x in saves if x["step"] <= kept])


def _code_check(attempt: Attempt) -> CodeCheck | None:
    record = StepRecord.of(attempt.conditions.environment)
    # An inferred attempt may have the conditions of another.
    return record.check if record and not isinstance(attempt, InferredAttempt) else None


def _time_from(history: Path, step: int) -> float | None:
    """The time at which `step` ran. If its row is damaged, the time of the next step."""
    return next((row.time for row in read_rows(history, step)), None)


def _waits(save: Line, last_row: float | None, ended: bool) -> Iterator[Period]:
    """When the loop waited for a save: at the save's start, and after the attempt's last step."""
    begun = save["time"] - save["seconds"]
    yield begun - save["pause"], begun
    if ended and last_row is not None and save["time"] > last_row:
        yield max(begun, last_row), save["time"]


def _replays(rows: Iterable[Row]) -> list[ReplayCheck]:
    checks = []
    replayed = (row for row in rows if row.replay)
    for verdict, group in itertools.groupby(replayed, key=lambda row: row.replay or ""):
        steps = [row.step for row in group]
        checks.append(ReplayCheck(steps[0], steps[-1], verdict))
    return checks
