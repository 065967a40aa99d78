"""A state that is given as a function: what a resume can learn of it without keeping a copy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental.layout import Format, Layout
from jax.extend.core import jaxprs_in_params
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.messages import log
from jaxresume.run.placing import Batch

Factory = Callable[[], Tree]

_Jitted = type(jax.jit(lambda: None))
# The last is for a Python int that does not fit 32 bits.
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, OverflowError)


@dataclass(frozen=True)
class KnownState:
    """A state's function, from a caller that also knows its shapes, its shardings and its step."""

    make: Factory
    like: Tree
    # Takes a state of shapes, the first batch, and the run's last step if that is known.
    compile_step: Callable[[Tree, Batch, int | None], None]

    def __call__(self) -> Tree:
        return self.make()


def is_factory(state: Any) -> bool:
    """Whether the state is a function. A module is callable too, but it holds arrays."""
    return callable(state) and not any(map(leaves.is_data, jax.tree.leaves(state)))


def abstract(state: Tree | Factory) -> Tree:
    """The state's structure, without building it where that can be helped."""
    if not is_factory(state):
        return state
    try:
        like, needs_building = _trace(state)
    except _NEEDS_VALUES:
        return state()
    return built(state) if needs_building else like


def built(factory: Factory) -> Tree:
    """Build the state to see where its leaves go, and keep none of its arrays."""

    def without_values(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        layout = leaves.layout_of(leaf)
        place = Format(layout, leaf.sharding) if layout else leaf.sharding
        return jax.ShapeDtypeStruct(
            leaf.shape,
            leaf.dtype,
            sharding=place if leaf.committed else None,
            weak_type=getattr(leaf, "weak_type", False),
        )

    return jax.tree.map(without_values, factory())


def warn_of_hidden_memory(factory: Factory, state: Tree) -> None:
    """Warn if `factory` put a leaf of `state` in host memory, and its trace does not show that."""
    # A trace drops the `device` argument of functions such as `jnp.zeros`.
    on_host = [name for name, leaf in leaves.named(state).items() if leaves.in_host_memory(leaf)]
    if not on_host:
        return
    try:
        like, needs_building = _trace(factory)
    except _NEEDS_VALUES:
        return  # A resume will build it.
    traced = leaves.named(like)
    hidden = [name for name in on_host if not leaves.in_host_memory(traced[name])]
    if hidden and not needs_building:
        log.warning(
            f"The state's function puts {hidden[0]} in host memory in a way that JAX does not "
            "trace, so a resume would put it in device memory. Place it with jax.device_put."
        )


def _trace(factory: Any) -> tuple[Tree, bool]:
    """The state's structure, and whether it must be built to see where its leaves go."""
    if isinstance(factory, KnownState):
        return factory.like, False
    if isinstance(factory, _Jitted):
        traced = factory.trace()
        like = traced.out_info
        if all(isinstance(getattr(x.sharding, "mesh", 0), Mesh) for x in jax.tree.leaves(like)):
            return like, False
    else:
        made = []

        def data_only() -> list[Any]:
            values, structure = jax.tree.flatten(factory())
            made.append((structure, [None if leaves.is_data(x) else x for x in values]))
            return [x for x in values if leaves.is_data(x)]

        traced = jax.jit(data_only).trace()
        (structure, others), shapes = made[0], iter(traced.out_info)
        like = jax.tree.unflatten(structure, [next(shapes) if x is None else x for x in others])
    constants = [x.sharding for x in traced.jaxpr.consts if getattr(x, "committed", False)]
    return like, any(map(_is_unusual, [*constants, *_parameters(traced.jaxpr.jaxpr)]))


def _parameters(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            yield from value if isinstance(value, tuple | list) else [value]
        for inner in jaxprs_in_params(equation.params):
            yield from _parameters(inner)


def _is_unusual(place: Any) -> bool:
    """Whether a checkpoint cannot record this placement. It records only specs over all devices."""
    if isinstance(place, Format):
        return _is_unusual(place.layout) or _is_unusual(place.sharding)
    if isinstance(place, Sharding):
        on_some = not isinstance(place, NamedSharding) or 0 < place.mesh.size < jax.device_count()
        return on_some or place.memory_kind in leaves.HOST_MEMORY
    return isinstance(place, jax.Device | Layout) or place is jax.memory.Space.Host
