"""Check what a family's `load_weights` returns, and place it on the devices."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.errors import Refused
from jaxresume.training import patterns

Weight = jax.Array | np.ndarray | np.generic


def described(params: Tree) -> Tree:
    """The shape, dtype and sharding of each weight.

    Call this before `load_weights`, which may delete the arrays of `params` or change its dicts.
    """
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
    )


def checked(result: Tree, like: Tree) -> dict[str, Weight]:
    """The arrays of `result` by name. They are refused unless they match the weights of `like`."""
    if result is None:
        raise Refused("load_weights returned None. It must return `params` with the new weights.")
    given = {leaves.name_of(path): x for path, x in jax.tree.leaves_with_path(result)}
    wanted = leaves.named(like)
    problems = [
        f"{name} {problem}"
        for name in wanted
        if name in given and (problem := _problem(given[name], wanted[name]))
    ]
    parts = [patterns.listed(problems)] if problems else []
    if missing := [name for name in wanted if name not in given]:
        parts.append(f"it lacks {patterns.listed(missing)}")
    if unknown := [name for name in given if name not in wanted]:
        parts.append(f"the model has no {patterns.listed(unknown)}")
    if parts:
        raise Refused(
            f"What load_weights returned does not fit the model: {'; '.join(parts)}. It must "
            "return every weight of `params`, including those that it does not change."
        )
    return given


def placed(given: dict[str, Weight], like: Tree) -> Tree:
    """The weights in the structure, dtypes and shardings of `like`. Every host must call this."""
    uses = Counter(map(id, given.values()))

    def place(name: str, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        weight = given[name]
        uses[id(weight)] -= 1
        if not (isinstance(weight, jax.Array) and _is_on_the_mesh(weight, wanted)):
            whole = np.asarray(weight)
            return jax.make_array_from_callback(
                wanted.shape, wanted.sharding, lambda part: np.array(whole[part], wanted.dtype)
            )
        # The step donates each weight's buffer, so two weights must not share an array.
        is_last_use = not uses[id(weight)]
        fits = (weight.dtype, weight.sharding) == (wanted.dtype, wanted.sharding)
        if is_last_use and fits and not weight.weak_type:
            return weight
        copy = jax.jit(jnp.array, static_argnums=1, out_shardings=wanted.sharding)
        moved: jax.Array = jax.block_until_ready(copy(weight, wanted.dtype))
        if is_last_use:
            weight.delete()
        return moved

    return leaves.map_named(place, like)


def _problem(weight: object, wanted: jax.ShapeDtypeStruct) -> str | None:
    if not isinstance(weight, Weight):
        return f"is a {type(weight).__name__}, not a JAX or NumPy array"
    if leaves.is_deleted(weight):
        return "has been deleted"
    if weight.shape != wanted.shape:
        return f"has the shape {list(weight.shape)} in place of {list(wanted.shape)}"
    both_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (weight, wanted))
    if not (both_floats or jax.dtypes.canonicalize_dtype(weight.dtype) == wanted.dtype):
        return f"has the type {weight.dtype} in place of {wanted.dtype}"
    return None


def _is_on_the_mesh(weight: jax.Array, wanted: jax.ShapeDtypeStruct) -> bool:
    now, then = weight.sharding, wanted.sharding
    if not (isinstance(now, NamedSharding) and isinstance(then, NamedSharding)):
        return bool(now == then)
    return list(now.mesh.devices.flat) == list(then.mesh.devices.flat)
