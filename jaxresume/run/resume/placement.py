"""Where the state and the batches live, in a fresh run and in a resumed one."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.facts import MeshOutline, Outline
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Leaf, Manifest
from jaxresume.errors import Refused
from jaxresume.run import carried
from jaxresume.run.resume import factory
from jaxresume.run.state import require_no_sharing


def outline(state: Tree) -> Outline:
    """The state before its first step, as JAX sees it. A resume must start from the same."""
    carried.describe(state)  # It refuses the other leaves if a resume could lose part of them.
    described: Outline = {}
    named = leaves.named(state)
    for name, value in named.items():
        leaf = leaves.describe(name, value)
        dtype = leaf.dtype
        if not leaves.is_key(value):
            dtype = jax.dtypes.canonicalize_dtype(leaves.dtype_of(leaf)).name
        described[name] = {"type": f"{dtype}{leaf.shape}", "spec": leaf.spec}
    if not any(np.size(value) for value in named.values()):
        raise Refused("The state holds no arrays, so there would be nothing to save.")
    return described


def fresh(state: Tree | factory.Factory, given: Sharding | None) -> tuple[Tree, NamedSharding]:
    """The state on its devices, and the batches' sharding, which may be `given`.

    Arrays that their maker did not place go on every device of the mesh.
    """
    if factory.is_factory(state):
        make, state = state, state()
        factory.warn_of_hidden_memory(make, state)
    require_no_sharing(state)
    sharding = batch_sharding_for(state, given)
    everywhere = NamedSharding(sharding.mesh, PartitionSpec())

    def place(leaf: object) -> object:
        if not isinstance(leaf, jax.Array):
            return leaf
        if _chosen(leaf):
            if leaf.is_fully_addressable and jax.process_count() > 1:
                raise Refused(
                    "An array of the state lies on this host's devices alone. On many hosts, "
                    "place the state with a NamedSharding over all of jax.devices()."
                )
            return leaf
        return jax.device_put(leaf, everywhere)

    return jax.tree.map(place, state), sharding


def batch_sharding_for(
    state: Tree, given: Sharding | None, saved_mesh: MeshOutline | None = None
) -> NamedSharding:
    """By default, rows are divided along the first axis of the mesh that the state is on."""
    if isinstance(given, NamedSharding):
        return given
    if given is not None and not (isinstance(given, Sharding) and given.num_devices == 1):
        raise Refused(f"batch_sharding must be a NamedSharding, not a {type(given).__name__}.")
    chosen = [given] if given else list(filter(None, map(_chosen, jax.tree.leaves(state))))
    meshes = [sharding.mesh for sharding in chosen if isinstance(sharding, NamedSharding)]
    if meshes:
        mesh = meshes[0]
    elif chosen:
        mesh = Mesh(list(chosen[0].device_set), ("data",))
    elif not jax.sharding.get_mesh().empty:
        mesh = jax.sharding.get_mesh()
    else:
        # Only a function hides its shardings. Arrays that have none were given none.
        hidden = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(state))
        mesh = _rebuilt(saved_mesh if hidden else None)
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))


def describe_mesh(mesh: Mesh) -> MeshOutline:
    return {
        "axes": [[name, size] for name, size in mesh.shape.items()],
        "types": [kind.name for kind in mesh.axis_types],
        "devices": [device.id for device in mesh.devices.flat],
    }


def is_told_by(saved: Manifest, like: Tree) -> bool:
    """Whether the checkpoint tells where the leaves go that a traced function does not place.

    It does not if the run was on fewer devices than there are, which may be the function's choice.
    Nor does it if the step moved leaves to a mesh of its own, as `pmap` does.
    """
    mesh = saved.run.mesh
    hidden = [
        saved.leaves[name]
        for name, leaf in leaves.named(like).items()
        if isinstance(leaf, jax.ShapeDtypeStruct) and _chosen(leaf) is None
    ]
    on_all = len(mesh["devices"]) >= jax.device_count()
    return all(on_all and _axes(leaf) <= {name for name, _ in mesh["axes"]} for leaf in hidden)


def for_restoring(like: Tree, saved: Manifest, mesh: Mesh) -> dict[str, Sharding]:
    """The sharding to restore each leaf into.

    A step may hand back a leaf with another sharding than it had. If the mesh is the same, the
    leaf is restored as the step left it. Otherwise the next step would be another program.
    """
    shardings: dict[str, Sharding] = {}
    for name, value in leaves.named(like).items():
        leaf, wanted = saved.leaves[name], _chosen(value)
        if wanted is None:
            known = isinstance(value, jax.Array)
            wanted = NamedSharding(mesh, PartitionSpec() if known else _spec(leaf, mesh))
        if (
            isinstance(wanted, NamedSharding)
            and leaf.spec is not None
            and _axes(leaf) <= wanted.mesh.shape.keys()
            and [[*axis] for axis in wanted.mesh.shape.items()] == saved.run.mesh["axes"]
            and leaves.spec_of(wanted) == (saved.run.outline[name]["spec"] or [])
        ):
            wanted = wanted.update(spec=_spec(leaf, wanted.mesh))
        shardings[name] = wanted
    return shardings


def _chosen(leaf: object) -> Sharding | None:
    """The sharding that was chosen for `leaf`, or None if it is just on JAX's default device."""
    if isinstance(leaf, jax.Array):
        return leaf.sharding if leaf.committed else None
    sharding = getattr(leaf, "sharding", None)
    abstract = isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh)
    return sharding if isinstance(sharding, Sharding) and not abstract else None


def _axes(leaf: Leaf) -> set[str]:
    """The mesh axes along which the leaf was divided."""
    entries = [entry if isinstance(entry, list) else [entry] for entry in leaf.spec or []]
    return {axis for entry in entries for axis in entry if axis is not None}


def _spec(leaf: Leaf, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """The saved spec, as far as `mesh` has its axes and divides the leaf."""
    spec: list[Any] = []
    for size, entry in zip(leaf.shape, leaf.spec or [], strict=False):
        axes = entry if isinstance(entry, list) else [entry]
        parts = math.prod(mesh.shape.get(axis, 0) for axis in axes)
        fits = parts and size % parts == 0
        spec.append((tuple(entry) if isinstance(entry, list) else entry) if fits else None)
    return PartitionSpec(*spec)


def _rebuilt(saved: MeshOutline | None) -> Mesh:
    devices = {device.id: device for device in jax.devices()}
    if saved is None:
        return Mesh(jax.devices(), ("data",))
    names, sizes = zip(*saved["axes"], strict=True)
    types = tuple(AxisType[kind] for kind in saved["types"])
    if sorted(saved["devices"]) != sorted(devices):
        return Mesh(jax.devices(), names[:1], axis_types=types[:1])
    grid = np.array([devices[number] for number in saved["devices"]]).reshape(sizes)
    return Mesh(grid, names, axis_types=types)


def mesh_of(sharding: NamedSharding) -> Mesh:
    assert isinstance(sharding.mesh, Mesh)  # Only a trace has an abstract one.
    return sharding.mesh
