"""What one launch of a drill saw, and where that first departs from the baseline."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from jaxresume.checkpoint.facts import PIPELINE
from jaxresume.data import fingerprint

Cause = Literal["data", "state", "step"]

# On another number of devices, sums round differently, and bfloat16 rounds coarsely.
_CLOSE = 2e-2

END = "end"  # in place of a batch's digest


@dataclass(frozen=True)
class Seen:
    """The digests after a step. A launch's first `Seen` is its starting state, with no batch."""

    step: int
    state: dict[str, str]
    batch: dict[str, str] = field(default_factory=dict)
    loss: str = "nan"  # as text, so that NaN equals NaN
    ends_epoch: bool = False


@dataclass(frozen=True)
class Trace:
    data: dict[str, Any]  # the fingerprint of all of the training data
    points: dict[int, Seen]
    ran_out: bool = False  # The run came to its end.

    @property
    def is_pipeline(self) -> bool:
        return PIPELINE in self.data

    @classmethod
    def read(cls, path: Path) -> "Trace | None":
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        if not lines:
            return None
        points = (Seen(**json.loads(line)) for line in lines[1:])
        return cls(json.loads(lines[0]), {point.step: point for point in points})


@dataclass(frozen=True)
class Fault:
    step: int
    cause: Cause
    detail: str


def first_fault(baseline: Trace, trace: Trace, resumed: bool) -> Fault | None:
    """The first difference from the baseline, bit for bit. Later ones only follow from it."""
    for step, seen in trace.points.items():
        if step not in baseline.points:
            return _inexact_pipeline(trace, step, "There is a batch where the baseline had ended")
        expected = baseline.points[step]
        leaves = _differing(expected.state, seen.state)
        if not seen.batch and leaves:
            return _other_start(step, leaves)
        if seen.batch and seen.batch != expected.batch:
            return _other_batch(baseline, trace, step)
        if seen.batch and (leaves or seen.loss != expected.loss):
            return _other_result(step, leaves or "the loss", resumed)
    if trace.ran_out and (step := max(trace.points) + 1) in baseline.points:
        return _inexact_pipeline(trace, step, "The data ends where the baseline had a batch")
    return _other_data(baseline, trace, min(trace.points, default=0) + 1)


def first_fault_up_to_rounding(baseline: Trace, trace: Trace, before: Trace | None) -> Fault | None:
    """As `first_fault`, on other devices. `before` is the launch that saved the checkpoint."""
    for step, seen in trace.points.items():
        expected = baseline.points[step]
        if not seen.batch:
            if before and (leaves := _differing(before.points[step].state, seen.state)):
                return _other_start(step, leaves)
        elif seen.batch != expected.batch:
            return _other_batch(baseline, trace, step)
        elif seen.loss != expected.loss and not math.isclose(
            float(seen.loss), float(expected.loss), rel_tol=_CLOSE, abs_tol=1e-6
        ):
            detail = (
                f"On the same batch the loss is {seen.loss} instead of {expected.loss}, which is "
                "more than rounding. The step depends on the number of devices."
            )
            return Fault(step, "step", detail)
    return None


def first_fault_in_reading(
    whole: Sequence[str], resumed: Sequence[str], stops: Sequence[int]
) -> Fault | None:
    """The first batch that differs between two readings. One may be shorter than the other."""
    for step, (expected, seen) in enumerate(zip(whole, resumed, strict=False), 1):
        if seen != expected:
            before = ", ".join(str(stop) for stop in stops if stop < step)
            detail = (
                f"Read alone, and resumed after the batches {before}, the pipeline parts from an "
                f"unbroken reading at batch {step}. It does not resume exactly: its state leaves "
                "out something that matters only later, such as the generator that shuffles the "
                "next epoch. jr.Epochs builds each epoch from its number."
            )
            return Fault(step, "data", detail)
    return None


def _other_start(step: int, leaves: str) -> Fault:
    if step:
        return Fault(step, "state", f"The restored state is not the one that was saved: {leaves}.")
    detail = f"The initial state differs between launches: {leaves}. Initialise from `rngs` alone."
    return Fault(step, "state", detail)


def _other_data(baseline: Trace, trace: Trace, step: int) -> Fault | None:
    if not trace.is_pipeline and (how := fingerprint.difference(baseline.data, trace.data)):
        detail = f"The source changes between launches: {how}. Make it give the same records."
        return Fault(step, "data", detail)
    return None


def _other_batch(baseline: Trace, trace: Trace, step: int) -> Fault:
    columns = _differing(baseline.points[step].batch, trace.points[step].batch)
    if trace.is_pipeline:
        return _inexact_pipeline(trace, step, f"The batch differs, in {columns or 'its values'}")
    detail = (
        f"The batch differs, in {columns}, though the source seems unchanged. A transform draws "
        "from a global generator instead of the one it is given, or it keeps count of something."
    )
    return _other_data(baseline, trace, step) or Fault(step, "data", detail)


def _inexact_pipeline(trace: Trace, step: int, what: str) -> Fault:
    if min(trace.points):
        why = (
            "The pipeline does not resume exactly: its state leaves something out, such as a "
            "shuffle buffer or a generator."
        )
    else:
        why = "The pipeline gives other batches at each launch. Seed its shuffles and random maps."
    return Fault(step, "data", f"{what}. {why}")


def _other_result(step: int, what: str, resumed: bool) -> Fault:
    found = f"The same state and the same batch gave another result: {what}."
    if resumed:
        detail = (
            f"{found} This happens only after a resume, so the step depends on something that is "
            "kept outside the state and is lost at a restart. Keep it in an nnx.Variable."
        )
        return Fault(step, "state", detail)
    detail = (
        f"{found} The step is not deterministic: look for a callback, a clock, an unseeded "
        "generator, or a kernel that adds in any order."
    )
    return Fault(step, "step", detail)


def _differing(one: dict[str, str], other: dict[str, str]) -> str:
    names = [name for name in {**one, **other} if one.get(name) != other.get(name)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
