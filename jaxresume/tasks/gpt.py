"""GPT-2's architecture, predicting each next token of the array `tokens`."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from pydantic import Field

from jaxresume.config.schema import Count, DataConfig
from jaxresume.errors import Refused
from jaxresume.tasks.data import TaskData
from jaxresume.training.task import Loss, Task

_BYTES = 256


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    context: int
    layers: int
    heads: int
    width: int
    dropout: float


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs, deviation: float = 0.02) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.normal(deviation), rngs=rngs)


def _norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        width = shape.width
        # Each block adds two terms to the residual stream, so they start smaller with depth.
        residual = 0.02 / math.sqrt(2 * shape.layers)
        self.heads = shape.heads
        self.attention_norm = _norm(width, rngs)
        self.qkv = _linear(width, 3 * width, rngs)
        self.attention_out = _linear(width, width, rngs, residual)
        self.mlp_norm = _norm(width, rngs)
        self.mlp_in = _linear(width, 4 * width, rngs)
        self.mlp_out = _linear(4 * width, width, rngs, residual)
        self.dropout = nnx.Dropout(shape.dropout)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None) -> jax.Array:
        """`x` is [batch, time, width]."""
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x += self.dropout(self.attention_out(attended.reshape(x.shape)), rngs=rngs)
        hidden = jax.nn.gelu(self.mlp_in(self.mlp_norm(x)), approximate=True)
        return x + self.dropout(self.mlp_out(hidden), rngs=rngs)


class GPT(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        normal = nnx.initializers.normal
        self.context = shape.context
        self.tokens = nnx.Embed(
            shape.vocab_size, shape.width, embedding_init=normal(0.02), rngs=rngs
        )
        self.positions = nnx.Embed(
            shape.context, shape.width, embedding_init=normal(0.01), rngs=rngs
        )
        self.dropout = nnx.Dropout(shape.dropout)
        self.blocks = nnx.List([Block(shape, rngs) for _ in range(shape.layers)])
        self.norm = _norm(shape.width, rngs)

    def __call__(self, tokens: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        """From tokens [batch, time] to logits [batch, time, vocabulary]."""
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        x = self.dropout(x, rngs=rngs)
        for block in self.blocks:
            x = block(x, rngs)
        return self.tokens.attend(self.norm(x)).astype(jnp.float32)


def make_task(
    data: TaskData,
    layers: Count = 4,
    heads: Count = 4,
    width: Count = 128,
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    vocab_size: Count = _BYTES,
    context: Count | None = None,
) -> Task:
    row = data.row_shape("tokens")
    if len(row) != 1 or row[0] < 2:
        raise Refused(f"gpt needs records of two or more tokens in a row, not of the shape {row}.")
    if width % heads:
        raise Refused(f"task.heads {heads} must divide task.width {width}.")
    if context is not None and context < row[0] - 1:
        raise Refused(f"task.context {context} is too short for records of {row[0] - 1} inputs.")
    data.require("tokens", range(vocab_size), f"task.vocab_size is {vocab_size}")
    shape = Shape(vocab_size, context or row[0] - 1, layers, heads, width, dropout)
    sample = _sample if vocab_size == _BYTES else None
    return Task(model=lambda rngs: GPT(shape, rngs), loss=_loss, sample=sample)


def stand_in_data(config: DataConfig) -> dict[str, Any]:
    """One record of the right shape, for compiling without the data."""
    return {"tokens": np.zeros((1, config.sequence_length + 1), np.int32)}


def _loss(model: Any, batch: dict[str, jax.Array], rngs: nnx.Rngs) -> Loss:
    tokens = batch["tokens"].astype(jnp.int32)
    logits, targets = model(tokens[:, :-1], rngs), tokens[:, 1:]
    values = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return Loss(values, metrics={"accuracy": logits.argmax(-1) == targets})


def _sample(model: Any, prompt: str, count: int = 400, temperature: float = 0.8) -> str:
    graph, state = nnx.split(model)

    @jax.jit
    def draw(state: Any, window: jax.Array, last: int, number: int) -> jax.Array:
        logits = nnx.merge(graph, state)(window[None])[0, last]
        key = jax.random.fold_in(jax.random.key(0), number)
        return jax.random.categorical(key, logits / temperature)

    text = bytearray(prompt.encode() or b"\n")
    for number in range(count):
        recent = text[-model.context :]
        window = np.frombuffer(recent.ljust(model.context), np.uint8).astype(np.int32)
        text.append(int(draw(state, window, len(recent) - 1, number)))
    return text.decode(errors="replace")
