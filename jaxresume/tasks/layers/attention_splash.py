"""Causal attention by JAX's splash kernel, for TPUs. Other platforms interpret it, slowly."""

import math

import jax
import jax.numpy as jnp

_LANES = 128  # A block's length must be a multiple of this.
_LARGEST_BLOCK = 512


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None, platform: str
) -> jax.Array:
    """`causal_attention` on one device."""
    # Pallas takes a while to import, and most runs never need it.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, time, heads, size = query.shape
    blocks = math.ceil(time / _LARGEST_BLOCK)
    block = math.ceil(time / blocks / _LANES) * _LANES
    length = blocks * block
    # The fused backward kernel keeps a gradient of the queries for each block of keys, which is
    # quadratic. So the queries get a kernel of their own.
    sizes = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_q_dq=block,
        block_kv_dq=block,
    )
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    kernel = splash.make_splash_mha_single_device(
        mask, block_sizes=sizes, interpret=platform != "tpu"
    )

    def padded(x: jax.Array) -> jax.Array:
        # The padding comes last, so no real position attends to it.
        return jnp.pad(x, [(0, 0), (0, length - time), *[(0, 0)] * (x.ndim - 2)])

    # A TPU kernel has no float16.
    dtype = jnp.float32 if query.dtype == jnp.float16 else query.dtype
    scaled = query.astype(jnp.float32) / math.sqrt(size)
    inputs = [padded(x.astype(dtype)).swapaxes(1, 2) for x in (scaled, key, value)]
    ids = None if segments is None else padded(segments.astype(jnp.int32))
    output: jax.Array = jax.vmap(kernel)(
        *inputs, ids if ids is None else splash.SegmentIds(ids, ids)
    )
    return output.swapaxes(1, 2)[:, :time].astype(query.dtype)
