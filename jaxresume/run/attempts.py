"""The run directory, and the record that each launch leaves in it."""

import dataclasses
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from jaxresume.checkpoint.folder import Folder
from jaxresume.errors import Diverged, EarlyExit, Error, Refused, Stopped
from jaxresume.messages import log
from jaxresume.storage import documents, files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path, PathLike

Outcome = Literal["finished", "preempted", "stopped", "left", "refused", "diverged", "failed"]


@dataclass(frozen=True)
class Conditions:
    """All that decides which numbers a step produces, given the state before it."""

    settings: dict[str, Any]
    stream: dict[str, Any]
    data: dict[str, Any]
    environment: dict[str, Any]


@dataclass(frozen=True)
class Attempt:
    number: int
    step: int  # the checkpoint it started from, or 0
    origin: int | None  # the attempt that wrote that checkpoint
    launched: float
    started: float
    process: str
    last_step: int | None
    conditions: Conditions
    changes: list[dict[str, Any]]  # every change consented to so far, with its step
    config: dict[str, Any]
    cursor: dict[str, Any] | None = None  # where in the data it started


class RunDirectory:
    def __init__(self, path: PathLike) -> None:
        self.path = files.resolve(path)
        self.checkpoints = Folder(self.path / "checkpoints")
        self.damaged = self.path / "damaged"
        self._attempts: dict[int, Attempt | None] = {}

    @classmethod
    def existing(cls, path: PathLike) -> "RunDirectory":
        directory = cls(path)
        if not directory.exists():
            raise Refused(f"There is no run at {directory.path}: it has no run.json.")
        return directory

    def exists(self) -> bool:
        return self._about() is not None

    def identity(self) -> str:
        """Given once, when the run is made. If it is lost, one is derived from the path."""
        return str(
            (self._about() or {}).get("id") or uuid.uuid5(uuid.NAMESPACE_URL, str(self.path)).hex
        )

    def forked_from(self) -> Document | None:
        return (self._about() or {}).get("forked_from")

    def create(self, **about: Any) -> None:
        if about or not self.exists():
            documents.write(self.path / "run.json", {"id": uuid.uuid4().hex, **about})
        files.make_folder(self.checkpoints.path)
        files.make_folder(self.path / "attempts")

    def numbers(self) -> list[int]:
        return files.numbered(self.path / "attempts")

    def attempt(self, number: int) -> Attempt | None:
        """None for an attempt that died before it had written its first file."""
        if number not in self._attempts:
            fields = self._read(number, "attempt.json")
            self._attempts[number] = None if fields is None else self._as_attempt(number, fields)
        return self._attempts[number]

    def attempts(self, since: int = 0) -> list[Attempt]:
        found = (self.attempt(number) for number in self.numbers() if number >= since)
        return [attempt for attempt in found if attempt]

    def latest(self) -> Attempt | None:
        return next(filter(None, map(self.attempt, reversed(self.numbers()))), None)

    def lineage(self, attempt: Attempt | None) -> Iterator[Attempt]:
        """`attempt`, the one whose checkpoint it started from, and so on back to step 0."""
        while attempt:
            yield attempt
            origin = attempt.origin
            attempt = self.attempt(origin) if origin and origin < attempt.number else None

    def ending(self, number: int) -> Document | None:
        """How an attempt ended; None if it is alive or was killed."""
        return self._read(number, "end.json")

    def history(self, number: int) -> Path:
        return self._folder(number) / "history"

    def saves(self, number: int) -> Path:
        return self._folder(number) / "saves"

    def requests(self, number: int) -> Path:
        return self._folder(number) / "requests"

    def has_ever_saved(self) -> bool:
        return bool(files.names(self.damaged) or self.forked_from()) or any(
            attempt.step or files.names(self.saves(attempt.number)) for attempt in self.attempts()
        )

    def begin(self, attempt: Attempt) -> None:
        files.make_folder(self._folder(attempt.number))
        documents.write(self._folder(attempt.number) / "attempt.json", dataclasses.asdict(attempt))

    def end(
        self, number: int, outcome: Outcome, step: int, reason: str, at: float | None = None
    ) -> None:
        ending = {"outcome": outcome, "step": step, "reason": reason, "time": at or time.time()}
        documents.write(self._folder(number) / "end.json", ending)

    def _about(self) -> Document | None:
        try:
            return documents.read(self.path / "run.json")
        except documents.Malformed:
            return {}  # Nothing in it is needed to resume.

    def _folder(self, number: int) -> Path:
        return self.path / "attempts" / str(number)

    def _read(self, number: int, name: str) -> Document | None:
        try:
            return documents.read(self._folder(number) / name)
        except documents.Malformed as error:
            log.warning(f"{error} Going on without it.")
            return None

    def _as_attempt(self, number: int, fields: Document) -> Attempt | None:
        try:
            return Attempt(**{**fields, "conditions": Conditions(**fields["conditions"])})
        except (KeyError, TypeError):
            log.warning(f"{self._folder(number)}/attempt.json is damaged. Going on without it.")
            return None


def outcome_of(error: BaseException | None, finished: bool) -> tuple[Outcome, str]:
    if finished:
        return "finished", ""
    if error is None:
        return "left", "the loop was left early"
    if isinstance(error, EarlyExit):
        return "stopped" if isinstance(error, Stopped) else "preempted", error.reason
    if isinstance(error, Refused):
        return "diverged" if isinstance(error, Diverged) else "refused", str(error)
    return "failed", str(error) if isinstance(error, Error) else repr(error)
