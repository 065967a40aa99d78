"""Cut a batch of any structure and any number of rows into microbatches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxresume.data import pytrees
from jaxresume.data.pytrees import MASK
from jaxresume.errors import Refused
from jaxresume.run.placing import Batch


class Masked(NamedTuple):
    """A batch that has no mask of its own, with one beside it. The task never sees this."""

    batch: Batch
    mask: jax.Array


def unwrap(rows: Batch) -> tuple[Batch, jax.Array | None]:
    """The batch as the task knows it, and its mask if there is one."""
    return rows if isinstance(rows, Masked) else (rows, pytrees.mask_of(rows))


def has_examples(rows: Batch) -> jax.Array:
    """Whether a microbatch of a `padded` batch is more than padding."""
    mask = unwrap(rows)[1]
    assert mask is not None
    return mask.any()


def count_passes(batch: Batch, size: int | None) -> int:
    """How many microbatches of `size` hold the batch. With no size, it is one microbatch."""
    return -(-pytrees.count_rows(batch) // size) if size else 1


def padded(batch: Batch, length: int) -> Batch:
    """Pad the batch to `length` rows, with a mask. Padding repeats the first rows."""
    rows, mask = pytrees.count_rows(batch), pytrees.mask_of(batch)
    for name, leaf in pytrees.named(batch):
        if leaf.ndim and len(leaf) != rows:
            raise Refused(
                f"This batch cannot be cut into microbatches: it has {rows} rows, but {name} has "
                f"the shape {leaf.shape}. Give each array one row for each example, or leave out "
                "train.microbatch_size."
            )
    if rows < length:
        again = jnp.arange(length) % rows
        batch = jax.tree.map(lambda leaf: leaf[again] if leaf.ndim else leaf, batch)
        if mask is not None:
            batch[MASK] = jnp.pad(mask, (0, length - rows))
    return Masked(batch, jnp.arange(length) < rows) if mask is None else batch


def cut(batch: Batch, size: int) -> Batch:
    """Reshape the batch to have a first axis of microbatches. Scalars stay as they are."""
    return jax.tree.map(
        lambda x: x.reshape(len(x) // size, size, *x.shape[1:]) if x.ndim else x, batch
    )


def pick(microbatches: Batch, index: int | jax.Array) -> Batch:
    return jax.tree.map(lambda x: x[index] if x.ndim else x, microbatches)


def specs(batch: Batch, spec: PartitionSpec) -> Batch:
    """`spec` for each leaf but the scalars, which cannot be cut."""
    return jax.tree.map(lambda x: spec if x.ndim else PartitionSpec(), batch)
