"""The keys and values of the tokens so far, so that writing text computes each of them once."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Cache(NamedTuple):
    """For a stack of layers and one text. Both are [layers, key heads, capacity, head size].

    `jax.nn.dot_product_attention` has the heads after the tokens. On a CPU, it would transpose the
    whole cache for each token.
    """

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, layers: int, heads: int, capacity: int, size: int, dtype: DTypeLike) -> "Cache":
        shape = (layers, heads, capacity, size)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    def grown(self, capacity: int) -> "Cache":
        padding = [(0, 0), (0, 0), (0, capacity - self.capacity), (0, 0)]
        return Cache(jnp.pad(self.keys, padding), jnp.pad(self.values, padding))

    def attend(
        self,
        layer: int | jax.Array,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        start: jax.Array,
    ) -> tuple[jax.Array, "Cache"]:
        """Store the tokens from position `start` on, and let each attend to all up to itself.

        The arguments and the result are [1, time, their heads, head size].
        """
        place = (layer, 0, start, 0)
        keys = jax.lax.dynamic_update_slice(self.keys, key.swapaxes(1, 2), place)
        values = jax.lax.dynamic_update_slice(self.values, value.swapaxes(1, 2), place)
        _, time, key_heads, size = key.shape
        grouped = query.reshape(time, key_heads, -1, size)
        scores = jnp.einsum("thgd,hsd->hgts", grouped, keys[layer]).astype(jnp.float32)
        visible = jnp.arange(self.capacity) <= start + jnp.arange(time)[:, None]
        weights = jax.nn.softmax(scores / math.sqrt(size), where=visible).astype(values.dtype)
        attended = jnp.einsum("hgts,hsd->thgd", weights, values[layer])
        return attended.reshape(query.shape), Cache(keys, values)


# A model's caches: one for each layer, or one for all if its layers are stacked.
Caches = list[Cache]
