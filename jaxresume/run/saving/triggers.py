"""When to save and when to evaluate. Pure functions of the step and the clock's reading."""

from dataclasses import dataclass
from typing import Literal

_UNPROTECTED_SECONDS = 600


@dataclass(frozen=True)
class Moment:
    """The point just after a step."""

    step: int
    epoch: int  # the epoch of the step's first example
    next_epoch: int
    last: bool

    @property
    def ends_epoch(self) -> bool:
        return self.next_epoch > self.epoch


@dataclass(frozen=True)
class Triggers:
    every_steps: int | None = None
    every: float | Literal["auto"] | None = None
    every_epochs: int | None = 1
    milestone_steps: int | None = None
    eval_every_steps: int | None = None

    def saves(self, at: Moment) -> list[str]:
        """The reasons to save exactly this step. For these, the loop waits for a running save."""
        epochs = self.every_epochs
        due = {
            "steps": self.every_steps and at.step % self.every_steps == 0,
            "epoch": epochs and at.next_epoch // epochs > at.epoch // epochs,
            "milestone": self.milestone_steps and at.step % self.milestone_steps == 0,
            "last": at.last,
        }
        return [reason for reason, holds in due.items() if holds and at.step > 0]

    def timer_is_up(self, unsaved_for: float) -> bool:
        """For a fixed interval. `SaveTimer` chooses that of "auto"."""
        return isinstance(self.every, int | float) and unsaved_for >= self.every

    def unprotected(self, unsaved_for: float) -> bool:
        no_trigger = not (self.every or self.every_steps or self.milestone_steps)
        return no_trigger and unsaved_for >= _UNPROTECTED_SECONDS

    def evaluates(self, at: Moment) -> bool:
        every = self.eval_every_steps
        return at.step > 0 and (at.last or (at.step % every == 0 if every else at.ends_epoch))
