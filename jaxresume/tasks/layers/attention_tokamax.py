"""Causal attention by tokamax's Mosaic kernel, for NVIDIA GPUs.

Its backward pass has one kernel for the queries and one for the keys and values, so nothing is
added atomically. tokamax's public function would hold the mask of the segments whole, and would
take its block sizes from a cache of timings. So this file calls the operation behind it.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxresume import extras

_PACKAGE = "tokamax._src.ops.attention"


def require_installed() -> None:
    extras.require("tokamax", "tokamax", "task.attention=tokamax")


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None, platform: str
) -> jax.Array:
    """`causal_attention` on one device."""
    require_installed()
    from tokamax._src.ops.attention import base, pallas_mosaic_gpu, pallas_mosaic_gpu_vjp

    backward = _untuned(pallas_mosaic_gpu_vjp.PallasMosaicGpuFlashAttentionVjp())
    forward = _untuned(pallas_mosaic_gpu.PallasMosaicGpuFlashAttention(vjp=backward))
    starts = None if segments is None else segment_starts(segments)[:, None]
    output: jax.Array = forward(query, key, value, mask=base.Mask(is_causal=True, k_start=starts))
    return output


def segment_starts(segments: jax.Array) -> jax.Array:
    """For each position, the position at which its segment begins."""
    begins = segments != jnp.roll(segments, 1, axis=1)
    return jax.lax.cummax(jnp.where(begins, jnp.arange(segments.shape[1]), 0), axis=1)


def _untuned(operation: Any) -> Any:
    """The operation with the block sizes that follow from the shapes and the kind of card."""

    def run(*arguments: object, **options: object) -> object:
        config = operation.bind(*arguments, **options).heuristics_config
        return operation.replace(config=config)(*arguments, **options)

    return run
