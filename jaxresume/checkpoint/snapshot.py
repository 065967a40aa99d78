"""Copies on the device, which stay valid when the loop donates the originals."""

from collections import Counter, defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxresume.checkpoint.leaves import Tree

# The share of a device's memory that a snapshot leaves free, against fragmentation.
_HEADROOM = 0.1
_WORTH_KEEPING_BYTES = 64 * 2**20


def copy(tree: Tree, spare: Tree = None) -> Tree:
    """A copy of `tree`, without waiting for its values. It uses up `spare`, an earlier copy."""
    leaves, structure = jax.tree.flatten(tree)
    room = jax.tree.leaves(spare)
    room = room if room and [*map(_form, room)] == [*map(_form, leaves)] else []
    together: defaultdict[Any, list[int]] = defaultdict(list)
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array):
            # One computation can only span arrays that lie on the same devices.
            together[getattr(leaf.sharding, "mesh", leaf.sharding)].append(number)
        elif isinstance(leaf, np.ndarray):
            leaves[number] = np.array(leaf)
    for numbers in together.values():
        copies = _copy([leaves[n] for n in numbers], [room[n] for n in numbers if room])
        for number, leaf in zip(numbers, copies, strict=True):
            leaves[number] = leaf
    return jax.tree.unflatten(structure, leaves)


def fits(tree: Tree) -> bool:
    """Whether each device has room for a second copy, on top of the most it has ever held."""
    if jax.default_backend() == "cpu":
        return True  # Orbax's own copy would take the same memory.
    needed: Counter[Any] = Counter()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array):
            size = int(np.prod(leaf.sharding.shard_shape(leaf.shape))) * leaf.dtype.itemsize
            needed.update(dict.fromkeys(leaf.sharding.addressable_devices, size))
    for device, size in needed.items():
        if device.platform == "cpu":
            continue
        stats = device.memory_stats() or {}
        if stats.get("peak_bytes_in_use", 0) + size > stats.get("bytes_limit", 0) * (1 - _HEADROOM):
            return False
    return True


def as_spare(snapshot: Tree) -> Tree:
    """An accelerator keeps freed memory at hand. A CPU would fault each page in anew."""
    arrays = (leaf for leaf in jax.tree.leaves(snapshot) if isinstance(leaf, jax.Array))
    large = sum(x.nbytes for x in arrays if jax.default_backend() == "cpu") > _WORTH_KEEPING_BYTES
    return snapshot if large else None


def _form(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype, leaf.sharding) if isinstance(leaf, jax.Array) else None


@jax.jit(donate_argnums=1, keep_unused=True)
def _copy(arrays: list[jax.Array], _: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(array) for array in arrays]
