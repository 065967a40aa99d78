"""Early stopping, as a pure function of the evaluations so far."""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxresume.errors import Refused


@dataclass(frozen=True)
class EarlyStoppingState:
    """It is stored with each checkpoint and each evaluation, so a resume goes on counting."""

    goal: str = ""
    best: float | None = None
    waited: int = 0  # evaluations since the best


@dataclass(frozen=True)
class EarlyStopping:
    evaluations: int | None
    min_delta: float
    metric: str
    mode: str
    data: str = ""  # what is evaluated on: a score on other data is no yardstick

    def after(
        self, standing: EarlyStoppingState, metrics: Mapping[str, float | None]
    ) -> EarlyStoppingState:
        if self.evaluations and self.metric not in metrics:
            raise Refused(
                f"patience goes by {self.metric!r}, but the evaluation gives only "
                f"{', '.join(metrics)}. Set best_metric to one of those."
            )
        goal, value = f"{self.mode}:{self.metric}:{self.data}", metrics.get(self.metric)
        standing = standing if standing.goal == goal else EarlyStoppingState(goal)
        sign, best = 1 if self.mode == "max" else -1, standing.best
        if value is not None and (best is None or sign * (value - best) > self.min_delta):
            return EarlyStoppingState(goal, value)
        return EarlyStoppingState(goal, best, standing.waited + 1)

    def is_spent(self, standing: EarlyStoppingState) -> bool:
        return self.evaluations is not None and standing.waited >= self.evaluations
