"""Collect what this host has noticed, and put it to the vote of all hosts."""

import math
import time
from collections.abc import Callable

import jax

from jaxresume import hosts, supervised
from jaxresume.errors import NOTICE, Error
from jaxresume.run.context import AttemptContext
from jaxresume.run.control.agreement import Flags
from jaxresume.run.control.signals import Signals
from jaxresume.run.options import Options
from jaxresume.run.saving.timer import SaveTimer

_LOCK_CHECK_SECONDS = 1


class Voter:
    def __init__(
        self,
        options: Options,
        context: AttemptContext,
        signals: Signals,
        timer: SaveTimer,
        wants_to_finish: Callable[[], bool],
    ) -> None:
        self._options, self._context, self._signals = options, context, signals
        self._agreement, self._wants_to_finish = context.agreement, wants_to_finish
        self._timer, self._deadline = timer, math.inf
        self._lost_lock: Error | None = None
        self._lock_checked_at = time.monotonic()

    def vote_on_step(self, share: int | jax.Array) -> int | jax.Array:
        """Vote without waiting. Adds this host's `share` of the batch's digest; returns the sum."""
        # The deadline is set only after a step, so every attempt makes at least one step.
        self._deadline = self._options.began + (self._options.max_time or math.inf)
        self._timer.after_step()
        return self.vote(share)

    def vote(self, share: int | jax.Array | None = None) -> int | jax.Array:
        """Hear the last vote, and cast the next one without waiting for it."""
        self._agreement.hear()
        stop, now = self._signals.read_stop(), time.monotonic()
        saver, writer = self._context.saver, self._context.writer
        flags = Flags(
            sigterm=stop == "SIGTERM",
            ctrl_c=stop == "Ctrl-C",
            sighup=stop == "SIGHUP",
            sigusr2=stop == "SIGUSR2",
            sigxcpu=stop == "SIGXCPU",
            deadline=now >= self._deadline,
            request=self._signals.save or writer.is_asked_to_save(),
            timer=self._timer.is_up(now),
            saving=saver.busy,
            failed=self._failure() is not None,
            stop_request=writer.is_asked_to_stop(),
            finish=self._wants_to_finish(),
            notice=stop == NOTICE,
        )
        total = self._agreement.vote(flags, share)
        self._tell_supervisor()
        return total

    def ask(self) -> Flags:
        """Vote, and wait for the result."""
        self.vote()
        self._agreement.hear()
        self._tell_supervisor()
        self.fail_if_told()
        return self._agreement.known

    def take_save_requests(self) -> None:
        """Mark the pending save requests as answered by the save that begins now."""
        self._signals.save = False
        self._context.writer.take_requests()

    def fail_if_told(self) -> None:
        if self._agreement.known.failed:
            hosts.together("raise a host's failure", self.raise_own_failure)

    def raise_own_failure(self) -> None:
        if failure := self._failure():
            raise failure

    def _tell_supervisor(self) -> None:
        """Report a stop to `train --restarts`, so that it does not restart if the save fails."""
        known = self._agreement.known
        if known.stop_request:
            supervised.tell(supervised.Event.STOP_REQUEST)
        elif known.stop not in (None, "max_time"):  # After max_time, a restart stops by itself.
            supervised.tell(supervised.Event.STOP_SIGNAL)

    def _failure(self) -> Exception | None:
        if time.monotonic() - self._lock_checked_at > _LOCK_CHECK_SECONDS:
            self._lock_checked_at = time.monotonic()
            try:
                self._context.writer.check()
            except Error as error:
                self._lost_lock = error
        return self._context.recorder.failure or self._context.saver.failure or self._lost_lock
