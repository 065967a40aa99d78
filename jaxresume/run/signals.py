"""Signals become flags, which the loop reads between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from jaxresume.errors import Preempted
from jaxresume.messages import log


class Signals:
    def __init__(self) -> None:
        self.stop: str | None = None
        self.save = False
        self._impatient = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is not threading.main_thread():
            log.warning("This run is not on the main thread, so no signal will make it save.")
            return self
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def nothing_to_save(self) -> Iterator[None]:
        """Inside, a stop signal raises `Preempted` at once, whatever is being waited for."""
        self._impatient = True
        try:
            yield
        finally:
            self._impatient = False

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGUSR1:
            self.save = True
            return
        self.stop = "Ctrl-C" if number == signal.SIGINT else "SIGTERM"
        if number == signal.SIGINT:
            # The next one ends the process, even in the middle of a call into XLA.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._impatient:
            raise Preempted(self.stop)
