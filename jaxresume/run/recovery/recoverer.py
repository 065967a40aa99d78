"""One attempt's part in recovering: watch the steps, and record and announce each decision."""

from dataclasses import dataclass

from jaxresume import messages
from jaxresume.checkpoint.facts import SpikeWatch, Totals
from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.run.directory import recoveries
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.recoveries import Recoveries, Recovery, Spike
from jaxresume.run.directory.rows import Row
from jaxresume.run.options import Options
from jaxresume.run.recovery import decisions, detector, evidence
from jaxresume.run.resume.drift import ramp_of
from jaxresume.run.writer import NullWriter, RunWriter


class NewAttemptNeeded(Error):
    """The run goes on from a checkpoint, in this process. It never reaches the caller's code."""


@dataclass
class Recoverer:
    """Every host knows which steps to save. Only host 0 checks the losses, and decides.

    At a spike, host 0 raises `NewAttemptNeeded`, which reaches the other hosts like any failure.
    A delay does no harm: nothing is saved or evaluated until all earlier steps have been checked.
    """

    directory: RunDirectory
    attempt: Attempt
    options: Options
    known: Recoveries
    watch: SpikeWatch | None
    writer: RunWriter | NullWriter
    _spike: Spike | None = None
    _has_warned: bool = False

    def __post_init__(self) -> None:
        self.policy = self.options.on_spike
        self._ramp = ramp_of(self.attempt.conditions.stream)
        self._gaps_ahead = {step for step in self.known.gaps if step > self.attempt.step + 1}
        self._steps_to_save = set()
        if self.policy and self.watch:
            self._steps_to_save.add(self.watch.since)
            if unchecked := self.known.unchecked:
                # If the spike comes again, the run then needs no third pass to reach the gap.
                first, _ = decisions.steps_to_skip(unchecked.spike, self.policy, self.watch.since)
                self._steps_to_save.add(first - 1)

    @property
    def may_need_new_attempt(self) -> bool:
        return bool(self.policy or self._gaps_ahead)

    def needs_checkpoint(self, step: int) -> bool:
        return step in self._steps_to_save

    def gap_follows(self, step: int) -> bool:
        return step + 1 in self._gaps_ahead

    def check_row(self, row: Row, totals: Totals, examples: int, has_loss: bool) -> None:
        """Raise `NewAttemptNeeded` at a spike. Call it for each row of the history, in order."""
        assert self.policy
        assert self.watch
        if row.skipped:
            self.watch, self._spike = detector.after_skipped(
                self.watch, row.step, totals.skipped_in_a_row, self.options.max_skipped_steps
            )
        elif has_loss:
            self.watch, self._spike = detector.after_loss(
                self.watch, self.policy, row.step, row.loss, examples, self._ramp
            )
        elif not (self.watch.losses or self._has_warned):
            self._has_warned = True
            log.warning(
                f"on_spike needs the loss, and step {row.step} has logged none. Call "
                "run.log(loss=...) in the loop's body."
            )
        if self._spike:
            raise NewAttemptNeeded(decisions.describe(self._spike))
        if (unchecked := self.known.unchecked) and row.step >= unchecked.spike.found_at:
            self._close_the_check(unchecked)

    def last_in_history(self, dispatched: int) -> int:
        """The steps that were dispatched after a spike get no row."""
        return self._spike.found_at if self._spike else dispatched

    def decide(self) -> str:
        """Record what the next attempt is to do. Returns why this one ends."""
        if (spike := self._spike) is None:
            return "a gap follows"
        assert self.policy
        assert self.watch
        what, unchecked = decisions.describe(spike), self.known.unchecked
        number, policy, earliest = self.attempt.number, self.policy, self.watch.since
        if unchecked and (
            decisions.has_come_before(self.known, spike) or not self._must_be_equal(unchecked)
        ):
            self._store(decisions.skip(self.known, spike, number, policy, earliest))
            skipped = messages.steps(*decisions.steps_to_skip(spike, policy, earliest))
            # With no number, two recoveries could read the same, and the log drops repeats.
            log.warning(
                f"Spike: {what} again. Going back to leave out the batches of {skipped} (recovery "
                f"{self.known.count} of at most {policy.limit})."
            )
            return what
        at_latest = spike.step
        if unchecked:
            self._close_the_check(unchecked)
            # Either pass may be the wrong one, so nothing that this one has saved can be trusted.
            at_latest = unchecked.checked_from or at_latest
        self._store(
            decisions.start_checking(self.known, spike, number, policy, earliest, at_latest)
        )
        log.warning(
            f"Spike: {what}. Going back to see whether it comes again (recovery "
            f"{self.known.count} of at most {policy.limit})."
        )
        return what

    def _close_the_check(self, recovery: Recovery) -> None:
        """Record and log that the second pass differed from the first."""
        self.writer.sync_history()  # In a bucket, its last rows could not be read yet.
        is_fault = self._must_be_equal(recovery)
        differs_at = evidence.first_difference(self.directory, recovery, self.attempt)
        outcome = "machine fault" if is_fault else "not repeated"
        self._store(decisions.with_latest(self.known, outcome=outcome, first_difference=differs_at))
        what = f"The steps up to {recovery.spike.found_at} gave different results the second time"
        what += f", from step {differs_at} on" if differs_at else ""
        if is_fault:
            log.warning(
                f"MACHINE FAULT. {what}, though the devices and settings are the same. Check the "
                "hardware, and check that your step is deterministic. No batch is left out."
            )
        else:
            log.warning(
                f"{what}, and the spike did not come again. The two passes may round differently, "
                "so this proves no fault. The run continues from the second pass."
            )

    def _must_be_equal(self, recovery: Recovery) -> bool:
        return evidence.must_be_equal(self.directory, recovery, self.attempt, self.options.settings)

    def _store(self, known: Recoveries) -> None:
        self.writer.check()
        recoveries.write(self.directory, self.attempt.number, known)
        self.known = known
