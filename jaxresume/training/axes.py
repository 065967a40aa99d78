"""Names for the axes of weights and activations, and which mesh axes shard each of them.

A model only names its axes. The run's mesh decides how they are sharded, so the same model runs on
any mesh, and without one.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxresume.errors import Refused

Names = tuple[str | None, ...]
_Arrays = TypeVar("_Arrays")  # one array, or several whose axes have the same names

BATCH = ("data", "fsdp")
TENSOR = "tensor"
# The axis of a weight along which layers are stacked. A loop runs over it, so it is not sharded.
LAYERS = "layers"
CUT_BY_TENSOR = ("heads", "mlp", "vocab", TENSOR)

# This is part of JAX's cache keys, so a function traced for one mesh is not reused on another.
_mesh = jax.make_user_context(None)


@contextlib.contextmanager
def on(mesh: Mesh) -> Iterator[None]:
    """Trace a model for this mesh."""
    with _mesh(mesh):
        yield


def current_mesh() -> Mesh | None:
    """The mesh that the model is being traced for, or None outside the trainer's steps."""
    mesh: Mesh | None = _mesh.value
    return mesh


def platform() -> str:
    """`cpu`, `gpu` or `tpu`: the platform being traced for. This machine need not have it."""
    mesh = current_mesh()
    return str(mesh.devices.flat[0].platform) if mesh else jax.default_backend()


def constrain(array: jax.Array, *names: str | None) -> jax.Array:
    """Shard an activation of a task's model on the trainer's mesh, by the names of its axes.

    Args:
        array: The activation.
        *names: One for each axis. "batch" is sharded over `mesh.data` and `mesh.fsdp`. "heads",
            "mlp", "vocab" and "tensor" are sharded over `mesh.tensor`. Any other axis is not
            sharded, and neither is an axis whose size is not a multiple of the device count.

    Returns:
        The same values. Outside the trainer's steps, the array itself.

    Raises:
        Refused: The number of names is not the number of axes.

    Example:
        >>> hidden = jr.constrain(jax.nn.gelu(self.up(x)), "batch", None, "mlp")
    """
    if len(names) != array.ndim:
        raise Refused(f"constrain needs a name for each axis of {array.shape}, and got {names}.")
    if (mesh := _mesh_to_cut_by()) is None:
        return array
    spec = _spec(names, _cuts(mesh, [(names, array.shape)]))
    placed: jax.Array = jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))
    return placed


def per_device(
    function: Callable[..., _Arrays], inputs: Sequence[Names], output: Names
) -> Callable[..., _Arrays]:
    """`function`, run by each device on its own part of the arguments. An argument may be None.

    This is for kernels that XLA cannot divide among devices by itself.
    """

    def run(*arrays: jax.Array | None) -> _Arrays:
        if (mesh := _mesh_to_cut_by()) is None:
            return function(*arrays)
        given = zip(inputs, arrays, strict=True)
        cuts = _cuts(mesh, [(names, x.shape) for names, x in given if x is not None])
        result: _Arrays = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=tuple(_spec(names, cuts) for names in inputs),
            out_specs=_spec(output, cuts),
            check_vma=False,
        )(*arrays)
        return result

    return run


def batch_parts(mesh: Mesh) -> int:
    """Into how many parts the mesh cuts a batch."""
    return math.prod(mesh.shape[axis] for axis in BATCH)


def _mesh_to_cut_by() -> Mesh | None:
    """The current mesh. None on one device, and inside a `shard_map`, where arrays are local."""
    mesh = current_mesh()
    is_inside = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return None if mesh is None or mesh.size == 1 or is_inside else mesh


def _cuts(
    mesh: Mesh, arrays: Sequence[tuple[Names, tuple[int, ...]]]
) -> dict[str | None, tuple[str, ...]]:
    """The mesh axes for each name. A name gets none unless they divide every axis of that name."""
    cuts: dict[str | None, tuple[str, ...]] = {"batch": BATCH}
    if TENSOR in mesh.shape:
        cuts |= dict.fromkeys(CUT_BY_TENSOR, (TENSOR,))
    for names, shape in arrays:
        for name, size in zip(names, shape, strict=True):
            if size % math.prod(mesh.shape[axis] for axis in cuts.get(name, ())):
                del cuts[name]
    return cuts


def _spec(names: Names, cuts: dict[str | None, tuple[str, ...]]) -> PartitionSpec:
    """A mesh axis can cut only one axis of an array: the first that asks for it."""
    wanted = [cuts.get(name) for name in names]
    return PartitionSpec(*(None if cut in wanted[:at] else cut for at, cut in enumerate(wanted)))
