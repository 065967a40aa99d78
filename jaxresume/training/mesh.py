"""The devices as a (data, fsdp, tensor) grid, and how the state and the batch are sharded."""

import math
from collections.abc import Mapping

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import MeshConfig
from jaxresume.errors import Refused
from jaxresume.training.axes import BATCH, CUT_BY_TENSOR, LAYERS, TENSOR, Names


def build(config: MeshConfig, devices: list[jax.Device]) -> Mesh:
    sizes = _sizes(config, len(devices))
    # Saved runs record their mesh without this axis when its size is 1.
    if sizes[TENSOR] == 1:
        del sizes[TENSOR]
    shape = tuple(sizes.values())
    if devices[0].platform == "tpu" and len({getattr(d, "slice_index", 0) for d in devices}) == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        grid = np.reshape(devices, shape)
    return Mesh(grid, tuple(sizes))


def _sizes(config: MeshConfig, devices: int) -> dict[str, int]:
    """The size of each axis. The last axis of -1 gets the devices left, and any other gets 1."""
    given: dict[str, int] = config.model_dump()
    sizes = {axis: abs(size) for axis, size in given.items()}
    if open_axes := [axis for axis, size in given.items() if size == -1]:
        sizes[open_axes[-1]] = max(1, devices // math.prod(sizes.values()))
    if math.prod(sizes.values()) != devices:
        *first, last = (f"mesh.{axis} {n}" for axis, n in given.items() if (axis, n) != (TENSOR, 1))
        raise Refused(
            f"{', '.join(first)} and {last} do not fit the {devices} devices here: their product "
            f"must be {devices}. One of them may be -1, for all that are left."
        )
    return sizes


def for_batch(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH))


def for_state(state: Tree, mesh: Mesh, axes: Mapping[str, Names], smallest_shard: int) -> Tree:
    """The state's shardings, by the weights' `axes`. Moments and averages follow their weights."""
    weights = leaves.named(state["params"])

    def sharding(name: str, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        if leaf.size < smallest_shard * mesh.shape["fsdp"]:
            return NamedSharding(mesh, PartitionSpec())
        parts = name.split("/")
        endings = ("/".join(parts[start:]) for start in range(1, len(parts)))
        weight = next((x for x in endings if x in weights and weights[x].shape == leaf.shape), "")
        return NamedSharding(mesh, _spec(leaf.shape, axes.get(weight, ()), mesh))

    shardings = leaves.map_named(sharding, state)
    if TENSOR in mesh.shape and not any(TENSOR in x.spec for x in jax.tree.leaves(shardings)):
        raise Refused(
            f"mesh.tensor {mesh.shape[TENSOR]} would cut none of this model's weights. It shards "
            f"only axes that are named {', '.join(CUT_BY_TENSOR)}, and whose size is a multiple of "
            f"{mesh.shape[TENSOR]}. Name the axes with nnx.with_partitioning, or use mesh.fsdp, "
            "which needs no names."
        )
    return shardings


def _spec(shape: tuple[int, ...], names: Names, mesh: Mesh) -> PartitionSpec:
    """`tensor` cuts an axis that is named for it, and `fsdp` the longest of the others."""
    name_of = dict(enumerate(names))

    def divided_by(mesh_axis: str) -> list[int]:
        parts = mesh.shape.get(mesh_axis, 1)
        return [at for at, size in enumerate(shape) if parts > 1 and size and size % parts == 0]

    cuts: dict[int, str] = {}
    if named := [at for at in divided_by(TENSOR) if name_of.get(at) in CUT_BY_TENSOR]:
        cuts[named[0]] = TENSOR
    if free := [at for at in divided_by("fsdp") if at not in cuts and name_of.get(at) != LAYERS]:
        cuts[max(free, key=shape.__getitem__)] = "fsdp"
    return PartitionSpec(*map(cuts.get, range(max(cuts, default=-1) + 1)))
