"""Signals become flags, which the loop reads between steps."""

import contextlib
import ctypes
import os
import select
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from jaxresume.errors import NOTICE, Preempted
from jaxresume.messages import log

_STOPS = (signal.SIGTERM, signal.SIGINT)
# A closed terminal, submitit's warning, and a limit on CPU time. A program may handle these itself,
# or ignore them as nohup does. They stop the run only if they would otherwise kill the process.
_STOPS_IF_UNUSED = (signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)

# What `exit_on_stop` has installed for each signal, as Python and as the system see it.
_exit_handlers: dict[int, tuple[Any, int]] = {}


class Signals:
    def __init__(self) -> None:
        self.stop: str | None = None
        self.save = False
        self._raise_at_once = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is not threading.main_thread():
            log.warning("This run is not on the main thread, so no signal will make it save.")
            return self
        for number in (*_stop_signals(), signal.SIGUSR1):
            self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        discard_closed_output()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note_notice(self) -> None:
        """A preemption notice has come. Any thread may call this."""
        self.stop = NOTICE
        if self._raise_at_once and self._previous:
            # Only a real signal ends what the main thread is waiting for.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def read_stop(self) -> str | None:
        """The name of the stop signal that has come, if any."""
        if self.stop:
            discard_closed_output()  # In `train | tee`, the same signal ends tee a moment later.
        return self.stop

    @contextlib.contextmanager
    def nothing_to_save(self) -> Iterator[None]:
        """Inside, a stop signal raises `Preempted` at once, whatever is being waited for."""
        self._raise_at_once = True
        try:
            yield
        finally:
            self._raise_at_once = False

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGUSR1:
            self.save = True
            return
        if self.stop != NOTICE:  # A notice is a more useful reason than the SIGTERM after it.
            self.stop = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        discard_closed_output()
        if number == signal.SIGINT:
            # The next one ends the process, even in the middle of a call into XLA.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._raise_at_once:
            raise Preempted(self.stop)


def exit_on_stop(code: int) -> None:
    """Outside a `Run`, let each stop signal end the process at once, with this exit code."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    for number in _stop_signals():
        signal.signal(number, lambda *_: os._exit(code))
        _exit_handlers[number] = _handlers(number)


def discard_closed_output() -> None:
    """Point standard output and error at /dev/null, if their terminal or pipe has been closed.

    Otherwise a `print` would raise before the save, and Python would exit with code 120.
    """
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, 0)
    for descriptor, events in poll.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


def _stop_signals() -> list[signal.Signals]:
    return [*_STOPS, *filter(_is_unused, _STOPS_IF_UNUSED)]


def _is_unused(number: int) -> bool:
    return _handlers(number) in ((signal.SIG_DFL, 0), _exit_handlers.get(number))


def _handlers(number: int) -> tuple[Any, int]:
    """The signal's handler as Python sees it, and its address as the system sees it."""
    # `signal.getsignal` misses a handler that C code has set, as `faulthandler.register` does.
    ask_the_system = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)
    return signal.getsignal(number), ask_the_system(("PyOS_getsig", ctypes.pythonapi))(number)
