"""Compare the step's code with the code that made the checkpoint, before any step is run.

A normal resume only takes the digest of the step, which has to be traced anyway. If that digest
differs, as it does on another mesh, the step's parts are traced separately and compared.
"""

from dataclasses import dataclass, replace

import jax

from jaxresume import hosts
from jaxresume.checkpoint.facts import Conditions, ConsentedChange
from jaxresume.checkpoint.leaves import Tree
from jaxresume.data import pytrees
from jaxresume.messages import log
from jaxresume.run.directory import step_record
from jaxresume.run.directory.step_record import StepRecord
from jaxresume.run.placing import Batch
from jaxresume.run.resume import code_changes, jaxpr_digest
from jaxresume.run.resume.plan import Launch, SavedRun
from jaxresume.run.resume.step_code import StepCode


@dataclass(frozen=True)
class FirstStep:
    """The step that an attempt is about to make, with its arguments."""

    code: StepCode
    state: Tree
    batch: Batch
    last_step: int | None


def check_code(
    step: FirstStep,
    saved: SavedRun,
    changes: list[ConsentedChange],
    now: Conditions,
    launch: Launch,
) -> tuple[list[ConsentedChange], Conditions]:
    """All hosts call this together, and reach the same verdict.

    Returns the consented changes, with one of the code added, and `now` with the step's record.
    """
    conditions = saved.facts.conditions
    before = StepRecord.of(conditions.environment)
    settings = [x.key for x in launch.changes_since(conditions) if step.code.depends_on(x.key)]
    environments = conditions.environment, now.environment
    may_reuse = not (settings or code_changes.other_libraries(*environments))
    own = hosts.together("trace the step", lambda: _record(step, now, before, may_reuse))
    everyone = hosts.gather("the step's code", {step_record.KEY: own.to_json()})
    records = [record for record in map(StepRecord.of, everyone) if record]
    code_changes.require_same_on_all_hosts(records, now.environment)
    record = records[0]
    if before:
        check = code_changes.compare(before, record, *environments, settings)
        change = code_changes.as_change(before, record)
        check, changes = code_changes.decide(check, change, saved, changes, launch)
        record = replace(record, check=check)
        if check.verdict in ("changed with consent", "not compared"):
            log.info(str(check))
    return changes, replace(now, environment={**now.environment, step_record.KEY: record.to_json()})


def warn_if_no_longer_checked(saved: SavedRun) -> None:
    """Warn a launch with no `train_step` if the earlier launches had one."""
    if StepRecord.of(saved.facts.conditions.environment):
        log.warning(
            f"The step's code was checked up to step {saved.step}, but this launch has no "
            "train_step. An edit now goes unseen, also in a strict run and at later resumes. "
            "Pass train_step to Run again."
        )


def _record(
    step: FirstStep, now: Conditions, before: StepRecord | None, may_reuse: bool
) -> StepRecord:
    traced = step.code.whole(step.state, step.batch, step.last_step)
    whole = jaxpr_digest.digest(traced)
    structure = [name for name, _ in pytrees.named(step.batch)], jax.tree.structure(step.batch)
    traced_with = {
        "jaxresume's way to compare": str(jaxpr_digest.VERSION),
        "the batch's structure": jaxpr_digest.of_value(structure),
        **step.code.traced_with(step.state),
    }
    is_as_before = before and traced_with.items() <= before.traced_with.items()
    if before and may_reuse and is_as_before and before.whole == whole:
        return replace(before, check=None)
    choices = [step.code.one_pass(step.batch)]
    # Batches may have several shapes, and only traces for the same shapes can be compared.
    if before and _shapes(choices[0]) != before.batch:
        choices = [*_with_shapes(choices[0], before.batch), *choices]
    for rows in choices:
        try:
            parts = step.code.parts(step.state, rows)
        except Exception as error:  # The step itself has been traced, so the run can go on.
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            summaries = {name: jaxpr_digest.summarise(part) for name, part in parts.items()}
            return StepRecord(whole, summaries, _shapes(rows), traced_with)
    log.warning(
        "The step's code cannot be traced apart from its mesh, so an edit shows only at a resume "
        f"with the same mesh and settings. {failure}"
    )
    traced_with |= {
        "the mesh": jaxpr_digest.of_value(now.environment["mesh"]),
        "the settings": jaxpr_digest.of_value([now.settings, now.stream, step.last_step]),
    }
    summaries = {"the step": jaxpr_digest.summarise(traced)}
    return StepRecord(whole, summaries, _shapes(step.batch), traced_with)


def _shapes(batch: Batch) -> list[tuple[list[int], str]]:
    return [(list(leaf.shape), leaf.dtype.name) for leaf in jax.tree.leaves(batch)]


def _with_shapes(batch: Batch, shapes: list[tuple[list[int], str]]) -> list[Batch]:
    """The batch with these shapes; or nothing, if it has another number of leaves."""
    leaves, structure = jax.tree.flatten(batch)
    if len(leaves) != len(shapes):
        return []
    forms = [jax.ShapeDtypeStruct(tuple(shape), dtype) for shape, dtype in shapes]
    return [jax.tree.unflatten(structure, forms)]
