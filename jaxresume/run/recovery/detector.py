"""Whether a step is a spike. Pure functions of the losses that led to it."""

import itertools
import math
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import replace

from jaxresume.checkpoint.facts import SpikeWatch
from jaxresume.data.ramp import Ramp
from jaxresume.run.directory.recoveries import Cause, Spike
from jaxresume.run.recovery.policy import OnSpike

# Turns the median absolute deviation of normal noise into its standard deviation.
_NORMAL = 1.4826
# That deviation is zero if half of the losses are equal, as when they take only a few values. So
# this share of the upper quartile of the changes between steps is a lower limit. For normal noise,
# that limit is half of the standard deviation.
_SHARE_OF_A_MOVE = 0.3
# A flat loss has no deviation, and its last digit would be a spike.
_LEAST_SHARE_OF_THE_LEVEL, _LEAST_DEVIATION = 1e-3, 1e-6
# A few losses give a poor estimate of the deviation. With fewer than _FEWEST_LOSSES nothing is a
# spike, and with fewer than _ENOUGH_LOSSES the threshold is raised.
_FEWEST_LOSSES, _ENOUGH_LOSSES = 8, 32


def ceiling(losses: Sequence[float], policy: OnSpike, noise: float = 1.0) -> float:
    """The highest loss after `losses` that is no spike. `noise` multiplies the deviation."""
    if len(losses) < min(policy.window, _FEWEST_LOSSES):
        return math.inf
    level = statistics.median(losses)
    spread = _NORMAL * statistics.median([abs(loss - level) for loss in losses])
    moves = sorted(abs(later - earlier) for earlier, later in itertools.pairwise(losses))
    spread = max(spread, _SHARE_OF_A_MOVE * moves[len(moves) * 3 // 4])
    deviation = max(spread, _LEAST_SHARE_OF_THE_LEVEL * abs(level), _LEAST_DEVIATION)
    caution = max(1.0, min(policy.window, _ENOUGH_LOSSES) / len(losses))
    return level + policy.threshold * deviation * caution * noise


def after_loss(
    watch: SpikeWatch,
    policy: OnSpike,
    step: int,
    loss: float | None,
    examples: int,
    ramp: Ramp | None = None,
) -> tuple[SpikeWatch, Spike | None]:
    """The new watch and any spike, after an applied step. `loss` is None if it was not finite."""
    losses = watch.losses[-policy.window :]
    # The mean of fewer examples varies more: in an epoch's last batch, or after a ramp went down.
    usual = max(watch.examples, ramp.largest_in(step - len(losses), step - 1) if ramp else 0)
    noise = math.sqrt(max(1.0, usual / max(1, examples)))
    watch = replace(
        watch,
        losses=losses if loss is None else [*losses, loss][-policy.window :],
        examples=examples,
        checksum=_checksum(watch, loss),
    )
    if step <= watch.since:
        return watch, None
    if loss is not None and (
        loss <= _below_the_ceiling(losses, policy) or loss <= ceiling(losses, policy, noise)
    ):
        return watch, None
    level = statistics.median(losses) if losses else None
    cause: Cause = "divergence" if loss is None else "spike"
    return watch, Spike(step, step, cause, loss, level, watch.checksum)


def after_skipped(
    watch: SpikeWatch, step: int, in_a_row: int, max_skipped: int | None
) -> tuple[SpikeWatch, Spike | None]:
    """The new watch and any divergence, after a skipped step.

    Only `max_skipped` such steps in a row count. A skipped step changes no weight, and float16
    skips a step whenever its loss scale has grown too far.
    """
    watch = replace(watch, checksum=_checksum(watch, "skipped"))
    if step <= watch.since or max_skipped is None or in_a_row < max_skipped:
        return watch, None
    first = max(step - in_a_row, watch.since) + 1
    return watch, Spike(first, step, "divergence", None, None, watch.checksum)


def reach(policy: OnSpike, max_skipped: int | None) -> list[int]:
    """How many steps the run may have to go back: for one spike, and for all of them in a row.

    It allows for `limit` + 1 spikes, because the user may raise `limit` after it has ended the run.
    """
    return [policy.skip_before, (policy.limit + 1) * (policy.skip_before + (max_skipped or 0))]


def _below_the_ceiling(losses: Sequence[float], policy: OnSpike) -> float:
    """A lower bound on `ceiling` that is cheap to compute. Nearly every loss is below it."""
    if not losses:
        return math.inf
    ordered, quarter = sorted(losses), len(losses) // 4
    level = statistics.median(ordered)
    # More than half of the losses lie at least this far from the median.
    distance = min(level - ordered[quarter], ordered[-1 - quarter] - level)
    return level + policy.threshold * distance


def _checksum(watch: SpikeWatch, result: object) -> int:
    return zlib.crc32(repr(result).encode(), watch.checksum)
