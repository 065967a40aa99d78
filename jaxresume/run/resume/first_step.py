"""Check the batch and the code of an attempt's first step against what the run has recorded."""

from dataclasses import dataclass, replace

from jaxresume import dry_run
from jaxresume.checkpoint.facts import NO_MORE_BATCHES, Conditions, ConsentedChange
from jaxresume.data.cursor import Cursor
from jaxresume.run.context import Opening
from jaxresume.run.datasets.pipeline import PipelineLoader
from jaxresume.run.datasets.protocol import Loader, PassedOver, Place
from jaxresume.run.resume import environment, strictness
from jaxresume.run.resume.code_check import FirstStep, check_code, warn_if_no_longer_checked
from jaxresume.run.resume.looking import Found
from jaxresume.run.resume.plan import Plan, check_first_batch, make_plan
from jaxresume.run.resume.unchecked import check_for_a_restart


@dataclass(frozen=True)
class Checked:
    plan: Plan
    loader: Loader
    cursor: Cursor  # of the first batch, which comes after any that a recovery leaves out
    conditions: Conditions
    changes: list[ConsentedChange]


def check(opening: Opening, found: Found) -> Checked:
    start, launch, saved = found.start, found.launch, found.saved
    here = environment.describe(start.mesh, launch.settings, opening.dataset.source)
    conditions = Conditions(launch.settings.values, launch.stream, launch.data, here)
    is_known = not start.step or saved.facts.next_batch is not None
    place = Place(start.step, start.cursor, start.position, is_known)
    loader, cursor = found.head_start.loader(start.batch_sharding, place), start.cursor
    plan = make_plan(saved, launch)
    if plan.moment.last or _needs_the_other_hosts(found):
        return Checked(plan, loader, cursor, conditions, start.changes)

    saved = found.recovering.without_doubtful_batch(saved)
    with opening.watched():
        digest = loader.first_digest()
    changes, warning = check_first_batch(digest, saved, start.changes, conditions, launch)
    if warning:
        strictness.warn_of_another_batch(warning, launch)
    if not is_known and isinstance(loader, PipelineLoader):
        check_for_a_restart(digest, start.step, loader, found.history, launch)

    if gap := _pass_over_a_gap(opening, found, loader, place, conditions):
        loader, cursor = gap.loader, gap.cursor
        steps_left = opening.dataset.steps_left(cursor)
        saved = replace(saved, next_epoch=cursor.epoch, steps_left=steps_left)
        plan = make_plan(saved, launch)
        with opening.watched():
            digest = loader.first_digest()

    if digest == NO_MORE_BATCHES:
        plan = make_plan(replace(saved, steps_left=0), launch)
    elif code := opening.options.step_code:
        first = FirstStep(code, start.state, loader.first_batch(), plan.last_step)
        changes, conditions = check_code(first, saved, changes, conditions, launch)
    else:
        warn_if_no_longer_checked(saved)
    return Checked(plan, loader, cursor, conditions, changes)


def _needs_the_other_hosts(found: Found) -> bool:
    """Whether this is a `--check` of a pipeline on many hosts. One process lacks their batches."""
    check = dry_run.current()
    if not (check and check.machines.hosts > 1 and found.launch.is_pipeline):
        return False
    check.leave_out("the first batch and the step's code: each host has a pipeline of its own")
    return True


def _pass_over_a_gap(
    opening: Opening, found: Found, loader: Loader, place: Place, conditions: Conditions
) -> PassedOver | None:
    """Leave out the batches that a recovery has given up here, if there are any."""
    batches = found.recovering.gap_after(place.step)
    if not batches:
        return None
    gap = opening.dataset.pass_over(loader, place, found.agreement.share, batches, opening.watched)
    found.recovering.note_gap(place.cursor, gap.batches, conditions)
    if gap.loader is not loader:
        opening.cleanup.callback(gap.loader.close)
    return gap
