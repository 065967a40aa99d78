"""One run's row, from its status and its evaluations."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.facts import ConsentedChange, RunFacts
from jaxresume.checkpoint.retention import Retention, on_latest_data
from jaxresume.messages import log
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.goodput import Goodput
from jaxresume.run.directory.history import History, PastEvaluation
from jaxresume.run.directory.scoring import new_score
from jaxresume.run.directory.summaries import survey
from jaxresume.storage import documents
from jaxresume.storage.documents import Document
from jaxresume.tools.runs import problems, settings
from jaxresume.tools.runs.finding import Place
from jaxresume.tools.runs.settings import Recorded
from jaxresume.tools.status import Evaluated, RunState, status_of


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
    """The row has no settings yet, since those depend on the other runs."""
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
    surveyed = survey(directory)
    status = status_of(directory, surveyed)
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
    latest, facts = surveyed[-1].attempt, _facts(directory, status.checkpoint_step)
    # Held to the attempt and the step that were surveyed, since a live run moves on.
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


def _facts(directory: RunDirectory, step: int | None) -> RunFacts:
    if step is not None:
        with contextlib.suppress(manifest.Damaged):  # `status_of` has warned of it.
            return manifest.read(directory.checkpoints.of(step)).run
    return RunFacts()


def _rule(latest: Attempt, facts: RunFacts) -> Retention:
    """What the run calls best. A loop of one's own records that only in its checkpoints."""
    if not (section := latest.config.get("checkpoint")):
        return facts.retention
    metric = section["best_metric"]
    # Of the metrics that need no best_mode, only an accuracy is better when it is higher.
    is_max = section["best_mode"] == "max" if section["best_mode"] else metric.endswith("accuracy")
    return Retention(best_metric=metric, best_mode="max" if is_max else "min")


def _best(directory: RunDirectory, past: Sequence[PastEvaluation], rule: Retention) -> Best | None:
    """Among the evaluations on the latest data, whether or not their checkpoints are kept."""
    scores = {one.step: new_score(directory.attempt(one.attempt), one.evaluation) for one in past}
    alike = on_latest_data(scores, rule.best_metric)
    for step in rule.ranked(alike):
        metrics = alike[step].metrics or {}
        if (value := metrics[rule.best_metric]) is not None:
            return Best(step, metrics, rule.best_metric, rule.best_mode, value)
    return None
