"""`run.state`, and the mistakes with it that would make a resume silently wrong."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxresume.checkpoint import digest, leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Preempted, Refused
from jaxresume.messages import log
from jaxresume.run import carried

_NEVER_READ = (
    "run.state is being replaced before it was ever read, so the loop works on its own copy and "
    "not on the restored one. Begin the block with `state = run.state`."
)
_OWN_COPY = (
    "The run has gone back to an earlier state, but the loop goes on with its own copy. Run the "
    "same command again to continue. To avoid this restart, read run.state at each step."
)


@dataclasses.dataclass(frozen=True)
class _Place:
    in_host_memory: bool
    shard_shape: tuple[int, ...]
    layout: object

    def differs_from(self, other: "_Place") -> bool:
        # A TPU picks its default layout by the shard's shape.
        other_layout = self.shard_shape == other.shard_shape and self.layout != other.layout
        return other_layout or self.in_host_memory != other.in_host_memory


class StateGuard:
    def __init__(self, tree: Tree, resumed: bool) -> None:
        self.tree = tree
        self._resumed, self._was_read = resumed, False
        self.has_gone_back = (
            False  # whether a recovery restored this state inside the caller's loop
        )
        self._structure: object = jax.tree.structure(tree)
        self._carried = carried.describe(tree)
        self._first_places = {name: _place_of(x) for name, x in leaves.named(tree).items()}
        self._remember()

    def get(self) -> Tree:
        self._was_read = True
        return self.tree

    def set(self, tree: Tree) -> None:
        if not self._was_read:
            if self.has_gone_back:
                log.warning(_OWN_COPY)
                raise Preempted("the loop must start again to go back")
            if self._resumed:
                raise Refused(_NEVER_READ)
            log.warning(f"{_NEVER_READ} As it is, a resume will be refused.")
        self.tree, self._was_read = tree, True

    def for_saving(self) -> Tree:
        now = leaves.named(self.tree)
        if now.keys() != self._as_last_saved.keys():
            raise Refused(
                "The state's structure has changed since the run began, at "
                f"{min(now.keys() ^ self._as_last_saved.keys())}, so no resume could restore it. "
                "Give it all of its leaves from the start."
            )
        carried.require_unchanged(self._carried, self.tree, "since the block began")
        if all(self._as_last_saved[name]() is leaf for name, leaf in now.items()):
            raise Refused(
                "No leaf of run.state has been replaced since the last save, so this checkpoint "
                "would hold old weights. Pass run.state to each step and assign the result: "
                "run.state = ..."
            )
        for name, leaf in now.items():
            if leaves.is_deleted(leaf):
                raise Refused(f"{name} in run.state was donated, and never replaced by its result.")
        if self._structure is not None and jax.tree.structure(self.tree) != self._structure:
            self._structure = None
            log.warning(
                "A static field of run.state has changed since the block began. Only arrays and "
                "numbers that are leaves are saved: a resume gets the field's first value."
            )
        self._warn_of_moved_leaves(now)
        self._remember()
        return self.tree

    def watch(self) -> Callable[[], bool]:
        """A function that says whether the state's values have changed since this call."""
        leaves_now = leaves.named(self.tree)
        before = {k: np.array(x) if isinstance(x, np.ndarray) else x for k, x in leaves_now.items()}

        def changed() -> bool:
            now = leaves.named(self.tree)
            return now.keys() != before.keys() or any(
                _differ(before[name], leaf) for name, leaf in now.items()
            )

        return changed

    def _warn_of_moved_leaves(self, now: Mapping[str, object]) -> None:
        """At the first save, warn if a leaf has another memory kind or layout. Neither is saved."""
        places, self._first_places = self._first_places, {}
        for name, before in places.items():
            if before and (place := _place_of(now[name])) and before.differs_from(place):
                log.warning(
                    f"The steps have moved {name} to another memory kind or layout. A resume puts "
                    "it back as it was passed, so rounding may differ from there. Pass it as the "
                    "step returns it."
                )
                return

    def _remember(self) -> None:
        """Note the current leaves by weak references, which keep no copy of the state alive."""
        self._as_last_saved = {name: _weakly(x) for name, x in leaves.named(self.tree).items()}


def require_no_sharing(tree: Tree) -> None:
    """Refuse a state that has one layer under two names. JAX would untie the layer's weights."""
    seen: dict[int, tuple[str, object]] = {}

    def visit(path: tuple[Any, ...], node: object) -> bool:
        if _is_mutable_node(node):
            name = leaves.name_of(path)
            if (first := seen.setdefault(id(node), (name, node))[0]) != name:
                raise Refused(
                    f"{first} and {name} in the state are one {type(node).__name__}, which a "
                    "pytree cannot keep tied. Use nnx.state(model) as the state."
                )
        return False

    jax.tree.leaves_with_path(tree, is_leaf=visit, is_leaf_takes_path=True)


def _is_mutable_node(node: object) -> bool:
    frozen = dataclasses.is_dataclass(node) and node.__dataclass_params__.frozen  # type: ignore[union-attr]
    # Equinox forbids changes to a module in a way of its own.
    frozen = frozen or any(base.__module__.startswith("equinox.") for base in type(node).__mro__)
    if frozen or isinstance(node, tuple | list | Mapping) or jax.tree_util.all_leaves([node]):
        return False
    return bool(jax.tree.leaves(node))


def _place_of(leaf: object) -> _Place | None:
    if not isinstance(leaf, jax.Array) or leaf.is_deleted():
        return None
    layout = leaves.layout_of(leaf)
    shard_shape = leaf.sharding.shard_shape(leaf.shape)
    return _Place(leaves.in_host_memory(leaf), shard_shape, layout and layout.major_to_minor)


def _differ(before: object, now: object) -> bool:
    if before is now:
        return False
    return leaves.is_deleted(before) or digest.begin(before)().text != digest.begin(now)().text


def _weakly(leaf: object) -> Callable[[], object]:
    try:
        return weakref.ref(leaf)
    except TypeError:  # a number
        return lambda: leaf
