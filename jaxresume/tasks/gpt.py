"""GPT-2's architecture, predicting each next token of the array `tokens`."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from pydantic import Field

from jaxresume.checkpoint.leaves import Tree
from jaxresume.config.schema import Config, Count
from jaxresume.data.tokens.tokenizer import BYTES, Tokenizer
from jaxresume.errors import Refused
from jaxresume.tasks import gpt2
from jaxresume.tasks.data import TaskData
from jaxresume.tasks.family import Family
from jaxresume.training import hardware
from jaxresume.training.task import Loss, Task

Attention = Literal["xla", "cudnn"]

_PACKED = ("segments", "positions")
_SAMPLED_BYTES, _SAMPLED_TOKENS, _TEMPERATURE = 400, 60, 0.8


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


def make_task(
    data: TaskData,
    layers: Count = 4,
    heads: Count = 4,
    width: Count = 128,
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    vocab_size: Count | None = None,
    context: Count | None = None,
    attention: Attention = "xla",
    remat: bool = False,
) -> Task:
    row = data.row_shape("tokens")
    if len(row) != 1 or row[0] < 2:
        raise Refused(f"gpt needs records of two or more tokens in a row, not of the shape {row}.")
    if width % heads:
        raise Refused(f"task.heads {heads} must divide task.width {width}.")
    if context is not None and context < row[0] - 1:
        raise Refused(f"task.context {context} is too short for records of {row[0] - 1} inputs.")
    tokenizer = data.tokenizer()
    vocab_size = vocab_size or (tokenizer or BYTES).vocab_size
    # Text read as bytes may get by with fewer than 256, which the next check sees to.
    if tokenizer and tokenizer is not BYTES and tokenizer.vocab_size > vocab_size:
        raise Refused(
            f"The data's tokenizer {tokenizer.name} has {tokenizer.vocab_size} tokens, and the "
            f"model only {vocab_size} (task.vocab_size). Raise that, or prepare the data with the "
            "model's own tokenizer."
        )
    data.require("tokens", range(vocab_size), f"task.vocab_size is {vocab_size}")
    shape = Shape(
        vocab_size, context or row[0] - 1, layers, heads, width, dropout, attention, remat
    )
    tokenizer = tokenizer or (BYTES if vocab_size == BYTES.vocab_size else None)
    sample = _Sampler(tokenizer) if tokenizer else None

    def check(config: Config) -> None:
        if sample and config.eval.prompt is not None:
            sample.encode(config.eval.prompt)  # The tokenizer may need an extra that is missing.
        if attention == "cudnn":
            _require_cudnn(config)

    return Task(
        model=lambda rngs: GPT(shape, rngs),
        loss=_loss,
        sample=sample,
        check=check,
        memory_advice=[] if remat else ["task.remat=true"],
        tokens_per_example=row[0] - 1,
    )


def _stand_in(config: Config) -> tuple[dict[str, object], str | None]:
    columns = ("tokens", *(_PACKED if config.data.packing == "documents" else ()))
    row = np.zeros((1, config.data.sequence_length + 1), np.int32)
    note = "The data was not read, so this is for 256 tokens. For more, set task.vocab_size."
    return dict.fromkeys(columns, row), None if getattr(config.task, "vocab_size", None) else note


FAMILY = Family(
    make_task,
    shape_keys=gpt2.SHAPE,
    read_shape=gpt2.read_shape,
    load_weights=gpt2.load_weights,
    stand_in=_stand_in,
    export=gpt2.export,
)


def _require_cudnn(config: Config) -> None:
    # In deterministic mode, XLA fails to compile its backward pass (seen with JAX 0.11.2).
    deterministic = hardware.is_deterministic(config, jax.default_backend())
    if config.train.precision == "float32" or deterministic:
        raise Refused(
            "task.attention=cudnn needs an NVIDIA GPU, a 16-bit train.precision and "
            "train.deterministic=false. Leave it out to keep resumes bit for bit."
        )


def _loss(model: GPT, batch: dict[str, jax.Array], rngs: nnx.Rngs) -> Loss:
    tokens, weights = batch["tokens"].astype(jnp.int32), None
    packed = {key: batch[key][:, :-1].astype(jnp.int32) for key in _PACKED if key in batch}
    if "segments" in packed:
        following = batch["segments"][:, 1:]
        weights = (packed["segments"] == following) & (following != 0)
    logits, targets = model(tokens[:, :-1], rngs, **packed), tokens[:, 1:]
    values = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return Loss(values, weights, {"accuracy": logits.argmax(-1) == targets})


@dataclass(frozen=True)
class _Sampler:
    tokenizer: Tokenizer

    def encode(self, prompt: str) -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise Refused(f"eval.prompt is not UTF-8 text: {prompt!r}.") from None
        return self.tokenizer.encode(prompt or "\n")

    def __call__(self, model: GPT, prompt: str) -> str:
        graph, state = nnx.split(model)
        tokenizer = self.tokenizer

        @jax.jit
        def draw(state: Tree, window: jax.Array, last: int, number: int) -> jax.Array:
            logits = nnx.merge(graph, state)(window[None])[0, last, : tokenizer.vocab_size]
            key = jax.random.fold_in(jax.random.key(0), number)
            return jax.random.categorical(key, logits / _TEMPERATURE)

        text = self.encode(prompt)
        count = _SAMPLED_TOKENS if tokenizer.json else _SAMPLED_BYTES
        size = min(model.context, len(text) + count)
        for number in range(count):
            recent = text[-size:]
            window = np.pad(np.array(recent, np.int32), (0, size - len(recent)))
            text.append(int(draw(state, window, len(recent) - 1, number)))
        return tokenizer.decode(text)
