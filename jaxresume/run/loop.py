"""The order of events between steps: record, save, evaluate, stop."""

import contextlib
import enum
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from jaxresume import hosts
from jaxresume.checkpoint import snapshot
from jaxresume.checkpoint.retention import ON_SPIKE
from jaxresume.errors import EarlyExit, Error, Preempted, Stopped
from jaxresume.messages import log
from jaxresume.run.context import AttemptContext
from jaxresume.run.control.signals import Signals
from jaxresume.run.control.voter import Voter
from jaxresume.run.control.watchdog import Watchdog
from jaxresume.run.datasets.protocol import Ahead, Dataset, Loader
from jaxresume.run.ending import Ending
from jaxresume.run.evaluation import Evaluator, Reminder
from jaxresume.run.loader import Batch, DeviceBatch
from jaxresume.run.options import Options
from jaxresume.run.recorder import PendingStep, marker_for
from jaxresume.run.recovery.recoverer import NewAttemptNeeded
from jaxresume.run.resume import drift
from jaxresume.run.saving.timer import SaveTimer
from jaxresume.run.saving.triggers import Moment
from jaxresume.run.scalars import scalars

# After dispatching step n the loop waits for step n - 2: the device never idles, and a stop
# never has more than three steps to wait for.
_AHEAD = 2
_POLL_SECONDS = 0.05


class Phase(enum.Enum):
    BETWEEN_STEPS = enum.auto()
    IN_STEP = enum.auto()  # The caller's loop body runs.
    IN_EVALUATION = enum.auto()
    FINISHED = enum.auto()


class Loop:
    """Runs one attempt's steps.

    Each decision depends only on the step and on `Agreement.known`, so all hosts decide the same.
    """

    def __init__(self, options: Options, context: AttemptContext, signals: Signals) -> None:
        plan = context.plan
        self._context, self._triggers = context, options.triggers
        self._ramp = drift.ramp_of(context.facts.conditions.stream)
        self._timer = SaveTimer(options, context)
        self._voter = Voter(options, context, signals, self._timer, self._wants_to_finish)
        self._evaluator = Evaluator(
            options.evaluate,
            options.triggers,
            options.early_stopping,
            plan.early_stopping,
            notes_data=options.retention.keep_best > 0,
        )
        self._ending = Ending(context, signals, self._voter)
        self._watchdog = Watchdog(
            options.hang_timeout, lambda why: self._ending.after_hang(why, self.at.step)
        )
        self.at, self.last_step = plan.moment, plan.last_step
        self._phase = Phase.FINISHED if plan.is_finished else Phase.BETWEEN_STEPS
        self._logged: dict[str, object] = {}
        self._finish_called = False  # on this host
        self._finish_agreed = False

    def steps(self) -> Iterator[Batch]:
        self._watchdog.start()
        self._voter.ask()
        if not self._context.plan.evaluated:
            self._evaluate_if_due()
        self._begin_frozen_copy()
        while not self.at.last:
            self._stop_if_told()
            self._stop_if_no_batch_comes(self._context.loader)
            loaded = self._begin_step()
            yield loaded.batch
            self._record(loaded)
            self._finish_if_told()
            self._end_with_the_data()
            self._save_if_due()
            self._save_for_a_recovery()
            self._evaluate_if_due()
        self._drain()
        self._watchdog.stop()
        hosts.together("prune", self._context.writer.prune)
        self._phase = Phase.FINISHED

    def _begin_frozen_copy(self) -> None:
        """Start to write the frozen leaves. A first save at a preemption would have no time to."""
        saver, state = self._context.saver, self._context.state.tree
        will_step = not (self.at.last or self._context.agreement.known.stop)
        if will_step and saver.frozen and saver.frozen.are_in(state):
            with self._watchdog.paused():
                saver.check_frozen(state)

    def _begin_step(self) -> DeviceBatch:
        loaded, step = next(self._context.loader), self.at.step + 1
        span = loaded.span
        self.at = Moment(step, span.start.epoch, span.end.epoch, step == self.last_step)
        self._phase, self._logged = Phase.IN_STEP, {}
        if self._ramp and step in self._ramp.steps[1:]:
            self._begin_batch_size(self._ramp.size_at(step))
        self._context.recorder.speedometer.note_batch(loaded.batch)
        return loaded

    def _begin_batch_size(self, size: int) -> None:
        log.info(f"the batch size is {size} from step {self.at.step} on")
        self._timer.forget_the_pace()
        self._context.recorder.speedometer.start_anew()

    def _record(self, loaded: DeviceBatch) -> None:
        context, step, values = self._context, self.at.step, self._logged
        self._phase = Phase.BETWEEN_STEPS
        marker = marker_for(values, context.state.tree)
        self._settle(step - _AHEAD)
        digest = self._voter.vote_on_step(loaded.share)
        context.recorder.add(
            PendingStep(step, loaded.span, digest, loaded.records, values, time.time(), marker)
        )
        context.saver.let_start()
        # A loop that waited for this step itself gets its row now. The first step is always
        # waited for, because speeds are measured from the moment when it is reported.
        self._settle(step if step == context.plan.moment.step + 1 else step - _AHEAD)
        self._voter.fail_if_told()

    def _settle(self, through: int) -> None:
        self._context.recorder.settle(through)
        self._watchdog.beat()
        for row, totals in self._context.recorder.unreported():
            self._context.reporter.step(row, totals.skipped, self.last_step)

    def _wants_to_finish(self) -> bool:
        # An evaluation that a stop breaks off is done again, and then calls finish() again.
        return self._finish_called and self._phase is not Phase.IN_EVALUATION

    def _finish_if_told(self) -> None:
        """End the run at this step if a host has called finish().

        The other hosts learn of the call one step later, unless a save or an evaluation makes them
        wait for this step's vote.
        """
        agreement = self._context.agreement
        waits = self._triggers.saves(self.at) or self._evaluator.is_due(self.at)
        if (
            agreement.known.finish
            or (waits and agreement.votes_to_finish())
            or (self._finish_called and agreement.votes_to_finish() == hosts.count())
        ):
            self._finish()

    def _end_with_the_data(self) -> None:
        """For data of unknown length: mark this step as the last if no batch follows it."""
        loader = self._context.loader
        if self.at.last or not loader.may_end:
            return
        if loader.look_ahead() is Ahead.NOT_YET:
            self._save_if_due()  # The batch may never come.
        if self._look_ahead(loader) is not Ahead.END:
            return
        if self.last_step:
            log.warning(f"The data ends at step {self.at.step}, short of {self.last_step} steps.")
        self.at, self.last_step = replace(self.at, last=True), self.at.step

    def _look_ahead(self, loader: Loader) -> Ahead:
        """Wait until it is known what comes next, or until the run is told to stop."""
        while (ahead := loader.look_ahead()) in (Ahead.NOT_YET, Ahead.FAILURE):
            # A stop signal to the whole job may be why the pipeline has failed.
            stop = self._voter.ask().stop
            if ahead is Ahead.FAILURE or (stop and not self._next_step_finishes()):
                break
        return ahead

    def _next_step_finishes(self) -> bool:
        """Whether a host has called finish(), and the hosts have not yet agreed on that.

        Nothing may be saved until they have, or a resume would not know of the call.
        """
        return not self._finish_agreed and self._context.agreement.votes_to_finish() > 0

    def _save_if_due(self) -> None:
        reasons, known = self._triggers.saves(self.at), self._context.agreement.known
        if (
            reasons or not known.saving
        ):  # Timed and requested saves let a running save finish first.
            if known.timer:
                reasons.append("time")
            if known.request:
                reasons.append("request")
        if reasons and not self._next_step_finishes():
            self._save(reasons)
        else:
            self._context.saver.warn_if_unprotected(self._triggers)

    def _save_for_a_recovery(self) -> None:
        """Save a step that a recovery needs, and end the attempt if a gap in the data follows."""
        # Batches can be left out only at the start of an attempt.
        recoverer, step = self._context.recoverer, self.at.step
        gap_follows = recoverer.gap_follows(step) and not self.at.last
        if gap_follows or (recoverer.needs_checkpoint(step) and not self._next_step_finishes()):
            self._save([ON_SPIKE])
        if gap_follows:
            raise NewAttemptNeeded

    def _save(self, reasons: list[str]) -> None:
        context, at, since = self._context, self.at, time.monotonic()
        latest = context.recorder.latest
        if latest is None or context.saver.begun == at.step:
            return
        if context.saver.frozen or context.recoverer.policy:
            # The check of frozen leaves waits for this step anyway, and a spike must not be saved.
            # This wait does not count as the save's pause, because the device is still working.
            self._settle(at.step)
            since = time.monotonic()
        self._wait_for_save()
        self._voter.take_save_requests()
        next_batch = context.loader.coming_digest()
        position = context.loader.position(latest.span.end)
        facts = replace(
            context.facts,
            reasons=reasons,
            time=time.time(),
            epoch=at.epoch,
            evaluated=self._evaluator.last_step == at.step,
            finished=self._finish_agreed,
            standing=self._evaluator.early_stopping,
            next_batch=next_batch,
            watch=context.recoverer.watch,
        )
        state = hosts.together("check the state", context.state.for_saving)
        with self._watchdog.paused():
            frozen = context.saver.check_frozen(state)
        if frozen:
            self._wait_for_save()  # of the frozen copy, if it had to be written
        with self._watchdog.paused():
            context.saver.begin(
                at.step,
                state,
                position,
                lambda: replace(facts, totals=context.recorder.seal(latest)),
                since,
                frozen,
            )
        self._voter.ask()  # What was known is out of date: this save answers timer and request.

    def _wait_for_save(self) -> None:
        # Wait for the step with the watchdog on, so that a hung device does not pass as a save.
        self._settle(self._context.saver.begun)
        with self._watchdog.paused():
            while self._voter.ask().saving:
                # Poll, because after another host's failure Orbax would wait for twenty minutes.
                self._context.saver.wait(_POLL_SECONDS)

    def _drain(self) -> None:
        self._settle(self.at.step)
        self._wait_for_save()

    def _evaluate_if_due(self) -> None:
        context, evaluator, step = self._context, self._evaluator, self.at.step
        if not evaluator.is_due(self.at):
            return
        self._settle(step)
        self._voter.ask()
        self._stop_if_told()
        agreed_before, self._phase = self._finish_agreed, Phase.IN_EVALUATION
        try:
            result = evaluator.run(step, context.state)
        finally:
            self._phase = Phase.BETWEEN_STEPS
        self._watchdog.beat()
        self._timer.leave_out_this_step()
        context.reporter.evaluation(step, result.metrics)
        stops = hosts.on_first(
            "early stopping", lambda: evaluator.stops_early(self.at, result.metrics)
        )
        if stops or any(hosts.gather("who has called finish()", self._finish_called)):
            self._finish()
        finished = self._finish_agreed and not agreed_before
        result = replace(result, early_stopping=evaluator.early_stopping, finished=finished)

        def record() -> bool:
            context.recorder.add_evaluation(step, result)
            return context.writer.is_among_the_best(step, result)

        is_best = hosts.on_first("record the evaluation", record)
        reasons = [reason for reason, holds in (("best", is_best), ("last", finished)) if holds]
        if reasons:
            self._save(reasons)
        self._voter.ask()

    def batches(self, dataset: Dataset, name: str) -> Iterator[Batch]:
        with contextlib.closing(dataset.one_pass(self._context.loader.sharding)) as loader:
            if self._phase is Phase.IN_EVALUATION:
                self._stop_if_no_batch_comes(loader)
                self._evaluator.note_data(name, loader.identity)
            reminder = Reminder()
            while loaded := next(loader, None):
                self._watchdog.beat()
                if loader.may_end:
                    reminder.count_batch()
                if self._phase is Phase.IN_EVALUATION:
                    self._voter.vote()
                    self._voter.fail_if_told()
                    self._stop_if_told()
                yield loaded.batch
                if self._phase is Phase.IN_EVALUATION:
                    self._stop_if_no_batch_comes(loader)

    def _stop_if_no_batch_comes(self, loader: Loader) -> None:
        if self._look_ahead(loader) in (Ahead.NOT_YET, Ahead.FAILURE):
            self._stop_if_told()

    def _stop_if_told(self) -> None:
        agreement = self._context.agreement
        if (reason := agreement.known.stop) and not self._next_step_finishes():
            again = "; press it again to leave at once" if reason == "Ctrl-C" else ""
            log.info(f"{reason}: stopping after step {self.at.step}{again}")
            # Do not save a state that an unfinished evaluation has changed. The resume runs that
            # evaluation again, and would make the change twice.
            if not self._evaluator.has_changed_state():
                self._save([reason])
            self._drain()
            log.info(f"stopped at step {self.at.step}; run the same command again to resume")
            raise self._early_exit(reason)

    def _early_exit(self, reason: str) -> EarlyExit:
        # A request outranks a signal, even one that came first: it means not to restart.
        return Stopped() if self._context.agreement.known.stop_request else Preempted(reason)

    def end_for_recovery(self) -> None:
        """After `NewAttemptNeeded`: record the decision, and end this attempt."""
        context = self._context
        context.recorder.drop_steps_past_a_spike()
        self.at = replace(self.at, step=context.recoverer.last_in_history(self.at.step))
        why = hosts.on_first("decide on a spike", context.recoverer.decide)
        self._wait_for_save()
        if reason := context.agreement.known.stop:
            log.info(f"{reason}: stopping; run the same command again to go on with the recovery")
            raise self._early_exit(reason)
        self._watchdog.stop()
        self._timer.close()
        hosts.together("end the attempt", lambda: self._ending.end_for_recovery(self.at.step, why))

    def log(self, values: Mapping[str, object], copy: bool = True) -> None:
        if self._phase is not Phase.IN_STEP:
            raise RuntimeError("run.log() belongs in the loop's body, where there is a step.")
        self._logged.update(snapshot.copy(scalars(values)) if copy else values)

    def finish(self) -> None:
        if self._phase not in (Phase.IN_STEP, Phase.IN_EVALUATION):
            raise RuntimeError("run.finish() belongs in the loop's body, or in an evaluation.")
        self._finish_called = True
        if hosts.count() == 1:
            self._finish()

    def _finish(self) -> None:
        self._finish_agreed = True
        self.at, self.last_step = replace(self.at, last=True), self.at.step

    def close(self, _: object, error: BaseException | None, __: object) -> None:
        self._watchdog.stop()
        self._timer.close()
        self._ending.close(
            error,
            self.at.step,
            finished=self._phase is Phase.FINISHED,
            finish_called=self._finish_called,
            settle=lambda: self._settle(self.at.step),
        )

    def abandon(self, error: Error) -> None:
        self._watchdog.stop()
        self._ending.abandon(error, self.at.step, self._phase is Phase.FINISHED)
