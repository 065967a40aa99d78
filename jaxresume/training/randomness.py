"""Keys are derived from where they are used, never carried, so a resume has none to restore."""

import jax

_INIT, _TRAIN, _EVAL = range(3)


def for_init(seed: int) -> jax.Array:
    return _derive(seed, _INIT)


def for_pass(seed: int, step: jax.Array, microbatch: jax.Array) -> jax.Array:
    return _derive(seed, _TRAIN, step, microbatch)


def for_evaluation(seed: int, batch: jax.Array, microbatch: jax.Array) -> jax.Array:
    return _derive(seed, _EVAL, batch, microbatch)


def _derive(seed: int, *path: int | jax.Array) -> jax.Array:
    # Always threefry: JAX's other generators give other bits on another number of devices.
    key = jax.random.key(0, impl="threefry2x32")
    for number in (seed, *path):
        key = jax.random.fold_in(key, jax.numpy.uint32(number))
    return key
