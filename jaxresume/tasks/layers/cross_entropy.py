"""The cross-entropy of a language model, without ever holding all of its logits.

The pieces are slices of the vocabulary. So they never cut across the batch, whatever its layout,
and each slice of the table's gradient is written once instead of added up over the pieces.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxresume.training import axes

Carry = TypeVar("Carry")

_SMALLEST_PIECE, _LARGEST_PIECE = 512, 4096


class _Summary(NamedTuple):
    """For each position, a summary of its logits over a part of the vocabulary."""

    log_sum: jax.Array  # of the exponentials of their logits
    target: jax.Array  # the target's logit, or 0 if the target is not among these rows
    largest: jax.Array  # logit
    best: jax.Array  # the first id that has the largest logit


def cross_entropy(
    features: jax.Array, table: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The loss of each target under the logits `features @ table.T`, and the likeliest tokens.

    `features` is [batch, time, width], `table` is [vocabulary, width], and `targets` and both
    results are [batch, time]. The logits are rounded to the type of `features`, and all that
    follows is computed in float32.
    """

    def on_each_device(*arrays: jax.Array) -> _Summary:
        return _Summary(*(x[None] for x in _summarize(*arrays)))

    inputs = [("batch", None, None), ("vocab", None), ("vocab",), ("batch", None)]
    parts = axes.per_device(on_each_device, inputs, ("vocab", "batch", None))(
        features, table.astype(features.dtype), jnp.arange(len(table)), targets
    )
    is_largest = parts.largest == parts.largest.max(0)
    likeliest = jnp.where(is_largest, parts.best, len(table)).min(0)
    return jax.nn.logsumexp(parts.log_sum, 0) - parts.target.sum(0), likeliest


def _piece_size(width: int) -> int:
    """A piece of the logits is then smaller than the activations inside one of the model's MLPs."""
    return min(max(_SMALLEST_PIECE, 2 * width), _LARGEST_PIECE)


def _for_each_piece(
    step: Callable[[Carry, jax.Array | int, int], Carry], carry: Carry, table: jax.Array
) -> Carry:
    """Call `step(carry, first row, number of rows)` for each piece. The last may be shorter."""
    size = _piece_size(table.shape[1])
    count, rest = divmod(len(table), size)
    if count:
        carry = jax.lax.fori_loop(0, count, lambda n, carry: step(carry, n * size, size), carry)
    return step(carry, count * size, rest) if rest else carry


def _logits(features: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.einsum("btw,vw->btv", features, rows).astype(jnp.float32)


@jax.custom_vjp
def _summarize(
    features: jax.Array, table: jax.Array, ids: jax.Array, targets: jax.Array
) -> _Summary:
    """`ids` holds the token of each row of `table`, which may be one device's part of it."""

    def add(so_far: _Summary, start: jax.Array | int, size: int) -> _Summary:
        logits = _logits(features, jax.lax.dynamic_slice_in_dim(table, start, size))
        own_ids = ids[0] + start + jnp.arange(size)
        largest = logits.max(-1)
        log_sum = largest + jnp.log(jnp.exp(logits - largest[..., None]).sum(-1))
        # Indexing by the targets would be shorter, but its gradient is a scatter.
        target = jnp.where(own_ids == targets[..., None], logits, 0).sum(-1)
        best = jnp.where(logits == largest[..., None], own_ids, own_ids[-1]).min(-1)
        return _Summary(
            jnp.logaddexp(so_far.log_sum, log_sum),
            so_far.target + target,
            jnp.maximum(so_far.largest, largest),
            jnp.where(largest > so_far.largest, best, so_far.best),
        )

    lowest = jnp.full(targets.shape, -jnp.inf, jnp.float32)
    nothing = _Summary(lowest, jnp.zeros_like(lowest), lowest, jnp.zeros(targets.shape, ids.dtype))
    return _for_each_piece(add, nothing, table)


def _forward(*arguments: jax.Array) -> tuple[_Summary, tuple[jax.Array, ...]]:
    summary = _summarize(*arguments)
    return summary, (*arguments, summary.log_sum)


def _backward(
    saved: tuple[jax.Array, ...], gradient: _Summary
) -> tuple[jax.Array, jax.Array, None, None]:
    """Compute each piece's logits again. If the table is frozen, its part is dropped as unused."""
    features, table, ids, targets, log_sum = saved

    def add(
        so_far: tuple[jax.Array, jax.Array], start: jax.Array | int, size: int
    ) -> tuple[jax.Array, jax.Array]:
        rows = jax.lax.dynamic_slice_in_dim(table, start, size)
        is_target = ids[0] + start + jnp.arange(size) == targets[..., None]
        of_logits = (
            jnp.exp(_logits(features, rows) - log_sum[..., None]) * gradient.log_sum[..., None]
            + jnp.where(is_target, gradient.target[..., None], 0)
        ).astype(features.dtype)
        of_features = jnp.einsum("btv,vw->btw", of_logits, rows, preferred_element_type=jnp.float32)
        of_rows = jnp.einsum("btv,btw->vw", of_logits, features)
        return (
            so_far[0] + of_features,
            jax.lax.dynamic_update_slice_in_dim(so_far[1], of_rows, start, 0),
        )

    zeros = (jnp.zeros(features.shape, jnp.float32), jnp.zeros_like(table))
    of_features, of_table = _for_each_piece(add, zeros, table)
    return of_features.astype(features.dtype), of_table, None, None


_summarize.defvjp(_forward, _backward)
