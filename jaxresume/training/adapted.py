"""An `nnx.Linear` that adds its adapter to the activations.

Adding the adapter to the kernel instead would cost a second kernel, and a gradient of that size.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx import reprlib
from jax.typing import DTypeLike

from jaxresume.training import lora


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factors:
    """A frozen kernel and its adapter, if it has one. A loop over layers slices both."""

    base: jax.Array
    adapter: tuple[jax.Array, jax.Array] | None
    scale: float = field(metadata={"static": True})
    dtype: DTypeLike = field(metadata={"static": True})  # to compute in

    def cast_base(self) -> jax.Array:
        if self.base.dtype == self.dtype:
            return self.base
        # XLA would move a bare cast out of the loop over layers, and hold a copy of them all.
        one: jax.Array = jax.lax.optimization_barrier(jnp.float32(1))
        return (self.base * one).astype(self.dtype)

    def merged(self) -> jax.Array:
        if self.adapter is None:
            return self.cast_base()
        return lora.merged_weight(self.base, *self.adapter, self.scale).astype(self.dtype)


class AdaptedKernel(nnx.Param[Any]):
    """Holds `Factors`. A model that reads the kernel itself gets it with the adapter added."""

    def get_value(self, **options: Any) -> Any:
        return self._as_plain().get_value(**options)

    def set_value(self, value: Any, **options: Any) -> None:
        plain = self._as_plain()
        plain.set_value(value, **options)
        self.set_raw_value(plain.get_raw_value())

    def __getattr__(self, name: str) -> Any:
        # Python and Flax probe for special names, which must not cost a product.
        is_of_the_array = not name.startswith("_") and hasattr(jax.Array, name)
        return getattr(self._as_plain(), name) if is_of_the_array else super().__getattr__(name)

    def __nnx_repr__(self) -> Iterator[reprlib.Object | reprlib.Attr]:
        # Flax prints a copy that has descriptions in place of arrays, which cannot be added up.
        plain = nnx.Param.from_metadata(self.get_raw_value(), self.get_metadata())
        yield from plain.__nnx_repr__()

    def _as_plain(self) -> nnx.Variable[Any]:
        held = self.get_raw_value()
        value = held.merged() if isinstance(held, Factors) else held
        return nnx.Param.from_metadata(value, self.get_metadata())


class AdaptedLinear(nnx.Linear):
    def __call__(self, inputs: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
        held = self.kernel.get_raw_value()
        if not isinstance(held, Factors) or held.adapter is None:
            return super().__call__(inputs, *arguments, **options)
        a, b = (x.astype(held.dtype) for x in held.adapter)
        without_adapter: Any = SimpleNamespace(**vars(self) | {"kernel": held.cast_base()})
        outputs = nnx.Linear.__call__(without_adapter, inputs, *arguments, **options)
        inputs, a, b = self.promote_dtype((inputs, a, b), dtype=self.dtype)
        narrow = jnp.matmul(inputs, a, precision=self.precision) * held.scale
        return outputs + jnp.matmul(narrow, b, precision=self.precision).astype(outputs.dtype)


def adapt(layer: object) -> bool:
    """Make a layer ready for an `AdaptedKernel`, if it computes as `nnx.Linear` does.

    Returns whether the layer was changed. The layer stays an instance of its class.
    """
    if not isinstance(layer, nnx.Linear) or type(layer.kernel) is not nnx.Param:
        return False
    if type(layer).__call__ is not nnx.Linear.__call__:
        return False
    object.__setattr__(layer, "__class__", _adapted_class(type(layer)))
    return True


@functools.cache
def _adapted_class(linear: type[nnx.Linear]) -> type[nnx.Linear]:
    if linear is nnx.Linear:
        return AdaptedLinear
    return type(linear.__name__, (linear, AdaptedLinear), {})
