"""The decoder of Llama, Qwen and Mistral. Its weights have Hugging Face's names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxresume.tasks.decoder import with_axes
from jaxresume.tasks.layers import linear, rotary
from jaxresume.tasks.layers.attention import Kernel, causal_attention
from jaxresume.tasks.layers.cache import Cache, Caches
from jaxresume.tasks.layers.embedding import embed
from jaxresume.tasks.layers.rotary import Rotation
from jaxresume.training.axes import LAYERS, constrain

Function = TypeVar("Function", bound=Callable[..., object])

_DEVIATION = 0.02


@dataclass(frozen=True)
class Shape:
    """The task's keys, with every default filled in."""

    vocab_size: int
    context: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    width: int
    hidden: int
    tie_embeddings: bool = False
    norm_epsilon: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: rotary.Scaling | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    remat: bool = False
    attention: Kernel = "auto"


def _stacked(init: nnx.Initializer, layers: int, *names: str | None) -> nnx.Initializer:
    """An initializer for the same weight of all layers at once."""

    def for_all_layers(key: jax.Array, size: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return init(key, (layers, *size), dtype)

    return with_axes(for_all_layers, LAYERS, *names)


def _projection(shape: Shape, inputs: str, outputs: str, bias: bool, rngs: nnx.Rngs) -> nnx.Linear:
    """`inputs` and `outputs` are each one of "embed", "heads", "kv_heads" and "mlp"."""
    sizes = {
        "embed": shape.width,
        "heads": shape.heads * shape.head_size,
        "kv_heads": shape.kv_heads * shape.head_size,
        "mlp": shape.hidden,
    }
    names = [axis.removeprefix("kv_") for axis in (inputs, outputs)]
    # Each layer adds two terms to the residual stream, so they start smaller with depth.
    deviation = _DEVIATION / (2 * shape.layers) ** 0.5 if outputs == "embed" else _DEVIATION
    return nnx.Linear(
        sizes[inputs],
        sizes[outputs],
        use_bias=bias,
        dot_general=linear.dot_general,
        kernel_init=_stacked(nnx.initializers.normal(deviation), shape.layers, *names),
        bias_init=_stacked(nnx.initializers.zeros, shape.layers, names[1]),
        rngs=rngs,
    )


class RMSNorm(nnx.Module):
    """Unlike Flax's, it rounds to the input's type before it scales, as `transformers` does."""

    def __init__(self, size: int, epsilon: float, layers: int | None = None) -> None:
        ones = nnx.initializers.ones
        init = ones if layers is None else _stacked(ones, layers, None)
        self.scale = nnx.Param(init(jax.random.key(0), (size,), jnp.float32))
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return self.scale[...] * wide.astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.head_size, self.qk_norm = shape.head_size, shape.qk_norm
        self.q_proj = _projection(shape, "embed", "heads", shape.qkv_bias, rngs)
        self.k_proj = _projection(shape, "embed", "kv_heads", shape.qkv_bias, rngs)
        self.v_proj = _projection(shape, "embed", "kv_heads", shape.qkv_bias, rngs)
        self.o_proj = _projection(shape, "heads", "embed", shape.out_bias, rngs)
        if shape.qk_norm:
            self.q_norm = RMSNorm(shape.head_size, shape.norm_epsilon, shape.layers)
            self.k_norm = RMSNorm(shape.head_size, shape.norm_epsilon, shape.layers)

    def heads(self, x: jax.Array, rotation: Rotation) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries, keys and values, each [batch, time, its heads, head size]."""
        query, key, value = (
            constrain(y.reshape(*x.shape[:2], -1, self.head_size), "batch", None, "heads", None)
            for y in (self.q_proj(x), self.k_proj(x), self.v_proj(x))
        )
        if self.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        return rotation.apply(query), rotation.apply(key), value


class MLP(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.gate_proj = _projection(shape, "embed", "mlp", shape.mlp_bias, rngs)
        self.up_proj = _projection(shape, "embed", "mlp", shape.mlp_bias, rngs)
        self.down_proj = _projection(shape, "mlp", "embed", shape.mlp_bias, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = (
            constrain(y, "batch", None, "mlp") for y in (self.gate_proj(x), self.up_proj(x))
        )
        return self.down_proj(jax.nn.silu(gate.astype(jnp.float32)).astype(up.dtype) * up)


class Layers(nnx.Module):
    """All layers, stacked along each weight's first axis. The methods are for one slice of that."""

    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(shape.width, shape.norm_epsilon, shape.layers)
        self.self_attn = Attention(shape, rngs)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_epsilon, shape.layers)
        self.mlp = MLP(shape, rngs)

    def before_attention(
        self, x: jax.Array, rotation: Rotation
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.self_attn.heads(self.input_layernorm(x), rotation)

    def after_attention(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        x = _placed(x + self.self_attn.o_proj(attended.reshape(*x.shape[:2], -1)))
        return _placed(x + self.mlp(self.post_attention_layernorm(x)))


def _storing_only_products(function: Function) -> Function:
    """Keep only the matrix products of `function` for the backward pass."""
    # `scan` would also store the norms and activations, which are cheap to compute again.
    policy = jax.checkpoint_policies.dots_saveable
    return cast(Function, jax.checkpoint(function, prevent_cse=False, policy=policy))


def _placed(x: jax.Array) -> jax.Array:
    """Keep the activations sharded by batch."""
    # Under FSDP, XLA might otherwise keep the weights in place and move the activations.
    return constrain(x, "batch", None, None)


class Llama(nnx.Module):
    slides = False

    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        normal = nnx.initializers.normal(_DEVIATION)
        self.shape, self.context = shape, shape.context
        self.embed_tokens = nnx.Embed(
            shape.vocab_size,
            shape.width,
            embedding_init=with_axes(normal, "vocab", "embed"),
            rngs=rngs,
        )
        self.layers = Layers(shape, rngs)
        self.norm = RMSNorm(shape.width, shape.norm_epsilon)
        if not shape.tie_embeddings:
            self.lm_head = nnx.Linear(
                shape.width,
                shape.vocab_size,
                use_bias=False,
                kernel_init=with_axes(normal, "embed", "vocab"),
                rngs=rngs,
            )

    def __call__(
        self,
        tokens: jax.Array,
        rngs: nnx.Rngs | None = None,
        *,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        """From tokens [batch, time] to logits [batch, time, vocabulary], in float32.

        A token attends only to those of its own segment. Nothing is random, so `rngs` is not used.
        """
        features = self.features(tokens, segments=segments, positions=positions)
        head = self.embed_tokens.attend if self.shape.tie_embeddings else self.lm_head
        return head(features).astype(jnp.float32)

    def features(
        self,
        tokens: jax.Array,
        rngs: nnx.Rngs | None = None,
        *,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        rotation = self._rotation(positions)

        before, after = Layers.before_attention, Layers.after_attention
        if not self.shape.remat:
            before, after = _storing_only_products(before), _storing_only_products(after)

        def one_layer(x: jax.Array, layer: Layers) -> tuple[jax.Array, None]:
            heads = before(layer, x, rotation)
            attended = causal_attention(*heads, segments, kernel=self.shape.attention)
            return after(layer, x, attended), None

        # Inside a loop, XLA cannot merge the second computation with the first.
        step = jax.checkpoint(one_layer, prevent_cse=False) if self.shape.remat else one_layer
        x, _ = jax.lax.scan(step, self._embed(tokens), self.layers)
        return self.norm(x)

    def output_table(self) -> jax.Array:
        if self.shape.tie_embeddings:
            return self.embed_tokens.embedding[...]
        return self.lm_head.kernel[...].T

    def empty_caches(self, capacity: int) -> Caches:
        shape, dtype = self.shape, self.norm.scale.dtype
        return [Cache.empty((shape.layers, shape.kv_heads, capacity, shape.head_size), dtype)]

    def extend(
        self, tokens: jax.Array, caches: Caches, start: jax.Array
    ) -> tuple[jax.Array, Caches]:
        rotation = self._rotation(start + jnp.arange(tokens.shape[1])[None])

        # The cache is carried, so that it is written in place. As `scan`'s input and output, all
        # of it would be copied for each token.
        def one_layer(
            carried: tuple[jax.Array, Cache], own: tuple[Layers, jax.Array]
        ) -> tuple[tuple[jax.Array, Cache], None]:
            (x, cache), (layer, number) = carried, own
            attended, cache = cache.attend(*layer.before_attention(x, rotation), start, number)
            return (layer.after_attention(x, attended), cache), None

        numbered = self.layers, jnp.arange(self.shape.layers)
        (x, cache), _ = jax.lax.scan(one_layer, (self._embed(tokens), caches[0]), numbered)
        return self.norm(x), [cache]

    def _embed(self, tokens: jax.Array) -> jax.Array:
        return _placed(embed(self.embed_tokens.embedding[...], tokens))

    def _rotation(self, positions: jax.Array) -> Rotation:
        shape = self.shape
        frequencies = rotary.frequencies(shape.head_size, shape.rope_theta, shape.rope_scaling)
        return Rotation.at(positions, frequencies)
