"""Copies on the device, which stay valid when the loop donates the originals."""

from collections import Counter, defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxresume.checkpoint.leaves import Tree

# The share of a device's memory that a snapshot leaves free, against fragmentation.
_HEADROOM = 0.1


def copy(tree: Tree) -> Tree:
    """A copy of `tree`, without waiting for its values to be computed."""
    leaves, structure = jax.tree.flatten(tree)
    together: defaultdict[Any, list[int]] = defaultdict(list)
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array):
            # One computation can only span arrays that lie on the same devices.
            together[getattr(leaf.sharding, "mesh", leaf.sharding)].append(number)
        elif isinstance(leaf, np.ndarray):
            leaves[number] = np.array(leaf)
    for numbers in together.values():
        for number, leaf in zip(numbers, _copy([leaves[n] for n in numbers]), strict=True):
            leaves[number] = leaf
    return jax.tree.unflatten(structure, leaves)


def fits(tree: Tree) -> bool:
    """Whether each device has room for a second copy, on top of the most it has ever held."""
    needed: Counter[Any] = Counter()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array):
            size = int(np.prod(leaf.sharding.shard_shape(leaf.shape))) * leaf.dtype.itemsize
            needed.update(dict.fromkeys(leaf.sharding.addressable_devices, size))
    for device, size in needed.items():
        if device.platform == "cpu":
            continue  # Orbax's own copy would take the same memory.
        stats = device.memory_stats() or {}
        if stats.get("peak_bytes_in_use", 0) + size > stats.get("bytes_limit", 0) * (1 - _HEADROOM):
            return False
    return True


@jax.jit
def _copy(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(array) for array in arrays]
