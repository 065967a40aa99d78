"""`Run`'s arguments, checked."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import Sharding

from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.retention import Retention
from jaxresume.errors import Refused, whole_number
from jaxresume.messages import log
from jaxresume.run import durations
from jaxresume.run.evaluation import EarlyStopping, Evaluate
from jaxresume.run.recovery.policy import OnSpike
from jaxresume.run.resume import drift
from jaxresume.run.resume.drift import Settings
from jaxresume.run.resume.step_code import StepCode
from jaxresume.run.saving.triggers import Triggers
from jaxresume.run.tracking.speed import Flops
from jaxresume.storage.files import PathLike

_SECONDS_IN_PLACE_OF_AN_EPOCH = 600


@dataclass(frozen=True)
class Progress:
    """What `on_step` is told of a step, once the device has finished it.

    Attributes:
        step: The step, from 1.
        last_step: Where the limits will end the run, if they will.
        epoch: The epoch of the step's first example, from 0.
        examples: How many have been trained on so far, padding left out.
        loss: What was logged as `loss`; None if nothing was, or if it was not finite.
        skipped_steps: How many updates have been left out so far.
        metrics: Whatever else was logged.
        examples_per_second: Over the last 50 steps; None at an attempt's first.
        tokens_per_second: Over the same steps; None if the examples are not tokens.
        mfu: Over the same steps, the model's operations as a share of the devices' peak, from 0 to
            1. None where either is not known.
        batch_size: The size of this step's batch, padding included. None for a pipeline.
        examples_left: How many remain until `last_step`, padding included. None if not known.

    Example:
        >>> jr.train("config.yaml", on_step=lambda now: print(now.step, now.loss))
    """

    step: int
    last_step: int | None
    epoch: int
    examples: int
    loss: float | None
    skipped_steps: int
    metrics: Mapping[str, float | None]
    examples_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    batch_size: int | None = None
    examples_left: int | None = None


@dataclass(frozen=True)
class RunInfo:
    """What a tracker is told as an attempt begins."""

    id: str  # the same in every attempt
    path: str
    step: int  # the step that was restored, or 0
    config: Mapping[str, Any]


Tracker = Callable[[RunInfo], AbstractContextManager[Callable[[int, dict[str, float]], object]]]


@dataclass(frozen=True)
class Options:
    steps: int | None
    triggers: Triggers
    retention: Retention
    settings: Settings
    allow_change: Sequence[str]
    batch_sharding: Sharding | None
    evaluate: Evaluate | None
    max_time: float | None
    hang_timeout: float | None
    notice: str | None
    notice_time: float | None
    max_skipped_steps: int | None
    on_spike: OnSpike | None
    init_from: PathLike | Callable[[Tree], Tree] | None
    init_only: Sequence[str] | None
    frozen: Sequence[str]
    on_step: Callable[[Progress], None] | None
    early_stopping: EarlyStopping
    tensorboard: bool
    tracker: Tracker | None
    tokens_per_example: int | None
    flops_per_example: Flops | None
    peak_flops: float | None
    step_code: StepCode | None
    launched: float  # by the wall clock, for the record
    began: float  # by the monotonic clock, for max_time


def without_epochs(options: Options) -> Options:
    """The options for a pipeline, which has no epochs. Adds a timed save if there is no other."""
    triggers = options.triggers
    counts_evaluations = options.early_stopping.patience or options.retention.keep_best
    if counts_evaluations and not triggers.eval_every_steps:
        log.warning(
            "A pipeline has no epochs, so only its last step is evaluated. For patience and "
            "keep_best, set eval.every_steps (eval_every_steps=)."
        )
    if triggers.every or triggers.every_steps or not triggers.every_epochs:
        return options
    log.info("a pipeline has no epochs to save at: saving every 10m; checkpoint.every sets that")
    return replace(options, triggers=replace(triggers, every=_SECONDS_IN_PLACE_OF_AN_EPOCH))


def count(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value)


def positive(name: str, value: float | None) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < value < math.inf:
        raise Refused(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def duration(name: str, value: durations.Duration | None) -> float | None:
    return None if value is None else durations.seconds(value, name)


def subtrees(name: str, value: str | Iterable[str] | None) -> list[str]:
    given = [value] if isinstance(value, str) else [] if value is None else value
    names = list(given) if isinstance(given, Iterable) else [given]
    # A mapping would give its keys, and a tree of flags would then freeze all that it mentions.
    if isinstance(value, Mapping) or not all(isinstance(each, str) for each in names):
        raise Refused(
            f"{name} takes names of leaves or subtrees, such as ['params/embed']; this "
            f"{type(value).__name__} is not a list of names."
        )
    return sorted({each.strip("/") for each in names})


def as_settings(given: Mapping[str, object] | Settings | None, strict: bool) -> Settings:
    if not isinstance(strict, bool):
        raise Refused(f"strict must be True or False, not {strict!r}.")
    settings = given if isinstance(given, Settings) else Settings(drift.flatten(given or {}))
    return replace(settings, strict=strict)
