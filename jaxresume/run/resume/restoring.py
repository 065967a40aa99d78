"""Find where a run goes on from, and refuse if it would not be the same run. Writes nothing."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from jax.sharding import NamedSharding, Sharding

from jaxresume import hosts
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import locate, read
from jaxresume.data import fingerprint
from jaxresume.data.cursor import Cursor
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run import carried
from jaxresume.run.directory.attempts import Conditions, RunDirectory
from jaxresume.run.resume import drift, factory, placement
from jaxresume.run.resume.drift import Change, Settings
from jaxresume.run.resume.placement import Outline
from jaxresume.storage.files import Path, PathLike


@dataclass(frozen=True)
class Launch:
    """What this launch brings, to be held against what the run has been so far."""

    settings: Settings
    stream: dict[str, Any]
    data: fingerprint.Fingerprint
    allow_change: Sequence[str]
    batch_sharding: Sharding | None


@dataclass
class Start:
    state: Tree
    batch_sharding: NamedSharding
    outline: Outline
    checkpoint: Manifest | None = None
    cursor: Cursor = field(default_factory=Cursor)
    changes: list[dict[str, Any]] = field(default_factory=list)
    damaged: dict[int, str] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def saved(self) -> dict[str, Any]:
        return self.checkpoint.run if self.checkpoint else {}


def afresh(
    state: Any,
    launch: Launch,
    init_from: PathLike | Callable[[Tree], Tree] | None,
    init_only: Sequence[str] | None,
) -> Start:
    placed = placement.fresh(state, launch.batch_sharding)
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


def from_checkpoint(directory: RunDirectory, steps: list[int], state: Any, launch: Launch) -> Start:
    """The newest sound checkpoint. Damaged ones are only noted here."""
    like = factory.abstract(state)
    outline = placement.outline(like)
    damaged: dict[int, str] = {}

    def look_at(step: int) -> tuple[Manifest, Cursor, list[dict[str, Any]]]:
        path = directory.checkpoints.of(step)
        saved = read.check(path, step)
        _require_same_run(saved, outline, launch, path)
        cursor = Cursor.from_state(read.iterator_state(path))
        return saved, cursor, _consent(saved, launch, directory)

    for step in reversed(steps):
        try:
            saved, cursor, changes = hosts.together(
                "check a checkpoint", partial(look_at, step), least=Damaged
            )
            hosts.require_same("the checkpoint", {f"checkpoint {step}": saved.run["time"]})
            if factory.is_factory(state) and not placement.is_told_by(saved, like):
                like = factory.built(state)
                outline = placement.outline(like)
            sharding = placement.batch_sharding_for(like, launch.batch_sharding, saved.run["mesh"])
            shardings = placement.for_restoring(like, saved, sharding.mesh)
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
        before = {name: x for name, x in saved.run["outline"].items() if name.split("/")[0] in tops}
        if problems := placement.differences(before, now):
            raise Refused(f"init_from {path} does not fit this model:{_listed(problems)}")
        shardings = {name: getattr(leaf, "sharding", None) for name, leaf in wanted.items()}
        return read.restore(path, saved, state, shardings)
    except Damaged as damage:
        raise Refused(f"init_from {path} is damaged: {damage}. Name another step.") from damage


def changes_since(before: Conditions, launch: Launch) -> list[Change]:
    return drift.changes(before.stream, launch.stream) + launch.settings.changes_since(
        before.settings
    )


def _require_same_run(saved: Manifest, outline: Outline, launch: Launch, path: Path) -> None:
    before = Conditions(**saved.run["conditions"])
    stream = drift.changes(before.stream, launch.stream)
    settings = launch.settings.changes_since(before.settings)
    problems = [str(change) for change in stream if not drift.may_change(change.key)]
    problems += [str(change) for change in settings if change.key in launch.settings.fixed]
    if how := fingerprint.difference(before.data, launch.data):
        problems.append(f"data.train: the training data has changed; {how}")
    if structure := placement.differences(saved.run["outline"], outline):
        problems += [str(change) for change in settings if str(change) not in problems]
        problems += structure
    if problems:
        raise Refused(
            f"This is not the run that was saved at step {saved.step}:{_listed(problems)}\n"
            "No consent can allow that. Change it back, or start a new run from these weights: "
            f"set another run_dir, and init_from={shlex.quote(str(path))}"
        )


def _consent(saved: Manifest, launch: Launch, directory: RunDirectory) -> list[dict[str, Any]]:
    """Every change consented to so far, those of this launch included."""
    latest = directory.latest()
    recorded = latest.changes if latest else saved.run["changes"]
    changes = changes_since(Conditions(**saved.run["conditions"]), launch)
    new = [change for change in changes if not drift.was_consented(change, recorded)]
    if refused := [c for c in new if not drift.covers(launch.allow_change, c.key)]:
        flags = " ".join(f"--allow-change {change.key}" for change in refused)
        raise Refused(
            f"Settings have changed since step {saved.step}:{_listed([*map(str, refused)])}\n"
            f"Change them back, or go on with the new ones by adding {flags} "
            "(in Python: allow_change=[...])."
        )
    if latest:  # A return to the checkpoint's own value needs no consent, but is a change too.
        keys = {change.key for change in changes}
        new += [c for c in changes_since(latest.conditions, launch) if c.key not in keys]
    return [*recorded, *({**asdict(change), "step": saved.step} for change in new)]


def _listed(lines: list[str], most: int = 8) -> str:
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in lines[:most] + more)
