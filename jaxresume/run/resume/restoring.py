"""The state that an attempt starts with: a new one, or the newest sound checkpoint's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxresume import dry_run, hosts
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.facts import ConsentedChange, Outline, RunFacts
from jaxresume.checkpoint.frozen import CopyDamaged
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import read
from jaxresume.data.cursor import Cursor
from jaxresume.errors import Refused
from jaxresume.run.datasets.protocol import Dataset
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.options import Options
from jaxresume.run.resume import factory, init_from, placement, plan, preloading
from jaxresume.run.resume.drift import Timing
from jaxresume.run.resume.plan import Launch
from jaxresume.run.resume.repair import Repairer
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path


@dataclass
class Start:
    state: Tree
    batch_sharding: NamedSharding
    outline: Outline
    checkpoint: Manifest | None = None
    cursor: Cursor = field(default_factory=Cursor)
    changes: list[ConsentedChange] = field(default_factory=list)
    damaged: dict[int, str] = field(default_factory=dict)
    position: Document = field(default_factory=dict)  # in the data, as it was stored
    timing: Timing = field(default_factory=lambda: Timing(0, 0, None, None))

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def facts(self) -> RunFacts:
        return self.checkpoint.run if self.checkpoint else RunFacts()

    @property
    def mesh(self) -> Mesh:
        return placement.mesh_of(self.batch_sharding)


@preloading.unlisted()
def afresh(state: Tree, options: Options) -> Start:
    if check := dry_run.current():
        return _afresh_in_shapes(factory.abstract(state), options, check)
    placed, sharding = placement.fresh(state, options.batch_sharding)
    outline = placement.outline(placed)
    return Start(init_from.initialised(placed, options), sharding, outline)


def _afresh_in_shapes(like: Tree, options: Options, check: dry_run.DryRun) -> Start:
    sharding = placement.batch_sharding_for(like, options.batch_sharding)
    try:
        init_from.initialised(like, options)
    except dry_run.CannotCheck as reason:
        check.leave_out(f"the weights of init_from: {reason}")
    return Start(like, sharding, placement.outline(like))


def from_checkpoint(
    directory: RunDirectory,
    steps: list[int],
    state: Tree,
    launch: Launch,
    dataset: Dataset,
    batch_sharding: Sharding | None,
    repairer: Repairer,
    beside: Callable[[Start, Callable[[], Any]], Callable[[], Any]],
) -> Start:
    """Restore the newest undamaged checkpoint. Damaged ones are noted, and set aside later.

    `beside` is `HeadStart.beside`.
    """
    like = factory.abstract(state)
    outline = placement.outline(like)
    damaged: dict[int, str] = {}

    def check_step(step: int) -> tuple[Manifest, Document, list[ConsentedChange], Timing]:
        path = directory.checkpoints.of(step)
        saved = read.check(path, step)
        plan.require_same_run(step, saved.run, outline, launch, str(path))
        position = read.iterator_state(path)
        left = dataset.steps_left(dataset.adopt(Cursor.from_state(position), step))
        last_step = plan.last_step_by_limits(step, left, launch.steps)
        timing = timing_at(directory, step, saved.run, last_step)
        changes = plan.consented_changes(step, saved.run, directory.latest(), launch, timing)
        return saved, position, changes, timing

    for step in reversed(steps):
        try:
            saved, position, changes, timing = hosts.together(
                "check a checkpoint", partial(check_step, step), least=Damaged
            )
            hosts.require_same("the checkpoint", {f"checkpoint {step}": saved.run.time})
            cursor = Cursor.from_state(position)
            if factory.is_factory(state) and not placement.is_told_by(saved, like):
                like = factory.built(state)
                outline = placement.outline(like)
            sharding = placement.batch_sharding_for(like, batch_sharding, saved.run.mesh)
            shardings = placement.for_restoring(like, saved, placement.mesh_of(sharding))
            shapes = _placed(like, shardings)
            start = Start(
                shapes, sharding, outline, saved, cursor, changes, damaged, position, timing
            )
            if dry_run.current():
                return start
            path = directory.checkpoints.of(step)
            restored = _restore(path, saved, like, shardings, repairer, partial(beside, start))
        except Damaged as damage:
            damaged[step] = str(damage)
            continue
        return replace(start, state=restored)
    found = "".join(f"\n  step {step}: {what}" for step, what in damaged.items())
    raise Refused(
        f"{directory.path} has had checkpoints, but no sound one is left in checkpoints/.{found}\n"
        "Put one back from a copy, or choose another run directory to start from zero."
    )


def timing_at(directory: RunDirectory, step: int, facts: RunFacts, last_step: int | None) -> Timing:
    """The `Timing` at the checkpoint with these `facts`, for a launch that ends at `last_step`."""
    writer = directory.attempt(facts.attempt)
    return Timing(
        step, step - facts.totals.skipped, writer.last_step if writer else None, last_step
    )


def _placed(like: Tree, shardings: read.Shardings) -> Tree:
    """`like`, whose shapes have the shardings that they are restored into."""

    def place(name: str, leaf: object) -> object:
        if isinstance(leaf, jax.ShapeDtypeStruct) and leaves.layout_of(leaf) is None:
            return leaf.update(sharding=shardings[name])
        return leaf

    return leaves.map_named(place, like)


def _restore(
    path: Path,
    saved: Manifest,
    like: Tree,
    shardings: read.Shardings,
    repairer: Repairer,
    begin: read.Begin,
) -> Tree:
    """Read the arrays. A damaged frozen copy is repaired or refused; the step is not set aside."""
    while True:
        try:
            return read.restore(path, saved, like, shardings, begin)
        except CopyDamaged as damage:
            what = str(damage)
        # Out here, the arrays that were loaded are freed before the initial state is made.
        assert saved.frozen
        repairer.repair(saved.step, saved.frozen, what)
