"""The leaves of a state: their names, what they are, and how they pass through Orbax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxresume.checkpoint.manifest import Kind, Leaf
from jaxresume.errors import Refused

Tree = Any


def named(tree: Tree) -> dict[str, Any]:
    """The leaves by name, such as `params/layers/0/kernel`, in the tree's order."""
    leaves: dict[str, Any] = {}
    as_orbax_sees_them: dict[str, str] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = name_of(path)
        if (flat := name.replace("/", ".")) in as_orbax_sees_them:
            raise Refused(
                f"Two leaves of the state, {as_orbax_sees_them[flat]} and {name}, would be stored "
                "under one name. Rename one of them."
            )
        leaves[name], as_orbax_sees_them[flat] = leaf, name
    return leaves


def map_named(function: Callable[[str, Any], Any], tree: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, leaf: function(name_of(path), leaf), tree)


def name_of(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def describe(name: str, leaf: Any) -> Leaf:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        impl = (
            str(jax.random.key_impl(leaf)) if isinstance(leaf, jax.Array) and is_key(leaf) else None
        )
        kind: Kind = "weak" if getattr(leaf, "weak_type", False) else "array"
        return Leaf(list(leaf.shape), str(leaf.dtype), kind, impl, spec_of(leaf.sharding))
    if isinstance(leaf, np.ndarray | np.generic | bool | int | float):
        array = np.asarray(leaf)
        if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number):
            kind = "numpy" if isinstance(leaf, np.ndarray) else "python"
            kind = "numpy scalar" if isinstance(leaf, np.generic) else kind
            return Leaf(list(array.shape), array.dtype.name, kind)
    raise Refused(
        f"The state's leaf {name!r} is a {type(leaf).__name__}, which cannot be saved. A state "
        "is a pytree of arrays and numbers; keep anything else outside it."
    )


def spec_of(sharding: Any) -> list[Any] | None:
    """A PartitionSpec as JSON, without the trailing None that says nothing."""
    if not isinstance(sharding, NamedSharding):
        return None
    spec = [list(axes) if isinstance(axes, tuple) else axes for axes in sharding.spec]
    while spec and spec[-1] is None:
        spec.pop()
    return spec


def nbytes(leaf: Leaf) -> int:
    return int(np.prod(leaf.shape)) * int(dtype_of(leaf).itemsize)


def total_bytes(tree: Tree) -> int:
    return sum(nbytes(describe(name, leaf)) for name, leaf in named(tree).items())


def dtype_of(leaf: Leaf) -> Any:
    if leaf.dtype.startswith("key<"):
        return jax.eval_shape(lambda: jax.random.key(0, impl=leaf.key_impl)).dtype
    return jnp.dtype(leaf.dtype)


def for_saving(leaf: Any) -> Any:
    """Orbax takes no NumPy scalars, and no empty arrays: their shapes are in the manifest."""
    if 0 in np.shape(leaf):
        return None
    return np.asarray(leaf) if isinstance(leaf, np.generic) else leaf


def as_it_was(leaf: Leaf, loaded: Any, sharding: jax.sharding.Sharding | None) -> Any:
    if leaf.kind not in ("array", "weak"):
        array = np.zeros(leaf.shape, leaf.dtype) if loaded is None else np.asarray(loaded)
        return (
            array.item() if leaf.kind == "python" else array if leaf.kind == "numpy" else array[()]
        )
    if loaded is None:
        loaded = jnp.zeros(leaf.shape, dtype_of(leaf), device=sharding)
    elif leaf.key_impl:
        loaded = jax.random.wrap_key_data(loaded, impl=leaf.key_impl)
    if leaf.kind == "array":
        return loaded
    # A weak type promotes differently, so losing it would change the arithmetic that follows.
    weaken = jax.lax.convert_element_type_p.bind
    return weaken(loaded, new_dtype=loaded.dtype, weak_type=True, sharding=None)
