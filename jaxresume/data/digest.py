"""A 64-bit digest of a batch, as a sum over its rows.

Because it is a sum, hosts that each hold some rows add up to the digest of the global batch.
"""

import functools
import hashlib
from collections.abc import Iterable

import jax
import numpy as np
from numpy.typing import NDArray

from jaxresume.data import pytrees
from jaxresume.data.hashing import Words, keys, mix
from jaxresume.data.pytrees import Tree

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def row_digests(batch: Tree, rows: NDArray[np.int64]) -> Words:
    """One term for each row of a pytree of NumPy arrays.

    `rows` gives the rows' positions in the global batch. A leaf that does not have these rows, such
    as a scalar, is hashed whole and added to every term.
    """
    total = _place_terms(rows.tobytes())
    for name, column in _columns(batch):
        if column.shape[:1] != rows.shape:
            total = total + _whole_term(name, column)
        elif column.dtype == bool and column.ndim == 1:
            # These terms are cached, since nearly every batch has the same mask.
            total = total + _mask_terms(name, column.tobytes())
        else:
            total = total + _terms(name, column)
    return mix(total)


def _columns(batch: Tree) -> Iterable[tuple[str, np.ndarray]]:
    """Each leaf with a name: its key in a flat dict, or else the structure and its index."""
    if pytrees.is_flat(batch):
        return dict(batch).items()
    leaves, structure = jax.tree.flatten(batch)
    described = pytrees.describe(structure)
    return [(f"{described}#{number}", leaf) for number, leaf in enumerate(leaves)]


def _whole_term(name: str, leaf: np.ndarray) -> Words:
    content = hashlib.sha256(leaf.tobytes()).hexdigest()
    return keys(1, "batch", name, leaf.dtype.name, list(leaf.shape), content)


def _terms(name: str, column: np.ndarray) -> Words:
    words = _words(column)
    weights = _weights(name, column.dtype, column.shape[1:], words.shape[1])
    terms: Words = np.einsum("rw,w->r", words, weights[1:], dtype=np.uint64) + weights[0]
    return terms


@functools.lru_cache(maxsize=8)
def _mask_terms(name: str, mask: bytes) -> Words:
    return _terms(name, np.frombuffer(mask, bool))


@functools.lru_cache(maxsize=8)
def _place_terms(rows: bytes) -> Words:
    return (np.frombuffer(rows, np.uint64) + np.uint64(1)) * _GOLDEN


def as_text(total: int) -> str:
    return f"{total % 2**64:016x}"


def _words(column: np.ndarray) -> NDArray[np.uint32]:
    """Each row's bytes as 32-bit words. With 64-bit weights, no changed word can cancel out."""
    raw = np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)
    if short := -raw.shape[1] % 4:
        raw = np.concatenate([raw, np.zeros((len(raw), short), np.uint8)], axis=1)
    return raw.view("<u4")


@functools.lru_cache(maxsize=256)
def _weights(name: str, dtype: np.dtype, shape: tuple[int, ...], count: int) -> Words:
    return keys(count + 1, "batch", name, dtype.name, list(shape)) | np.uint64(1)
