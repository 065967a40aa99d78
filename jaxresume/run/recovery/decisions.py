"""What a run does about a spike. Pure functions, from what is stored to what is stored next.

A spike is first checked: the run goes back and makes those steps again. If it comes again, the run
goes back to the step before the gap, and passes over the gap's batches as its next attempt begins.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace

from jaxresume.errors import Diverged
from jaxresume.run.directory.recoveries import LeftOut, Recoveries, Recovery, Spike
from jaxresume.run.recovery.policy import OnSpike


def steps_to_skip(spike: Spike, policy: OnSpike, earliest: int) -> tuple[int, int]:
    """The first and the last step to leave out. The run cannot go back past `earliest`."""
    first = max(spike.step - policy.skip_before, earliest + 1)
    return first, max(spike.step + policy.skip_after, spike.found_at, first)


def has_come_before(known: Recoveries, spike: Spike) -> bool:
    """Whether an earlier pass led to this spike by the very same losses.

    The last two passes count, because the last one may have had a hardware fault.
    """
    return any(spike == recovery.spike for recovery in known.made[-2:])


def start_checking(
    known: Recoveries, spike: Spike, attempt: int, policy: OnSpike, earliest: int, at_latest: int
) -> Recoveries:
    """Begin a recovery, or raise `Diverged` at the limit.

    The run will go back to before the steps that it may skip, and at least to step `at_latest`.
    """
    if known.count >= policy.limit:
        too_late = (
            f" It cannot go back past step {earliest}: if the state is already bad there, no "
            "recovery helps, so start a new run or fork from an earlier step."
        )
        raise Diverged(
            f"The run has diverged: {describe(spike)}, and it has already made "
            f"{known.count} of the {policy.limit} recoveries that on_spike allows. `jaxresume "
            "status` lists them. Raise train.on_spike.limit (in Python: on_spike={'limit': ...}), "
            "lower the learning rate, or check the data. If a long stretch of the data is bad, "
            f"raise skip_after. Then run again.{too_late if spike.step == earliest + 1 else ''}"
        )
    first, _ = steps_to_skip(spike, policy, earliest)
    made, back_to = [*known.made, Recovery(spike, attempt)], min(first - 1, at_latest)
    return replace(known, made=made, back_to=back_to, undone_through=attempt)


def skip(
    known: Recoveries, spike: Spike, attempt: int, policy: OnSpike, earliest: int
) -> Recoveries:
    first, last = steps_to_skip(spike, policy, earliest)
    known = with_latest(known, spike=spike, outcome="skipped", skip_steps=[first, last])
    gaps = without_steps(known.gaps, first, last)
    # The batches of those steps, and those of the earlier gaps between them.
    inside = sum(count for step, count in known.gaps.items() if first < step <= last)
    gaps[first] = gaps.get(first, 0) + inside + last - first + 1
    return replace(known, gaps=gaps, back_to=first - 1, undone_through=attempt)


def without_steps(gaps: Mapping[int, int], first: int, last: int) -> dict[int, int]:
    """`gaps`, renumbered for data from which the steps `first` to `last` have been removed."""
    moved = {step: count for step, count in gaps.items() if step <= first}
    for step, count in gaps.items():
        if step > last:
            earlier = step - (last - first + 1)
            moved[earlier] = moved.get(earlier, 0) + count
    return moved


def order_of_restoring(known: Recoveries, steps: list[int]) -> list[int]:
    """The checkpoints, with the one to try first at the end.

    Checkpoints after the step to go back to are tried only if all the others are damaged.
    """
    if known.back_to is None:
        return steps
    later = [step for step in steps if step > known.back_to]
    return later[::-1] + [step for step in steps if step not in later]


def after_going_back(known: Recoveries, step: int) -> Recoveries:
    """The recoveries, updated for an attempt that has restored `step`."""
    if known.back_to is None:
        return known
    back_to, known = known.back_to, replace(known, back_to=None)
    if known.unchecked:
        return with_latest(known, checked_from=step)
    if step <= back_to:
        return known
    # The checkpoint has already trained on the gap's first batches, so the gap gets shorter.
    assert known.made[-1].skip_steps
    first, last = known.made[-1].skip_steps
    gaps = {at: count for at, count in known.gaps.items() if at != first}
    gaps[step + 1] = gaps.get(step + 1, 0) + max(1, known.gaps[first] - (step - back_to))
    return with_latest(replace(known, gaps=gaps), skip_steps=[step + 1, max(last, step + 1)])


def with_policy(
    known: Recoveries, policy: OnSpike | None, max_skipped: int | None, step: int
) -> Recoveries:
    """The recoveries, updated with the policy of an attempt that begins after `step`.

    A new rule applies only from that step on. On earlier steps it could find new spikes, or miss
    the spike that is being checked. Both would look like a hardware fault.
    """
    rule = [policy.threshold, policy.window, max_skipped] if policy else None
    if known.rule not in (None, rule):
        known = replace(known, rule_since=step)
        if known.unchecked:
            known = with_latest(known, outcome="abandoned")
    return replace(known, policy=asdict(policy) if policy else None, rule=rule)


def with_left_out(known: Recoveries, first: int, left_out: LeftOut) -> Recoveries:
    """Note where in the data the gap before step `first` lies."""
    made = list(known.made)
    # A fault on the way to the gap may have added a later recovery.
    for index, recovery in reversed(list(enumerate(made))):
        if recovery.skip_steps:
            if recovery.skip_steps[0] == first:
                made[index] = replace(recovery, left_out=left_out)
            break
    return replace(known, made=made)


def with_latest(known: Recoveries, **changes: object) -> Recoveries:
    """With these fields of its latest recovery replaced."""
    latest = replace(known.made[-1], **changes)  # type: ignore[arg-type]
    return replace(known, made=[*known.made[:-1], latest])


def describe(spike: Spike) -> str:
    if spike.found_at > spike.step:
        return f"steps {spike.step}-{spike.found_at} were not finite"
    if spike.loss is None:
        return f"step {spike.step} was not finite"
    return f"the loss of step {spike.step} rose to {spike.loss:.5g} from about {spike.level:.5g}"
