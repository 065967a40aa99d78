"""The learning rate as a function of the number of updates. The step and a resume both use it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Curve:
    """A config's schedule, for a run of a known length."""

    kind: str
    peak: float
    final: float
    warmup: int
    end: int
    cooldown: int = 0
    # From `optimizer.cooldown_from`: a step, and the share of the peak that the rate had there.
    taken_over: tuple[int, float] | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], last_step: int | None) -> Self:
        """`settings` are by dotted key, as a run stores them."""
        step = settings.get("optimizer.cooldown_from.step")
        return cls(
            settings["optimizer.schedule"],
            settings["optimizer.learning_rate"],
            settings["optimizer.final_learning_rate"],
            settings["optimizer.warmup_steps"],
            settings["optimizer.decay_steps"] or last_step or settings.get("train.steps") or 1,
            settings.get("optimizer.cooldown_steps") or 0,
            None if step is None else (step, settings["optimizer.cooldown_from.share"]),
        )

    def with_peak(self, peak: float) -> Self:
        """The same schedule, scaled to another peak rate."""
        return replace(self, peak=peak, final=self.final * peak / self.peak if self.peak else 0.0)

    @property
    def cooldown_start(self) -> tuple[int, float]:
        """The number of updates before the cooldown, and its first rate as a share of the peak."""
        planned = self.end - self.cooldown
        if self.taken_over and planned <= self.taken_over[0]:
            return self.taken_over
        return max(planned, self.warmup), 1.0

    def has_cooled(self, updates: int) -> bool:
        """Whether the schedule is `wsd`, and its cooldown has begun in the first `updates`."""
        return self.kind == "wsd" and updates > self.cooldown_start[0]

    def rate(self, updates: Any, xp: ModuleType = np) -> Any:
        """The rate of the next update, after `updates` were made. `xp` is `numpy` or `jax.numpy`.

        The warm-up starts above zero, so that its first update is not wasted.
        """
        if self.kind == "wsd":
            return self._wsd(updates, xp)
        # Keep these operations and their order: the digest of a saved run's step includes them.
        done = xp.clip((updates - self.warmup) / max(1, self.end - self.warmup), 0, 1)
        share = {
            "constant": xp.ones_like(done),
            "linear": 1 - done,
            "cosine": (1 + xp.cos(xp.pi * done)) / 2,
        }[self.kind]
        rising = self._rising(updates)
        return xp.where(updates < self.warmup, rising, self.peak * share + self.final * (1 - share))

    def _rising(self, updates: Any) -> Any:
        return self.peak * (updates + 1) / max(1, self.warmup)

    def _wsd(self, updates: Any, xp: ModuleType) -> Any:
        start, share = self.cooldown_start
        top = self.peak * share
        done = xp.clip((updates - start) / max(1, self.end - start), 0, 1)
        rising = self._rising(updates) if share == 1 else xp.minimum(self._rising(updates), top)
        falling = top * (1 - done) + self.final * done
        return xp.where(updates < min(self.warmup, start), rising, falling)


def same_for(one: Curve, other: Curve) -> float:
    """For how many updates two curves of the kinds `constant` and `wsd` give the same rates."""
    # Both curves are piecewise linear, so their first difference is next to a corner.
    corners = {0}
    for curve in (one, other):
        start, share = curve.cooldown_start
        corners |= {curve.warmup, round(curve.warmup * share), start, curve.end}
    nearby = sorted({max(0, corner + by) for corner in corners for by in (-2, -1, 0, 1)})
    differing = (
        at for at in nearby if not math.isclose(one.rate(at), other.rate(at), rel_tol=1e-13)
    )
    return next(differing, math.inf)
