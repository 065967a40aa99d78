"""The state that an attempt starts with: a new one, or the newest sound checkpoint's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from jax.sharding import Mesh, NamedSharding, Sharding

from jaxresume import hosts
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.facts import ConsentedChange, Outline, RunFacts
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import locate, read
from jaxresume.data.cursor import Cursor
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run import carried
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.options import Options
from jaxresume.run.resume import factory, placement, plan
from jaxresume.run.resume.plan import Launch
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

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def facts(self) -> RunFacts:
        return self.checkpoint.run if self.checkpoint else RunFacts()

    @property
    def mesh(self) -> Mesh:
        return placement.mesh_of(self.batch_sharding)


def afresh(state: Tree, options: Options) -> Start:
    init_from, init_only = options.init_from, options.init_only
    placed = placement.fresh(state, options.batch_sharding)
    state, outline = placed.state, placement.outline(placed.state)
    if callable(init_from):
        before, state = carried.describe(state), init_from(state)
        carried.require_unchanged(before, state, "in init_from, which only a new run calls")
    elif init_from is not None:
        path = hosts.together("find init_from", lambda: locate.newest(init_from))
        hosts.require_same("init_from", {"init_from": str(path)})
        if init_only is None:
            state = _initialised(state, path)
        elif isinstance(state, Mapping) and set(init_only) <= set(state):
            state = {**state, **_initialised({key: state[key] for key in init_only}, path)}
        else:
            raise Refused(
                f"init_only names {list(init_only)}, which are not all keys of the state."
            )
        log.info(f"starting from the weights of {path}")
    return Start(state, placed.batch_sharding, outline)


def from_checkpoint(
    directory: RunDirectory,
    steps: list[int],
    state: Tree,
    launch: Launch,
    batch_sharding: Sharding | None,
) -> Start:
    """The newest sound checkpoint. Damaged ones are only noted here."""
    like = factory.abstract(state)
    outline = placement.outline(like)
    damaged: dict[int, str] = {}

    def look_at(step: int) -> tuple[Manifest, Cursor, list[ConsentedChange]]:
        path = directory.checkpoints.of(step)
        saved = read.check(path, step)
        plan.require_same_run(step, saved.run, outline, launch, str(path))
        cursor = Cursor.from_state(read.iterator_state(path))
        return saved, cursor, plan.consented_changes(step, saved.run, directory.latest(), launch)

    for step in reversed(steps):
        try:
            saved, cursor, changes = hosts.together(
                "check a checkpoint", partial(look_at, step), least=Damaged
            )
            hosts.require_same("the checkpoint", {f"checkpoint {step}": saved.run.time})
            if factory.is_factory(state) and not placement.is_told_by(saved, like):
                like = factory.built(state)
                outline = placement.outline(like)
            sharding = placement.batch_sharding_for(like, batch_sharding, saved.run.mesh)
            shardings = placement.for_restoring(like, saved, placement.mesh_of(sharding))
            restored = read.restore(directory.checkpoints.of(step), saved, like, shardings)
        except Damaged as damage:
            damaged[step] = str(damage)
            continue
        return Start(restored, sharding, outline, saved, cursor, changes, damaged)
    found = "".join(f"\n  step {step}: {what}" for step, what in damaged.items())
    raise Refused(
        f"{directory.path} has had checkpoints, but no sound one is left in checkpoints/.{found}\n"
        "Put one back from a copy, or choose another run directory to start from zero."
    )


def _initialised(state: Tree, path: Path) -> Tree:
    wanted = leaves.named(state)
    try:
        saved = hosts.together("check init_from", lambda: read.check(path), least=Damaged)
        now = placement.outline(state)
        tops = {name.split("/")[0] for name in now}
        before = {name: x for name, x in saved.run.outline.items() if name.split("/")[0] in tops}
        if problems := plan.differences(before, now):
            raise Refused(f"init_from {path} does not fit this model:{plan.listed(problems)}")
        shardings = {name: getattr(leaf, "sharding", None) for name, leaf in wanted.items()}
        return read.restore(path, saved, state, shardings)
    except Damaged as damage:
        raise Refused(f"init_from {path} is damaged: {damage}. Name another step.") from damage
