"""Find out whether the other hosts are alive, have failed or are exiting, and exit together.

Twice a second, a thread on each host posts a pulse on the noticeboard: a counter that shows that
the host is alive. The same thread reads the status that each other host has posted. With a single
host there is no such thread, and nothing is posted.
"""

import atexit
import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import NoReturn

import jax

from jaxresume import noticeboard, supervised
from jaxresume.errors import LOST_PEER, EarlyExit, Error, Preempted, as_report, from_report
from jaxresume.messages import log
from jaxresume.noticeboard import Timeouts, Unreachable, Wait, name_hosts

_PULSE_SECONDS = 0.5
_POLL_SECONDS = 0.05
# After a collective has failed, a host whose pulse does not change for this long is lost.
_SILENCE_SECONDS = 5
# How long to wait after another host has failed. This host often meets the same error a moment
# later, and can then show its own traceback.
_GRACE_SECONDS = 3
_SHORTEST_WAIT_SECONDS = 30
_STALL_SECONDS = 60
_SHARED = "raised_on_every_host"
# XLA raises some collective failures as built-in exceptions. These words in the message do not
# prove that a host is lost: they only make `explain` check the pulses.
_FROM_A_COLLECTIVE = re.compile(r"[Gg]loo|by peer|NCCL|[Cc]oordination ?[Ss]ervice")


@dataclass(frozen=True)
class _Status:
    """What a host tells the others when it fails or ends."""

    exchanges: int = 0  # how many exchanges the host has taken part in
    failure: list[str] | None = None  # an error that the others may not know of
    leaving: bool = False  # the host's program has ended, and it waits for the others
    gone: bool = False  # the host has stopped waiting for the others


class _Peers:
    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts, self._others = timeouts, noticeboard.other_hosts()
        self.exchanges = self._pulses = 0
        self.status = _Status()
        self.on_abandon: Callable[[Error], None] | None = None
        self.lost: list[int] = []
        self.leaving = threading.Lock()  # Whichever thread holds this ends the process.
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="jaxresume-peers", daemon=True)
        self._thread.start()

    def post(self, status: _Status) -> None:
        self.status = replace(status, exchanges=self.exchanges)
        with contextlib.suppress(Unreachable):  # Then there is nobody left to tell.
            noticeboard.post("status", asdict(self.status))

    def find_lost(self) -> list[int]:
        """Return the hosts whose pulse has stopped. This takes some seconds if there are any."""
        wait, silent = Wait(), self._others
        try:
            before = noticeboard.read("pulse")
            while silent and wait.seconds < min(_SILENCE_SECONDS, self._timeouts.heartbeat / 3):
                time.sleep(_POLL_SECONDS)
                now = noticeboard.read("pulse")
                silent = [host for host in silent if now.get(host) == before.get(host)]
        except Unreachable:
            return [0]
        return silent

    def reported_failure(self) -> Error | None:
        with contextlib.suppress(Unreachable):
            return _first_cause(self._statuses())
        return None

    def say_goodbye(self) -> bool:
        """Wait for every host's program to end. Return False if a host is lost, or too late."""
        self._done.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_GRACE_SECONDS)
        self.post(replace(self.status, leaving=True))
        with contextlib.suppress(Unreachable):
            if not self.lost and self._wait_for_the_others():
                return True
        self.post(replace(self.status, gone=True))
        return False

    def _wait_for_the_others(self) -> bool:
        wait = Wait()
        while True:
            self._pulse()
            statuses = self._statuses()
            if any(status.gone for status in statuses.values()):
                return False
            missing = [host for host, status in statuses.items() if not status.leaving]
            if not missing:
                return True
            limit = self._timeouts.exit
            if self.status.failure and not all(statuses[host].failure for host in missing):
                # The missing hosts may be stuck in one of the program's own collectives, waiting
                # for this host. So the wait is short.
                limit = min(limit, max(self._timeouts.heartbeat, _SHORTEST_WAIT_SECONDS))
            if wait.seconds > limit:
                advice = "" if self.status.failure else " To wait longer, raise exit_timeout."
                log.error(f"Waited {limit} seconds for {name_hosts(missing)} to end.{advice}")
                return False
            wait.remind(f"{name_hosts(missing)} to end")
            time.sleep(_POLL_SECONDS if wait.seconds < 1 else _PULSE_SECONDS)

    def _watch(self) -> None:
        grace, stall, exchanges = Wait(), Wait(_STALL_SECONDS), self.exchanges
        with contextlib.suppress(Unreachable):  # JAX itself ends a host that has lost host 0.
            while not self._done.wait(_PULSE_SECONDS):
                self._pulse()
                if (error := self._reason_to_abandon()) is None:
                    grace = Wait()
                elif grace.seconds > _GRACE_SECONDS and self.leaving.acquire(blocking=False):
                    self._abandon(error)
                if exchanges != self.exchanges:
                    stall, exchanges = Wait(_STALL_SECONDS), self.exchanges
                elif stall.reminder_is_due and (behind := self._behind()):
                    stall.remind(f"{name_hosts(behind)} to catch up")

    def _reason_to_abandon(self) -> Error | None:
        """Return the error to exit with if this host still needs a host that is exiting."""
        leaving = {host: status for host, status in self._statuses().items() if status.leaving}
        early = [host for host, status in leaving.items() if status.exchanges < self.exchanges]
        if early:
            return _first_cause(leaving) or Error(
                f"host {early[0]}: its program ended while the others went on. To end a run "
                "early from one host, call run.finish() and do not break."
            )
        return _first_cause(leaving) if self.on_abandon else None

    def _abandon(self, error: Error) -> NoReturn:
        """Close the run and end the process, from the watching thread."""
        # The main thread cannot do this: it may be in a collective, which cannot be interrupted.
        try:
            log.error(str(error))
            self.post(self.status if self.status.failure else _Status(failure=as_report(error)))
            if self.on_abandon:
                self.on_abandon(error)
        except Exception:
            log.exception("The run could not be closed.")
        finally:
            self.exit(error.exit_code)

    def exit(self, code: int) -> NoReturn:
        try:
            _flush()
            if self.say_goodbye():
                jax.distributed.shutdown()  # Host 0 must exit last, or JAX aborts the others.
        finally:
            _exit_now(code)

    def _behind(self) -> list[int]:
        pulses = noticeboard.read("pulse")
        return [host for host in self._others if pulses.get(host, [0])[0] < self.exchanges]

    def _pulse(self) -> None:
        self._pulses += 1
        noticeboard.post("pulse", [self.exchanges, self._pulses])

    def _statuses(self) -> dict[int, _Status]:
        posted = noticeboard.read("status")
        return {host: _Status(**posted.get(host, {})) for host in self._others}


_peers: _Peers | None = None


def start(timeouts: Timeouts | None = None) -> None:
    """Begin to watch the other hosts, if there are any. Later calls do nothing."""
    global _peers
    if _peers is None and noticeboard.other_hosts():
        _peers = _Peers(timeouts or Timeouts())
        atexit.register(_at_exit, _peers, os.getpid())  # Runs before JAX's own exit handler.


def has_started() -> bool:
    return _peers is not None


def count_exchange() -> None:
    """Count a collective before it starts. A host that ends with a lower count has left early."""
    if _peers:
        _peers.exchanges += 1
        if _peers.status.failure:  # The program has caught the reported error, and continues.
            _peers.post(_Status())


def mark_shared(error: BaseException) -> None:
    """Mark an error that every host is raising, so that `report` does not send it."""
    setattr(error, _SHARED, True)


def report(error: BaseException | None) -> None:
    """Tell the other hosts of an error that may have happened on this one alone."""
    harmless = isinstance(error, EarlyExit) or (isinstance(error, SystemExit) and not error.code)
    if _peers and error and not harmless and not hasattr(error, _SHARED):
        _peers.post(_Status(failure=as_report(error)))


def explain(error: BaseException | None) -> BaseException | None:
    """Replace a collective's failure by its cause, if the cause is that another host is gone.

    The cause is the error that the lost host reported, or `Preempted` if it reported none. Any
    other `error` is returned unchanged.
    """
    if _peers is None or isinstance(error, Error):
        return error
    built_in = isinstance(error, RuntimeError | ValueError | TimeoutError)
    from_xla = isinstance(error, jax.errors.JaxRuntimeError)
    if not (from_xla or (built_in and _FROM_A_COLLECTIVE.search(str(error)))):
        return error
    if not _peers.lost:
        _peers.lost = _peers.find_lost()
        if not _peers.lost:
            return error
        supervised.tell(supervised.Event.LOST_PEER)
        first_line = str(error).partition("\n")[0][:300]
        log.error(f"No answer from {name_hosts(_peers.lost)}, after this error: {first_line}")
    return _peers.reported_failure() or Preempted(LOST_PEER)


@contextlib.contextmanager
def needed(on_abandon: Callable[[Error], None]) -> Iterator[None]:
    """If another host ends with an error during the block, call `on_abandon` and exit.

    Both happen on the watching thread.
    """
    if _peers is None:
        yield
        return
    _peers.on_abandon = on_abandon
    try:
        yield
    finally:
        with _peers.leaving:
            _peers.on_abandon = None


def leave(code: int) -> NoReturn:
    """Exit together with the others, without joining threads that may wait for a lost host."""
    if _peers is None:
        _exit_now(code)
    with _peers.leaving:
        _peers.exit(code)


def leave_at_exit_if(is_stuck: Callable[[], bool], code: int) -> None:
    """At exit, call `leave` if `is_stuck()`, before Python starts to wait for its threads."""
    if _peers:
        threading._register_atexit(lambda: is_stuck() and leave(code))  # type: ignore[attr-defined]


def skip_goodbye(code: int) -> None:
    """At exit, end the process with `code` before JAX can wait for hosts that never joined."""
    atexit.register(_exit_now, code)


def _at_exit(peers: _Peers, process: int) -> None:
    """Report an uncaught error to the other hosts, and wait for their programs to end."""
    # JAX's own exit handler would wait only five minutes, and then abort all hosts.
    if os.getpid() != process or not jax.distributed.is_initialized():
        return
    # In an interactive session, `sys.last_value` is an old error that did not end the program.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if not peers.status.failure:
        report(explain(uncaught))
    peers.leaving.acquire()
    _flush()
    if not peers.say_goodbye():
        lost_only = peers.lost and not peers.status.failure
        _exit_now(Preempted().exit_code if lost_only else Error.exit_code)


def _first_cause(statuses: dict[int, _Status]) -> Error | None:
    """Return a reported error. Prefer a host's own error to one that it only passed on."""
    reports = [(host, status.failure) for host, status in statuses.items() if status.failure]
    reports.sort(key=lambda each: each[1][1].startswith("host "))
    return from_report(*reports[0]) if reports else None


def _exit_now(code: int) -> NoReturn:
    _flush()
    os._exit(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # It may have been closed.
            stream.flush()
