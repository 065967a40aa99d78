"""Copies on the device, which stay valid when the loop donates the originals."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxresume.checkpoint import cpu_memory
from jaxresume.checkpoint.leaves import Tree, in_host_memory

# The share of a device's memory that a snapshot leaves free, against fragmentation.
_HEADROOM = 0.1
_WORTH_KEEPING_BYTES = 64 * 2**20
# XLA's time and memory grow with the square of the number of arrays in one computation.
_ARRAYS_AT_ONCE = 128


@dataclass
class _Peak:
    """The most that a device has held. JAX counts our snapshots in that, and cannot reset it."""

    without_snapshots: int = 0
    after_last_snapshot: int = 0


# Like JAX's own count, these last as long as the process.
_peaks: defaultdict[jax.Device, _Peak] = defaultdict(_Peak)


def copy(tree: Tree, spare: Tree = None) -> Tree:
    """A copy of `tree`, without waiting for its values. It uses up `spare`, an earlier copy."""
    leaves, structure = jax.tree.flatten(tree)
    room = jax.tree.leaves(spare)
    room = room if room and [*map(_form, room)] == [*map(_form, leaves)] else []
    together: defaultdict[object, list[int]] = defaultdict(list)
    with jax.set_mesh(None):  # The caller's mesh would refuse arrays that lie on other devices.
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, jax.Array):
                # One computation can only span arrays that lie on the same devices.
                together[getattr(leaf.sharding, "mesh", leaf.sharding)].append(number)
            elif isinstance(leaf, np.ndarray):
                leaves[number] = np.array(leaf)
        for numbers in together.values():
            numbers.sort(key=lambda n: leaves[n].shape)  # Equal groups are compiled only once.
            for at in range(0, len(numbers), _ARRAYS_AT_ONCE):
                group = numbers[at : at + _ARRAYS_AT_ONCE]
                arrays = [leaves[n] for n in group]
                copies = _copy(arrays, [room[n] for n in group] if room else _first_room(arrays))
                for number, leaf in zip(group, copies, strict=True):
                    leaves[number] = leaf
    return jax.tree.unflatten(structure, leaves)


def fits(tree: Tree) -> bool:
    """Whether each device has room for a second copy, on top of the most that the loop needs."""
    for device, size in bytes_on_accelerators(tree).items():
        stats, peak = _memory_stats(device), _peaks[device]
        if stats.get("peak_bytes_in_use", 0) > peak.after_last_snapshot:
            peak.without_snapshots = stats["peak_bytes_in_use"]
        needed = max(peak.without_snapshots, stats.get("bytes_in_use", 0)) + size
        if needed > stats.get("bytes_limit", 0) * (1 - _HEADROOM):
            return False
    return True


def note_release(sizes: Counter[jax.Device]) -> None:
    """A snapshot of these sizes is no longer held, so any higher peak will be the loop's own."""
    for device, size in sizes.items():
        peak = _peaks[device]
        most = _memory_stats(device).get("peak_bytes_in_use", 0)
        if most > peak.after_last_snapshot:
            peak.without_snapshots = max(peak.without_snapshots, most - size)
            peak.after_last_snapshot = most


def bytes_on_accelerators(tree: Tree) -> Counter[jax.Device]:
    """For each device. A CPU is left out: Orbax's own copy would take the same memory."""
    sizes: Counter[jax.Device] = Counter()
    if not _has_accelerator():
        return sizes
    for leaf in jax.tree.leaves(tree):
        # An array in host memory counts too, because its copy may pass through the device.
        if isinstance(leaf, jax.Array):
            size = math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            sizes.update(dict.fromkeys(leaf.sharding.addressable_devices, size))
    return Counter({device: size for device, size in sizes.items() if _is_accelerator(device)})


def as_spare(snapshot: Tree) -> Tree:
    """The snapshot, if the next one should reuse its memory, or else None."""
    # An accelerator reuses freed memory by itself. A CPU would have a fault for each new page.
    if _has_accelerator():
        return None
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(snapshot) if isinstance(leaf, jax.Array))
    return snapshot if size > _WORTH_KEEPING_BYTES else None


def _first_room(arrays: list[jax.Array]) -> list[jax.Array]:
    """On a CPU, memory in huge pages for the large ones. Small pages take twice as long to fill."""
    # `run.log` copies its scalars at every step, so the usual case must be quick.
    if sum(array.size for array in arrays) * 16 < cpu_memory.WORTHWHILE_BYTES:
        return []
    if not (devices := arrays[0].sharding.addressable_devices):
        return []
    device, large, size = next(iter(devices)), [], 0
    for array in arrays:
        shape = array.sharding.shard_shape(array.shape)
        if isinstance(array.dtype, np.dtype) and cpu_memory.suits(shape, array.dtype, device):
            large.append(array)
            size += math.prod(shape) * array.dtype.itemsize
    is_worthwhile = size >= cpu_memory.WORTHWHILE_BYTES and not any(map(in_host_memory, large))
    return cpu_memory.unwritten_like(large) if is_worthwhile else []


def _has_accelerator() -> bool:
    return _is_accelerator(jax.local_devices()[0])


def _is_accelerator(device: jax.Device) -> bool:
    return bool(device.platform != "cpu")


def _memory_stats(device: jax.Device) -> dict[str, int]:
    return device.memory_stats() or {}


def _form(leaf: object) -> object:
    return (leaf.shape, leaf.dtype, leaf.sharding) if isinstance(leaf, jax.Array) else None


@jax.jit(donate_argnums=1, keep_unused=True)
def _copy(arrays: list[jax.Array], _: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(array) for array in arrays]
