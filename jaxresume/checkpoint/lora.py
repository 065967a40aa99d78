"""LoRA's adapters as they lie among a model's weights: their names, and what they add up to.

The adapter of `q_proj/kernel` is `q_proj/lora_a`, of [..., inputs, rank], and `q_proj/lora_b`, of
[..., rank, outputs]. That of a weight with another name, such as `table`, is `table_lora_a` and
`table_lora_b`. The model computes with `weight + alpha / rank * a @ b`.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def adapter_names(weight: str) -> tuple[str, str]:
    """The names of the two matrices of this weight's adapter."""
    is_kernel = weight.rpartition("/")[2] == "kernel"
    stem = weight.removesuffix("kernel") if is_kernel else f"{weight}_"
    return f"{stem}lora_a", f"{stem}lora_b"


def adapters_among(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each of these weights that has an adapter among them, the names of its two matrices."""
    pairs = {name: adapter_names(name) for name in names}
    return {name: (a, b) for name, (a, b) in pairs.items() if a in pairs and b in pairs}


def merged_weight(weight: ArrayLike, a: ArrayLike, b: ArrayLike, scale: float) -> jax.Array:
    """A weight with its adapter added, in the weight's shape and type. `scale` is alpha / rank."""
    weight = jnp.asarray(weight)
    # At the default precision, a GPU or a TPU would round the inputs of this small product.
    change = scale * jnp.matmul(a, b, precision="highest")
    return (weight + change.reshape(weight.shape)).astype(weight.dtype)
