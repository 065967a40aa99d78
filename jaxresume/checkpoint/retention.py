"""Which checkpoints stay, and why. A pure function of the checkpoints and their scores."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from jaxresume.errors import Refused

SCORE_UNKNOWN = "score unknown"
ON_SPIKE = "on_spike"
_OBVIOUS_MODES = {"loss": "min", "accuracy": "max", "perplexity": "min", "bits_per_byte": "min"}

Goal = tuple[str, Literal["min", "max"]]  # a `best_metric` and its `best_mode`


@dataclass(frozen=True)
class Score:
    """An evaluation's metrics, and the data that they were measured on."""

    metrics: Mapping[str, float | None] | None  # None if they were lost
    data: str = ""  # its fingerprint, where that was recorded
    data_path: str = ""
    # The same two for each named set, by how its metrics begin: "code/".
    sets: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    def has(self, metric: str) -> bool:
        return metric in (self.metrics or {})

    def compares_with(self, other: "Score", metric: str) -> bool:
        """Whether both measured this metric on the same data."""
        (data, path), (other_data, other_path) = self._data_of(metric), other._data_of(metric)
        return data == other_data if data and other_data else path == other_path

    def _data_of(self, metric: str) -> tuple[str, str]:
        named = (data for prefix, data in self.sets.items() if metric.startswith(prefix))
        return next(named, (self.data, self.data_path))


Scores = Mapping[int, Score]


def direction(metric: str, mode: str | None) -> Literal["min", "max"]:
    """Whether the lowest or the highest value of `metric` is the best."""
    # A wrong guess would keep the worst checkpoint, so only well-known metrics need no mode.
    mode = mode or _OBVIOUS_MODES.get(str(metric).rpartition("/")[2])
    if mode not in ("min", "max"):
        raise Refused(f"Set best_mode to 'min' or 'max', to say which {metric} is the best.")
    return "min" if mode == "min" else "max"


def on_latest_data(scores: Scores, metric: str) -> Scores:
    """Those that have this metric, and measured it on the same data as the latest of them."""
    rivals = {step: score for step, score in scores.items() if score.has(metric)}
    latest = rivals[max(rivals)] if rivals else Score(None)
    return {step: score for step, score in rivals.items() if score.compares_with(latest, metric)}


@dataclass(frozen=True)
class Stock:
    """What retention knows of a checkpoint."""

    not_finite: frozenset[str] = frozenset()
    milestone: bool = False  # Saved as a milestone. It stays one if the setting changes.
    # With `on_spike`: how many steps a recovery may go back from here, but not past `earliest`.
    reach: tuple[int, ...] = ()
    earliest: int = 0
    goal: Goal | None = None  # that of `keep_best` when it was saved


@dataclass(frozen=True)
class Retention:
    keep_last: int | None = 2  # None keeps them all
    keep_every_steps: int | None = None
    keep_best: int = 0
    best_metric: str = "loss"
    best_mode: Literal["min", "max"] = "min"

    @property
    def goal(self) -> Goal | None:
        return (self.best_metric, self.best_mode) if self.keep_best else None

    def reasons(self, stock: Mapping[int, Stock], scores: Scores) -> dict[int, list[str]]:
        """For each step of `stock`, why it is kept. A step with no reason can go."""
        steps = sorted(stock)
        # Measured against the oldest, since a leaf such as a mask is infinite on purpose.
        good = [step for step in steps if stock[step].not_finite <= stock[steps[0]].not_finite]
        last = len(steps) if self.keep_last is None else self.keep_last
        every = self.keep_every_steps
        scored = {step: scores[step] for step in good if step in scores}
        groups = {
            # A run that has turned to NaN would otherwise push out each state worth going back to.
            "recent": {*steps[-last:], *good[-last:]},
            "milestone": {
                step for step in steps if stock[step].milestone or (every and step % every == 0)
            },
            "best": set(self.best(scored)),
            "earlier best": self._best_by_earlier_goals(stock, scored),
            SCORE_UNKNOWN: {
                step for step, score in scores.items() if self.keep_best and score.metrics is None
            },
        }
        if steps and stock[steps[-1]].reach:
            kept = set().union(*groups.values())
            groups[ON_SPIKE] = self._to_go_back_to(stock, scores, kept) - kept
        return {step: [why for why, group in groups.items() if step in group] for step in steps}

    def _best_by_earlier_goals(self, stock: Mapping[int, Stock], scores: Scores) -> set[int]:
        """The best steps by each earlier `best_metric`. They stay when the metric is changed."""
        kept: set[int] = set()
        for goal in {stock[step].goal for step in scores}:
            if goal and goal != self.goal:
                rivals = {step: x for step, x in scores.items() if stock[step].goal == goal}
                kept.update(replace(self, best_metric=goal[0], best_mode=goal[1]).best(rivals))
        return kept

    def _to_go_back_to(
        self, stock: Mapping[int, Stock], scores: Scores, kept: set[int]
    ) -> set[int]:
        """What a recovery may need. `kept` are the steps that stay for other reasons."""
        newest = max(stock)
        steps = sorted(step for step in stock if step >= stock[newest].earliest) or [newest]
        needed = set()
        for distance in stock[newest].reach:
            if old_enough := bisect.bisect_right(steps, newest - distance):
                # Also the next one, which will take its place once it is old enough.
                needed.update(steps[old_enough - 1 : old_enough + 1])
            else:
                needed.add(steps[0])
        # Going back undoes the later scores, and then an earlier best is the best again.
        for back_to in [step for step in needed | kept if step >= min(needed)]:
            needed.update(self.best({at: scores[at] for at in scores if at <= back_to}))
        return needed

    def best(self, scores: Scores) -> list[int]:
        """The `keep_best` best steps. Scores on different evaluation data are ranked separately."""
        kept: list[int] = []
        for step in self.ranked(scores):
            rivals = [x for x in kept if scores[step].compares_with(scores[x], self.best_metric)]
            if len(rivals) < self.keep_best:
                kept.append(step)
        return kept

    def ranked(self, scores: Scores) -> list[int]:
        """The steps that have a score, best first. Of two equal scores the earlier wins."""
        sign = 1 if self.best_mode == "min" else -1
        values = {step: (x.metrics or {}).get(self.best_metric) for step, x in scores.items()}
        scored = [
            (sign * v, step) for step, v in values.items() if v is not None and math.isfinite(v)
        ]
        return [step for _, step in sorted(scored)]
