"""The product inside `nnx.Linear`, with a weight gradient that is fast on a CPU too.

JAX writes that gradient as a product that is then transposed. XLA folds the two into one product,
which the fast CPU kernels of JAX 0.10 do not take. This product needs no transposing.
"""

import functools

import jax
import jax.numpy as jnp
from jax.lax import DotDimensionNumbers, PrecisionLike

from jaxresume.training import axes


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
        _weight_gradient(x, gradient, precision),
    )


def _weight_gradient(x: jax.Array, gradient: jax.Array, precision: PrecisionLike) -> jax.Array:
    """The kernel's gradient, `x.T @ gradient`."""
    # A CPU transposes the first operand, which is slow if it is wide. So the narrower goes first.
    if axes.platform() != "cpu" or x.shape[-1] <= gradient.shape[-1]:
        return jnp.einsum("...i,...o->io", x, gradient, precision=precision)
    transposed = jnp.einsum("...o,...i->oi", gradient, x, precision=precision)
    # Without the barrier, XLA would turn this back into the product above.
    held: jax.Array = jax.lax.optimization_barrier(transposed)
    return held.T


_product.defvjp(_forward, _backward)
