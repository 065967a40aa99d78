"""What a launch does with a saved run. Pure functions: no file, no clock and no other host."""

import functools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from jaxresume.checkpoint.facts import (
    NO_MORE_BATCHES,
    PIPELINE,
    Conditions,
    ConsentedChange,
    EarlyStoppingState,
    Outline,
    RunFacts,
)
from jaxresume.data import fingerprint
from jaxresume.data.changes import objects
from jaxresume.data.changes.objects import Group
from jaxresume.errors import Refused
from jaxresume.run.directory.attempts import Attempt
from jaxresume.run.directory.rows import Evaluation
from jaxresume.run.resume import drift, environment
from jaxresume.run.resume.drift import Change, RateChange, Settings, Timing
from jaxresume.run.saving.triggers import Moment
from jaxresume.storage.documents import Document

_MOST_LISTED = 8

INEXACT_PIPELINE = (
    "The pipeline does not resume exactly: its state leaves something out (a shuffle buffer, say), "
    "it draws random numbers with no seed, or its code or its data has changed."
)


@dataclass(frozen=True)
class Launch:
    """The settings and data of this launch, to be compared with those of the saved run."""

    settings: Settings
    stream: Document
    data: fingerprint.Fingerprint
    allow_change: Sequence[str] = ()
    computes_records: bool = False  # Code stands between the stored bytes and the batch.
    evaluates: bool = False
    steps: int | None = None
    epochs: int | None = None
    objects: Mapping[str, Group] = field(default_factory=dict)
    undone_through: int = 0  # A recovery has undone steps of the attempts up to this one.

    @property
    def checksums(self) -> dict[str, str]:
        return {key: group.checksum for key, group in self.objects.items()}

    @property
    def is_pipeline(self) -> bool:
        return PIPELINE in self.data

    @property
    def transform_may_change(self) -> bool:
        return drift.covers(self.allow_change, drift.TRANSFORM)

    def changes_since(self, before: Conditions) -> list[Change]:
        stream = drift.changes(before.stream, self.stream)
        return stream + self.settings.changes_since(before.settings)

    def rate_change(self, before: Conditions, timing: Timing) -> RateChange:
        """What this launch's changes do to the learning rate."""
        # A recovery may move the run's last step, which is not a change that the user has made.
        if self.stream == before.stream and not self.settings.differ_from(before.settings):
            return RateChange()
        return self.settings.rate_change(before.settings, timing)

    def given_changes(self, before: Conditions, timing: Timing) -> list[Change]:
        """The changes that the user made, without the settings that the trainer derives."""
        derived = self.rate_change(before, timing).derived
        return [change for change in self.changes_since(before) if change.key not in derived]

    def needing_consent(self, before: Conditions, timing: Timing) -> list[Change]:
        free = self.rate_change(before, timing).free
        return [change for change in self.changes_since(before) if change.key not in free]


@dataclass(frozen=True)
class SavedRun:
    """Where the run stands, by its newest sound checkpoint and by its attempts."""

    step: int
    facts: RunFacts
    next_epoch: int
    steps_left: int | None  # in the data
    evaluation: Evaluation | None  # of `step`, in the history
    last_attempt: int
    last_attempt_finished: bool
    has_damaged_checkpoints: bool


@dataclass(frozen=True)
class Plan:
    attempt: int
    moment: Moment
    last_step: int | None
    ended_early: bool
    evaluated: bool  # The restored step needs no further evaluation.
    early_stopping: EarlyStoppingState
    only_restores: bool  # Then no attempt is recorded.

    @property
    def is_finished(self) -> bool:
        return self.moment.last and self.evaluated


def make_plan(saved: SavedRun, launch: Launch) -> Plan:
    step, facts, evaluation = saved.step, saved.facts, saved.evaluation
    ended_early = facts.finished or bool(evaluation and evaluation.finished)
    last_step = step if ended_early else last_step_by_limits(step, saved.steps_left, launch.steps)
    # If an evaluation changed the state after the checkpoint was saved, it must run again.
    done = facts.evaluated or bool(evaluation and not evaluation.changed_state)
    evaluated = done or not launch.evaluates
    nothing_left = last_step == step and evaluated and not saved.has_damaged_checkpoints
    return Plan(
        attempt=max(facts.attempt, saved.last_attempt) + 1,
        moment=Moment(step, facts.epoch, saved.next_epoch, last_step == step),
        last_step=last_step,
        ended_early=ended_early,
        evaluated=evaluated,
        early_stopping=(evaluation.early_stopping if done and evaluation else None)
        or facts.standing,
        only_restores=nothing_left and saved.last_attempt_finished,
    )


def last_step_by_limits(step: int, steps_left: int | None, steps: int | None) -> int | None:
    """The last step of a run that is at `step`, and whose data lasts for `steps_left` more."""
    limits = [steps, None if steps_left is None else step + steps_left]
    return min((max(step, limit) for limit in limits if limit is not None), default=None)


def require_same_run(
    step: int, facts: RunFacts, outline: Outline, launch: Launch, path: str
) -> None:
    """Refuse the changes that no consent can allow. `path` is the checkpoint's."""
    before = facts.conditions
    is_stream = not (before.is_pipeline or launch.is_pipeline)
    stream = drift.changes(before.stream, launch.stream) if is_stream else []
    settings = launch.settings.changes_since(before.settings)
    problems = [str(change) for change in stream if not drift.may_change(change.key)]
    problems += [str(change) for change in settings if change.key in launch.settings.fixed]
    if not is_stream:
        problems = _pipeline_problems(before, launch) or problems
    elif how := fingerprint.difference(before.data, launch.data):
        problems.append(f"data.train: the training data has changed; {how}")
    if structure := differences(facts.outline, outline):
        problems += [str(change) for change in settings if str(change) not in problems]
        problems += structure
    if problems:
        raise Refused(
            f"This is not the run that was saved at step {step}:{listed(problems)}\n"
            "No consent can allow that. Change it back, or start a new run from these weights: "
            f"set another run_dir, and init_from={shlex.quote(path)}"
        )


def _pipeline_problems(before: Conditions, launch: Launch) -> list[str]:
    if before.is_pipeline != launch.is_pipeline:
        kinds = {True: "a pipeline of your own", False: "a Stream"}
        return [
            f"the data was {kinds[before.is_pipeline]} and is now {kinds[launch.is_pipeline]}, "
            "and neither can go on from the other's position"
        ]
    then, now = (data[PIPELINE]["hosts"] for data in (before.data, launch.data))
    if then == now:
        return []
    return [
        f"the number of hosts was {then} and is now {now}. A pipeline has one state for each "
        "host; only a jr.Stream can go on with another number of hosts"
    ]


def consented_changes(
    step: int, facts: RunFacts, latest: Attempt | None, launch: Launch, timing: Timing
) -> list[ConsentedChange]:
    """Every change consented to so far, those of this launch included. Others are refused."""
    recorded = latest.changes if latest else facts.changes
    changes = launch.needing_consent(facts.conditions, timing)
    new = [change for change in changes if not drift.was_consented(change, recorded)]
    asked = {change.key: change.key for change in changes}
    if drift.BATCH_RAMP in asked:
        asked[drift.BATCH_SIZE] = drift.BATCH_RAMP  # It is the ramp's last size.
    allows = functools.partial(drift.covers, launch.allow_change)
    if refused := [c for c in new if not (allows(c.key) or allows(asked[c.key]))]:
        flags = " ".join(dict.fromkeys(f"--allow-change {asked[c.key]}" for c in refused))
        rates = launch.rate_change(facts.conditions, timing)
        effects = "".join(f"{line}\n" for line in (*rates.warnings, *rates.reasons))
        raise Refused(
            f"Settings have changed since step {step}:{listed([*map(str, refused)])}\n{effects}"
            f"Change them back, or go on with the new ones by adding {flags} "
            "(in Python: allow_change=[...])."
        )
    new += _replaced_objects(step, facts, recorded, launch)
    if latest:  # A return to the checkpoint's own value needs no consent, but is a change too.
        keys = {change.key for change in changes}
        timing = replace(timing, last_step_before=latest.last_step)
        new += [c for c in launch.needing_consent(latest.conditions, timing) if c.key not in keys]
    return [*recorded, *(change.consented_at(step) for change in new)]


def _replaced_objects(
    step: int, facts: RunFacts, recorded: list[ConsentedChange], launch: Launch
) -> list[Change]:
    now = launch.checksums
    keys = [key for key, before in facts.objects.items() if now.get(key, before) != before]
    change = Change(
        drift.OBJECTS, *(objects.digest(x[key] for key in keys) for x in (facts.objects, now))
    )
    if not keys or drift.was_consented(change, recorded):
        return []
    if not drift.covers(launch.allow_change, drift.OBJECTS):
        raise Refused(
            f"Training data has been replaced since step {step}, going by the bucket's checksums:"
            f"{listed([launch.objects[key].name for key in keys])}\n"
            "Put the original back. S3 may also give the same bytes another checksum when they are "
            "uploaded again. If that is all, or to train on the new data, add --allow-change "
            f"{drift.OBJECTS} (in Python: allow_change=[...])."
        )
    return [change]


def check_first_batch(
    digest: str, saved: SavedRun, changes: list[ConsentedChange], now: Conditions, launch: Launch
) -> tuple[list[ConsentedChange], str | None]:
    """Compare the first batch's digest with the digest that the checkpoint stored for it.

    Returns the consented changes, with a changed transform added, and a warning if there is one.
    """
    before, expected = saved.facts.conditions, saved.facts.next_batch
    consented = any(x["key"] == drift.TRANSFORM for x in changes[len(saved.facts.changes) :])
    is_comparable = drift.same_next_batch(before.stream, now.stream, saved.step + 1)
    if expected in (None, digest) or not is_comparable or consented:
        return changes, None
    if launch.transform_may_change:
        return [*changes, Change(drift.TRANSFORM, expected, digest).consented_at(saved.step)], None
    what = f"The batch of step {saved.step + 1} is not the one that this run had read for it"
    same_platform = environment.same_host_platform(before.environment, now.environment)
    if launch.is_pipeline:
        if expected == NO_MORE_BATCHES:
            what = f"The data had ended at step {saved.step}, and now there is more"
        elif digest == NO_MORE_BATCHES:
            what = f"This run had read a batch for step {saved.step + 1}, and now the data ends"
        elif not same_platform:
            return (
                changes,
                f"{what}. Another processor or NumPy may be why. If not: {INEXACT_PIPELINE}",
            )
        raise Refused(
            f"{what}. {INEXACT_PIPELINE} Fix that, or go on with the batches as they come by "
            f"adding --allow-change {drift.TRANSFORM} (in Python: allow_change=[...])."
        )
    if launch.computes_records and not same_platform:
        causes = (
            "processor, NumPy or Pillow" if "pillow" in now.environment else "processor or NumPy"
        )
        return changes, f"{what}. Another {causes} may be why; the records are the same."
    raise Refused(
        f"{what}: a transform or the data has changed, or a transform draws from a generator "
        "other than the one it is given. Change it back, or go on with the new batches by "
        f"adding --allow-change {drift.TRANSFORM} (in Python: allow_change=[...])."
    )


def differences(before: Outline, now: Outline) -> list[str]:
    found = [f"{name} is missing from the state" for name in before if name not in now]
    found += [f"{name} is not in the checkpoint" for name in now if name not in before]
    return found + [
        f"{name} was {before[name]['type']} and is now {leaf['type']}"
        for name, leaf in now.items()
        if name in before and before[name]["type"] != leaf["type"]
    ]


def listed(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "".join(f"\n  {line}" for line in lines[:_MOST_LISTED] + more)
