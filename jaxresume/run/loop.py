"""The order of events between steps: record, save, evaluate, stop."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from jaxresume import hosts, messages
from jaxresume.checkpoint import snapshot
from jaxresume.data import fingerprint
from jaxresume.data.cursor import Cursor
from jaxresume.data.digest import as_text
from jaxresume.data.formats import warn_of_unknown_format
from jaxresume.data.stream import Pipeline, Stream
from jaxresume.errors import Error, Preempted, Stopped
from jaxresume.messages import log
from jaxresume.run.control.agreement import Flags
from jaxresume.run.control.signals import Signals
from jaxresume.run.control.watchdog import Watchdog
from jaxresume.run.ending import Ending
from jaxresume.run.loader import Batch, DeviceBatch, DeviceLoader
from jaxresume.run.options import Options
from jaxresume.run.recorder import PendingStep, as_numbers, marker_for, scalars
from jaxresume.run.resume.opening import AttemptContext
from jaxresume.run.saving.triggers import Moment

# After dispatching step n the loop waits for step n - 2: the device never idles, and a stop
# never has more than three steps to wait for.
_AHEAD = 2
# How long a save waits for the next batch, whose digest it would like to carry.
_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.05
_LOOK_SECONDS = 1


class Loop:
    """Each decision rests on the step and on `Agreement.known`, so all hosts take it alike."""

    def __init__(self, options: Options, opened: AttemptContext, signals: Signals) -> None:
        self._options, self._opened, self._signals = options, opened, signals
        self._state = opened.state
        self._ledger, self._saver, self._owner = opened.ledger, opened.saver, opened.owner
        self._agreement, self._triggers = opened.agreement, options.triggers
        self._ending = Ending(opened, signals)
        self._watchdog = Watchdog(
            options.hang_timeout, lambda why: self._ending.after_hang(why, self.at.step)
        )
        self.at, self.last_step = opened.moment, opened.last_step
        self._tracking, self._standing = opened.tracking, opened.standing
        self._entry: PendingStep | None = None
        self._logged: dict[str, Any] | None = None  # a dict only while the loop's body runs
        self._evaluation_changed_state: Callable[[], bool] | None = None  # set while one runs
        self._evaluated_at = 0
        self._evaluation_data = ""  # a digest of the streams that the first evaluation read
        self._finish_called = False  # on this host
        self._finish_agreed = self._warned = False
        self._finished = self.at.last and opened.evaluated
        self._lost: Exception | None = None
        self._looked_at = time.monotonic()

    def steps(self) -> Iterator[Batch]:
        self._watchdog.start()
        self._ask()
        if not self._opened.evaluated:
            self._evaluate_if_due()
        while not self.at.last:
            self._stop_if_told()
            fed = self._begin_step()
            yield fed.batch
            self._record(fed)
            self._finish_if_told()
            self._save_if_due()
            self._evaluate_if_due()
        self._drain()
        self._watchdog.stop()
        hosts.together("prune", lambda: self._owner.prune() if self._owner else None)
        self._finished = True

    def _begin_step(self) -> DeviceBatch:
        fed, step = next(self._opened.feed), self.at.step + 1
        self.at = Moment(step, fed.span.start.epoch, fed.span.end.epoch, step == self.last_step)
        self._logged = {}
        if (tokens := fed.batch.get("tokens")) is not None and tokens.ndim == 2:
            self._tracking.tokens_per_example = tokens.shape[1] - 1
        return fed

    def _record(self, fed: DeviceBatch) -> None:
        step, values, self._logged = self.at.step, self._logged or {}, None
        marker = marker_for(values, self._state.tree)
        self._settle(step - _AHEAD)
        digest = self._vote(fed.share)
        self._entry = PendingStep(step, fed.span, digest, fed.records, values, time.time(), marker)
        self._ledger.add(self._entry)
        self._saver.let_start()
        # A loop that waited for this step itself gets its row now. The first step is always
        # waited for, because speeds are measured from the moment when it is reported.
        self._settle(step if step == self._opened.moment.step + 1 else step - _AHEAD)
        self._fail_if_told()

    def _settle(self, through: int) -> None:
        self._ledger.settle(through)
        self._watchdog.beat()
        for row, totals in self._ledger.unreported():
            self._tracking.step(row, totals.skipped, self.last_step)

    def _vote(self, share: Any = None) -> Any:
        self._agreement.hear()
        stop, limit = self._signals.read_stop(), self._options.max_time
        inbox = self._owner.inbox if self._owner else None
        flags = Flags(
            sigterm=stop == "SIGTERM",
            ctrl_c=stop == "Ctrl-C",
            sighup=stop == "SIGHUP",
            sigusr2=stop == "SIGUSR2",
            sigxcpu=stop == "SIGXCPU",
            # The deadline lets each attempt make one step, so that a run always gets somewhere.
            deadline=self.at != self._opened.moment
            and time.monotonic() >= self._options.began + (limit or math.inf),
            request=self._signals.save or bool(inbox and inbox.wants_save),
            timer=self._triggers.timer_is_up(time.monotonic() - self._saver.begun_at),
            saving=self._saver.busy,
            failed=self._trouble() is not None,
            stop_request=bool(inbox and inbox.wants_stop),
            # An evaluation that a stop breaks off is done again, and then calls finish() again.
            finish=self._finish_called and not self._evaluation_changed_state,
        )
        return self._agreement.vote(flags, share)

    def _ask(self) -> Flags:
        """A vote that is waited for."""
        self._vote()
        self._agreement.hear()
        self._fail_if_told()
        return self._agreement.known

    def _trouble(self) -> Exception | None:
        if self._owner and time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            try:
                self._owner.check()
            except Error as error:
                self._lost = error
        return self._ledger.failure or self._saver.failure or self._lost

    def _raise_trouble(self) -> None:
        if trouble := self._trouble():
            raise trouble

    def _fail_if_told(self) -> None:
        if self._agreement.known.failed:
            hosts.together("raise a host's failure", self._raise_trouble)

    def _finish_if_told(self) -> None:
        """A host that did not call finish() hears of it a step later, unless it waits anyway."""
        agreement, at = self._agreement, self.at
        waits = self._triggers.saves(at) or self._evaluation_is_due()
        if (
            agreement.known.finish
            or (waits and agreement.votes_to_finish())
            or (self._finish_called and agreement.votes_to_finish() == hosts.count())
        ):
            self._finish()

    def _next_step_finishes(self) -> bool:
        """Then nothing may be saved before it: a resume would not know of the call to finish()."""
        return not self._finish_agreed and self._agreement.votes_to_finish() > 0

    def _save_if_due(self) -> None:
        reasons, known = self._triggers.saves(self.at), self._agreement.known
        if reasons or not known.saving:  # These two wait their turn.
            reasons += ["time"] * known.timer + ["request"] * known.request
        if reasons and not self._next_step_finishes():
            self._save(reasons)
        elif not self._warned and self._triggers.unprotected(
            time.monotonic() - self._saver.begun_at
        ):
            self._warned = True
            log.warning("Nothing has been saved for ten minutes. Set checkpoint.every (every=).")

    def _save(self, reasons: list[str]) -> None:
        at, entry, since = self.at, self._entry, time.monotonic()
        if entry is None or self._saver.begun == at.step:
            return
        self._wait_for_save()
        self._signals.save = False
        if self._owner:
            self._owner.take_requests()
        parts = hosts.gather("the next batch", self._opened.feed.next_digest(_PATIENCE_SECONDS))
        facts = {
            **self._opened.constants,
            "reasons": reasons,
            "time": time.time(),
            "epoch": at.epoch,
            "evaluated": self._evaluated_at == at.step,
            "finished": self._finish_agreed,
            "standing": asdict(self._standing),
            "next_batch": None if None in parts else as_text(sum(filter(None, parts))),
        }

        def describe() -> dict[str, Any]:
            return {**facts, "totals": asdict(self._ledger.seal(entry))}

        state = hosts.together("check the state", self._state.for_saving)
        with self._watchdog.excused():
            self._saver.begin(at.step, state, entry.span.end, describe, since)
        self._ask()  # What was known is out of date: this save has answered timer and request.

    def _wait_for_save(self) -> None:
        # A device that hangs is no slow save, so the step itself is awaited under the watchdog.
        self._settle(self._saver.begun)
        with self._watchdog.excused():
            while self._ask().saving:
                # Not for good: after another host's failure, Orbax would wait twenty minutes.
                self._saver.wait(_POLL_SECONDS)

    def _drain(self) -> None:
        self._settle(self.at.step)
        self._wait_for_save()

    def _evaluation_is_due(self) -> bool:
        return self._options.evaluate is not None and self._triggers.evaluates(self.at)

    def _evaluate_if_due(self) -> None:
        evaluate, step = self._options.evaluate, self.at.step
        if evaluate is None or not self._evaluation_is_due():
            return
        self._settle(step)
        self._ask()
        self._stop_if_told()
        agreed_before, self._evaluation_changed_state = self._finish_agreed, self._state.watch()
        try:
            metrics = as_numbers(scalars(evaluate(self._state.tree)))
            changed = self._evaluation_changed_state()
        finally:
            self._evaluation_changed_state = None
        self._evaluated_at = step
        self._watchdog.beat()
        log.info(f"evaluation at step {step}: {messages.metrics(metrics)}")
        self._tracking.evaluation(step, metrics)
        out_of_patience = hosts.on_first("early stopping", lambda: self._loses_patience(metrics))
        if out_of_patience or any(hosts.gather("who has called finish()", self._finish_called)):
            self._finish()
        finishes = self._finish_agreed and not agreed_before
        data = self._evaluation_data
        marks = {"finished": finishes, "eval_changed_state": changed}
        fields: dict[str, Any] = {"eval": metrics, "standing": asdict(self._standing)}
        if data:
            fields["eval_data"] = data

        def note() -> bool:
            self._ledger.note(step, **fields, **{key: True for key in marks if marks[key]})
            return self._owner is not None and self._owner.score(step, metrics, data)

        if (
            reasons := ["best"] * hosts.on_first("record the evaluation", note)
            + ["last"] * finishes
        ):
            self._save(reasons)
        self._ask()

    def _loses_patience(self, metrics: Mapping[str, float | None]) -> bool:
        patience = self._options.patience
        # An evaluation that only the limit brought about would not be there in a longer run.
        if not self._triggers.evaluates(replace(self.at, last=False)):
            return False
        self._standing = now = patience.after(self._standing, metrics)
        if spent := patience.is_spent(now) and not self.at.last:
            log.info(f"stopping early: no better {patience.metric} in {now.waited} evaluations")
        return spent

    def batches(self, stream: Stream) -> Iterator[Batch]:
        pipeline = Pipeline(stream)
        warn_of_unknown_format(pipeline.source)
        is_first = self._evaluation_changed_state and not self._evaluated_at
        if is_first and self._options.retention.keep_best:
            self._evaluation_data = fingerprint.digest(pipeline.source, self._evaluation_data)
        feed = DeviceLoader(pipeline, self._opened.batch_sharding, Cursor())
        with contextlib.closing(feed):
            for fed in feed:
                self._watchdog.beat()
                if self._evaluation_changed_state:
                    self._vote()
                    self._fail_if_told()
                    self._stop_if_told()
                yield fed.batch

    def _stop_if_told(self) -> None:
        if (reason := self._agreement.known.stop) and not self._next_step_finishes():
            again = "; press it again to leave at once" if reason == "Ctrl-C" else ""
            log.info(f"{reason}: stopping after step {self.at.step}{again}")
            # What half an evaluation has done to the state, the whole one would do again.
            if not (self._evaluation_changed_state and self._evaluation_changed_state()):
                self._save([reason])
            self._drain()
            log.info(f"stopped at step {self.at.step}; run the same command again to resume")
            # A request outranks a signal, even one that came first: it means not to restart.
            raise Stopped() if self._agreement.known.stop_request else Preempted(reason)

    def log(self, values: dict[str, Any], copy: bool = True) -> None:
        if self._logged is None:
            raise RuntimeError("run.log() belongs in the loop's body, where there is a step.")
        self._logged.update(snapshot.copy(scalars(values)) if copy else values)

    def finish(self) -> None:
        if self._logged is None and not self._evaluation_changed_state:
            raise RuntimeError("run.finish() belongs in the loop's body, or in an evaluation.")
        self._finish_called = True
        if hosts.count() == 1:
            self._finish()

    def _finish(self) -> None:
        self._finish_agreed = True
        self.at, self.last_step = replace(self.at, last=True), self.at.step

    def close(self, _: object, error: BaseException | None, __: object) -> None:
        self._watchdog.stop()
        self._ending.close(
            error,
            self.at.step,
            finished=self._finished,
            finish_called=self._finish_called,
            settle=lambda: self._settle(self.at.step),
            raise_trouble=self._raise_trouble,
        )

    def abandon(self, error: Error) -> None:
        self._watchdog.stop()
        self._ending.abandon(error, self.at.step, self._finished)
