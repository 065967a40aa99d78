"""`Run`'s `init_from`: the state that a new run takes from a checkpoint or from a function."""

import contextlib
from collections.abc import Iterator, Mapping

from jaxresume import dry_run, hosts
from jaxresume.checkpoint import frozen, leaves
from jaxresume.checkpoint.frozen import CopyDamaged
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import contents, locate, read
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run import carried
from jaxresume.run.options import Options
from jaxresume.run.resume import foreign, placement, plan
from jaxresume.storage.files import Path, PathLike


def initialised(state: Tree, options: Options) -> Tree:
    """`state`, with the values that `init_from` gives it."""
    init_from, init_only = options.init_from, options.init_only
    if init_from is None:
        return state
    if callable(init_from):
        before, state = carried.describe(state), init_from(state)
        carried.require_unchanged(before, state, "in init_from, which only a new run calls")
        return state
    path, saved = find(init_from)
    if init_only is None:
        return read_into(state, path, saved)
    if not (isinstance(state, Mapping) and set(init_only) <= set(state)):
        raise Refused(f"init_only names {list(init_only)}, which are not all keys of the state.")
    return {**state, **read_into({key: state[key] for key in init_only}, path, saved)}


def newest(init_from: PathLike) -> Path:
    """The checkpoint that `init_from` names, whoever wrote it."""
    steps = locate.steps(init_from)
    if not steps:
        raise Refused(f"There is no checkpoint at {init_from}: that run has not saved one yet.")
    return list(steps.values())[-1]


def find(init_from: PathLike) -> tuple[Path, Manifest | None]:
    """The checkpoint, and its manifest if jaxresume wrote it. Every host must call this."""
    path = hosts.together("find init_from", lambda: newest(init_from))
    hosts.require_same("init_from", {"init_from": str(path)})
    with damage_refused(path):
        return path, hosts.together(
            "check init_from",
            lambda: read.check(path) if locate.is_ours(path) else None,
            least=Damaged,
        )


def read_into(state: Tree, path: Path, saved: Manifest | None) -> Tree:
    """`state` with the values of what `find` has found. Every host must call this."""
    with damage_refused(path):
        if saved is None:
            state = hosts.together(
                "read init_from",
                lambda: foreign.read(contents.read_checked(path), state),
                least=Damaged,
            )
        else:
            state = _from_our_own(state, path, saved)
    log.info(f"starting from the weights of {path}")
    return state


@contextlib.contextmanager
def damage_refused(path: Path) -> Iterator[None]:
    try:
        yield
    except CopyDamaged as damage:
        raise Refused(f"init_from {frozen.explain(path, damage)}") from damage
    except Damaged as damage:
        raise Refused(f"init_from {path} is damaged: {damage}. Name another step.") from damage


def _from_our_own(state: Tree, path: Path, saved: Manifest) -> Tree:
    now = placement.outline(state)
    tops = {name.split("/")[0] for name in now}
    before = {name: x for name, x in saved.run.outline.items() if name.split("/")[0] in tops}
    if problems := plan.differences(before, now):
        raise Refused(f"init_from {path} does not fit this model:{plan.listed(problems)}")
    dry_run.stop_before_weights()
    shardings = {name: getattr(x, "sharding", None) for name, x in leaves.named(state).items()}
    return read.restore(path, saved, state, shardings)
