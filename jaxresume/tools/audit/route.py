"""Copy what an audit needs out of the run, so that a live run can move on and prune."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxresume import messages
from jaxresume.checkpoint import frozen, manifest, orbax_io
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import locate, read
from jaxresume.errors import ReadFailed
from jaxresume.run.checkpoints import Pruned
from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.resume import environment
from jaxresume.run.resume.drift import Settings
from jaxresume.storage import files, transfer
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path
from jaxresume.tools.audit.differences import Difference
from jaxresume.tools.recorded_config import attempt_of


@dataclass(frozen=True)
class Stretch:
    """The steps that one attempt made."""

    attempt: Attempt
    first: int
    last: int


class Scratch:
    """What an audit keeps in its folder. It is laid out so that a step finds its frozen copy."""

    def __init__(self, path: str) -> None:
        self.path = files.resolve(path)
        self.history = self.path / "history"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / str(step)

    @property
    def goal(self) -> Path:
        """The manifest and the cursor of the last checkpoint."""
        return self.path / "goal"


def stretches(directory: RunDirectory, start: int, goal: Manifest) -> list[Stretch]:
    """The stretches that led to `goal`, oldest first. None from before a lost attempt."""
    found, end = [], goal.step
    for attempt in directory.lineage(attempt_of(directory, goal)):
        if attempt.step < end:
            found.append(Stretch(attempt, max(start, attempt.step) + 1, end))
            end = attempt.step
        if end <= start:
            break
    return found[::-1]


def may_be_forked_at(directory: RunDirectory, step: int) -> bool:
    """Whether a fork may have begun at `step`, and so may skip records right after it."""
    # A fork of a fork does not know where the first one began.
    return bool(step <= (directory.forked_from() or {}).get("step", -1))


def copy_start(step: Path, scratch: Scratch) -> None:
    """Copy a checkpoint with its frozen leaves. Their values are checked when they are restored."""
    with _unless_pruned(step):
        saved = read.check(step, int(step.name))
        _copy(step, scratch.checkpoint(saved.step), list(saved.files))
        if saved.frozen:
            copy = frozen.find(step, saved.frozen.digest)
            _copy(copy, scratch.path / frozen.FOLDER / copy.name, list(read.check(copy).files))


def copy_goal(step: Path, scratch: Scratch) -> None:
    with _unless_pruned(step):
        _copy(step, scratch.goal, [orbax_io.DATA_FILE])


def _copy(source: Path, target: Path, names: Sequence[str]) -> None:
    for name in (*names, manifest.NAME):
        transfer.copy_file(source / name, target / name)


@contextlib.contextmanager
def _unless_pruned(step: Path) -> Iterator[None]:
    try:
        yield
    except (Damaged, ReadFailed) as error:
        if locate.is_gone(step):
            raise Pruned(
                f"{step} was pruned while it was being read. Choose steps that the run keeps for "
                "longer, such as milestones."
            ) from error
        raise


def copy_history(
    directory: RunDirectory,
    route: list[Stretch],
    start: int,
    end: int,
    scratch: Scratch,
    notes: list[str],
) -> Difference | None:
    """Copy the rows after `start` up to `end`. Returns the first gap in them, if there is one."""
    if not route:
        return _gap(start + 1, end)
    expected, history = start + 1, History(directory, route[-1].attempt.number, end)
    attempts = directory.attempts(since=route[0].attempt.number)
    with contextlib.closing(journal.JournalWriter(scratch.history)) as writer:
        for stretch in route:
            for row in history.rows(stretch.first, stretch.last):
                if row.step != expected:
                    return _gap(expected, row.step - 1)
                is_in_doubt = row.evaluation and row.step == stretch.last
                if is_in_doubt and not _could_evaluate(directory, stretch, attempts):
                    notes.append(
                        f"The evaluation of step {row.step} is not compared: it was left to a "
                        "later attempt, which had other settings."
                    )
                    row = replace(row, evaluation=None)
                writer.add(row.to_line())
                expected += 1
    return _gap(expected, end) if expected <= end else None


def _gap(first: int, last: int) -> Difference:
    lacking = messages.steps(first, last)
    return Difference(first, "history", f"The history lacks {lacking}: it is missing or damaged.")


def _could_evaluate(directory: RunDirectory, stretch: Stretch, attempts: list[Attempt]) -> bool:
    """Whether the evaluation of the last step was made with this attempt's data and settings.

    After a stop, the next attempt makes it, and may have been given others.
    """
    own, step = stretch.attempt, stretch.last
    lines = journal.read(directory.history(own.number), step, step)
    # In a fork's history, all that is known of a step has been merged into one line.
    if any("eval" in line for line in lines) and not directory.forked_from():
        return True
    heirs = (other for other in attempts if (other.origin, other.step) == (own.number, step))
    return all(
        (heir.conditions.settings, heir.config.get("data"), heir.eval_sets)
        == (own.conditions.settings, own.config.get("data"), own.eval_sets)
        and are_alike(heir.conditions.environment, own.conditions.environment)
        for heir in heirs
    )


def are_alike(one: Document, other: Document) -> bool:
    """Whether two environments round in the same way."""
    return not environment.changes(one, other, Settings({}))
