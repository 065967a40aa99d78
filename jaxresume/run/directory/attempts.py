"""The run directory, and the record that each launch leaves in it."""

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jaxresume.checkpoint import frozen, manifest
from jaxresume.checkpoint.facts import Conditions, ConsentedChange, RunFacts
from jaxresume.checkpoint.folder import Folder
from jaxresume.errors import Diverged, EarlyExit, Error, Refused, Stopped
from jaxresume.messages import log
from jaxresume.run.directory import journal
from jaxresume.storage import documents, files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path, PathLike

Outcome = Literal[
    "finished", "preempted", "stopped", "left", "refused", "diverged", "failed", "recovering"
]

_ENDING_KEYS = {"outcome", "step", "reason", "time"}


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
    changes: list[ConsentedChange]  # every change consented to so far, with its step
    config: Document
    cursor: Document | None = None  # where in the data it started

    @property
    def eval_data(self) -> object:
        """The config's `data.eval`. A user's own loop records no config."""
        return self.config.get("data", {}).get("eval")

    @property
    def eval_sets(self) -> Document:
        """The config's `eval.sets`. Empty for an attempt that is older than that key."""
        return dict(self.config.get("eval", {}).get("sets", {}))


@dataclass(frozen=True)
class InferredAttempt(Attempt):
    """An attempt whose attempt.json is lost. It borrows the conditions of the nearest attempt."""


class RunDirectory:
    def __init__(self, path: PathLike) -> None:
        self.path = files.resolve(path)
        self.checkpoints = Folder(self.path / "checkpoints")
        self.frozen = Folder(self.path / frozen.FOLDER)
        self.damaged = self.path / "damaged"
        self._recorded: dict[int, Attempt | None] = {}
        self._inferred: dict[int, Attempt | None] = {}

    @classmethod
    def existing(cls, path: PathLike) -> "RunDirectory":
        directory = cls(path)
        if not (directory.exists() or directory.numbers()):
            raise Refused(f"There is no run at {directory.path}: it has no run.json.")
        return directory

    def exists(self) -> bool:
        return self._about() is not None

    def require_outside_other_runs(self) -> None:
        """Refuse a run directory that lies in another run's `checkpoints` folder."""
        # The other run would take it for a damaged checkpoint, and move it away.
        for folder in self.path.parents:
            if folder.name == "checkpoints" and RunDirectory(folder.parent).exists():
                raise Refused(
                    f"{self.path} lies among the checkpoints of the run {folder.parent}. Choose "
                    "a place outside them."
                )

    def identity(self) -> str:
        """The id that the run got when it was created. If that is lost, a hash of the path."""
        return str(
            (self._about() or {}).get("id") or uuid.uuid5(uuid.NAMESPACE_URL, str(self.path)).hex
        )

    def forked_from(self) -> Document | None:
        return (self._about() or {}).get("forked_from")

    def create(self, **about: object) -> None:
        before = self._about()
        if before == {}:
            log.warning(f"{self.path}/run.json is damaged, and is written anew.")
        if about or not before:
            identity = uuid.uuid4().hex if before is None else self.identity()
            documents.write(self.path / "run.json", {"id": identity, **about})
        files.make_folder(self.checkpoints.path)
        files.make_folder(self.path / "attempts")

    def numbers(self) -> list[int]:
        return files.numbered(self.path / "attempts")

    def attempt(self, number: int) -> Attempt | None:
        """None if the attempt left neither an intact attempt.json nor a line of history."""
        if recorded := self._record_of(number):
            return recorded
        if number not in self._inferred:
            self._inferred[number] = self._infer(number)
        return self._inferred[number]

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
        ending = self._read(number, "end.json")
        if ending is not None and not ending.keys() >= _ENDING_KEYS:
            log.warning(f"{self._folder(number)}/end.json is damaged. Going on without it.")
            return None
        return ending

    def last_saved(self, number: int) -> int:
        """The last step that an attempt is known to have saved, or else the one it began at."""
        attempt = self.attempt(number)
        last = journal.read_last(self.saves(number))
        return int(last["step"] if last else attempt.step if attempt else 0)

    def history(self, number: int) -> Path:
        return self._folder(number) / "history"

    def saves(self, number: int) -> Path:
        return self._folder(number) / "saves"

    def interval(self, number: int) -> Path:
        return self._folder(number) / "interval.json"

    def requests(self, number: int) -> Path:
        return self._folder(number) / "requests"

    def recorded_data(self) -> Document | None:
        """The fingerprint of the training data, if there is a checkpoint to go on from."""
        steps = self.checkpoints.steps()
        if steps and (latest := self.latest()):
            return latest.conditions.data
        for step in reversed(steps):
            with contextlib.suppress(manifest.Damaged):  # Whoever restores it reports that.
                return manifest.read(self.checkpoints.of(step)).run.conditions.data
        return None

    def has_ever_saved(self) -> bool:
        return bool(files.names(self.damaged) or self.forked_from()) or any(
            attempt.step or files.names(self.saves(attempt.number)) for attempt in self.attempts()
        )

    def begin(self, attempt: Attempt) -> None:
        files.make_folder(self._folder(attempt.number))
        documents.write(self._folder(attempt.number) / "attempt.json", dataclasses.asdict(attempt))

    def end(
        self,
        number: int,
        outcome: Outcome,
        step: int,
        reason: str,
        at: float | None = None,
        lease: str | None = None,
    ) -> None:
        ending = {"outcome": outcome, "step": step, "reason": reason, "time": at or time.time()}
        documents.write(
            self._folder(number) / "end.json", ending | ({"lease": lease} if lease else {})
        )

    def has_ended(self, lease: str) -> bool:
        """Whether the last attempt held the lease with this token, and has recorded its end."""
        last = max(self.numbers(), default=0)
        return (self.ending(last) or {}).get("lease") == lease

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

    def _record_of(self, number: int) -> Attempt | None:
        if number not in self._recorded:
            fields = self._read(number, "attempt.json")
            self._recorded[number] = None if fields is None else self._as_attempt(number, fields)
        return self._recorded[number]

    def _as_attempt(self, number: int, fields: Document) -> Attempt | None:
        with contextlib.suppress(KeyError, TypeError):
            attempt = Attempt(**{**fields, "conditions": Conditions(**fields["conditions"])})
            if attempt.number == number and (attempt.origin or 0) < number:
                return attempt
        log.warning(f"{self._folder(number)}/attempt.json is damaged. Going on without it.")
        return None

    def _infer(self, number: int) -> Attempt | None:
        """Rebuild a lost attempt.json from the attempt's first row and earlier attempts' saves."""
        if (line := next(journal.read(self.history(number)), None)) is None:
            return None
        log.warning(
            f"The attempt.json of attempt {number} is missing or damaged, so its place in the run "
            "is inferred. If its steps are run again, they are not compared with the first time."
        )
        step = line["step"] - ("batch" in line)
        earlier = [other for other in reversed(self.numbers()) if other < number]
        savers = (other for other in earlier if any(journal.read(self.saves(other), step, step)))
        origin = next(savers, earlier[0] if earlier else None) if step else None
        later = [other for other in self.numbers() if other > number]
        like = next(filter(None, map(self._record_of, earlier + later)), None)
        began = line.get("time") or (like.started if like else 0.0)
        attempt = InferredAttempt(
            number=number,
            step=step,
            origin=origin,
            launched=began,
            started=began,
            process="an unknown process",
            last_step=like.last_step if like else None,
            conditions=like.conditions if like else Conditions(),
            changes=like.changes if like else [],
            config=like.config if like else {},
            cursor=like.cursor if like else None,
        )
        if facts := self._facts_saved_by(number):
            return dataclasses.replace(attempt, conditions=facts.conditions, changes=facts.changes)
        return attempt

    def _facts_saved_by(self, number: int) -> RunFacts | None:
        """The `RunFacts` of a checkpoint that this attempt wrote, if one is still kept."""
        kept = self.checkpoints.steps()
        for step in (save["step"] for save in journal.read(self.saves(number))):
            with contextlib.suppress(manifest.Damaged):  # Whoever restores it reports that.
                facts = manifest.read(self.checkpoints.of(step)).run if step in kept else None
                if facts and facts.attempt == number:
                    return facts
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
