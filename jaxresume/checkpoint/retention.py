"""Which checkpoints stay, and why. A pure function of what there is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Scores = Mapping[int, Mapping[str, float | None]]


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = 2  # None keeps them all
    keep_every_steps: int | None = None
    keep_best: int = 0
    best_metric: str = "loss"
    best_mode: Literal["min", "max"] = "min"

    def reasons(self, finite: Mapping[int, bool], scores: Scores) -> dict[int, list[str]]:
        """For each step of `finite`, why it is kept. A step with no reason can go."""
        steps = sorted(finite)
        good = [step for step in steps if finite[step]]
        last = len(steps) if self.keep_last is None else self.keep_last
        every = self.keep_every_steps
        groups = {
            # A run that has turned to NaN would otherwise push out each state worth going back to.
            "recent": {*steps[-last:], *good[-last:]},
            "milestone": {step for step in steps if every and step % every == 0},
            "best": set(
                self.ranked({step: scores.get(step, {}) for step in good})[: self.keep_best]
            ),
        }
        return {step: [why for why, group in groups.items() if step in group] for step in steps}

    def ranked(self, scores: Scores) -> list[int]:
        """The steps that have a score, best first. Of two equal scores the earlier wins."""
        sign = 1 if self.best_mode == "min" else -1
        values = {step: metrics.get(self.best_metric) for step, metrics in scores.items()}
        scored = [
            (sign * v, step) for step, v in values.items() if v is not None and math.isfinite(v)
        ]
        return [step for _, step in sorted(scored)]
