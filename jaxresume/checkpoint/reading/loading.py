"""Read this host's shards of whole arrays, and put them on their devices."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding

from jaxresume.checkpoint import cpu_memory
from jaxresume.checkpoint.reading import shards
from jaxresume.checkpoint.reading.entries import Entry
from jaxresume.checkpoint.reading.shards import Region
from jaxresume.checkpoint.zarr_io import Stored


class ArrayLoader:
    """`arrays` has the stored form and the wanted sharding of each array that will be read."""

    def __init__(self, arrays: Mapping[str, tuple[Entry, Sharding]]) -> None:
        self._arrays = arrays
        self._regions = {
            name: shards.regions_of(entry.shape, sharding)
            for name, (entry, sharding) in arrays.items()
        }
        self._set_aside = self._set_memory_aside()

    def begin(self, name: str, stored: Stored) -> Callable[[], jax.Array]:
        """Call the result to wait for the array. Devices with the same shard share one read."""
        (entry, sharding), regions = self._arrays[name], self._regions[name]
        reads = {region: self._begin_shard(name, stored, region) for region in regions}

        def place() -> jax.Array:
            values = {region: wait() for region, wait in reads.items()}
            placed = [
                jax.device_put(
                    values[region],
                    make_single_device_sharding(device, memory_kind=sharding.memory_kind),
                )
                for region, devices in regions.items()
                for device in devices
            ]
            return jax.make_array_from_single_device_arrays(entry.shape, sharding, placed)

        return place

    def _begin_shard(
        self, name: str, stored: Stored, region: Region
    ) -> Callable[[], np.ndarray | jax.Array]:
        (entry, sharding), where = self._arrays[name], shards.as_slices(region)
        if (array := self._set_aside.pop((name, region), None)) is not None:
            wait = stored.begin_read_into(where, cpu_memory.writable(array))

            def filled() -> jax.Array:
                wait()
                return array

            return filled
        shape = sharding.shard_shape(entry.shape)
        if math.prod(shape) * entry.dtype.itemsize < cpu_memory.HUGE_PAGE_BYTES:
            return stored.begin_read(where)
        # NumPy's memory has huge pages, and TensorStore's own does not.
        return stored.begin_read_into(where, np.empty(shape, entry.dtype))

    def _set_memory_aside(self) -> dict[tuple[str, Region], jax.Array]:
        """For large shards on a CPU, which are then read straight into place."""
        wanted: defaultdict[jax.Device, dict[tuple[str, Region], jax.ShapeDtypeStruct]]
        wanted = defaultdict(dict)
        for name, (entry, _) in self._arrays.items():
            for region, (device, *_) in self._regions[name].items():
                shape = tuple(end - start for start, end in region)
                if cpu_memory.suits(shape, entry.dtype, device):
                    wanted[device][name, region] = jax.ShapeDtypeStruct(shape, entry.dtype)
        set_aside: dict[tuple[str, Region], jax.Array] = {}
        for device, forms in wanted.items():
            if (
                sum(x.size * x.dtype.itemsize for x in forms.values())
                >= cpu_memory.WORTHWHILE_BYTES
            ):
                arrays = cpu_memory.unwritten(list(forms.values()), device)
                set_aside.update(zip(forms, arrays, strict=True))
        return set_aside
