"""Token embeddings, with a gradient that is cheap to compute in a fixed order.

The usual gradient adds into rows that may repeat. To make that deterministic, a GPU sorts every
number of the update. It also adds in the table's type, which in 16 bits loses the frequent tokens.
Here only the token ids are sorted, the sums are in float32, and each row is written once.
"""

import jax
import jax.numpy as jnp

from jaxresume.training import axes


def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """The rows of `table` [vocabulary, width] for `tokens` [batch, time]. Unknown ids give NaN."""

    def on_each_device(table: jax.Array, ids: jax.Array, tokens: jax.Array) -> jax.Array:
        own = tokens - ids[0]
        return _take(table, jnp.where((own >= 0) & (own < len(table)), own, len(table)))[None]

    tokens = jnp.asarray(tokens, jnp.int32)
    inputs = [("vocab", None), ("vocab",), ("batch", None)]
    parts = axes.per_device(on_each_device, inputs, ("vocab", "batch", None, None))(
        table, jnp.arange(len(table)), tokens
    )
    is_known = (tokens >= 0) & (tokens < len(table))
    return jnp.where(is_known[..., None], parts.sum(0), jnp.nan)


@jax.custom_vjp
def _take(table: jax.Array, rows: jax.Array) -> jax.Array:
    """A row past the table's end, which another device holds, gives zeros."""
    return jnp.take(table, rows, axis=0, mode="fill", fill_value=0)


def _forward(table: jax.Array, rows: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _take(table, rows), (table, rows)


def _backward(saved: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, None]:
    table, rows = saved
    places = jnp.arange(rows.size)
    rows, order = jax.lax.sort_key_val(rows.ravel(), places)
    sums = _running_sums(gradient.reshape(rows.size, -1)[order].astype(jnp.float32), rows)
    is_last = rows != jnp.append(rows[1:], -1)
    # The unfinished sums each go to a row of their own past the end, and are dropped.
    rows = jnp.where(is_last, rows, len(table) + 1 + places)
    written = jnp.zeros_like(table).at[rows]
    return written.set(sums.astype(table.dtype), mode="drop", unique_indices=True), None


def _running_sums(values: jax.Array, keys: jax.Array) -> jax.Array:
    """The cumulative sums of `values` [count, width], begun anew where the sorted `keys` change."""
    places = jnp.arange(len(keys))

    def add_earlier(level: jax.Array, sums: jax.Array) -> jax.Array:
        distance = 1 << level
        same = (places >= distance) & (keys == jnp.roll(keys, distance))
        return sums + jnp.where(same[:, None], jnp.roll(sums, distance, axis=0), 0)

    total: jax.Array = jax.lax.fori_loop(0, (len(keys) - 1).bit_length(), add_earlier, values)
    return total


_take.defvjp(_forward, _backward)
