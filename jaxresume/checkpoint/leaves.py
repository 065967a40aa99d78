"""The leaves of a state: their names, what they are, and how they pass through Orbax."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxresume.checkpoint.manifest import Kind, Leaf
from jaxresume.errors import Refused

Tree = Any
# A box of an array's values, and the position of its first corner in the whole array.
Piece = tuple[tuple[int, ...], np.ndarray]

HOST_MEMORY = ("pinned_host", "unpinned_host")
_DATA = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, int, float)


def is_data(leaf: object) -> bool:
    """Arrays and numbers are saved. Functions, strings and other objects are not."""
    return isinstance(leaf, _DATA) and not isinstance(leaf, str | bytes)


def named(tree: Tree) -> dict[str, Any]:
    """The data leaves by name, such as `params/layers/0/kernel`, in the tree's order."""
    leaves: dict[str, Any] = {}
    as_orbax_sees_them: dict[str, str] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not is_data(leaf):
            continue
        name = name_of(path)
        if (flat := name.replace("/", ".")) in as_orbax_sees_them:
            raise Refused(
                f"Two leaves of the state, {as_orbax_sees_them[flat]} and {name}, would be stored "
                "under one name. Rename one of them."
            )
        leaves[name], as_orbax_sees_them[flat] = leaf, name
    return leaves


def not_data(tree: Tree) -> dict[str, object]:
    """The leaves that `named` leaves out."""
    return {name_of(path): x for path, x in jax.tree.leaves_with_path(tree) if not is_data(x)}


def map_named(function: Callable[[str, Any], Any], tree: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, leaf: function(name_of(path), leaf), tree)


def name_of(path: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_deleted(leaf: object) -> bool:
    """Whether it is a JAX array that was donated."""
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def in_host_memory(leaf: object) -> bool:
    """Whether it is a JAX array that was offloaded from its devices."""
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) in HOST_MEMORY


def layout_of(leaf: object) -> Layout | None:
    """The order of a JAX array's axes in memory. A typed key shows none."""
    layout = getattr(getattr(leaf, "format", None), "layout", None)
    return layout if isinstance(layout, Layout) else None


def describe(name: str, leaf: object) -> Leaf:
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
        f"The state's leaf {name!r} is a {type(leaf).__name__} of the type "
        f"{np.asarray(leaf).dtype}, which cannot be saved. Arrays must hold numbers, and a "
        "Python int must fit in 64 bits."
    )


def spec_of(sharding: object) -> list[str | list[str] | None] | None:
    """A PartitionSpec as JSON, without the trailing None that says nothing."""
    if not isinstance(sharding, NamedSharding):
        return None
    spec = [list(axes) if isinstance(axes, tuple) else axes for axes in sharding.spec]
    while spec and spec[-1] is None:
        spec.pop()
    return spec


def total_bytes(tree: Tree) -> int:
    arrays = (x if hasattr(x, "dtype") else np.asarray(x) for x in named(tree).values())
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def dtype_of(leaf: Leaf) -> Any:
    if leaf.dtype.startswith("key<"):
        return jax.eval_shape(lambda: jax.random.key(0, impl=leaf.key_impl)).dtype
    return jnp.dtype(leaf.dtype)


def for_saving(leaf: ArrayLike) -> ArrayLike | None:
    """The leaf as Orbax accepts it. An empty array becomes None; the manifest has its shape."""
    if 0 in np.shape(leaf):
        return None
    return np.asarray(leaf) if isinstance(leaf, np.generic) else leaf


def as_it_was(leaf: Leaf, loaded: Any, sharding: jax.sharding.Sharding | None, like: Any) -> Any:
    """Give a loaded array the type, weakness and layout that it had when it was saved.

    `loaded` is None for an empty array. `like` is the leaf that the caller passed.
    """
    if leaf.kind not in ("array", "weak"):
        array = np.zeros(leaf.shape, leaf.dtype) if loaded is None else np.asarray(loaded)
        return (
            array.item() if leaf.kind == "python" else array if leaf.kind == "numpy" else array[()]
        )
    # A key implementation that the program defines cannot be looked up by its name.
    dtype = like.dtype if is_key(like) and str(like.dtype) == leaf.dtype else None
    if loaded is None:
        loaded = jax.device_put(jnp.zeros(leaf.shape, dtype or dtype_of(leaf)), sharding)
    elif leaf.key_impl:
        impl = None if dtype else leaf.key_impl
        loaded = jax.random.wrap_key_data(loaded, impl=impl, dtype=dtype)
    if leaf.kind == "weak":
        # A weak type promotes differently, so losing it would change the arithmetic that follows.
        weaken = jax.lax.convert_element_type_p.bind
        loaded = weaken(loaded, new_dtype=loaded.dtype, weak_type=True, sharding=None)
        loaded = jax.device_put(loaded, sharding)  # That took it out of host memory.
    layout = layout_of(like)
    if layout and layout != layout_of(loaded) and same_shard_shape(like, loaded):
        return jax.device_put(loaded, Format(layout, loaded.sharding))
    return loaded


def same_shard_shape(one: jax.Array | jax.ShapeDtypeStruct, other: jax.Array) -> bool:
    """Whether two layouts can be compared. A TPU picks its default layout by the shard shape."""
    return bool(one.sharding.shard_shape(one.shape) == other.sharding.shard_shape(other.shape))
