"""The model and the loss of `gpt` as version 0.1.0 had them. Never change the formulas here."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxresume import Loss, Task

Attention = Literal["xla", "cudnn"]

_PACKED = ("segments", "positions")


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    context: int
    layers: int
    heads: int
    width: int
    dropout: float
    attention: Attention = "xla"
    remat: bool = False


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs, deviation: float = 0.02) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.normal(deviation), rngs=rngs)


def _norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        width = shape.width
        # Each block adds two terms to the residual stream, so they start smaller with depth.
        residual = 0.02 / math.sqrt(2 * shape.layers)
        self.heads, self.attention = shape.heads, shape.attention
        self.attention_norm = _norm(width, rngs)
        self.qkv = _linear(width, 3 * width, rngs)
        self.attention_out = _linear(width, width, rngs, residual)
        self.mlp_norm = _norm(width, rngs)
        self.mlp_in = _linear(width, 4 * width, rngs)
        self.mlp_out = _linear(4 * width, width, rngs, residual)
        self.dropout = nnx.Dropout(shape.dropout)

    def __call__(
        self, x: jax.Array, mask: jax.Array | None, keys: list[jax.Array | None]
    ) -> jax.Array:
        """`x` is [batch, time, width]. With keys instead of `Rngs` it is pure, for `remat`."""
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        query, key, value = jnp.split(qkv, 3, axis=2)
        # cuDNN takes only 16 bits, and the trained model is handed over in 32.
        kernel: Attention = self.attention if qkv.dtype.itemsize == 2 else "xla"
        attended = jax.nn.dot_product_attention(
            query, key, value, mask=mask, is_causal=True, implementation=kernel
        )
        x += self.dropout(self.attention_out(attended.reshape(x.shape)), rngs=keys[0])
        hidden = jax.nn.gelu(self.mlp_in(self.mlp_norm(x)), approximate=True)
        return x + self.dropout(self.mlp_out(hidden), rngs=keys[1])


class GPT(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        normal = nnx.initializers.normal
        self.context, self.remat = shape.context, shape.remat
        self.tokens = nnx.Embed(
            shape.vocab_size, shape.width, embedding_init=normal(0.02), rngs=rngs
        )
        self.positions = nnx.Embed(
            shape.context, shape.width, embedding_init=normal(0.01), rngs=rngs
        )
        self.dropout = nnx.Dropout(shape.dropout)
        self.blocks = nnx.List([Block(shape, rngs) for _ in range(shape.layers)])
        self.norm = _norm(shape.width, rngs)

    def __call__(
        self,
        tokens: jax.Array,
        rngs: nnx.Rngs | None = None,
        *,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        """From tokens [batch, time] to logits [batch, time, vocabulary].

        A token attends only to those of its own segment.
        """
        positions = jnp.arange(tokens.shape[1]) if positions is None else positions
        mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None]
        x = self.dropout(self.tokens(tokens) + self.positions(positions), rngs=rngs)
        for block in self.blocks:
            keys = [rngs.dropout() if rngs else None for _ in range(2)]
            apply = functools.partial(block, mask=mask, keys=keys)
            x = (jax.checkpoint(apply) if self.remat else apply)(x)
        return self.tokens.attend(self.norm(x)).astype(jnp.float32)


def _loss(model: GPT, batch: dict[str, jax.Array], rngs: nnx.Rngs) -> Loss:
    tokens, weights = batch["tokens"].astype(jnp.int32), None
    packed = {key: batch[key][:, :-1].astype(jnp.int32) for key in _PACKED if key in batch}
    if "segments" in packed:
        following = batch["segments"][:, 1:]
        weights = (packed["segments"] == following) & (following != 0)
    logits, targets = model(tokens[:, :-1], rngs, **packed), tokens[:, 1:]
    values = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return Loss(values, weights, {"accuracy": logits.argmax(-1) == targets})


def make_task(layers: int, heads: int, width: int, dropout: float) -> Task:
    shape = Shape(256, 12, layers, heads, width, dropout)
    return Task(lambda rngs: GPT(shape, rngs), _loss)
