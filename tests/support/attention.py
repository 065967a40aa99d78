"""Inputs for attention, and what it must give for them, in NumPy's float64."""

import functools
import hashlib
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxresume.tasks.layers.attention import causal_attention

_TOLERANCE = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3}


def inputs(time, heads, key_heads, size, dtype="float32", packed=True):
    """Query, key, value, segments, and the output's gradient. The second row is all padding."""
    rng = np.random.default_rng(0)
    query, key, value, d_output = (
        rng.normal(size=(2, time, count, size)).astype(jnp.dtype(dtype))
        for count in (heads, key_heads, key_heads, heads)
    )
    ends = np.array([0.1, 0.11, 0.7, 0.95]) * time
    documents = (1 + np.searchsorted(ends, np.arange(time))) % 5
    segments = np.stack([documents, 0 * documents]).astype(np.int32)
    return query, key, value, segments if packed else None, d_output


def with_gradients(kernel):
    @jax.jit
    def run(query, key, value, segments, d_output):
        attend = functools.partial(causal_attention, segments=segments, kernel=kernel)
        output, backward = jax.vjp(attend, query, key, value)
        return output, *backward(d_output)

    return run


def reference(query, key, value, segments, d_output):
    time, heads, size = query.shape[1:]
    q, k, v, d_o = (
        x.astype(np.float64).repeat(heads // x.shape[2], 2).swapaxes(1, 2)
        for x in (query, key, value, d_output)
    )
    visible = np.tri(time, dtype=bool)
    if segments is not None:
        visible = visible & (segments[:, None, :, None] == segments[:, None, None, :])
    weights = np.exp(q @ k.mT / size**0.5) * visible
    weights /= weights.sum(-1, keepdims=True)
    d_weights = d_o @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) / size**0.5
    results = (weights @ v, d_scores @ k, d_scores.mT @ q, weights.mT @ d_o)
    return [
        x.swapaxes(1, 2).reshape(*like.shape[:3], -1, size).sum(3)
        for x, like in zip(results, (query, query, key, value), strict=True)
    ]


def assert_like_the_reference(kernel, arrays):
    found, dtype = with_gradients(kernel)(*arrays), arrays[0].dtype
    for ours, expected in zip(found, reference(*arrays), strict=True):
        assert ours.dtype == dtype
        limit = _TOLERANCE[dtype.name] * max(1, abs(expected).max())
        np.testing.assert_allclose(np.asarray(ours, np.float64), expected, rtol=0, atol=limit)
    return found


if __name__ == "__main__":
    # For a process on a GPU: check a kernel, and print the digests of its results.
    for case in ((2048, 8, 2, 64, "bfloat16"), (1001, 4, 4, 128, "bfloat16", False)):
        for result in assert_like_the_reference(sys.argv[1], inputs(*case)):
            print(hashlib.sha256(np.asarray(result).tobytes()).hexdigest())
