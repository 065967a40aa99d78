"""The self-check: steps that a crash lost are run again, and compared with what was written."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxresume import messages
from jaxresume.checkpoint.facts import Conditions
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import Attempt, InferredAttempt, RunDirectory
from jaxresume.run.directory.rows import Row, read_rows
from jaxresume.run.resume import drift, environment, strictness
from jaxresume.run.resume.drift import Settings, Timing
from jaxresume.run.resume.plan import INEXACT_PIPELINE, Launch


@dataclass
class _Witness:
    """An earlier attempt's rows past the checkpoint, and how much of them has to be equal."""

    number: int
    same_platform: bool
    same_losses_until: float  # the last step whose loss must be equal
    rows: Iterator[Row]
    row: Row | None = field(init=False)

    def __post_init__(self) -> None:
        self.row = next(self.rows, None)

    def take(self, step: int) -> Row | None:
        found = None
        while self.row is not None and self.row.step <= step:
            found = self.row if self.row.step == step else None
            self.row = next(self.rows, None)
        return found


class Replay:
    def __init__(self, directory: RunDirectory, attempt: Attempt, launch: Launch) -> None:
        self._launch = launch
        self._witnesses = list(_witnesses(directory, attempt, launch))[::-1]
        self._verdicts: list[tuple[int, str]] = []

    def check(self, row: Row) -> str | None:
        """Compare a new row with the latest earlier one for its step, if there is any."""
        taken = [(witness, witness.take(row.step)) for witness in self._witnesses]
        self._witnesses = [witness for witness in self._witnesses if witness.row]
        sound = ((old, by) for by, old in taken if old and not _shows_damage(old, row, by))
        verdict = next((self._judge(row, old, witness) for old, witness in sound), None)
        if verdict == _SAME_BATCHES and self._verdicts and self._verdicts[-1][1] == "identical":
            self.conclude()  # The steps so far have been compared in full.
        if verdict:
            self._verdicts = [*self._verdicts[:1], (row.step, verdict)]
        if not self._witnesses:
            self.conclude()
        return verdict

    def conclude(self) -> None:
        if self._verdicts:
            (first, _), (last, verdict) = self._verdicts[0], self._verdicts[-1]
            log.info(f"{messages.steps(first, last)} run again: {verdict}")
            self._verdicts = []

    def _judge(self, row: Row, old: Row, witness: _Witness) -> str:
        so_far = self._verdicts[-1][1] if self._verdicts else "identical"
        where = f"Step {row.step} was run before, by attempt {witness.number}"
        is_pipeline = self._launch.is_pipeline  # Then the records are not known.
        moved = (row.epoch, row.offset, row.records) != (old.epoch, old.offset, old.records)
        if moved and not is_pipeline:
            raise Refused(f"{where}, on other records. The order of the data has changed.")
        if row.batch != old.batch:
            elsewhere = self._launch.computes_records and not witness.same_platform
            if not (elsewhere or self._launch.transform_may_change):
                raise Refused(
                    f"{where}, with another batch (digest {old.batch}, now {row.batch}). "
                    f"{INEXACT_PIPELINE if is_pipeline else _INEXACT_STREAM} Fix that, "
                    f"or go on regardless with --allow-change {drift.TRANSFORM}."
                )
            if is_pipeline and so_far != _OTHER_BATCHES:
                self._report(f"{where}, with another batch. {INEXACT_PIPELINE}", drift.TRANSFORM)
            elif not is_pipeline and so_far != _OTHER_BYTES:
                finding = f"{where}, and the same records now give other bytes."
                self._report(finding, drift.TRANSFORM)
            return _OTHER_BATCHES if is_pipeline else _OTHER_BYTES
        if so_far in (_OTHER_BYTES, _OTHER_BATCHES, _OTHER_LOSS):
            return so_far
        if row.step > witness.same_losses_until:
            return _SAME_BATCHES
        if (row.loss, row.skipped) != (old.loss, old.skipped):
            self._report(
                f"THIS RESUME IS NOT EXACT. {where}, on the same batch, devices and settings, with "
                f"the loss {old.loss}; now it is {row.loss}. The step depends on "
                "something outside the state, or is not deterministic, or its code has changed.",
                drift.CODE,
            )
            return _OTHER_LOSS
        return so_far

    def _report(self, finding: str, key: str) -> None:
        """Warn, or in a strict run refuse."""
        # The refusal comes before the new row is written, so the next launch is refused too.
        strictness.refuse_if_strict(finding, key, self._launch, on_all_hosts=False)
        log.warning(finding)


_SAME_BATCHES = "the same batches (losses not compared, as they may differ here)"
_OTHER_BYTES = "the same records, other bytes"
_OTHER_BATCHES = "OTHER BATCHES"
_OTHER_LOSS = "the same batches, BUT OTHER LOSSES"
_INEXACT_STREAM = (
    "The same records gave other bytes: the data has changed, or a transform has changed or draws "
    "from a generator other than the one it is given."
)


def _shows_damage(old: Row, new: Row, witness: _Witness) -> bool:
    """Whether a row with no checksum differs from the new one in a way that no run could cause."""
    if old.has_checksum:
        return False
    # Other records or other bytes give an unrelated digest, never one with a digit or two changed.
    digests = ((old.records, new.records), (old.batch, new.batch))
    nearly = any(0 < sum(map(operator.ne, str(a), b)) <= 2 for a, b in digests)
    same_data = all(a == b for a, b in digests)
    misplaced = same_data and (old.epoch, old.offset) != (new.epoch, new.offset)
    impossible_loss = _fits_float32(new.loss) and not _fits_float32(old.loss)
    impossible_loss = impossible_loss and new.step <= witness.same_losses_until
    if damaged := nearly or misplaced or impossible_loss:
        log.warning(
            f"The row of step {new.step} in the history of attempt {witness.number} is damaged, "
            "so that step is not compared."
        )
    return damaged


def _fits_float32(loss: float | None) -> bool:
    with np.errstate(over="ignore"):
        return loss is None or float(np.float32(loss)) == loss


def _witnesses(directory: RunDirectory, attempt: Attempt, launch: Launch) -> Iterator[_Witness]:
    now, settings = attempt.conditions, launch.settings
    base = _before_refusals(directory, attempt, settings)
    # For each attempt that grew from that checkpoint: were its batches ours, and until when
    # were its losses?
    alike: dict[int | None, tuple[bool, float]] = {}
    for old in directory.attempts(since=base.origin or 0):
        if old.number == base.origin or (old.origin, old.step) == (base.origin, base.step):
            batches, losses = True, math.inf
        elif old.step > base.step and old.origin in alike:
            batches, losses = alike[old.origin]
        else:
            continue
        known = not isinstance(old, InferredAttempt)
        batches = batches and known and _same_batches(old.conditions, now)
        losses = min(losses, _same_arithmetic_until(old, attempt, settings))
        alike[old.number] = (batches, losses)
        stands = old.number > launch.undone_through
        if batches and stands and _transform_changes(old) == _transform_changes(attempt):
            rows = read_rows(directory.history(old.number), attempt.step + 1)
            platform = environment.same_host_platform(old.conditions.environment, now.environment)
            witness = _Witness(old.number, platform, losses, rows)
            if witness.row:
                yield witness


def _before_refusals(directory: RunDirectory, attempt: Attempt, settings: Settings) -> Attempt:
    """The attempt whose starting point decides which old rows are compared. Usually `attempt`.

    An earlier attempt may have saved a step that was equal, and been refused at a later step. The
    rows that it was compared with must still count, or a rerun would not be refused.
    """
    base = attempt
    for earlier in itertools.islice(directory.lineage(attempt), 1, None):
        if not (
            _same_batches(earlier.conditions, attempt.conditions)
            and _same_arithmetic_until(earlier, attempt, settings) > attempt.step
            and (directory.ending(earlier.number) or {}).get("outcome") == "refused"
        ):
            break
        base = earlier
    return base


def _same_arithmetic_until(old: Attempt, new: Attempt, settings: Settings) -> float:
    """The last step for which both attempts must give the same loss; 0 if there is none."""
    before, now = old.conditions.environment, new.conditions.environment
    if not (
        environment.repeats(now)
        and not environment.changes(before, now, settings)
        and environment.same_code(before, now)
        and _transform_changes(old) == _transform_changes(new)
    ):
        return 0
    if not (changes := settings.changes_since(old.conditions.settings)):
        return math.inf
    timing = Timing(new.step, new.step, old.last_step, new.last_step)
    rates = settings.rate_change(old.conditions.settings, timing)
    # A run has made at most as many updates as steps.
    return rates.same_for if all(change.key in rates.keys for change in changes) else 0


def _same_batches(before: Conditions, now: Conditions) -> bool:
    return (before.stream, before.data) == (now.stream, now.data)


def _transform_changes(attempt: Attempt) -> int:
    return sum(change["key"] == drift.TRANSFORM for change in attempt.changes)
