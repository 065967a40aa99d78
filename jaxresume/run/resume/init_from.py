"""`Run`'s `init_from`: the state that a new run takes from a checkpoint or from a function."""

from collections.abc import Mapping

from jaxresume import hosts
from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import locate, read
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run import carried
from jaxresume.run.options import Options
from jaxresume.run.resume import placement, plan
from jaxresume.storage.files import Path


def initialised(state: Tree, options: Options) -> Tree:
    """`state`, with the values that `init_from` gives it."""
    init_from, init_only = options.init_from, options.init_only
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
    return state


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
