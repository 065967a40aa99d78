"""Fork one child at a time, pass signals on to it, and let none outlive this process."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from types import FrameType

_STOPS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGUSR2,
    signal.SIGXCPU,
    signal.SIGQUIT,
)
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


class Children:
    """Takes over this process's signals. It must have no other thread, since it forks."""

    def __init__(self) -> None:
        self.told_to_stop = False
        self._child: int | None = None
        self._last_child: int | None = None
        # An ignored signal stays ignored, as SIGHUP is under nohup. SIGUSR1 is always passed on:
        # the command ignores it only until there is a run to save.
        heard = [n for n in (*_STOPS, signal.SIGTSTP) if signal.getsignal(n) != signal.SIG_IGN]
        handlers = dict.fromkeys([*heard, signal.SIGUSR1], self._pass_on)
        self._previous = {n: signal.signal(n, handler) for n, handler in handlers.items()}
        # If it were ignored, the children's exit codes would be lost.
        self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def fork(self) -> bool:
        """True in the new child, which has the signal handlers that this process had before."""
        sys.stdout.flush()
        sys.stderr.flush()
        parent, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, self._previous)
        try:
            if child := os.fork():
                self._child = child
                if self.told_to_stop:  # The stop signal came just before the fork.
                    os.kill(child, signal.SIGTERM)
                return False
            # In our process group the child would get each Ctrl-C twice, and would not save.
            os.setsid()
            _die_with(parent)
            for number, handler in self._previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            return True
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def wait(self) -> int:
        """The child's exit code, or minus the signal that killed it."""
        # The first process of a container inherits all orphans, and has to collect them too.
        while (ended := os.wait())[0] != self._child:
            pass
        self._last_child, self._child = self._child, None
        return os.waitstatus_to_exitcode(ended[1])

    def kill_leftovers(self) -> None:
        """Kill the workers that a crashed child has left. They may hold memory or a device."""
        if self._last_child:
            _signal_group(self._last_child, signal.SIGKILL)

    def sleep_until(self, deadline: float) -> None:
        """`deadline` is a `time.monotonic()`. A stop signal ends the sleep."""
        while not self.told_to_stop and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        self.told_to_stop = self.told_to_stop or number in _STOPS
        if number == signal.SIGTSTP:
            self._suspend()
        elif self._child:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child, number)

    def _suspend(self) -> None:
        """Handle Ctrl-Z: suspend the child and this process, and continue both at `fg`."""
        # The kernel drops SIGTSTP for a child in its own session, so the child gets SIGSTOP.
        if self._child:
            _signal_group(self._child, signal.SIGSTOP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)  # This returns at the shell's `fg`.
        signal.signal(signal.SIGTSTP, self._pass_on)
        if self._child:
            _signal_group(self._child, signal.SIGCONT)


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # The group is empty.
        os.killpg(leader, number)


def _die_with(parent: int) -> None:
    """Make this process get SIGKILL when its parent dies."""
    # Not SIGTERM: while the child was saving, the next launch would find the run in use.

    def die_if_orphaned() -> None:
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)

    def watch() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            die_if_orphaned()

    # On Linux the kernel sends the signal, which works even if this process hangs.
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL) != 0:
        threading.Thread(target=watch, name="jaxresume-parent", daemon=True).start()
    die_if_orphaned()
