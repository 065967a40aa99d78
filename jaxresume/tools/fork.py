"""A new run that goes on from an old run's checkpoint, with its history."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jaxresume.checkpoint import frozen, manifest, orbax_io
from jaxresume.checkpoint.folder import Folder
from jaxresume.checkpoint.frozen import CopyDamaged
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import read
from jaxresume.data.cursor import Cursor
from jaxresume.errors import ReadFailed, Refused
from jaxresume.messages import log
from jaxresume.run.checkpoints import StepChoice, choose
from jaxresume.run.directory import journal, positions, recoveries
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.journal import Line
from jaxresume.run.directory.recoveries import Recoveries, Recovery
from jaxresume.run.directory.rows import Row
from jaxresume.run.recovery import decisions
from jaxresume.run.resume import drift
from jaxresume.storage import files, lock, paths, program_cache, transfer
from jaxresume.storage.files import Path, PathLike
from jaxresume.tools.verify import verify

# Steps that have not been run are found by walking there, batch by batch.
_MOST_STEPS_AHEAD = 1_000_000


@dataclass(frozen=True)
class Fork:
    path: str
    run: str  # the old one
    step: int
    skip_steps: list[tuple[int, int]]


def fork(run: PathLike, new: PathLike, step: StepChoice, skip_steps: Sequence[str] = ()) -> Fork:
    """Make the run `new` from a checkpoint of `run`, with the history up to that step.

    Args:
        run: The old run, which is only read.
        new: A directory that does not exist yet, or is empty.
        step: A kept step: a number, "latest", "best", "min:METRIC" or "max:METRIC".
        skip_steps: Ranges such as "120:135". The fork skips the old run's batches of those steps.
    """
    old, target = RunDirectory.existing(run), RunDirectory(new)
    step = int(step if str(step).isdecimal() else choose(old.path, step).name)
    paths.require_fit_for_checkpoints(target.path)
    ranges = sorted(_range(text, step) for text in skip_steps)
    _require_kept(old, step)
    source = old.checkpoints.of(step)
    try:
        saved = read.check(source, step)
        if ranges and saved.run.conditions.is_pipeline:
            raise Refused(
                f"--skip-steps needs a jr.Stream. {old.path} reads a pipeline of your own, whose "
                "batches jaxresume cannot skip. Fork without --skip-steps, and filter those "
                "batches out in the pipeline."
            )
        cursor = Cursor.from_state(read.iterator_state(source))
        copy = frozen.find(source, saved.frozen.digest) if saved.frozen else None
        if copy:
            paths.require_fit_for_checkpoints(target.frozen.path)
        verified = verify(source)
        for verdict in verified.frozen:
            for problem in verdict.problems:
                raise frozen.damage_in(files.resolve(verdict.path), problem.what)
        for problem in verified.checkpoints[0].problems:
            raise Damaged(problem.what)
        _check_against_the_ramp(old, saved, cursor, ranges)
        cursor = _with_gaps(old, cursor, ranges)
        with _empty_run(target, old, saved):
            # First of all, so that `train` never takes half a fork for a new run.
            target.create(forked_from={"run": str(old.path), "step": step, "skip_steps": ranges})
            _copy_history(old, target, saved)
            _copy_recoveries(old, target, saved, ranges)
            if copy:
                _copy_frozen(copy, target.frozen)
            _copy_checkpoint(source, target.checkpoints, saved, cursor if ranges else None)
    except (Damaged, ReadFailed) as error:
        _require_kept(old, step)  # A live run may have pruned it meanwhile.
        if isinstance(error, ReadFailed):
            raise
        if isinstance(error, CopyDamaged):
            raise Refused(frozen.explain(source, error)) from error
        raise Refused(f"Checkpoint {step} is damaged: {error}. Fork from another step.") from error
    return Fork(str(target.path), str(old.path), step, ranges)


def _range(text: str, step: int) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*(?:[:-]\s*(\d+)\s*)?", text)
    first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
    if last < first:
        raise Refused(
            f"Cannot read --skip-steps {text!r}. Write the first and the last step, as in 120:135."
        )
    if first <= step:
        raise Refused(
            f"Checkpoint {step} has already trained on step {first}, so that step cannot be "
            f"skipped. Fork from a checkpoint before step {first}."
        )
    return first, last


def _require_kept(run: RunDirectory, step: int) -> None:
    if step not in (steps := run.checkpoints.steps()):
        kept = f"It keeps {', '.join(map(str, steps))}." if steps else "It has none."
        raise Refused(f"{run.path} has no checkpoint of step {step}. {kept}")


def _with_gaps(run: RunDirectory, cursor: Cursor, ranges: list[tuple[int, int]]) -> Cursor:
    gaps, blends, latest = list(cursor.gaps), [], run.latest()
    for first, last in ranges:
        if latest and latest.last_step and first > latest.last_step:
            log.warning(
                f"The run ends at step {latest.last_step}, before the skipped step {first}."
            )
        start, end = _batch_of(run, first)[0], _batch_of(run, last)[1]
        gaps.append((start.position, end.position))
        blends += [start.blend, end.blend]
    # An offset of a mixture means the same records only under the same weights.
    if blends and blends[0] and blends[0].since == cursor.offset:
        cursor = replace(cursor, blend=blends[0])
    if any(blend != cursor.blend for blend in blends):
        raise Refused(
            "The mixture's weights changed between that checkpoint and the skipped steps, so the "
            "fork would skip the wrong records. Fork from the step of the change, or later."
        )
    cursor = replace(cursor, gaps=tuple(sorted(gaps)))
    # If this skips past an epoch's end, the checkpoint's step now ends the epoch, and the fork
    # will evaluate it.
    while cursor.gaps and cursor.gaps[0][0] <= cursor.position:
        cursor = cursor.past_gap()
    return cursor


def _batch_of(run: RunDirectory, step: int) -> tuple[Cursor, Cursor]:
    """The start and the end of a step's batch. Future steps follow the run's latest settings."""
    known = min(step, positions.last_step(run))
    if step > known + _MOST_STEPS_AHEAD:
        raise Refused(f"Step {step} is too far ahead to skip: the run has come to step {known}.")
    if (found := positions.find(run, known)) is None:
        raise Refused(f"Step {known} is missing from the history, so its batch is not known.")
    batching, start = found.batching, found.start
    gaps = recoveries.read(run).gaps
    for later in range(known + 1, step + 1):
        span = batching.span(start)
        assert span is not None
        start = batching.passing_over(span.end, gaps[later]) if later in gaps else span.end
    return start, batching.after_batch(start)


def _check_against_the_ramp(
    run: RunDirectory, saved: Manifest, cursor: Cursor, ranges: list[tuple[int, int]]
) -> None:
    """Refuse, or warn of, skipped ranges that a batch ramp would shift."""
    # After a skipped range each record comes at an earlier step, whose batch size may differ.
    ramp, merged = drift.ramp_of(saved.run.conditions.stream), _merged(ranges)
    if not (ramp and merged):
        return
    gaps = decisions.after_going_back(recoveries.read(run), saved.step).gaps
    for first, last in merged:
        change = ramp.change_after(first)
        for step, batches in gaps.items():
            if change and last < step and change < step + batches:
                raise Refused(
                    f"A recovery has left out batches before step {step}, and the batch size "
                    f"changes at step {change}. After skipping step {first}, the fork would leave "
                    f"out other records for it. Skip up to step {step} too, or fork from there on."
                )
    change = ramp.change_after(merged[0][0])
    if change and (change < merged[-1][0] or cursor.gaps):
        log.warning(
            f"The batch size changes at step {change}, so the fork's batches may not end where a "
            "later skipped range begins. The batch that reaches into it is then left out whole."
        )


def _empty_run(
    target: RunDirectory, old: RunDirectory, saved: Manifest
) -> contextlib.AbstractContextManager[object]:
    """Lock the new directory, which may hold nothing but a fork that was cut short."""
    if paths.lies_in(target.path, old.path):
        raise Refused(f"{target.path} lies in the old run. Choose a place beside it.")
    target.require_outside_other_runs()

    def require_unused() -> None:
        cut_short = (
            (target.forked_from() or {}).get("run") == str(old.path)
            and not (target.checkpoints.steps() or files.names(target.damaged))
            and max(target.numbers(), default=0) <= saved.run.attempt
        )
        inside = set(files.names(target.path)) - {*lock.NAMES, program_cache.FOLDER, "lost+found"}
        if os.path.isfile(target.path) or (inside and not cut_short):
            raise Refused(f"{target.path} is already there. Choose a new place for the fork.")

    require_unused()
    files.make_folder(target.path, parents=True)
    with contextlib.ExitStack() as held:
        held.callback(lock.Lock(target.path).release)
        require_unused()
        files.remove(target.path / "attempts")
        target.checkpoints.clear_leftovers()
        files.remove(target.frozen.path)
        return held.pop_all()


def _copy_history(old: RunDirectory, new: RunDirectory, saved: Manifest) -> None:
    """Copy the attempts that led to the checkpoint, each up to where the next one began."""
    history, last = History(old, saved.run.attempt, saved.step), saved.step
    ending: Line | None = {"outcome": "left", "reason": "forked", "time": saved.run.time}
    for attempt in old.lineage(old.attempt(saved.run.attempt)):
        number = attempt.number
        new.begin(attempt)
        # A run that was finished by hand at this step goes on in its fork.
        rows = history.rows(attempt.step + 1, last)
        _write(new.history(number), (_unfinished(row).to_line() for row in rows))
        _write(new.saves(number), journal.read(old.saves(number), last=last))
        if ending := ending or old.ending(number):
            new.end(number, ending["outcome"], last, ending["reason"], ending["time"])
        last, ending = attempt.step, None


def _copy_recoveries(
    old: RunDirectory, new: RunDirectory, saved: Manifest, ranges: list[tuple[int, int]]
) -> None:
    """Make the fork skip the batches that the old run's recoveries skipped, also later ones."""
    known = decisions.after_going_back(recoveries.read(old), saved.step)
    if known == Recoveries():
        return
    gaps = known.gaps
    # Each step once, however the ranges overlap, and the last first, since later steps move.
    for first, last in reversed(_merged(ranges)):
        gaps = decisions.without_steps(gaps, first, last)
    made = [one for one in known.made if one.skip_steps or _is_behind(one, saved.step)]
    own = Recoveries(made, gaps, policy=known.policy, rule=known.rule)
    recoveries.write(new, saved.run.attempt, own)


def _is_behind(recovery: Recovery, step: int) -> bool:
    return recovery.outcome != "checking" and recovery.spike.found_at <= step


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in ranges:
        if merged and first <= merged[-1][1]:
            first, before = merged.pop()
            last = max(last, before)
        merged.append((first, last))
    return merged


def _unfinished(row: Row) -> Row:
    return replace(row, evaluation=row.evaluation and replace(row.evaluation, finished=False))


def _write(folder: Path, lines: Iterable[Line]) -> None:
    with contextlib.closing(journal.JournalWriter(folder)) as writer:
        for line in lines:
            writer.add(line)


def _copy_frozen(source: Path, folder: Folder) -> None:
    """Copy the frozen weights, so that the fork still works if the old run is deleted."""
    try:
        saved = manifest.read(source)
        _draft_from(source, folder, source.name, saved)
    except Damaged as damage:
        raise frozen.damage_in(source, damage) from damage
    folder.commit(saved, source.name)


def _draft_from(source: Path, folder: Folder, name: int | str, saved: Manifest) -> Path:
    draft = folder.draft(name)
    folder.begin(name)
    for file in saved.files:
        transfer.copy_file(source / file, draft / file)
    manifest.check_files(draft, saved)
    return draft


def _copy_checkpoint(source: Path, folder: Folder, saved: Manifest, cursor: Cursor | None) -> None:
    draft = _draft_from(source, folder, saved.step, saved)
    # The fork has no earlier checkpoint for a recovery to go back to.
    watch = saved.run.watch and replace(saved.run.watch, since=saved.step)
    facts = replace(saved.run, finished=False, watch=watch)
    if cursor:
        files.write(draft / orbax_io.DATA_FILE, json.dumps(cursor.to_state()).encode())
        facts = replace(facts, next_batch=None)
    folder.commit(replace(saved, files=manifest.list_files(draft), run=facts))
