"""The keys and values of the tokens so far, so that writing text computes each of them once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Cache(NamedTuple):
    """Both are [batch, capacity, key heads, head size]; a model's has a first axis of layers."""

    keys: jax.Array
    values: jax.Array

    def attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, start: jax.Array
    ) -> tuple[jax.Array, "Cache"]:
        """Store the tokens from position `start` on, and let each attend to all up to itself."""
        keys = jax.lax.dynamic_update_slice_in_dim(self.keys, key, start, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(self.values, value, start, axis=1)
        visible = jnp.arange(keys.shape[1]) <= start + jnp.arange(query.shape[1])[:, None]
        attended = jax.nn.dot_product_attention(query, keys, values, mask=visible[None, None])
        return attended, Cache(keys, values)
