"""What a save costs, from the times at which steps end. The clock's readings are passed in."""

import collections
import statistics
from dataclasses import dataclass, field

from jaxresume.run.saving.interval import SaveCost

# The loop runs ahead of the devices, so a delay affects the times of this many later steps.
STEPS_IN_FLIGHT = 3
_STEPS_FOR_A_PACE, _RECENT_STEPS = 3, 200
_STEPS_FOR_A_FRESH_PACE = 5
_RECENT_SAVES = 5
# Saves that follow one another too closely to be told apart are measured together.
_SAVES_IN_A_STRETCH = 3
# Noise can hide a small cost. It is taken to be at least this share of the save's duration.
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class SaveTimes:
    """One committed save: how long the loop paused for it, and how long the rest took."""

    pause: float
    seconds: float

    @property
    def duration(self) -> float:
        return self.pause + self.seconds


@dataclass
class _Stretch:
    """From the start of a save until the pace is the usual one again."""

    steps: list[float | None] = field(default_factory=list)  # None if it was left out
    saves: list[SaveTimes] = field(default_factory=list)


class CostMeter:
    """Compares the steps that ran beside a save with those that ran alone."""

    def __init__(self) -> None:
        self._alone: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._costs: collections.deque[SaveCost] = collections.deque(maxlen=_RECENT_SAVES)
        self._step_ended_at: float | None = None
        self._unsettled = STEPS_IN_FLIGHT  # steps until the pace is the usual one again
        self._alone_since_a_save = 0
        self._latest: SaveTimes | None = None
        self._stretch: _Stretch | None = None
        self._early: _Stretch | None = None  # one that ended before the usual pace was known
        self._guess: SaveCost | None = None

    @property
    def step_seconds(self) -> float | None:
        """The recent pace of steps that nothing has disturbed."""
        return statistics.fmean(self._alone) if self._alone else None

    @property
    def pace_is_fresh(self) -> bool:
        """Whether enough steps have run alone since the last save to measure the next one."""
        return self._alone_since_a_save >= _STEPS_FOR_A_FRESH_PACE

    @property
    def cost(self) -> SaveCost | None:
        """The mean of the latest saves."""
        if not self._costs:
            return self._guess
        return SaveCost(
            statistics.fmean(cost.lost for cost in self._costs),
            statistics.fmean(cost.duration for cost in self._costs),
        )

    def start_from(self, cost: SaveCost) -> None:
        """If no save has been measured yet, count this cost as the first measurement.

        A cost that equals the save's whole duration is only an upper bound. It is used until a save
        has been measured, and is then forgotten.
        """
        if cost.lost >= cost.duration:
            self._guess = cost
        elif not self._costs:
            self._costs.append(cost)

    def leave_out_this_step(self) -> None:
        """Do not time the next step, since its time includes other work, such as an evaluation."""
        self._step_ended_at, self._unsettled = None, STEPS_IN_FLIGHT

    def forget_the_pace(self) -> None:
        """Forget the usual step time, or steps that are now longer would count as a save's cost."""
        self.leave_out_this_step()
        self._alone.clear()
        self._alone_since_a_save, self._early = 0, None

    def after_step(self, now: float, saving: bool, latest: SaveTimes | None) -> bool:
        """`saving` is whether a save ran beside this step. Returns whether a save was measured."""
        seconds = None if self._step_ended_at is None else now - self._step_ended_at
        self._step_ended_at = now
        if saving:
            self._stretch = self._stretch or _Stretch()
            self._alone_since_a_save = 0
        elif seconds is not None and not self._unsettled:
            self._alone.append(seconds)
            self._alone_since_a_save += 1
        self._unsettled = STEPS_IN_FLIGHT if saving else max(0, self._unsettled - 1)
        is_measured = False
        if self._early and len(self._alone) >= _STEPS_FOR_A_PACE:
            is_measured, self._early = self._measure(self._early), None
        if (stretch := self._stretch) is None:
            return is_measured
        stretch.steps.append(seconds)
        if latest and latest is not self._latest:
            self._latest = latest
            stretch.saves.append(latest)
        if self._unsettled and len(stretch.saves) < _SAVES_IN_A_STRETCH:
            return is_measured
        self._stretch = None
        return self._measure(stretch) or is_measured

    def _measure(self, stretch: _Stretch) -> bool:
        if not stretch.saves:  # It wrote the frozen leaves.
            return False
        duration = statistics.fmean(save.duration for save in stretch.saves)
        self.start_from(SaveCost(duration, duration))
        steps = [each for each in stretch.steps if each is not None]
        if len(steps) < len(stretch.steps):
            return True
        if len(self._alone) < _STEPS_FOR_A_PACE:
            self._early = stretch
            return True
        pace = statistics.fmean(self._alone)
        lost = (sum(steps) - pace * len(steps)) / len(stretch.saves)
        # The pause includes a wait for the steps in flight, in which the devices still work.
        pause = statistics.fmean(save.pause for save in stretch.saves) - STEPS_IN_FLIGHT * pace
        least = max(pause, _LEAST_SHARE * duration)
        self._costs.append(SaveCost(min(max(lost, least), duration), duration))
        return True
