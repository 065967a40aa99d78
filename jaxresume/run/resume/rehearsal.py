"""Open a run as a launch does, up to its first write. It works only inside a `dry_run`."""

import contextlib
from dataclasses import dataclass
from typing import NoReturn

from jaxresume import dry_run, library_logs
from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import ReadFailed, Refused
from jaxresume.run.context import Opening
from jaxresume.run.datasets.protocol import Dataset
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.step_record import StepRecord
from jaxresume.run.options import Options
from jaxresume.run.resume import announcements, beginning, first_step, looking
from jaxresume.run.resume.first_step import Checked
from jaxresume.run.resume.looking import Found
from jaxresume.storage import files
from jaxresume.storage.files import Path


@dataclass(frozen=True)
class Rehearsal:
    found: Found
    checked: Checked


def rehearse(path: Path, state: Tree, dataset: Dataset, options: Options) -> Rehearsal:
    """Raises what the launch would raise."""
    while True:
        directory = RunDirectory(path)
        steps = directory.checkpoints.steps()
        try:
            rehearsal = _once(directory, state, dataset, options)
        except (Refused, ReadFailed):
            if _are_kept(steps, directory):
                raise
        else:
            if not rehearsal.found.start.damaged or _are_kept(steps, directory):
                _tell(rehearsal)
                return rehearsal


def _are_kept(steps: list[int], directory: RunDirectory) -> bool:
    """Whether the newest of `steps` still exists."""
    # A check takes no lock, so a live run may prune a checkpoint while it is being read.
    return not steps or steps[-1] in directory.checkpoints.steps()


def _once(directory: RunDirectory, state: Tree, dataset: Dataset, options: Options) -> Rehearsal:
    with contextlib.ExitStack() as cleanup, library_logs.quiet_orbax():
        opening = Opening(directory, dataset, options, cleanup, contextlib.nullcontext, _no_lock)
        found = looking.look(opening, state)
        checked = first_step.check(opening, found)
    beginning.require_no_file(directory.path)
    files.require_writable(directory.path)
    return Rehearsal(found, checked)


def _no_lock() -> NoReturn:
    raise AssertionError("A check takes no lock.")


def _tell(rehearsal: Rehearsal) -> None:
    """What the changes would do, as the launch says it, and what only the launch will know."""
    check, start, plan = dry_run.current(), rehearsal.found.start, rehearsal.checked.plan
    assert check
    if step := start.step:
        if not plan.moment.last:
            announcements.say_what_has_changed(start, plan, rehearsal.found.launch)
        check.leave_out(f"the values in checkpoint {step}: `jaxresume verify` reads them")
    announcements.warn_of_the_ramp(start, plan, rehearsal.found.launch)
    record = StepRecord.of(rehearsal.checked.conditions.environment)
    if record and record.check and record.check.verdict == "not compared":
        check.leave_out(f"whether the step's code has changed: {record.check.detail}")
