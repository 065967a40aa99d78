"""Large arrays on a CPU device that are filled in place, before anything else sees them.

`device_put` either copies into fresh pages, or borrows NumPy's memory. A step cannot donate
borrowed memory, so then the first step pays for fresh pages. Fresh pages cost more than the read.
"""

import ctypes
import math
import mmap
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import make_single_device_sharding

HUGE_PAGE_BYTES = 2 * 2**20
# Below this much on a device, compiling `unwritten` takes longer than it saves.
WORTHWHILE_BYTES = 64 * 2**20
_ALIGNMENT = 64


def suits(shape: tuple[int, ...], dtype: np.dtype, device: jax.Device) -> bool:
    """Whether such an array is large, and has the same bytes on the device as in NumPy."""
    return (
        device.platform == "cpu"
        and math.prod(shape) * dtype.itemsize >= HUGE_PAGE_BYTES
        and jax.dtypes.itemsize_bits(dtype) == 8 * dtype.itemsize
        and jax.dtypes.canonicalize_dtype(dtype) == dtype
    )


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, but a CPU device can borrow it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def unwritten_like(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """With the same shapes, types and shardings. All must lie on the same devices."""
    forms = [jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype) for x in arrays]
    shards = [unwritten(forms, device) for device in arrays[0].sharding.addressable_devices]
    return [
        jax.make_array_from_single_device_arrays(array.shape, array.sharding, own)
        for array, *own in zip(arrays, *shards, strict=True)
    ]


def unwritten(forms: Sequence[jax.ShapeDtypeStruct], device: jax.Device) -> list[jax.Array]:
    """Arrays that XLA owns and has not touched. `jax.lax.empty` would write zeros to each page."""
    leave_as_they_are = buffer_callback(lambda *_: None, list(forms))
    make = jax.jit(lambda: leave_as_they_are(), out_shardings=make_single_device_sharding(device))
    with jax.set_mesh(None), jax.debug_nans(False), jax.debug_infs(False):
        arrays: list[jax.Array] = jax.block_until_ready(make())
    for array in arrays:
        _ask_for_huge_pages(array.unsafe_buffer_pointer(), array.nbytes)
    return arrays


def writable(array: jax.Array) -> np.ndarray:
    """The memory of an array from `unwritten`. It keeps that array alive."""
    memory = (ctypes.c_char * array.nbytes).from_address(array.unsafe_buffer_pointer())
    memory.owner = array  # type: ignore[attr-defined]
    return np.frombuffer(memoryview(memory), array.dtype).reshape(array.shape)


def _ask_for_huge_pages(address: int, size: int) -> None:
    """As NumPy does for its own arrays. It is only advice, so a refusal does not matter."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, advice)
