"""The keys and values of the tokens so far, so that writing text computes each of them once."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Cache(NamedTuple):
    """Keys and values are both [key heads, capacity, head size]. Stacked layers add a first axis.

    `jax.nn.dot_product_attention` has the heads after the tokens. On a CPU, it would transpose the
    whole cache for each token.
    """

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike) -> "Cache":
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @property
    def capacity(self) -> int:
        return self.keys.shape[-2]

    def grown(self, capacity: int) -> "Cache":
        padding = [(0, 0)] * (self.keys.ndim - 2) + [(0, capacity - self.capacity), (0, 0)]
        return Cache(jnp.pad(self.keys, padding), jnp.pad(self.values, padding))

    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        start: jax.Array,
        layer: jax.Array | None = None,
    ) -> tuple[jax.Array, "Cache"]:
        """Store the tokens from position `start` on, and let each attend to all up to itself.

        This is for one layer: of stacked layers, the one with the number `layer`. The query, key,
        value and result are [1, time, their heads, head size].
        """
        index = () if layer is None else (layer,)

        def store(old: jax.Array, new: jax.Array) -> jax.Array:
            new = jnp.expand_dims(new[0].swapaxes(0, 1), range(len(index)))
            return jax.lax.dynamic_update_slice(old, new, (*index, 0, start, 0))

        filled = Cache(store(self.keys, key), store(self.values, value))
        keys, values = filled.keys[index], filled.values[index]
        _, time, heads, size = key.shape
        grouped = query.reshape(time, heads, -1, size)
        scores = jnp.einsum("thgd,hsd->hgts", grouped, keys).astype(jnp.float32)
        visible = jnp.arange(self.capacity) <= start + jnp.arange(time)[:, None]
        weights = jax.nn.softmax(scores / math.sqrt(size), where=visible).astype(values.dtype)
        attended = jnp.einsum("hgts,hsd->thgd", weights, values)
        return attended.reshape(query.shape), filled


# A model's caches: one for each layer, or one for all if its layers are stacked.
Caches = list[Cache]
