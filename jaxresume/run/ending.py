"""End an attempt: let pending work complete, save nothing new, and record how it ended."""

from collections.abc import Callable

from jaxresume import hosts, messages, peers
from jaxresume.errors import EarlyExit, Error, Preempted, SaveFailed
from jaxresume.messages import log
from jaxresume.run.context import AttemptContext
from jaxresume.run.control.signals import Signals
from jaxresume.run.control.voter import Voter
from jaxresume.run.directory.attempts import outcome_of

# How long a save in flight may still take once another host has ended.
_LAST_SAVE_SECONDS = 10


class Ending:
    def __init__(self, context: AttemptContext, signals: Signals, voter: Voter) -> None:
        self._saver, self._writer = context.saver, context.writer
        self._signals, self._voter, self._recorder = signals, voter, context.recorder

    def close(
        self,
        error: BaseException | None,
        step: int,
        *,
        finished: bool,
        finish_called: bool,
        settle: Callable[[], None],
    ) -> None:
        """Finish the pending work, and record the ending.

        `error` is the exception that ended the `with` block, if any. If another error explains the
        failure better, that error is raised.
        """
        failure = peers.explain(error)
        peers.report(failure)
        actions: list[Callable[[], None]] = [self._writer.conclude_replay]
        # A save cannot complete without every host, and would be waited for in vain.
        if failure is error and not (hosts.count() > 1 and isinstance(error, SaveFailed)):
            # A spike that was not acted on is not saved, so a resume meets it again.
            drop = self._recorder.drop_steps_past_a_spike
            actions = [settle, drop, self._saver.wait, self._voter.raise_own_failure, *actions]
        else:
            peers.leave_at_exit_if(lambda: self._saver.busy, getattr(failure, "exit_code", 1))
        failure = _do_all([*actions, self._writer.close], failure)
        if failure is None and not finished and self._signals.stop:
            failure = Preempted(self._signals.stop)
        if self._saver.committed < step:
            unsaved = messages.steps(self._saver.committed + 1, step)
            hint = " run.finish() needs no break." if finish_called and not failure else ""
            log.warning(f"The loop ended with {unsaved} unsaved; a resume will redo that.{hint}")
        try:
            self._writer.end(step, *outcome_of(failure, finished))
        except Error as late:
            if failure is None or isinstance(failure, EarlyExit):
                raise
            log.debug(f"How the attempt ended could not be recorded: {late}")
        if failure is not None and failure is not error:
            raise failure

    def end_for_recovery(self, step: int, reason: str) -> None:
        """End this attempt so that the process can begin the next. No save may be running."""
        self._writer.conclude_replay()
        self._writer.close()
        self._writer.end(step, "recovering", reason)

    def abandon(self, error: Error, step: int, finished: bool) -> None:
        """Called from another thread, while the loop waits for a host that has ended."""
        self._saver.wait(_LAST_SAVE_SECONDS)
        _do_all([self._writer.close], error)
        self._writer.end(step, *outcome_of(error, finished))

    def after_hang(self, why: str, step: int) -> None:
        self._writer.end(step, "failed", why)
        peers.report(Error(why))


def _do_all(
    actions: list[Callable[[], None]], failure: BaseException | None
) -> BaseException | None:
    """Call every function, even if some fail. Returns the first failure, and logs later ones."""
    for action in actions:
        try:
            action()
        except Exception as late:
            if failure is None or isinstance(failure, EarlyExit):
                failure = peers.explain(late)
            elif str(late) not in str(failure):
                log.error(str(late))
    return failure
