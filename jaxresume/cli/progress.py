"""A progress bar on a terminal, and a plain line now and then elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TextIO, cast

from rich import progress
from rich.console import Console

from jaxresume import messages
from jaxresume.messages import log

if TYPE_CHECKING:  # Neither command should wait for the other's imports.
    from jaxresume.data.prepare.tokenizing import PrepareProgress
    from jaxresume.run.options import Progress

_LINE_EVERY_SECONDS = 10
_BAR_EVERY_SECONDS = 0.2


@contextlib.contextmanager
def show_progress(first_host: bool) -> Iterator[Callable[["Progress"], None]]:
    """Yields the `on_step` of a training run."""
    if not (first_host and (console := _interactive_console())):
        yield _Paced(_LINE_EVERY_SECONDS, lambda _, text: log.info(text))
        return
    with _bar(console, "starting") as update:
        yield _Paced(_BAR_EVERY_SECONDS, lambda now, text: update(now.step, now.last_step, text))


@contextlib.contextmanager
def show_prepare_progress() -> Iterator[Callable[["PrepareProgress"], None]]:
    """Yields the `on_progress` of `prepare`."""
    if not (console := _interactive_console()):
        due = 0.0

        def say(now: "PrepareProgress") -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _LINE_EVERY_SECONDS
                log.info(_prepared_so_far(now))

        yield say
        return
    with _bar(console, "checking the input", progress.TimeRemainingColumn()) as update:
        yield lambda now: update(now.bytes_read, now.bytes_in_all, _prepared_so_far(now))


def _prepared_so_far(now: "PrepareProgress") -> str:
    read = f"{messages.size(now.bytes_read)} of {messages.size(now.bytes_in_all)}"
    return f"{read}  {now.documents:,} documents  {now.tokens:,} tokens"


def _interactive_console() -> Console | None:
    console = Console(file=cast(TextIO, _Terminal(sys.stderr)), highlight=False, markup=False)
    return console if sys.stderr.isatty() and console.is_interactive else None


@contextlib.contextmanager
def _bar(
    console: Console, first_text: str, *more: progress.ProgressColumn
) -> Iterator[Callable[[int, int | None, str], None]]:
    """Yields a function that takes the amount done, the total and the text beside the bar."""
    columns = (progress.BarColumn(bar_width=None), progress.TextColumn("{task.description}"))
    bar = progress.Progress(*columns, *more, console=console, expand=True, transient=True)
    task = bar.add_task(first_text, total=None)
    with bar:
        console.show_cursor()  # A killed process has no chance to bring a hidden cursor back.
        messages.show_with(_AboveTheBar(console))
        yield lambda done, total, text: bar.update(
            task, completed=done, total=total, description=text
        )


class _Terminal:
    """A stream whose writes cannot fail. If the terminal is closed, only the display is lost."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class _Paced:
    """Shows the first step, the last, and one every so often between them."""

    def __init__(self, seconds: float, show: Callable[["Progress", str], None]) -> None:
        self._seconds, self._show = seconds, show
        self._first: tuple[int, float] | None = None
        self._next, self._last_step = 0.0, 0
        self._batch_size: int | None = None

    def __call__(self, now: "Progress") -> None:
        clock = time.monotonic()
        # Measure the speed anew after a recovery has gone back, or the batch size has changed.
        if now.step <= self._last_step or now.batch_size != self._batch_size:
            self._first, self._next = None, 0.0
        self._last_step, self._batch_size = now.step, now.batch_size
        if clock < self._next and now.step != now.last_step:
            return
        self._next = clock + self._seconds
        of_all = f"/{now.last_step}" if now.last_step else ""
        parts = [f"step {now.step}{of_all}", f"epoch {now.epoch}"]
        parts.append(messages.metrics({"loss": now.loss}))
        if self._first and clock > self._first[1]:
            rate = (now.step - self._first[0]) / (clock - self._first[1])
            parts.append(f"{rate:.1f} steps/s" if rate >= 1 else f"{1 / rate:.1f} s/step")
            if now.examples_per_second:
                rates = (now.examples_per_second, now.tokens_per_second, now.mfu)
                parts.append(messages.speed(*rates))
            if now.last_step and now.step < now.last_step:
                steps: float = now.last_step - now.step
                if now.examples_left and now.batch_size:  # Later batches may be larger.
                    steps = now.examples_left / now.batch_size
                parts.append(f"{messages.duration(steps // rate)} left")
        if now.skipped_steps:
            parts.append(f"{now.skipped_steps} skipped")
        self._first = self._first or (now.step, clock)
        self._show(now, "  ".join(parts))


class _AboveTheBar(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = {logging.WARNING: "yellow", logging.ERROR: "red"}.get(record.levelno)
        self._console.print(self.format(record), style=style, soft_wrap=True, emoji=False)
