"""Choose the checkpoints, have the steps between them made again, and give the verdict."""

import shlex
from collections.abc import Sequence

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import locate
from jaxresume.config.schema import Config
from jaxresume.errors import Error, Refused
from jaxresume.run.checkpoints import Pruned, StepChoice, choose, despite_pruning
from jaxresume.run.directory import recoveries
from jaxresume.run.directory.attempts import InferredAttempt, RunDirectory
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import PathLike
from jaxresume.tools import recorded_config
from jaxresume.tools.audit import configs, route, surroundings
from jaxresume.tools.audit.differences import Difference, Findings
from jaxresume.tools.audit.leg import Leg, Segment
from jaxresume.tools.audit.route import Scratch, Stretch
from jaxresume.tools.audit.verdict import Audit, judged
from jaxresume.tools.scratch import scratch_folder
from jaxresume.tools.verify import verify


def audit(
    run: PathLike,
    from_step: StepChoice | None = None,
    to_step: StepChoice = "latest",
    overrides: Sequence[str] = (),
    *,
    scratch: PathLike | None = None,
) -> Audit:
    """Train from one kept checkpoint to another, and compare each step and the final state.

    This runs the task's code, as the run has recorded it. The run is only read.

    Args:
        run: A run of the trainer.
        from_step: A kept step, or 0 for the run's beginning. By default the kept step before
            `to_step`, or 0 if there is none.
        to_step: A kept step: a number, "latest" or "best".
        overrides: Where things are now, such as `"data.train=/new/path"`.
        scratch: The folder to work in; by default the temporary folder.

    Returns:
        The `Audit`. It has passed only if every bit of the steps and the state was the same.

    Raises:
        Refused: An argument is wrong, or these steps cannot be audited here. That says nothing
            about the run.

    Example:
        >>> audit("runs/a", 1000, 2000).passed
        True
    """
    configs.require_allowed(overrides)

    def attempt() -> Audit:
        directory = RunDirectory.existing(run)
        with scratch_folder("audit", scratch, outside=directory.path) as folder:
            steps = _choose(directory, from_step, to_step)
            return _audit(directory, *steps, overrides, Scratch(folder))

    try:
        return despite_pruning(attempt)
    except Refused:
        raise
    except Error as error:  # Its exit code, 1, would mean that the run failed its audit.
        raise Refused(f"The audit could not be made. {error.full_text()}") from error


def _choose(directory: RunDirectory, first: StepChoice | None, last: StepChoice) -> tuple[int, int]:
    end = int(choose(directory.path, last).name)
    if first is None:
        start = max((step for step in directory.checkpoints.steps() if step < end), default=0)
    else:
        start = 0 if str(first) == "0" else int(choose(directory.path, first).name)
    if start >= end:
        raise Refused(f"There are no steps from {start} to {end}. --from must lie before --to.")
    return start, end


def _audit(
    directory: RunDirectory, start: int, end: int, overrides: Sequence[str], scratch: Scratch
) -> Audit:
    gaps = _gaps(directory, end)
    found = _copy_checkpoints(directory, start, end, scratch)
    if found.difference:
        return judged(Audit(False, start, end, []), found)
    stretches = route.stretches(directory, start, manifest.read(scratch.goal))
    verdict = Audit(False, start, end, [stretch.attempt.number for stretch in stretches])
    found.difference = route.copy_history(directory, stretches, start, end, scratch, found.notes)
    if found.difference:
        return judged(verdict, found)
    _require_trainer(directory, stretches, start, end)
    attempts = [stretch.attempt for stretch in stretches]
    used = configs.of_attempts(directory, attempts, overrides)
    if start == 0:
        used[0], found.doubt_of_weights = configs.with_first_weights(used[0], attempts[0])
    evaluates = not configs.leave_out_evaluations(used[0], overrides)

    for recorded, hosts, segments in _legs(directory, stretches, used, gaps):
        leg = Leg(str(directory.path), str(scratch.path), segments, hosts, end, evaluates, found)
        found = leg.make(recorded)
        files.remove(scratch.checkpoint(segments[0].first - 1))
        if found.is_over:
            break
    return judged(verdict, found)


def _gaps(directory: RunDirectory, end: int) -> dict[int, int]:
    """The batches that recoveries have left out on the way to step `end`."""
    known = recoveries.read(directory)
    if known.back_to is not None and end > known.back_to and not known.unchecked:
        raise Refused(
            f"A recovery is about to undo the steps after {known.back_to}, and to leave out their "
            "batches. Audit up to an earlier checkpoint, or let the run go on first."
        )
    return known.gaps


def _legs(
    directory: RunDirectory, stretches: list[Stretch], used: list[Config], gaps: dict[int, int]
) -> list[tuple[Document, int, list[Segment]]]:
    """Group consecutive attempts by their environment and their number of hosts."""
    legs: list[tuple[Document, int, list[Segment]]] = []
    for stretch, config in zip(stretches, used, strict=True):
        recorded = stretch.attempt.conditions.environment
        hosts = surroundings.count_hosts(stretch.attempt, config)
        if not (legs and legs[-1][1] == hosts and route.are_alike(legs[-1][0], recorded)):
            legs.append((recorded, hosts, []))
        legs[-1][2].append(_segment(directory, stretch, config, gaps.get(stretch.first, 0)))
    return legs


def _copy_checkpoints(directory: RunDirectory, start: int, end: int, scratch: Scratch) -> Findings:
    """Copy the first checkpoint and verify the last, before a live run can prune them."""
    step = start
    try:
        if start:
            route.copy_start(directory.checkpoints.of(start), scratch)
        step, path = end, directory.checkpoints.of(end)
        try:
            verified = verify(path)
        except Refused as error:
            raise (Pruned(str(error)) if locate.is_gone(path) else error) from None
        problems = [x for one in (*verified.frozen, *verified.checkpoints) for x in one.problems]
        if problems:
            how = f"Checkpoint {end} is damaged: {problems[0].what}."
            leaves = [problem.leaf for problem in problems if problem.leaf]
            return Findings(Difference(end, "checkpoint", how), leaves=leaves)
        route.copy_goal(path, scratch)
    except Damaged as damage:
        return Findings(Difference(step, "checkpoint", f"Checkpoint {step} is damaged: {damage}."))
    return Findings()


def _require_trainer(
    directory: RunDirectory, stretches: list[Stretch], start: int, end: int
) -> None:
    known = (one.attempt for one in stretches if not isinstance(one.attempt, InferredAttempt))
    if all(map(recorded_config.is_of_the_trainer, known)):
        return
    run = shlex.quote(str(directory.path))
    copy = f"make a copy with `jaxresume fork {run} COPY --step {start}`, and " * (start > 0)
    raise Refused(
        f"{directory.path} was made by a loop of your own, so its steps "
        f"cannot be made again here. Checkpoint {end} is intact, and no row of the history is "
        f"missing. To audit it by hand, {copy}let your script train in the folder COPY until it "
        f"has saved step {end}. Then run `jaxresume compare {run} COPY` and `jaxresume diff {run} "
        f"COPY --step {end}`."
    )


def _segment(directory: RunDirectory, stretch: Stretch, config: Config, left_out: int) -> Segment:
    attempt = stretch.attempt
    folder = recorded_config.working_directory(directory, attempt)
    # With the rest left out, attempts that differ only in these share one compiled step.
    values = config.model_dump(mode="json", exclude_unset=True, exclude={"log", "checkpoint"})
    return Segment(attempt.number, stretch.first, stretch.last, values, folder, left_out)
