"""The devices as a (data, fsdp) grid, and how the state and the batch lie on it."""

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import MeshConfig
from jaxresume.errors import Refused

AXES = ("data", "fsdp")


def build(config: MeshConfig, devices: list[jax.Device]) -> Mesh:
    count, data, fsdp = len(devices), config.data, config.fsdp
    if fsdp == -1:
        data = 1 if data == -1 else data
        fsdp = max(1, count // data)
    elif data == -1:
        data = max(1, count // fsdp)
    if data * fsdp != count:
        raise Refused(
            f"mesh.data {config.data} and mesh.fsdp {config.fsdp} do not fit the {count} devices "
            f"here: their product must be {count}. One of them may be -1, for all that are left."
        )
    if devices[0].platform == "tpu" and len({getattr(d, "slice_index", 0) for d in devices}) == 1:
        grid = mesh_utils.create_device_mesh((data, fsdp), devices, allow_split_physical_axes=True)
    else:
        grid = np.reshape(devices, (data, fsdp))
    return Mesh(grid, AXES)


def for_batch(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXES))


def for_state(state: Tree, mesh: Mesh) -> Tree:
    """Each array is cut along its longest axis that the fsdp devices divide, if it has one."""
    parts = mesh.shape["fsdp"]

    def sharding(leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = [axis for axis, size in enumerate(leaf.shape) if size and size % parts == 0]
        if parts == 1 or not axes:
            return NamedSharding(mesh, PartitionSpec())
        longest = max(axes, key=lambda axis: leaf.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * longest, "fsdp"))

    return jax.tree.map(sharding, state)
