"""Rotary positions, in Hugging Face's layout: feature i of a head turns with feature i + half."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from jaxresume.config import arguments
from jaxresume.config.value_types import Count, Rate
from jaxresume.errors import Refused

Positive = Annotated[Rate, Field(gt=0)]


@dataclass(frozen=True)
class Scaling:
    """Llama 3's way to a longer context: slow frequencies get slower, and fast ones stay."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise Refused(
                f"task.rope_scaling.high_freq_factor {self.high_freq_factor} must be larger than "
                f"low_freq_factor {self.low_freq_factor}."
            )

    def apply(self, frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        span = self.high_freq_factor - self.low_freq_factor
        kept = np.clip((turns - self.low_freq_factor) / span, 0, 1)
        return ((1 - kept) * frequencies / self.factor + kept * frequencies).astype(np.float32)


def read_scaling(given: object) -> Scaling | None:
    """The checked value of `task.rope_scaling`."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise Refused(
            "task.rope_scaling must be a mapping with the keys factor, low_freq_factor, "
            f"high_freq_factor and original_max_position_embeddings, not {given!r}."
        )
    return Scaling(**arguments.bind(Scaling, given, "task.rope_scaling"))  # type: ignore[arg-type]


def frequencies(head_size: int, theta: float, scaling: Scaling | None) -> NDArray[np.float32]:
    """The angle by which each pair of features turns from one position to the next."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    # Rounded as `transformers` rounds them. A late position multiplies any difference.
    plain = np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))
    return scaling.apply(plain) if scaling else plain


class Rotation(NamedTuple):
    """`cos` and `sin` are both [batch or 1, time, 1, head size / 2], in float32."""

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, frequencies: NDArray[np.float32]) -> "Rotation":
        angles = positions.astype(jnp.float32)[..., None, None] * frequencies
        return cls(jnp.cos(angles), jnp.sin(angles))

    def apply(self, x: jax.Array) -> jax.Array:
        """Turn `x` [batch, time, heads, head size] in float32, and round the result once."""
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)
