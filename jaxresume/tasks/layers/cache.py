"""The keys and values of the tokens so far, so that writing text computes each of them once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Cache(NamedTuple):
    """Both are [layers, batch, capacity, key heads, head size]."""

    keys: jax.Array
    values: jax.Array

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    def grown(self, capacity: int) -> "Cache":
        padding = [(0, 0), (0, 0), (0, capacity - self.capacity), (0, 0), (0, 0)]
        return Cache(jnp.pad(self.keys, padding), jnp.pad(self.values, padding))

    def attend(
        self,
        layer: int | jax.Array,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        start: jax.Array,
    ) -> tuple[jax.Array, "Cache"]:
        """Store the tokens from position `start` on, and let each attend to all up to itself."""
        # XLA writes into the whole cache in place. It would copy a layer's own slice back.
        place = (layer, 0, start, 0, 0)
        keys = jax.lax.dynamic_update_slice(self.keys, key[None], place)
        values = jax.lax.dynamic_update_slice(self.values, value[None], place)
        visible = jnp.arange(self.capacity) <= start + jnp.arange(query.shape[1])[:, None]
        attended = jax.nn.dot_product_attention(
            query, keys[layer], values[layer], mask=visible[None, None]
        )
        return attended, Cache(keys, values)
