"""What the built-in language models have in common."""

from typing import Protocol, runtime_checkable

import jax
from flax import nnx

from jaxresume.tasks.layers.cache import Caches


def with_axes(init: nnx.Initializer, *names: str | None) -> nnx.Initializer:
    """Name the axes of a weight, without requiring a mesh when the model is built."""
    return nnx.with_partitioning(init, names, eager_sharding=False)


class Decoder(Protocol):
    """A causal language model whose logits are `features(tokens) @ output_table().T`."""

    context: int

    def features(
        self,
        tokens: jax.Array,
        rngs: nnx.Rngs | None = None,
        *,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        """From tokens [batch, time] to the last norm's output, [batch, time, width]."""

    def output_table(self) -> jax.Array:
        """The matrix [vocabulary, width] that turns features into logits."""


@runtime_checkable
class CachingDecoder(Decoder, Protocol):
    """A decoder with a key-value cache, for writing text."""

    # What the model does once the text is longer than its context. True: it reads the last
    # `context` tokens again for each new token. False: it keeps the second half of its context.
    slides: bool

    def empty_caches(self, capacity: int) -> Caches:
        """Empty caches for one text of up to `capacity` tokens."""

    def extend(
        self, tokens: jax.Array, caches: Caches, start: jax.Array
    ) -> tuple[jax.Array, Caches]:
        """Read `tokens` after the first `start` cached ones. Returns their features and caches."""
