"""One run's row, from its status and its evaluations."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from jaxresume.checkpoint.facts import ConsentedChange, RunFacts
from jaxresume.checkpoint.retention import Retention, direction, on_latest_data
from jaxresume.messages import log
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.goodput import Goodput
from jaxresume.run.directory.history import History, PastEvaluation
from jaxresume.run.directory.scoring import new_score
from jaxresume.storage import documents
from jaxresume.storage.documents import Document
from jaxresume.tools.runs import problems, settings
from jaxresume.tools.runs.finding import Place
from jaxresume.tools.runs.settings import Recorded
from jaxresume.tools.status import Evaluated, RunState, snapshot


@dataclass(frozen=True)
class Best(Evaluated):
    metric: str
    mode: str
    value: float


@dataclass(frozen=True)
class RunRow:
    """docs/reference/monitoring.md describes each field. Scripts rely on their names."""

    run: str
    name: str
    state: RunState | Literal["unreadable"] = "unreadable"
    outcome: str | None = None
    finished_early: bool = False
    attempt: int | None = None
    step: int | None = None
    last_step: int | None = None
    loss: float | None = None
    best: Best | None = None
    last: Evaluated | None = None
    goodput: Goodput | None = None
    forked_from: Document | None = None
    settings: Document = field(default_factory=dict)
    changes: list[ConsentedChange] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read(place: Place) -> tuple[RunRow, Recorded | None]:
    """The run's row and its recorded settings. `row.settings` is left for the caller to fill."""
    row, recorded = RunRow(str(place.path), place.name), None
    with problems.collected() as found:
        if place.error:
            raise place.error
        row, recorded = _read(RunDirectory(place.path), place.name)
    return replace(row, problems=found), recorded


def _read(directory: RunDirectory, name: str) -> tuple[RunRow, Recorded | None]:
    try:
        documents.read(directory.path / "run.json")
    except documents.Malformed as damage:  # `RunDirectory` does without it, and does not say so.
        log.warning(str(damage))
    status, surveyed, facts = snapshot(directory)
    row = RunRow(
        run=status.run,
        name=name,
        state=status.state,
        outcome=status.outcome,
        step=status.step,
        last_step=status.last_step,
        loss=status.loss,
        goodput=status.goodput,
        forked_from=status.forked_from,
    )
    if not surveyed:
        return row, None
    latest, facts = surveyed[-1].attempt, facts or RunFacts()
    # A live run moves on, so the history is read only up to the attempt and step of the snapshot.
    past = History(directory, latest.number).evaluations(status.step)
    was_ended = facts.finished or any(one.evaluation.finished for one in past[-1:])
    row = replace(
        row,
        finished_early=row.outcome == "finished" and was_ended and row.step != latest.last_step,
        attempt=latest.number,
        best=_best(directory, past, _rule(latest, facts)),
        last=Evaluated(past[-1].step, past[-1].evaluation.metrics) if past else None,
        changes=latest.changes,
    )
    return row, settings.recorded_by(latest)


def _rule(latest: Attempt, facts: RunFacts) -> Retention:
    """How the run ranks evaluations. A user's own loop records that only in its checkpoints."""
    if not (section := latest.config.get("checkpoint")):
        return facts.retention
    metric = section["best_metric"]
    return Retention(best_metric=metric, best_mode=direction(metric, section["best_mode"]))


def _best(directory: RunDirectory, past: Sequence[PastEvaluation], rule: Retention) -> Best | None:
    """The best evaluation on the latest evaluation data, even if its checkpoint is pruned."""
    scores = {one.step: new_score(directory.attempt(one.attempt), one.evaluation) for one in past}
    alike = on_latest_data(scores, rule.best_metric)
    for step in rule.ranked(alike):
        metrics = alike[step].metrics or {}
        if (value := metrics[rule.best_metric]) is not None:
            return Best(step, metrics, rule.best_metric, rule.best_mode, value)
    return None
