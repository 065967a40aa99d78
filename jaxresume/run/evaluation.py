"""Evaluations, and early stopping."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from jaxresume import messages
from jaxresume.checkpoint.facts import EarlyStoppingState
from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory.rows import Evaluation, Metrics
from jaxresume.run.saving.triggers import Moment, Triggers
from jaxresume.run.scalars import as_numbers, scalars
from jaxresume.run.state import StateGuard

Evaluate = Callable[[Tree], Mapping[str, object]]

_FIRST_REMINDER_SECONDS = 30


class Reminder:
    """Logs, at doubling intervals, that an evaluation on data of unknown length still runs."""

    def __init__(self) -> None:
        self._began, self._batches = time.monotonic(), 0
        self._due = float(_FIRST_REMINDER_SECONDS)

    def count_batch(self) -> None:
        self._batches += 1
        if (seconds := time.monotonic() - self._began) >= self._due:
            self._due = 2 * seconds
            log.info(
                f"the evaluation is still running, after {self._batches} batches; it ends only "
                "when its pipeline does"
            )


@dataclass(frozen=True)
class EarlyStopping:
    """The rule, as a pure function of the evaluations so far."""

    patience: int | None
    min_delta: float
    metric: str
    mode: str
    data: str = ""  # identifies the evaluation data: scores on other data are not compared

    def after(self, state: EarlyStoppingState, metrics: Metrics) -> EarlyStoppingState:
        if self.patience and self.metric not in metrics:
            raise Refused(
                f"patience needs the metric {self.metric!r}, but the evaluation gives only "
                f"{', '.join(metrics)}. Set best_metric to one of those."
            )
        goal, value = f"{self.mode}:{self.metric}:{self.data}", metrics.get(self.metric)
        state = state if state.goal == goal else EarlyStoppingState(goal)
        sign, best = 1 if self.mode == "max" else -1, state.best
        if value is not None and (best is None or sign * (value - best) > self.min_delta):
            return EarlyStoppingState(goal, value)
        return EarlyStoppingState(goal, best, state.waited + 1)

    def stops(self, state: EarlyStoppingState) -> bool:
        return self.patience is not None and state.waited >= self.patience


@dataclass
class Evaluator:
    """Runs an attempt's evaluations, and keeps count for early stopping."""

    evaluate: Evaluate | None
    triggers: Triggers
    rule: EarlyStopping
    early_stopping: EarlyStoppingState
    notes_data: bool  # whether to record a digest of the evaluation data
    last_step: int = 0  # of the last evaluation that this attempt has completed
    has_changed_state: Callable[[], bool] = lambda: False  # asked while an evaluation runs
    _data: dict[str, str] = field(default_factory=dict)  # digests, by the set's name

    def is_due(self, at: Moment) -> bool:
        return self.evaluate is not None and self.triggers.evaluates(at)

    def run(self, step: int, state: StateGuard) -> Evaluation:
        assert self.evaluate is not None
        self.has_changed_state = state.watch()
        try:
            metrics = as_numbers(scalars(self.evaluate(state.tree)))
            changed = self.has_changed_state()
        finally:
            self.has_changed_state = lambda: False  # The watcher would keep the old state alive.
        self.last_step = step
        log.info(f"evaluation at step {step}: {messages.metrics(metrics)}")
        sets = {name: digest for name, digest in self._data.items() if name}
        return Evaluation(metrics, data=self._data.get("", ""), changed_state=changed, sets=sets)

    def note_data(self, name: str, identity: Callable[[str], str]) -> None:
        """Record a set's digest, in the attempt's first evaluation. Later ones reuse it."""
        if self.notes_data and not self.last_step:
            self._data[name] = identity(self._data.get(name, ""))

    def stops_early(self, at: Moment, metrics: Metrics) -> bool:
        # Ignore an evaluation that runs only because this step is the last. A longer run lacks it.
        if not self.triggers.evaluates(replace(at, last=False)):
            return False
        self.early_stopping = now = self.rule.after(self.early_stopping, metrics)
        if stops := self.rule.stops(now) and not at.last:
            log.info(f"stopping early: no better {self.rule.metric} in {now.waited} evaluations")
        return stops
