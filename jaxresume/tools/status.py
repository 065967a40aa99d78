"""A run's status: whether it is alive, how far it has come, and where its time went."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.facts import RunFacts
from jaxresume.messages import log
from jaxresume.run.directory import goodput, lives
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.goodput import Goodput
from jaxresume.run.directory.history import History
from jaxresume.run.directory.rows import Metrics
from jaxresume.run.directory.summaries import AttemptSummary, Summary, survey
from jaxresume.run.saving.interval import Interval
from jaxresume.storage import lock
from jaxresume.storage.documents import Document
from jaxresume.storage.files import PathLike
from jaxresume.tools.recoveries import RecoveryReport, reports

RunState = Literal["alive", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: Metrics


@dataclass(frozen=True)
class Status:
    """docs/reference/monitoring.md describes each field. Scripts rely on their names."""

    run: str
    state: RunState
    outcome: str | None
    holder: str | None
    step: int
    last_step: int | None
    epoch: int | None
    loss: float | None
    checkpoint_step: int | None
    checkpoint_age: float | None
    interval: Interval | None
    forked_from: Document | None
    goodput: Goodput
    attempts: list[Summary]
    recoveries: list[RecoveryReport]
    evaluation: Evaluated | None = None


class Snapshot(NamedTuple):
    """A run's status without its evaluation, and the records that it was made from."""

    status: Status
    attempts: list[AttemptSummary]
    facts: RunFacts | None  # of the newest checkpoint


def status(run: PathLike) -> Status:
    """The run's state, progress, attempts and goodput. The run may be alive."""
    directory = RunDirectory.existing(run)
    now, attempts, facts = snapshot(directory)
    # For a run that does not evaluate, the search would go through the whole history.
    evaluates = not (facts and facts.evaluation) or facts.evaluation["on"]
    if not (attempts and evaluates):
        return now
    past = History(directory, attempts[-1].attempt.number).latest_evaluation(now.step)
    return replace(now, evaluation=Evaluated(past.step, past.evaluation.metrics) if past else None)


def snapshot(directory: RunDirectory) -> Snapshot:
    surveyed = survey(directory)
    holder = lock.holder(directory.path)
    checkpoint = max(directory.checkpoints.steps(), default=None)
    latest = surveyed[-1] if surveyed else None
    outcome = latest.summary.outcome if latest else None
    step = latest.summary.to_step if latest else checkpoint or 0
    # `run.finish()` may end a run short of its limit.
    last_step = step if outcome == "finished" else latest.attempt.last_step if latest else None
    row = History(directory, latest.attempt.number).row(step) if latest else None
    facts = None if checkpoint is None else _facts(directory, checkpoint)
    now = Status(
        run=str(directory.path),
        state=_state(holder is not None, outcome),
        outcome=outcome,
        holder=holder,
        step=step,
        last_step=last_step,
        epoch=row.epoch if row else None,
        loss=row.loss if row else None,
        checkpoint_step=checkpoint,
        checkpoint_age=max(0.0, time.time() - facts.time) if facts else None,
        interval=lives.interval_of(directory, latest.attempt) if latest else None,
        forked_from=directory.forked_from(),
        goodput=goodput.add_up(goodput.timeline([one.times for one in own(surveyed)])),
        attempts=[one.summary for one in surveyed],
        recoveries=reports(directory),
    )
    return Snapshot(now, surveyed, facts)


def own(surveyed: Sequence[AttemptSummary]) -> list[AttemptSummary]:
    """The attempts that this run launched itself, without those that a fork inherited."""
    return [one for one in surveyed if one.summary.outcome != "inherited"]


def _state(locked: bool, outcome: str | None) -> RunState:
    if locked or outcome == "alive":
        return "alive"
    if outcome == "finished":
        return "finished"
    return "failed" if outcome in ("failed", "refused", "diverged") else "stopped"


def _facts(directory: RunDirectory, step: int) -> RunFacts | None:
    try:
        return manifest.read(directory.checkpoints.of(step)).run
    except manifest.Damaged as damage:
        if step in directory.checkpoints.steps():  # Or else a live run has just pruned it.
            log.warning(f"Checkpoint {step} is damaged: {damage}.")
        return None
