"""What the start of an attempt has to do for the run's recoveries."""

from dataclasses import replace

from jaxresume import hosts
from jaxresume.checkpoint.facts import Conditions, RunFacts, SpikeWatch
from jaxresume.data.cursor import Cursor
from jaxresume.messages import log
from jaxresume.run.directory import positions, recoveries
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.recoveries import LeftOut, Recoveries
from jaxresume.run.directory.step_record import StepRecord
from jaxresume.run.options import Options
from jaxresume.run.recovery import decisions, detector
from jaxresume.run.recovery.recoverer import Recoverer
from jaxresume.run.resume import drift
from jaxresume.run.resume.plan import SavedRun
from jaxresume.run.writer import NullWriter, RunWriter

_RECORDS_IN_THE_LOG = 32


class GoingBack:
    """The stored recoveries, applied to an attempt that is being opened.

    All hosts create this together. `exists` is whether host 0 has found the run.
    """

    def __init__(self, directory: RunDirectory, options: Options, exists: bool) -> None:
        def read() -> dict[str, object]:
            return (recoveries.read(directory) if exists else Recoveries()).to_json()

        self._directory, self._options = directory, options
        self.stored = Recoveries.from_json(hosts.on_first("read the recoveries", read))
        self._gap: LeftOut | None = None

    def order_of_restoring(self, steps: list[int]) -> list[int]:
        return decisions.order_of_restoring(self.stored, steps)

    def without_doubtful_batch(self, saved: SavedRun) -> SavedRun:
        """Drop the checkpoint's digest of the next batch, if that batch caused a spike."""
        # The batch may have been misread, and then the correct batch would be refused.
        doubted = [x.spike.step for x in self.stored.made if x.outcome != "skipped"]
        if saved.step + 1 in doubted and saved.facts.attempt <= self.stored.undone_through:
            return replace(saved, facts=replace(saved.facts, next_batch=None))
        return saved

    def gap_after(self, restored: int) -> int:
        """How many batches to pass over before the attempt's first step."""
        return decisions.after_going_back(self.stored, restored).gaps.get(restored + 1, 0)

    def note_gap(self, before: Cursor, batches: int, conditions: Conditions) -> None:
        self._gap = LeftOut(before.to_state(), batches, conditions.stream, conditions.data)

    def record(self, attempt: Attempt, writer: RunWriter) -> None:
        """Delete the checkpoints of the undone steps, and store the recoveries. Only on host 0.

        Call it only after the restore has succeeded. The recoveries are written last, so after a
        kill the next launch goes back too.
        """
        stored, known, step = self.stored, self._known(attempt.step), attempt.step
        if stored.back_to is not None:
            folder = self._directory.checkpoints
            for later in [each for each in reversed(folder.steps()) if each > step]:
                writer.check()
                folder.delete(later)
            if step > stored.back_to:
                log.warning(
                    f"No sound checkpoint is as old as step {stored.back_to}, so the recovery "
                    f"goes back only to step {step}."
                )
        if stored != Recoveries() or known.policy:
            writer.check()
            recoveries.write(self._directory, attempt.number, known)
        if step and stored.policy != known.policy:
            _announce_policy(stored, known, step)
        if self._gap:
            _announce_gap(step, self._gap)

    def recoverer(
        self, attempt: Attempt, saved: RunFacts, writer: RunWriter | NullWriter
    ) -> Recoverer:
        known = self._known(attempt.step)
        watch = self._watch(attempt, saved, known.rule_since)
        return Recoverer(self._directory, attempt, self._options, known, watch, writer)

    def _known(self, restored: int) -> Recoveries:
        options, known = self._options, decisions.after_going_back(self.stored, restored)
        if self._gap:
            known = decisions.with_left_out(known, restored + 1, self._gap)
        return decisions.with_policy(known, options.on_spike, options.max_skipped_steps, restored)

    def _watch(self, attempt: Attempt, saved: RunFacts, rule_since: int) -> SpikeWatch | None:
        if (policy := self._options.on_spike) is None:
            return None
        reach = detector.reach(policy, self._options.max_skipped_steps)
        # After a change, the steps before it could not be made again.
        if saved.watch is None or _has_changed(attempt, saved):
            return SpikeWatch(since=max(1, attempt.step), reach=reach)
        return replace(saved.watch, since=max(saved.watch.since, rule_since), reach=reach)


def _has_changed(attempt: Attempt, saved: RunFacts) -> bool:
    """Whether a setting or the step's code has changed since the checkpoint."""
    record = StepRecord.of(attempt.conditions.environment)
    is_edited = bool(record and record.check and record.check.is_change)
    return is_edited or len(attempt.changes) > len(saved.changes)


def _announce_policy(stored: Recoveries, known: Recoveries, step: int) -> None:
    if stored.policy and known.policy:
        how = f"has changed ({'; '.join(map(str, drift.changes(stored.policy, known.policy)))})"
    else:
        how = "is on" if known.policy else "is off"
    log.info(f"on_spike {how} from step {step + 1}")


def _announce_gap(step: int, gap: LeftOut) -> None:
    what = f"left out {gap.batches} batches after step {step}"
    if gap.stream:
        log.info(f"{what}, with {positions.name(positions.records_in(gap), _RECORDS_IN_THE_LOG)}")
    else:
        log.info(f"{what}; a pipeline does not say which records those held")
