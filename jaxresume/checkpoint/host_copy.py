"""The copy of a state in the host's memory, from which Orbax then writes."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from orbax.checkpoint._src.serialization import jax_array_handlers, replica_slices
from orbax.checkpoint._src.serialization.replica_slices import ReplicaSlice, ReplicaSlices

from jaxresume.checkpoint import leaves
from jaxresume.checkpoint.leaves import Piece, Tree

_stock_transfer = replica_slices.transfer_arrays_to_host


class HostArray(jax.Array):
    """This host's share of an array's values, in its own memory. Orbax takes it for the array."""

    shape = dtype = sharding = size = nbytes = device = is_fully_addressable = None  # type: ignore[assignment]

    def __init__(self, array: jax.Array, slices: ReplicaSlices) -> None:
        for name in ("shape", "dtype", "sharding", "size", "nbytes", "is_fully_addressable"):
            setattr(self, name, getattr(array, name))
        self.slices = slices

    def pieces(self) -> list[Piece]:
        return [
            (tuple(cut.start or 0 for cut in each.index), each.data())
            for each in self.slices.replica_slices
        ]


def to_host(state: Tree) -> Tree:
    """`state` with a `HostArray` for each JAX array but typed keys. It waits for the copies.

    Of values that several devices hold, each copies a share. No other host is involved.
    """
    found, structure = jax.tree.flatten(state)
    numbers = [n for n, x in enumerate(found) if isinstance(x, jax.Array) and not leaves.is_key(x)]
    arrays = [found[n] for n in numbers]
    shared = jax_array_handlers._get_default_use_replica_parallel()
    if jax.default_backend() == "cpu":
        copies = [_viewed(replica_slices.get_replica_slices(x, 0, shared)) for x in arrays]
    else:
        pinned = jax.default_backend() == "gpu"
        copies = _stock_transfer(
            arrays, [0] * len(arrays), shared, enable_pinned_host_transfer=pinned
        )
    for number, array, slices in zip(numbers, arrays, copies, strict=True):
        found[number] = HostArray(array, slices)
    return jax.tree.unflatten(structure, found)


def _viewed(slices: ReplicaSlices) -> ReplicaSlices:
    """Views of CPU arrays, with no copy. XLA does not reuse a donated array that has a view."""

    def view(each: ReplicaSlice) -> ReplicaSlice:
        values = np.asarray(each.unsliced_data)
        if cut := each.slice_args:
            values = values[(*[slice(None)] * cut.axis, slice(cut.start_index, cut.limit_index))]
        return ReplicaSlice(each.index, values, None)

    views = [view(each) for each in slices.replica_slices]
    return dataclasses.replace(slices, is_on_host=True, replica_slices=views)


def _transfer(
    arrays: Sequence[jax.Array], replicas: Sequence[int | None], *more: object, **options: object
) -> list[ReplicaSlices]:
    """Orbax's copy to the host, for the arrays that are not there yet."""
    rest = [n for n, array in enumerate(arrays) if not isinstance(array, HostArray)]
    copies = iter(
        _stock_transfer([arrays[n] for n in rest], [replicas[n] for n in rest], *more, **options)
    )
    return [x.slices if isinstance(x, HostArray) else next(copies) for x in arrays]


replica_slices.transfer_arrays_to_host = _transfer
