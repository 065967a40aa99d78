"""Ask a live run to save or to stop, from any machine that sees its directory."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from jaxresume import messages
from jaxresume.errors import Error, Refused
from jaxresume.run import durations
from jaxresume.run.directory import inbox, journal
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.durations import Duration
from jaxresume.storage import lock
from jaxresume.storage.documents import Document
from jaxresume.storage.files import PathLike

T = TypeVar("T")


@dataclass(frozen=True)
class Answer:
    attempt: int
    step: int | None  # the step that was saved; None if that was not waited for
    outcome: str | None = None  # how the attempt ended, if it has


def save(run: PathLike, *, wait: bool = True, timeout: Duration = "10m") -> Answer:
    """Have the run save and go on. Returns once the checkpoint is durable."""
    directory = RunDirectory.existing(run)
    deadline = _Deadline(directory, timeout)
    attempt = _live_attempt(directory, deadline)
    # Saves before this one cannot be the answer, and there may be very many.
    since = (journal.read_last(directory.saves(attempt)) or {}).get("step", 0)
    name = inbox.send(directory, attempt, "save")
    if not wait:
        return Answer(attempt, None)

    def answer() -> Answer | None:
        alive = inbox.is_open(directory, attempt)  # Before the saves, so that none is missed.
        for line in journal.read(directory.saves(attempt), since):
            if name in line.get("requests", ()):
                return Answer(attempt, line["step"])
        if not alive and inbox.has_gone_back(directory, attempt):
            return _ask_again(save, directory, deadline, "preempted")
        return None if alive else _answer_from_ending(directory, attempt, ("preempted",))

    return deadline.until(answer, _unanswered(attempt))


def stop(run: PathLike, *, wait: bool = True, timeout: Duration = "10m") -> Answer:
    """Have the run save and exit with code 3. Returns once it can be started again."""
    directory = RunDirectory.existing(run)
    deadline = _Deadline(directory, timeout)
    attempt = _live_attempt(directory, deadline)
    holder = lock.holder(directory.path)
    inbox.send(directory, attempt, "stop")
    if not wait:
        return Answer(attempt, None)

    def answer() -> Answer | None:
        if inbox.is_open(directory, attempt):
            return None
        if inbox.has_gone_back(directory, attempt):
            return _ask_again(stop, directory, deadline)
        ended = _answer_from_ending(directory, attempt)
        return None if holder and lock.holder(directory.path) == holder else ended

    return deadline.until(answer, _unanswered(attempt))


class _NotAlive(Refused):
    pass


class _Deadline:
    """One deadline for all that a command waits for."""

    def __init__(self, directory: RunDirectory, timeout: Duration) -> None:
        self._seconds = durations.seconds(timeout, "The timeout")
        self._end = time.monotonic() + self._seconds
        self._pause = inbox.poll_seconds(directory) / 2

    @property
    def left(self) -> float:
        return max(self._pause, self._end - time.monotonic())

    def until(self, poll: Callable[[], T | None], otherwise: str) -> T:
        while (found := poll()) is None:
            if (left := self._end - time.monotonic()) <= 0:
                raise Error(f"No answer in {messages.duration(self._seconds)}. {otherwise}")
            time.sleep(min(self._pause, left))
        return found


def _live_attempt(directory: RunDirectory, deadline: _Deadline) -> int:
    """The live attempt's number. Waits for a launch that is still restoring and has none yet."""

    def poll() -> int | None:
        if lock.holder(directory.path) is None:
            raise _NotAlive(
                f"The run {directory.path} is not alive, so there is nothing to ask. "
                "`jaxresume status` says how it ended."
            )
        latest = directory.numbers()[-1:]
        return next((number for number in latest if inbox.is_open(directory, number)), None)

    return deadline.until(poll, "The run is still starting, and was not asked. Try again later.")


def _ask_again(
    ask: Callable[..., Answer], directory: RunDirectory, deadline: _Deadline, *also_fine: str
) -> Answer:
    """Repeat a request after a spike recovery. The new attempt may already have ended."""
    try:
        return ask(directory.path, timeout=deadline.left)
    except _NotAlive:
        return _answer_from_ending(directory, max(directory.numbers()), also_fine)


def _answer_from_ending(
    directory: RunDirectory, attempt: int, also_fine: tuple[str, ...] = ()
) -> Answer:
    ending: Document = directory.ending(attempt) or {}
    outcome, newest = ending.get("outcome"), max(directory.checkpoints.steps(), default=None)
    saved = newest is not None and newest >= ending.get("step", 0)
    if outcome in ("stopped", "finished") or (saved and outcome in also_fine):
        return Answer(attempt, newest, outcome)
    how = ": ".join(filter(None, [outcome or "killed", ending.get("reason")]))
    kept = "It has no checkpoint" if newest is None else f"Its newest checkpoint is step {newest}"
    raise Error(
        f"Attempt {attempt} ended before it answered ({how!r}). {kept}. "
        "If the run is started again, ask again."
    )


def _unanswered(attempt: int) -> str:
    return (
        f"The request stands until attempt {attempt} ends, so it may still be answered. "
        "The run may be compiling, evaluating or stuck. See `jaxresume status`."
    )
