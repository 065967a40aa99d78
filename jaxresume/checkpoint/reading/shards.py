"""Put an array on its devices as its pieces are read, without holding it whole on the host."""

import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding

from jaxresume.checkpoint.reading.entries import Array

# A box in an array: the start and the end along each axis.
Region = tuple[tuple[int, int], ...]

# Up to this size, a host's shards are put together in its own memory, which needs no compilation.
_SMALL_BYTES = 2**25


def regions_of(shape: tuple[int, ...], sharding: Sharding) -> dict[Region, list[jax.Device]]:
    """The parts of an array that this host's devices hold, each with the devices that hold it."""
    found: dict[Region, list[jax.Device]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        bounds = zip(index or (), shape, strict=True)
        found.setdefault(tuple(cut.indices(n)[:2] for cut, n in bounds), []).append(device)
    return found


def as_slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(start, end) for start, end in region)


def assemble(
    shape: tuple[int, ...],
    dtype: np.dtype,
    sharding: Sharding,
    pieces: Iterable[tuple[Region, Array]],
) -> jax.Array:
    """The array that consists of `pieces`. They must cover at least this host's shards."""
    regions = regions_of(shape, sharding)
    size = len(regions) * math.prod(sharding.shard_shape(shape)) * dtype.itemsize
    kind = _HostShard if size <= _SMALL_BYTES else _DeviceShard
    with jax.set_mesh(None):  # The caller's mesh would refuse work on a single device.
        shards = {region: kind(region, dtype, devices) for region, devices in regions.items()}
        for where, piece in pieces:
            for region, shard in shards.items():
                if (shared := _overlap(where, region)) is not None:
                    part = np.asarray(piece[as_slices(_within(shared, where))])
                    shard.write(_within(shared, region), part.astype(dtype, copy=False))
        arrays = [
            jax.device_put(
                array, make_single_device_sharding(device, memory_kind=sharding.memory_kind)
            )
            for region, shard in shards.items()
            for device, array in zip(regions[region], shard.copies(), strict=True)
        ]
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


def release(leaf: object) -> object:
    """Free a JAX array's memory, and return its description. Anything else stays as it is."""
    if not isinstance(leaf, jax.Array):
        return leaf
    described = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
    leaf.delete()
    return described


class _HostShard:
    def __init__(self, region: Region, dtype: np.dtype, devices: list[jax.Device]) -> None:
        self._values, self._count = np.empty(_shape_of(region), dtype), len(devices)

    def write(self, where: Region, values: Array) -> None:
        self._values[as_slices(where)] = values

    def copies(self) -> list[Array]:
        return [self._values] * self._count


class _DeviceShard:
    def __init__(self, region: Region, dtype: np.dtype, devices: list[jax.Device]) -> None:
        self._arrays = [_zeros(_shape_of(region), dtype, device) for device in devices]

    def write(self, where: Region, values: Array) -> None:
        corner = tuple(start for start, _ in where)
        # Without this wait, pieces would pile up in front of a slow device.
        jax.block_until_ready(self._arrays)
        self._arrays = [_written(array, values, corner) for array in self._arrays]

    def copies(self) -> list[jax.Array]:
        return self._arrays


def _zeros(shape: tuple[int, ...], dtype: np.dtype, device: jax.Device) -> jax.Array:
    with jax.default_device(device):  # Otherwise they are made on the first device, and moved.
        zeros: jax.Array = jax.device_put(jnp.zeros(shape, dtype), device)
    return zeros


@functools.partial(jax.jit, donate_argnums=0)
def _written(array: jax.Array, values: Array, corner: tuple[int, ...]) -> jax.Array:
    return jax.lax.dynamic_update_slice(array, values, corner)


def _shape_of(region: Region) -> tuple[int, ...]:
    return tuple(end - start for start, end in region)


def _overlap(one: Region, other: Region) -> Region | None:
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return shared if all(start < end for start, end in shared) else None


def _within(inner: Region, outer: Region) -> Region:
    """`inner`, counted from the corner of `outer`."""
    return tuple((a - origin, b - origin) for (a, b), (origin, _) in zip(inner, outer, strict=True))
