"""The time between saves that loses least. Pure functions of what a run has measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxresume import messages

# How many of the latest attempts count. Older ones say little of today's machines.
RECENT_LIVES = 30
# The first save comes this long after the first step, to find out what a save costs.
FIRST_SAVE_SECONDS = 3.0
# The prior: one imaginary attempt of this length that lost work. It makes a new run save often,
# which costs little over a short time. A few real attempts outweigh it.
_PRIOR_SECONDS = 120.0


@dataclass(frozen=True)
class Life:
    """How long an attempt has trained, and whether it ended with steps that were not saved."""

    seconds: float
    lost_work: bool = False


@dataclass(frozen=True)
class SaveCost:
    lost: float  # seconds of training: the pause, and how much slower the steps beside it are
    duration: float  # seconds until the checkpoint is durable


@dataclass(frozen=True)
class Interval:
    """docs/reference/monitoring.md describes each field. Scripts rely on their names."""

    seconds: float
    why: str
    auto: bool = True
    save_cost: float | None = None
    save_seconds: float | None = None
    seconds_between_losses: float | None = None


def best_interval(cost: SaveCost | None, lives: Sequence[Life]) -> Interval:
    """Young's interval, for the rate at which these attempts lost work. The latest comes last.

    With a save every T seconds, a run loses the share `cost / T` of its time to saves. It also
    loses T / 2 each time that it ends unsaved, which is once in M seconds. The sum is least at
    T = sqrt(2 * cost * M). An attempt that ended with a save adds its time to M, and no loss.
    """
    if cost is None:
        return Interval(FIRST_SAVE_SECONDS, "no save has been measured yet, so the first is early")
    lives = lives[-RECENT_LIVES:]
    trained, losses = sum(life.seconds for life in lives), sum(life.lost_work for life in lives)
    between_losses = (trained + _PRIOR_SECONDS) / (losses + 1)
    best = math.sqrt(2 * cost.lost * between_losses)
    why = (
        f"a save costs {messages.duration(cost.lost)}; {losses} of "
        f"{messages.count(len(lives), 'attempt')} lost work in {messages.duration(trained)}, so "
        f"lost work is expected every {messages.duration(between_losses)}"
    )
    if best < cost.duration:
        why = f"a save takes that long, or else it would be {messages.duration(best)}: {why}"
    return Interval(max(best, cost.duration), why, True, cost.lost, cost.duration, between_losses)
