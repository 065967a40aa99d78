"""What a change of the config does to the learning rate. Pure functions of the two configs."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from jaxresume.config.curve import Curve, same_for
from jaxresume.run.resume import drift
from jaxresume.run.resume.drift import RateChange, Timing

Values = Mapping[str, Any]

_COOLDOWN_FROM = "optimizer.cooldown_from"
# These keys decide the cooldown of `wsd`, and change no rate before it.
_OF_THE_COOLDOWN = (
    *("train.steps", "train.epochs", "optimizer.schedule", "optimizer.decay_steps"),
    *("optimizer.cooldown_steps", "optimizer.final_learning_rate"),
)
_NOTABLE_SHARE = 0.05  # Warn if skipped steps cut off at least this share of a cooldown.
_OWN_PEAK = re.compile(r"optimizer\.(groups\.\d+\.(adam_)?|adam_)learning_rate")


def has_a_schedule(settings: Values) -> bool:
    """Whether the settings describe a schedule. Those of a user's own loop may be anything."""
    keys = ("schedule", "learning_rate", "final_learning_rate", "warmup_steps", "decay_steps")
    return all(f"optimizer.{key}" in settings for key in keys)


def compare(before: Values, now: Values, timing: Timing) -> RateChange:
    """Which changed keys need no `--allow-change`, and what to tell the user about the rate.

    `before` and `now` are a run's settings, by dotted key.
    """
    if not has_a_schedule(before):
        return RateChange()
    old, new = Curve.of(before, timing.last_step_before), Curve.of(now, timing.last_step)
    has_steps_left = timing.last_step is None or timing.last_step > timing.step
    jumps = [*_jumps(before, now, old, new, timing)] if has_steps_left else []
    warnings = [*jumps, _way_out(before, now, old, new, timing)] if jumps else []
    is_extended = (timing.last_step or 0) > (timing.last_step_before or math.inf)
    if is_extended and new == old and old.has_cooled(timing.updates):
        warnings += [
            f"The updates after the first {new.end} all get the rate {new.final:.6g}.",
            _why_not_free(old, new, timing),
        ]
    remarks = []
    if new.kind == "wsd" and new != old and has_steps_left:
        remarks.append(_where_it_cools(new))
        warnings += _cut_short_by_skips(new, timing)
    change = RateChange(warnings=warnings, remarks=remarks)
    if "wsd" not in (old.kind, new.kind):
        return change
    changed = [one.key for one in drift.changes(before, now)]
    given = {key for key in changed if key in _OF_THE_COOLDOWN}
    # The trainer itself sets `cooldown_from` when the user changes one of the other keys.
    derived = {key for key in changed if given and drift.covers([_COOLDOWN_FROM], key)}
    if not {old.kind, new.kind} <= {"constant", "wsd"}:
        return replace(change, free=derived, derived=derived)

    # A changed peak or warm-up is refused under its own key, so the comparison ignores both.
    then = replace(old, peak=old.peak or 1.0)
    ahead = replace(new, peak=then.peak, warmup=then.warmup)
    is_past_kept = same_for(then, replace(ahead, taken_over=old.taken_over)) >= timing.updates
    if is_past_kept and same_for(then, ahead) < timing.updates:
        derived = set()  # The user set `cooldown_from`: the trainer's value changes no past rate.
    if given and not is_past_kept and not jumps:
        change = replace(change, reasons=[_why_not_free(old, new, timing)])
    return replace(
        change,
        free=derived | (given if is_past_kept else set()),
        derived=derived,
        keys=derived | given,
        same_for=same_for(then, ahead),
    )


def moves_the_cooldown(before: Values, now: Values) -> bool:
    """Whether a key has changed that decides where the cooldown of `wsd` lies."""
    return any(before.get(key) != now.get(key) for key in _OF_THE_COOLDOWN)


def has_the_same_rates(before: Values, now: Values) -> bool:
    """Whether the schedule's keys are the same, apart from `optimizer.cooldown_from`."""
    keys = (*_OF_THE_COOLDOWN, "optimizer.learning_rate", "optimizer.warmup_steps")
    return all(before.get(key) == now.get(key) for key in keys)


def taken_over(before: Values, now: Values, timing: Timing) -> tuple[int, float] | None:
    """The step and the share of `optimizer.cooldown_from`, for a `wsd` that follows `before`."""
    old = Curve.of(before, timing.last_step_before)
    new = replace(Curve.of(now, timing.last_step), taken_over=old.taken_over)
    if new == old or not moves_the_cooldown(before, now):
        return old.taken_over
    updates, planned = timing.updates, new.end - new.cooldown
    in_effect = (
        old.taken_over if old.cooldown_start == new.cooldown_start == old.taken_over else None
    )
    if old.has_cooled(updates):
        # A run that is extended in its cooldown is meant to train on, so its rate goes back up.
        is_cut_short = updates < new.end <= old.end and planned <= timing.step
        if not is_cut_short or new.peak != old.peak or same_for(old, new) >= updates:
            return in_effect
    elif old.kind == "wsd" and planned >= old.end - old.cooldown:
        return in_effect  # The cooldown was not moved earlier, so it is not meant to begin now.
    if new.peak != old.peak or not updates or planned > timing.step:
        return None
    shape = old if old.peak else old.with_peak(1.0)
    share = float(shape.rate(updates - 1)) / shape.peak
    # A cooldown's first update has the peak rate, so the update just made can count as its first.
    if math.isclose(share, 1) and planned >= updates - 1:
        return None
    return max(planned, updates), share


def _jumps(before: Values, now: Values, old: Curve, new: Curve, timing: Timing) -> Iterator[str]:
    pairs = {"The learning rate": (old, new)}
    for key in sorted(filter(_OWN_PEAK.fullmatch, {*before, *now})):
        if before.get(key) is not None or now.get(key) is not None:
            pairs[f"The rate of {key}"] = _curve_of(key, before, old), _curve_of(key, now, new)
    for name, (one, other) in pairs.items():
        last, planned = (float(one.rate(max(0, timing.updates - back))) for back in (1, 0))
        coming = float(other.rate(timing.updates))
        # The fall after the first update of a cooldown is as large as each later one.
        has_just_begun = other.kind == "wsd" and other.cooldown_start[0] == timing.updates - 1
        if has_just_begun and math.isclose(other.rate(timing.updates - 1), last, rel_tol=1e-5):
            continue
        if not any(math.isclose(coming, rate, rel_tol=1e-5) for rate in (last, planned)):
            factor = f", to {coming / last:.3g} times what it was" if last else ""
            yield f"{name} jumps from {last:.6g} to {coming:.6g} at step {timing.step + 1}{factor}."


def _curve_of(key: str, values: Values, main: Curve) -> Curve:
    """The schedule of a group, or of Muon's Adam. If `key` is not set, its rate is inherited."""
    inherited = [key.replace("adam_", "")]
    if "adam_" in key:
        if not values.get("optimizer.muon_hidden_only") and values.get(key) is not None:
            return Curve("constant", values[key], 0.0, 0, 1)  # Optax gives it no schedule.
        inherited.append("optimizer.adam_learning_rate")
    peak = next((values[name] for name in (key, *inherited) if values.get(name) is not None), None)
    return main if peak is None else main.with_peak(peak)


def _way_out(before: Values, now: Values, old: Curve, new: Curve, timing: Timing) -> str:
    changes = drift.changes(before, now)
    heights = [
        x for x in changes if x.key == "optimizer.learning_rate" or _OWN_PEAK.fullmatch(x.key)
    ]
    ways = [f"keep {x.key}={'null' if x.before is None else x.before}" for x in heights]
    if replace(new, peak=old.peak) != old:
        if old.has_cooled(timing.updates):
            return _why_not_free(old, new, timing)
        if old.warmup != new.warmup:
            ways.append(f"keep optimizer.warmup_steps={old.warmup}")
        elif old.kind == new.kind != "constant" and old.end != new.end:
            ways.append(f"let the decay end where it did, with optimizer.decay_steps={old.end}")
        elif not ways:
            ways.append("keep the schedule as it was")
    advice = f"To avoid that, {' and '.join(ways)}."
    if new.kind == "constant" or timing.last_step is None or (heights and old.kind == new.kind):
        return advice
    keys = f"optimizer.schedule=wsd optimizer.cooldown_steps={timing.last_step - timing.step}"
    keys += " optimizer.decay_steps=null" * bool(now["optimizer.decay_steps"])
    return f"{advice} To cool down from the rate that the run has now, set {keys}."


def _why_not_free(old: Curve, new: Curve, timing: Timing) -> str:
    if not old.has_cooled(timing.updates):
        return (
            f"The new cooldown would have begun already, after {new.end - new.cooldown} updates. "
            f"The longest cooldown that still fits is optimizer.cooldown_steps="
            f"{max(1, new.end - timing.updates)}."
        )
    start = old.cooldown_start[0]
    return (
        f"This run's cooldown began after {start} updates. To continue from before the cooldown, "
        f"fork from a checkpoint of step {start} or earlier: `jaxresume fork RUN NEW --step N`. "
        "checkpoint.keep_every_steps keeps such checkpoints."
    )


def _cut_short_by_skips(curve: Curve, timing: Timing) -> Iterator[str]:
    """A warning if the run ends well before its cooldown does, because steps were skipped."""
    skipped, length = timing.step - timing.updates, curve.end - curve.cooldown_start[0]
    if skipped and curve.end == timing.last_step and skipped >= length * _NOTABLE_SHARE:
        updates = curve.end - skipped
        yield (
            f"Skipped steps made no update ({skipped} so far), so the run ends after {updates} "
            f"updates, at the rate {float(curve.rate(updates - 1)):.6g}. For the whole cooldown, "
            f"set optimizer.decay_steps={updates}."
        )


def _where_it_cools(curve: Curve) -> str:
    start, share = curve.cooldown_start
    return (
        f"the cooldown now takes the rate from {curve.peak * share:.6g} to {curve.final:.6g}, "
        f"over the updates {start + 1} to {curve.end}"
    )
