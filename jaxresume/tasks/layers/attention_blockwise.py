"""Causal attention in plain XLA, one block of scores at a time.

This is FlashAttention's method (Dao et al., 2022): the softmax is built up as the blocks come, and
the backward pass computes each block again. One loop goes through the blocks on and below the
diagonal in a fixed order, so nothing is scattered or added atomically.

Inside, an array is [blocks, batch, key heads, rows, ...]. The rows of a query block are those of
all the heads that share a key head, so keys are never repeated.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

# The largest block size, and the multiple that a block is rounded up to. A CPU wants the scores in
# its cache, and an accelerator wants few, large products. A change here changes the bits of runs.
_BLOCK_ON_CPU, _BLOCK_ELSEWHERE = (128, 8), (512, 64)

_Arrays = tuple[jax.Array, jax.Array, jax.Array]
_Pair = tuple[jax.Array, jax.Array]  # the numbers of a query block and of a key block
_Saved = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None, jax.Array, jax.Array]


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None, platform: str
) -> jax.Array:
    """`causal_attention` on one device."""
    batch, time, heads, size = query.shape
    key_heads = key.shape[2]
    largest, multiple = _BLOCK_ON_CPU if platform == "cpu" else _BLOCK_ELSEWHERE
    blocks = math.ceil(time / largest)
    block = math.ceil(time / blocks / multiple) * multiple

    def cut(x: jax.Array) -> jax.Array:
        # The padding comes last, so no real position attends to it.
        x = jnp.pad(x, [(0, 0), (0, blocks * block - time), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, blocks, block, *x.shape[2:]).swapaxes(0, 1)

    def by_key_head(x: jax.Array) -> jax.Array:
        return cut(x).swapaxes(2, 3).reshape(blocks, batch, key_heads, -1, size)

    query, key, value = map(by_key_head, (query, key, value))
    # A CPU is faster if it keeps a single block for the backward pass than if it computes it again.
    kernel = _attend_in_one_block if blocks == 1 and platform == "cpu" else _attend
    output = kernel(query, key, value, None if segments is None else cut(segments))
    output = output.reshape(blocks, batch, heads, block, size).transpose(1, 0, 3, 2, 4)
    return output.reshape(batch, blocks * block, heads, size)[:, :time]


def _attend_in_one_block(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None
) -> jax.Array:
    first = jnp.int32(0)
    weights = jax.nn.softmax(_scores(query, key, segments, (first, first)))
    return _product("qk,kd->qd", weights, value, first)[None].astype(query.dtype)


@jax.custom_vjp
def _attend(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None
) -> jax.Array:
    return _forward(query, key, value, segments)[0]


def _forward(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None
) -> tuple[jax.Array, _Saved]:
    def add_block(sums: _Arrays, pair: _Pair) -> tuple[_Arrays, None]:
        row, column = pair
        peak, total, weighted = (_block(x, row) for x in sums)
        scores = _scores(query, key, segments, pair)
        new_peak = jnp.maximum(peak, scores.max(-1))
        weights, shrink = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
        total = shrink * total + weights.sum(-1)
        weighted = shrink[..., None] * weighted + _product("qk,kd->qd", weights, value, column)
        peaks, totals, outputs = sums
        return (
            _put(peaks, row, new_peak),
            _put(totals, row, total),
            _put(outputs, row, weighted),
        ), None

    zeros = _zeros_like(query)
    start = (zeros[..., 0] - jnp.inf, zeros[..., 0], zeros)
    (peak, total, weighted), _ = jax.lax.scan(add_block, start, _pairs(len(query)))
    output = (weighted / total[..., None]).astype(query.dtype)
    return output, (query, key, value, segments, output, peak + jnp.log(total))


def _backward(saved: _Saved, d_output: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    query, key, value, segments, output, log_total = saved
    # The softmax's gradient needs each row's mean of d_weights, which is equal to this.
    mean = jnp.sum(d_output.astype(log_total.dtype) * output.astype(log_total.dtype), -1)

    def add_block(gradients: _Arrays, pair: _Pair) -> tuple[_Arrays, None]:
        row, column = pair
        d_query, d_key, d_value = gradients
        weights = jnp.exp(_scores(query, key, segments, pair) - _block(log_total, row)[..., None])
        d_weights = _product("qd,kd->qk", _block(d_output, row), value, column)
        d_scores = weights * (d_weights - _block(mean, row)[..., None]) * _scale(query)
        return (
            _add(d_query, row, _product("qk,kd->qd", d_scores, key, column)),
            _add(d_key, column, _product("qk,qd->kd", d_scores, query, row)),
            _add(d_value, column, _product("qk,qd->kd", weights, d_output, row)),
        ), None

    start = (_zeros_like(query), _zeros_like(key), _zeros_like(value))
    gradients, _ = jax.lax.scan(add_block, start, _pairs(len(query)))
    d_query, d_key, d_value = (x.astype(query.dtype) for x in gradients)
    return d_query, d_key, d_value, None


_attend.defvjp(_forward, _backward)


def _pairs(blocks: int) -> _Pair:
    """Each row begins at the diagonal, where a position sees itself, so no peak stays infinite."""
    rows, distances = np.tril_indices(blocks)
    return jnp.asarray(rows, jnp.int32), jnp.asarray(rows - distances, jnp.int32)


def _scores(query: jax.Array, key: jax.Array, segments: jax.Array | None, pair: _Pair) -> jax.Array:
    """One block of scores, with minus infinity where a query must not see a key."""
    row, column = pair
    scores = _product("qd,kd->qk", _block(query, row), key, column) * _scale(query)
    block = key.shape[3]
    group, inside = query.shape[3] // block, jnp.arange(block)
    visible = row * block + jnp.tile(inside, group)[:, None] >= column * block + inside
    if segments is not None:
        of_queries = jnp.tile(_block(segments, row), (1, group))
        visible &= of_queries[:, None, :, None] == _block(segments, column)[:, None, None]
    return jnp.where(visible, scores, -jnp.inf)


def _product(formula: str, left: jax.Array, blocks: jax.Array, number: jax.Array) -> jax.Array:
    """`left` times one of the blocks, for each example and key head, summed in 32 bits or more."""
    batched = "bh" + formula.replace(",", ",bh").replace("->", "->bh")
    right = _block(blocks, number)
    return jnp.einsum(batched, left.astype(right.dtype), right, preferred_element_type=_wide(right))


def _scale(query: jax.Array) -> float:
    return 1 / math.sqrt(query.shape[-1])


def _wide(x: jax.Array) -> np.dtype[np.generic]:
    return jnp.promote_types(x.dtype, jnp.float32)


def _zeros_like(x: jax.Array) -> jax.Array:
    return jnp.zeros_like(x, _wide(x))


def _block(blocks: jax.Array, number: jax.Array) -> jax.Array:
    block: jax.Array = jax.lax.dynamic_index_in_dim(blocks, number, keepdims=False)
    return block


def _put(blocks: jax.Array, number: jax.Array, block: jax.Array) -> jax.Array:
    # `blocks.at[number].set` would be a scatter.
    updated: jax.Array = jax.lax.dynamic_update_index_in_dim(blocks, block, number, 0)
    return updated


def _add(blocks: jax.Array, number: jax.Array, term: jax.Array) -> jax.Array:
    return _put(blocks, number, _block(blocks, number) + term)
