"""Threads that watch for a notice, and pass it on as a stop."""

import contextlib
import importlib
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator

from jaxresume import hosts
from jaxresume.messages import log
from jaxresume.run.control.notices import names
from jaxresume.run.control.notices.file import NoticeFile
from jaxresume.run.control.notices.source import NoAnswer, Source
from jaxresume.run.control.signals import Signals
from jaxresume.run.directory import lives
from jaxresume.run.directory.attempts import RunDirectory


@contextlib.contextmanager
def listening(
    notice: str | None, directory: RunDirectory, on_notice: Callable[[], None]
) -> Iterator[None]:
    """Inside, `on_notice` is called at most once, from any thread. Leaving waits for no server."""
    if notice is None:
        yield
        return
    with contextlib.closing(_Listener(on_notice, warns=True)) as listener:
        listener.start(notice, lambda: lives.last_seen(directory))
        if notice.startswith(names.FILE):
            _warn_of_a_missing_folder(notice.removeprefix(names.FILE), directory)
        yield


@contextlib.contextmanager
def before_the_run(notice: str | None) -> Iterator[None]:
    """Inside, a notice raises `Preempted` at once. There is nothing to save yet.

    This gives no warnings and ignores a notice file that already exists: `listening` handles both
    later. On many hosts it does nothing, because the hosts must exit together.
    """
    if notice is None or hosts.count() > 1 or threading.current_thread() != threading.main_thread():
        yield
        return
    with (
        Signals() as signals,
        signals.nothing_to_save(),
        contextlib.closing(_Listener(signals.note_notice, warns=False)) as listener,
    ):
        listener.start(notice, lambda: math.inf)
        yield


def _warn_of_a_missing_folder(file: str, directory: RunDirectory) -> None:
    folder = os.path.realpath(os.path.dirname(os.path.abspath(os.path.expanduser(file))))
    # A new run is about to create its own directory, and the folders above it.
    will_exist = f"{os.path.realpath(directory.path)}/".startswith(f"{folder}/")
    if not (will_exist or os.path.exists(folder)):
        log.log(
            _level(),
            f"The folder of the notice file does not exist: {folder}. Create it, or correct "
            "train.notice (notice=). Training continues, and stops if the file appears.",
        )


def _level() -> int:
    # Each host has its own notices to report, and all hosts but the first show only errors.
    return logging.WARNING if hosts.is_first() else logging.ERROR


class _Listener:
    def __init__(self, on_notice: Callable[[], None], warns: bool) -> None:
        self._on_notice, self._warns = on_notice, warns
        self._level = _level()
        self._lock = threading.Lock()
        self._done = threading.Event()

    def start(self, notice: str, run_last_seen: Callable[[], float]) -> None:
        if not notice.startswith(names.FILE):
            # Imported only now, so that a run with no cloud notice loads no HTTP client.
            for source in importlib.import_module(f"{__package__}.{notice}").sources():
                self._watch_in_background(source)
            return
        file = NoticeFile(notice.removeprefix(names.FILE), run_last_seen)
        if file.is_left_over and self._warns:
            log.log(
                self._level,
                f"The notice file {file.path} is left from an earlier time, so it is ignored "
                "until it is written again.",
            )
        self._poll(file)  # If it is there already, no step is begun.
        self._watch_in_background(file)

    def close(self) -> None:
        with self._lock:
            self._done.set()

    def _watch_in_background(self, source: Source) -> None:
        def watch() -> None:
            while not self._done.is_set():
                self._poll(source)
                self._done.wait(source.poll_seconds)

        threading.Thread(target=watch, name="jaxresume-notice", daemon=True).start()

    def _poll(self, source: Source) -> None:
        try:
            what = source.look()
        except NoAnswer as error:
            with self._lock:
                if self._warns and not self._done.is_set():
                    self._warns = False
                    log.log(
                        self._level,
                        f"A preemption notice may go unheard: {error}. Training continues, and "
                        "jaxresume keeps retrying. If this machine has no such notices, unset "
                        "train.notice (notice=).",
                    )
            return
        with self._lock:
            if what and not self._done.is_set():
                self._done.set()
                log.log(self._level, f"Preemption notice: {what}.")
                self._on_notice()
