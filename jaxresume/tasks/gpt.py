"""GPT-2's architecture, predicting each next token of the array `tokens`."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from pydantic import Field

from jaxresume.config.value_types import Count
from jaxresume.data.tokens.source import Conversations
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.tasks import next_token
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.decoder import with_axes
from jaxresume.tasks.family import Family
from jaxresume.tasks.huggingface import gpt2
from jaxresume.tasks.layers import linear
from jaxresume.tasks.layers.attention import Kernel, causal_attention
from jaxresume.tasks.layers.cache import Cache, Caches
from jaxresume.tasks.layers.embedding import embed
from jaxresume.training.task import Loss, Task

# `whole` holds all logits, and leaves the gradients of embeddings and linear layers to Flax.
# Runs from version 0.1.0 use it and `attention: xla`, so neither may change by a single bit.
LossKind = Literal["pieces", "whole"]


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    context: int
    layers: int
    heads: int
    width: int
    dropout: float
    attention: Kernel = "xla"
    remat: bool = False
    loss: LossKind = "whole"


@functools.cache  # Blocks are equal as pytrees only if their initialisers are the same objects.
def _initializer(deviation: float, *names: str) -> nnx.Initializer:
    return with_axes(nnx.initializers.normal(deviation), *names)


def _linear(
    shape: Shape,
    inputs: int,
    outputs: int,
    names: tuple[str, str],
    rngs: nnx.Rngs,
    deviation: float = 0.02,
) -> nnx.Linear:
    init = _initializer(deviation, *names)
    product = jax.lax.dot_general if shape.loss == "whole" else linear.dot_general
    return nnx.Linear(inputs, outputs, kernel_init=init, dot_general=product, rngs=rngs)


def _norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        width = shape.width
        # Each block adds two terms to the residual stream, so they start smaller with depth.
        residual = 0.02 / math.sqrt(2 * shape.layers)
        self.heads, self.attention = shape.heads, shape.attention
        self.attention_norm = _norm(width, rngs)
        self.qkv = _linear(shape, width, 3 * width, ("embed", "heads"), rngs)
        self.attention_out = _linear(shape, width, width, ("heads", "embed"), rngs, residual)
        self.mlp_norm = _norm(width, rngs)
        self.mlp_in = _linear(shape, width, 4 * width, ("embed", "mlp"), rngs)
        self.mlp_out = _linear(shape, 4 * width, width, ("mlp", "embed"), rngs, residual)
        self.dropout = nnx.Dropout(shape.dropout)

    def __call__(
        self, x: jax.Array, segments: jax.Array | None, keys: list[jax.Array | None]
    ) -> jax.Array:
        """`x` is [batch, time, width]. With keys instead of `Rngs` it is pure, for `remat`."""
        attended = causal_attention(*self.before_attention(x), segments, kernel=self.attention)
        return self.after_attention(x, attended, keys)

    def before_attention(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        query, key, value = jnp.split(qkv, 3, axis=2)
        return query, key, value

    def after_attention(
        self, x: jax.Array, attended: jax.Array, keys: list[jax.Array | None]
    ) -> jax.Array:
        x += self.dropout(self.attention_out(attended.reshape(x.shape)), rngs=keys[0])
        hidden = jax.nn.gelu(self.mlp_in(self.mlp_norm(x)), approximate=True)
        return x + self.dropout(self.mlp_out(hidden), rngs=keys[1])


class GPT(nnx.Module):
    slides = True

    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        normal = nnx.initializers.normal
        self.context, self.remat, self.loss = shape.context, shape.remat, shape.loss
        self.tokens = nnx.Embed(
            shape.vocab_size,
            shape.width,
            embedding_init=with_axes(normal(0.02), "vocab", "embed"),
            rngs=rngs,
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
        features = self.features(tokens, rngs, segments=segments, positions=positions)
        return self.tokens.attend(features).astype(jnp.float32)

    def features(
        self,
        tokens: jax.Array,
        rngs: nnx.Rngs | None = None,
        *,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        x = self.dropout(self._embed(tokens, positions), rngs=rngs)

        def call(block: Block, x: jax.Array, **others: Any) -> jax.Array:
            return block(x, **others)

        # With `jit`, one trace serves all blocks. Outside a trace it would compile at each call.
        traces_once = self.loss != "whole" and isinstance(x, jax.core.Tracer)
        call_block = jax.jit(call) if traces_once else call
        for block in self.blocks:
            keys = [rngs.dropout() if rngs else None for _ in range(2)]
            apply = functools.partial(call_block, block, segments=segments, keys=keys)
            x = (jax.checkpoint(apply) if self.remat else apply)(x)
        features: jax.Array = self.norm(x)
        return features

    def output_table(self) -> jax.Array:
        return self.tokens.embedding[...]

    def empty_caches(self, capacity: int) -> Caches:
        heads, table = self.blocks[0].heads, self.positions.embedding[...]
        size = table.shape[1] // heads
        return [Cache.empty((heads, capacity, size), table.dtype) for _ in self.blocks]

    def extend(
        self, tokens: jax.Array, caches: Caches, start: jax.Array
    ) -> tuple[jax.Array, Caches]:
        # Padding may lie past the last position. Its NaN would spread, since 0 times NaN is NaN.
        positions = jnp.minimum(start + jnp.arange(tokens.shape[1]), self.context - 1)
        x, filled = self._embed(tokens, positions[None]), []
        for block, before in zip(self.blocks, caches, strict=True):
            attended, cache = before.attend(*block.before_attention(x), start)
            x = block.after_attention(x, attended, [None, None])
            filled.append(cache)
        return self.norm(x), filled

    def _embed(self, tokens: jax.Array, positions: jax.Array | None) -> jax.Array:
        if self.loss == "whole":
            positions = jnp.arange(tokens.shape[1]) if positions is None else positions
            return self.tokens(tokens) + self.positions(positions)
        table = self.positions.embedding[...]
        placed = table[: tokens.shape[1]] if positions is None else embed(table, positions)
        return embed(self.tokens.embedding[...], tokens) + placed


def make_task(
    data: TaskData,
    layers: Count = 4,
    heads: Count = 4,
    width: Count = 128,
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    vocab_size: Count | None = None,
    context: Count | None = None,
    attention: Kernel = "xla",
    remat: bool = False,
    loss: LossKind = "whole",
) -> Task:
    if width % heads:
        raise Refused(f"task.heads {heads} must divide task.width {width}.")
    text = next_token.check_data(data, vocab_size, context)
    shape = Shape(
        text.vocab_size, text.context, layers, heads, width, dropout, attention, remat, loss
    )
    matrix_weights = width * (12 * width * layers + text.vocab_size)
    task = next_token.make_task(
        lambda rngs: GPT(shape, rngs),
        text,
        attention=attention,
        remat=remat,
        flops_per_example=next_token.forward_flops(text.length, matrix_weights, layers * width),
    )
    if loss == "pieces":
        return task
    _check_loss_mask(data)
    return replace(task, loss=_loss, memory_advice=[*task.memory_advice, "task.loss=pieces"])


FAMILY = Family(
    make_task,
    shape_keys=gpt2.SHAPE,
    read_shape=gpt2.read_shape,
    load_weights=gpt2.load_weights,
    stand_in=next_token.stand_in,
    export=gpt2.export,
    export_adapters=gpt2.export_adapters,
    takes_revisions=True,
    reads_tokens=True,
    new_run_defaults={"attention": "auto", "loss": "pieces"},
)


def _check_loss_mask(data: TaskData) -> None:
    """For `loss: whole`, refuse conversations, and warn of any other `loss_mask`."""
    # A run from version 0.1.0 may have that column in its arrays, and must be able to resume.
    masked = [source for source in data.sources_with("tokens") if "loss_mask" in source[0]]
    if not masked:
        return
    problem = "task.loss=whole does not use the data's loss_mask, so it trains on every token."
    if any(isinstance(source, Conversations) for source in masked):
        raise Refused(f"{problem} A chat needs task.loss=pieces.")
    log.warning(f"{problem} task.loss=pieces uses it.")


def _loss(model: GPT, batch: next_token.Batch, rngs: nnx.Rngs) -> Loss:
    """The loss of `loss: whole`, which holds all logits at once."""
    tokens, packed = batch["tokens"].astype(jnp.int32), next_token.packing(batch)
    weights = next_token.target_weights({key: batch[key] for key in packed})
    logits, targets = model(tokens[:, :-1], rngs, **packed), tokens[:, 1:]
    values = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return Loss(values, weights, {"accuracy": logits.argmax(-1) == targets})
