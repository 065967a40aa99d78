"""End a run that has stopped making progress, and print the stack of each thread."""

import contextlib
import faulthandler
import os
import threading
import time
from collections.abc import Callable, Iterator

import jax

from jaxresume import messages

_STDERR = 2
_COMPILING = "/jax/core/compile/"
# A stuck thread that holds the GIL also blocks the watchdog. faulthandler then exits, this late.
_BACKSTOP_SECONDS = 10


class Watchdog:
    def __init__(self, timeout: float | None, on_hang: Callable[[str], None]) -> None:
        self._timeout, self._on_hang = timeout, on_hang
        self._progress = time.monotonic()
        self._pauses: list[None] = []  # a list, since append and pop are atomic
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._timeout is None:
            return
        self.beat()
        self._done.clear()
        # JAX reports a scalar as it starts to trace, lower or compile, and a duration as it ends.
        jax.monitoring.register_scalar_listener(self._compile_began)
        jax.monitoring.register_event_duration_secs_listener(self._compile_ended)
        self._thread = threading.Thread(
            target=self._watch, args=(self._timeout,), name="jaxresume-watchdog", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        if self._thread is None:
            return
        self._done.set()
        self._thread.join()
        self._thread = None
        faulthandler.cancel_dump_traceback_later()
        jax.monitoring.unregister_scalar_listener(self._compile_began)
        jax.monitoring.unregister_event_duration_listener(self._compile_ended)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    def beat(self) -> None:
        """Note that the run has made progress."""
        self._progress = time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside does not count as a hang."""
        self._pauses.append(None)
        try:
            yield
        finally:
            self._end_pause()

    def _end_pause(self) -> None:
        self.beat()
        with contextlib.suppress(IndexError):  # A compilation began before the watchdog started.
            self._pauses.pop()

    def _compile_began(self, event: str, *_: object, **__: object) -> None:
        if event.startswith(_COMPILING):
            self._pauses.append(None)

    def _compile_ended(self, event: str, *_: object, **__: object) -> None:
        if event.startswith(_COMPILING):
            self._end_pause()

    def _watch(self, timeout: float) -> None:
        while not self._done.wait(min(1.0, timeout / 4)):
            if self._pauses:
                faulthandler.cancel_dump_traceback_later()
                continue
            faulthandler.dump_traceback_later(timeout + _BACKSTOP_SECONDS, file=_STDERR, exit=True)
            if time.monotonic() - self._progress > timeout:
                self._give_up(f"No progress for {messages.duration(timeout)} (hang_timeout).")

    def _give_up(self, why: str) -> None:
        os.write(_STDERR, f"error: {why} Here is the stack of each thread:\n".encode())
        faulthandler.dump_traceback(_STDERR, all_threads=True)
        # Storage may be what hangs, so the note of how the attempt ended gets only a moment.
        note = threading.Thread(target=self._on_hang, args=(why,), daemon=True)
        note.start()
        note.join(2)
        os._exit(1)
