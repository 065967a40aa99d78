"""List the checkpoints at a path and choose one, even while a live run is deleting old ones."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from jaxresume.checkpoint import frozen, manifest, orbax_io
from jaxresume.checkpoint.frozen import CopyDamaged
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import items, locate
from jaxresume.checkpoint.retention import Retention, Score, on_latest_data
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.scoring import new_score
from jaxresume.run.saving.scores import score_of
from jaxresume.storage import files
from jaxresume.storage.files import Path, PathLike

T = TypeVar("T")

StepChoice = int | str  # a number, "latest", "best", "min:METRIC" or "max:METRIC"

_TRIES = 3


class Pruned(Refused):
    """A step was deleted while it was being read."""


@dataclass(frozen=True)
class Checkpoint:
    step: int | None
    path: str
    bytes: int | None = None  # of its own files
    time: float | None = None
    epoch: int | None = None  # with `offset`, the next unread example
    offset: int | None = None
    saved_for: list[str] | None = None
    kept_for: list[str] | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # damage to its metadata; the arrays are not checked
    frozen: str | None = None  # the path of the frozen copy, which it shares with other steps
    frozen_bytes: int | None = None


def checkpoints(path: PathLike) -> list[Checkpoint]:
    """The finished steps at `path`, oldest first. Only metadata is read."""
    return _read_steps(locate.steps(path))[0]


def choose(path: PathLike, step: StepChoice = "latest") -> Path:
    found = locate.steps(path)
    word = str(step)
    if not found:
        raise Refused(f"The run at {files.resolve(path)} has no checkpoint yet.")
    if word == "latest":
        return list(found.values())[-1]
    if word == "best" or word.startswith(("min:", "max:")):
        return _best(found, word)
    if not word.isdecimal():
        raise Refused(
            f"{step!r} is not a step. Give a number, latest, best, min:METRIC or max:METRIC."
        )
    if None in found:
        raise Refused(f"{found[None]} is one checkpoint with no step number. Leave out the step.")
    if int(word) not in found:
        raise Refused(f"{path} has no step {word}. Choose from: {locate.listed(found)}.")
    return found[int(word)]


@contextlib.contextmanager
def reading(step: Path) -> Iterator[None]:
    """Inside, a failed read raises `Pruned` if the step has been deleted in the meantime."""
    try:
        yield
    except (Damaged, ReadFailed) as error:
        if locate.is_gone(step):
            raise Pruned(
                f"{step} was pruned while it was being read. Choose a step that the run keeps "
                "for longer, such as a milestone."
            ) from error
        if isinstance(error, CopyDamaged):
            raise CopyDamaged(frozen.explain(step, error)) from error
        if isinstance(error, Damaged):
            raise Damaged(f"{step} is damaged: {error}.") from error
        raise


def despite_pruning(work: Callable[[], T]) -> T:
    """Call `work`, and retry if a step is pruned while `work` reads it.

    Each try chooses its steps again: `latest` finds a newer step, and a pruned number is refused.
    """
    for _ in range(_TRIES - 1):
        try:
            return work()
        except Pruned:
            log.warning("A step was pruned while it was being read. Choosing again.")
    return work()


def _best(found: dict[int | None, Path], word: str) -> Path:
    rows, retention, recorded = _read_steps(found)
    if word != "best":
        mode, _, metric = word.partition(":")
        retention = Retention(best_metric=metric, best_mode="min" if mode == "min" else "max")
    for step in (step for step, score in recorded.items() if score.metrics is None):
        log.warning(f"Step {step} may be the best, but its evaluation is not in the history.")
    scores = {
        index: replace(recorded.get(row.step or 0, Score({})), metrics=numbers)
        for index, row in enumerate(rows)
        if (numbers := {name: x for name, x in row.metrics.items() if isinstance(x, int | float)})
    }
    alike = on_latest_data(scores, retention.best_metric)
    if len(alike) < sum(score.has(retention.best_metric) for score in scores.values()):
        log.warning("The evaluation data has changed. Only scores on the latest data are ranked.")
    if ranked := retention.ranked(alike):
        return files.resolve(rows[ranked[0]].path)
    names = ", ".join(sorted({name for score in scores.values() for name in score.metrics or ()}))
    way_out = f"Give min:METRIC or max:METRIC with one of: {names}" if names else "Give a number"
    raise Refused(f"No step has a value for {retention.best_metric!r}, so none is best. {way_out}.")


def _read_steps(
    found: dict[int | None, Path],
) -> tuple[list[Checkpoint], Retention, dict[int, Score]]:
    """A row for each step, the retention rules of the newest step, and the run's scores."""
    rows, ours = [], {}
    scores: dict[int, Score] = {}
    run = locate.run_of(next(iter(found.values()))) if found else None
    directory = RunDirectory(run) if run else None
    history = History(directory) if directory else None
    read_copy = functools.cache(manifest.read)
    for number, path in found.items():
        try:
            if locate.is_ours(path):
                saved = manifest.read(path)
                score = score_of(directory, history, saved) if directory and history else None
                row, ours[saved.step] = _row_of_our_step(path, saved, score), saved
                row = _with_frozen_copy(row, path, saved, read_copy)
                scores |= {saved.step: score} if score else {}
            else:
                row = _row_of_stock_orbax(number, path)
        except Damaged as damage:
            # A damaged step may still be the best. Keep its score, or "best" would pick another.
            metrics = {}
            if directory and history and number and (evaluation := history.evaluation(number)):
                metrics = dict(evaluation.metrics)
                scores[number] = new_score(directory.latest(), evaluation)
            row = Checkpoint(number, str(path), metrics=metrics, problem=str(damage))
        if not locate.is_gone(path):
            rows.append(row)
    retention = ours[max(ours)].run.retention if ours else Retention()
    # Why a step is kept depends on the others, and on the scores in the history.
    if run and (len(found) > 1 or found == locate.steps(run)):
        stock = {step: saved.stock for step, saved in ours.items()}
        kept = retention.reasons(stock, scores)
        rows = [replace(row, kept_for=kept.get(row.step or 0)) for row in rows]
    return rows, retention, scores


def _row_of_our_step(path: Path, saved: Manifest, score: Score | None) -> Checkpoint:
    cursor = items.read_object(path, orbax_io.DATA_FILE)
    return Checkpoint(
        saved.step,
        str(path),
        bytes=saved.bytes,
        time=saved.run.time,
        epoch=cursor.get("epoch"),
        offset=cursor.get("offset"),
        saved_for=saved.run.reasons,
        metrics=dict(score.metrics or {}) if score else {},
    )


def _with_frozen_copy(
    row: Checkpoint, path: Path, saved: Manifest, read: Callable[[Path], Manifest]
) -> Checkpoint:
    if saved.frozen is None:
        return row
    try:
        copy = frozen.find(path, saved.frozen.digest)
    except CopyDamaged as missing:
        return replace(row, problem=str(missing))
    try:
        return replace(row, frozen=str(copy), frozen_bytes=read(copy).bytes)
    except Damaged as damage:
        return replace(row, frozen=str(copy), problem=str(frozen.damage_in(copy, damage)))


def _row_of_stock_orbax(number: int | None, path: Path) -> Checkpoint:
    listed = items.read(path)
    size = sum(listed.sizes.values())
    return Checkpoint(number, str(path), bytes=size, time=listed.time, metrics=listed.metrics)
