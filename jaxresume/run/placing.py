"""Put a pytree of this host's rows on the devices, as its part of the global batch."""

import functools
import json
import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from jaxresume import hosts, peers
from jaxresume.data import pytrees
from jaxresume.data.digest import as_text, row_digests
from jaxresume.data.order import Numbers
from jaxresume.data.pytrees import Tree
from jaxresume.data.sources import narrowed, require_within
from jaxresume.errors import Refused

# Any pytree of `jax.Array`s.
Batch = Any


class UnevenRows(Refused):
    """This host's rows do not divide among its devices."""


class HeldRows(NamedTuple):
    """The rows of a global batch that this host's devices hold."""

    numbers: Numbers
    answered_for: NDArray[np.bool_]  # true for the rows that no host with a lower index holds

    def digest(self, batch: Tree) -> int:
        """This host's share of the global batch's digest. `batch` has just these rows."""
        return int(row_digests(batch, self.numbers)[self.answered_for].sum())


@dataclass(frozen=True)
class Placed:
    batch: Batch
    examples: int  # the rows of the global batch
    digest: int  # this host's share
    outline: dict[str, str]  # what must be the same on every host

    @property
    def outline_key(self) -> int:
        """31 bits that hosts can compare in place of their outlines."""
        return zlib.crc32(json.dumps(self.outline, sort_keys=True).encode()) >> 1


def place_own_rows(batch: Tree, sharding: NamedSharding) -> Placed:
    """Place what a pipeline gave this host. The hosts' leaves are joined along their first axes."""
    leaves, structure = pytrees.flatten(batch)
    names = pytrees.names(structure)
    arrays = list(map(_own_copy, leaves, names))
    own = structure.unflatten(arrays)
    rows = pytrees.count_rows(own)
    if not (arrays and rows):
        raise Refused(f"A batch of the pipeline has no {'rows' if arrays else 'arrays'}.")
    placed = [
        place_leaf(name, x, _global_length(name, len(x), sharding) if x.ndim else 0, sharding)
        for name, x in zip(names, arrays, strict=True)
    ]
    size = _global_length("each leaf", rows, sharding)
    held, outline = held_rows(size, sharding), pytrees.outline(own)
    # JAX does not check that a replicated value is the same on all hosts, so it is compared here.
    outline |= {name: f"{outline[name]} = {x}" for name, x in pytrees.named(own) if not x.ndim}
    if hosts.count() > 1 and size == rows:
        content = int(row_digests(own, held.numbers).sum())
        outline["its rows, all of which every host holds"] = f"the digest {as_text(content)}"
    return Placed(structure.unflatten(placed), size, held.digest(own), outline)


def require_same_outline(outline: dict[str, str], step: int) -> None:
    """Refuse a batch whose shapes differ between the hosts. All hosts call this together."""
    # Hosts that continued with different shapes would wait for each other forever.
    first, *others = hosts.gather("the shapes of the batch", outline)
    for host, theirs in enumerate(others, 1):
        if name := next((x for x in {**first, **theirs} if first.get(x) != theirs.get(x)), None):
            error = Refused(
                f"The hosts disagree on the batch of step {step}: for {name}, host 0 has "
                f"{first.get(name)}, and host {host} has {theirs.get(name)}. Shapes may change "
                "from step to step, but must be the same on all hosts. Pad to a length that all "
                "hosts agree on, and drop or pad a short last batch."
            )
            peers.mark_shared(error)
            raise error


def place_rows(batch: Tree, size: int, sharding: NamedSharding) -> Batch:
    """Place the `held_rows` of a global batch of `size` rows."""
    if pytrees.is_flat(batch):  # which keeps the order of its keys
        return {key: place_leaf(key, column, size, sharding) for key, column in batch.items()}
    placed = [place_leaf(name, x, size, sharding) for name, x in pytrees.named(batch)]
    return jax.tree.unflatten(jax.tree.structure(batch), placed)


def place_leaf(name: str, array: np.ndarray, size: int, sharding: NamedSharding) -> jax.Array:
    """Place one leaf. `size` is the global array's length. A scalar goes to every device."""
    _require_numbers(f"{name} in the records", array, "in a transform")
    if limit := narrowed(array.dtype):
        require_within(array, limit[0], f"{name} in this batch", limit[1])
    shape = (size, *array.shape[1:]) if array.ndim else ()
    fitted = _fitted(sharding, shape)
    if fitted.is_fully_addressable or not array.ndim:
        # `device_put` does the same, and takes three times as long over a small batch.
        return jax.make_array_from_callback(shape, fitted, array.__getitem__)
    rows = held_rows(size, sharding).numbers

    def shard(index: Any) -> np.ndarray:
        first, stop, _ = index[0].indices(size)
        at = int(np.searchsorted(rows, first))
        return array[(slice(at, at + stop - first), *index[1:])]

    return jax.make_array_from_callback(shape, fitted, shard)


@functools.lru_cache(maxsize=256)
def held_rows(size: int, sharding: NamedSharding) -> HeldRows:
    """This host's rows of a batch of `size`. If the devices do not divide it, each holds all."""
    held, first_holder = np.zeros(size, bool), np.full(size, jax.process_count())
    indices: dict[Any, Any] = dict(_fitted(sharding, (size,)).devices_indices_map((size,)))
    for device, index in indices.items():
        held[index] |= device.process_index == jax.process_index()
        first_holder[index] = np.minimum(first_holder[index], device.process_index)
    if size and not held.any():
        raise Refused("This host has no device in the batch's mesh. Build it from jax.devices().")
    return HeldRows(np.flatnonzero(held), first_holder[held] == jax.process_index())


def count_parts(sharding: NamedSharding, axis: int = 0) -> int:
    """Into how many parts the devices cut this axis of a batch."""
    cut_by = (sharding.spec[axis] if axis < len(sharding.spec) else None) or ()
    return math.prod(sharding.mesh.shape[x] for x in ([cut_by] if type(cut_by) is str else cut_by))


@functools.lru_cache(maxsize=256)
def _fitted(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """The sharding, without the cuts of axes that this shape lacks or the devices do not divide."""
    spec = [
        None if size % count_parts(sharding, axis) else cut
        for axis, (cut, size) in enumerate(zip(sharding.spec, shape, strict=False))
    ]
    return sharding if spec == [*sharding.spec] else sharding.update(spec=PartitionSpec(*spec))


def _global_length(name: str, length: int, sharding: NamedSharding) -> int:
    parts = count_parts(sharding)
    own_parts = len(held_rows(parts, sharding).numbers)
    if own_parts < parts and length % own_parts:
        raise UnevenRows(
            f"{name} in this batch has {length} rows on this host, which do not divide among its "
            f"{own_parts} devices. On several hosts, give each a multiple of {own_parts} rows, "
            "and drop or pad a short last batch."
        )
    return length * parts // own_parts


def _own_copy(leaf: object, name: str) -> np.ndarray:
    """A copy of a leaf of a pipeline's batch, as an array of numbers."""
    # A pipeline may reuse its buffer, and on a CPU a JAX array may share that buffer's memory.
    array = pytrees.as_array(leaf, name)
    if array.dtype.hasobject and not (array.ndim or isinstance(leaf, np.ndarray)):
        raise Refused(
            f"The pipeline's batch {'is' if name == pytrees.BARE else f'has, as {name},'} a "
            f"{type(leaf).__name__}, which is neither an array nor a pytree. Convert it to a dict "
            "in the pipeline, or register its class, as with jax.tree_util.register_dataclass."
        )
    where = "in the pipeline: with map, remove_columns or a collate_fn"
    _require_numbers(f"{name} in the pipeline's batch", array, where)
    return array.astype(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype)


def _require_numbers(what: str, array: np.ndarray, where: str) -> None:
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.number):
        raise Refused(
            f"{what} has the type {array.dtype}, and a device takes only numbers. Encode it, or "
            f"leave it out, {where}."
        )
