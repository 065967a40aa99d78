"""The product inside `nnx.Linear`, with a weight gradient that is fast on a CPU too.

JAX writes that gradient as a product that is then transposed. XLA folds the two into one product,
which the fast CPU kernels of JAX 0.10 do not take. This product needs no transposing.
"""

import functools

import jax
import jax.numpy as jnp
from jax.lax import DotDimensionNumbers, PrecisionLike


def dot_general(
    x: jax.Array,
    kernel: jax.Array,
    dimensions: DotDimensionNumbers,
    precision: PrecisionLike = None,
    out_sharding: None = None,
) -> jax.Array:
    """For `nnx.Linear(dot_general=...)`."""
    assert dimensions == (((x.ndim - 1,), (0,)), ((), ()))
    assert out_sharding is None
    return _product(precision, x, kernel)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(precision: PrecisionLike, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.dot(x, kernel, precision=precision)


def _forward(
    precision: PrecisionLike, x: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return jnp.dot(x, kernel, precision=precision), (x, kernel)


def _backward(
    precision: PrecisionLike, saved: tuple[jax.Array, jax.Array], gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    return (
        jnp.einsum("...o,io->...i", gradient, kernel, precision=precision),
        jnp.einsum("...i,...o->io", x, gradient, precision=precision),
    )


_product.defvjp(_forward, _backward)
