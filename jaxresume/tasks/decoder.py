"""What the built-in language models have in common."""

from typing import Protocol, runtime_checkable

import jax
from flax import nnx

from jaxresume.tasks.layers.cache import Caches


def with_axes(init: nnx.Initializer, *names: str | None) -> nnx.Initializer:
    """Name the axes of a weight, in such a way that the model can also be built with no mesh."""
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
    """A decoder that can go on from the tokens that it has read before."""

    # Past its context, whether it reads the last `context` tokens anew for each token. If not, it
    # goes on from the later half of them.
    slides: bool

    def empty_caches(self, capacity: int) -> Caches:
        """Room for one text of this many tokens."""

    def extend(
        self, tokens: jax.Array, caches: Caches, start: jax.Array
    ) -> tuple[jax.Array, Caches]:
        """The features of `tokens`, which follow the first `start` tokens in the caches."""
