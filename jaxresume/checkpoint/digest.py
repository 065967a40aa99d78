"""A digest of an array's bits that is taken where the array lives, under any sharding.

Each word is hashed together with its index and the hashes are added, so shards can be summed in
any order. The hash is a bijection of the word, so a single changed word always changes the sum.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxresume.checkpoint.leaves import Piece, in_host_memory, is_key

# Below this many elements, NumPy is done before XLA has compiled.
_SMALL = 2**18
_CHUNK = 2**16
_Words = TypeVar("_Words", np.ndarray, jax.Array)

# The two sums of some words' hashes, and whether any of their numbers is not finite.
Sums = list[int]


@dataclass(frozen=True)
class Digest:
    text: str
    finite: bool
    replicas_agree: bool


def begin(leaf: object) -> Callable[[], Digest]:
    """Start hashing on the devices, and return a function that waits for the digest.

    Any thread may call that function. Until it has been called, `leaf` must not be donated or
    changed.
    """
    with jax.set_mesh(None):  # The caller's mesh would refuse a computation on one shard.
        return _begin(leaf)


def _begin(leaf: Any) -> Callable[[], Digest]:
    header = f"{getattr(leaf, 'dtype', None) or np.asarray(leaf).dtype}{list(np.shape(leaf))}"
    array = jax.random.key_data(leaf) if is_key(leaf) else leaf
    if not isinstance(array, jax.Array):
        return lambda: _finish(header, [_on_host(np.asarray(array))])
    if array.size == 0:
        return lambda: _finish(header, [_on_host(np.zeros(0))])
    if array.size < _SMALL and array.is_fully_replicated:
        return lambda: _finish(header, [_on_host(copy) for copy in _copies(array)])
    if array.is_fully_replicated:
        each = [_sums(shard.data, whole=True) for shard in array.addressable_shards]
        return lambda: _finish(header, [*map(np.asarray, each)])
    sums = _sums(array)
    return lambda: _finish(header, _copies(sums))


def needs_collectives(leaf: object) -> bool:
    """Whether its digest needs other hosts. If it does not, any thread may begin the digest."""
    return isinstance(leaf, jax.Array) and (is_key(leaf) or not leaf.is_fully_replicated)


def has_fast_host() -> bool:
    """Whether XLA can hash on the host. `JAX_PLATFORMS=tpu` leaves it no CPU device."""
    return _cpu() is not None


def of_pieces(shape: tuple[int, ...], pieces: Iterable[Piece]) -> Sums:
    """The sums over some pieces of an array of this shape, which are in the host's memory."""
    return _added([_of_piece(shape, corner, values).tolist() for corner, values in pieces])


def of_whole(header: str, values: np.ndarray) -> Digest:
    """The digest of a NumPy array. Faster than `Running`, but it initialises JAX's devices."""
    return joined(header, [of_pieces(values.shape, [((0,) * values.ndim, values)])])


def joined(header: str, parts: Sequence[Sums]) -> Digest:
    """The digest of an array, from the sums over pieces that hold each of its numbers once."""
    return _finish(header, [np.array(_added(parts))])


def _added(parts: Sequence[Sums]) -> Sums:
    first, second, flags = (sum(part[n] for part in parts) for n in range(3))
    return [first % 2**32, second % 2**32, int(flags > 0)]


def _of_piece(shape: tuple[int, ...], corner: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    first = sum(at * stride for at, stride in zip(corner, strides, strict=True))
    # JAX would cut 64-bit numbers short, on a thread that has not enabled them.
    if values.size >= _SMALL and values.itemsize <= 4 and (cpu := _cpu()):
        with jax.set_mesh(None):
            array = jax.device_put(values, cpu)
            if values.shape == shape:
                return np.asarray(_on_devices(array, True))
            start = jax.device_put(np.uint32(first % 2**32), cpu)
            return np.asarray(_on_devices(array, True, start, shape))
    # From the last axis that is cut on, the piece is made of runs of the whole array's numbers.
    cut = max((axis for axis, size in enumerate(shape) if values.shape[axis] != size), default=0)
    starts = np.array([first])
    for size, stride in zip(values.shape[:cut], strides, strict=False):
        starts = np.add.outer(starts, np.arange(size) * stride).reshape(-1)
    return _on_host(values, starts * max(1, values.itemsize // 4))


def _cpu() -> jax.Device | None:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


class Running:
    """The same digest, of an array that comes to the host in pieces, in row-major order."""

    def __init__(self, header: str) -> None:
        """`header` is the dtype and shape, such as `float32[2, 3]`."""
        self._header, self._sums, self._seen = header, np.zeros(3, np.uint32), 0

    def add(self, piece: np.ndarray) -> None:
        self._sums[:2] += _on_host(piece, np.array([self._seen]))[:2]
        self._seen += piece.nbytes // max(1, _bits(piece.dtype) // 8)

    def text(self) -> str:
        return _finish(self._header, [self._sums]).text


def _sums(array: jax.Array, whole: bool = False) -> jax.Array:
    sums: jax.Array = _on_devices(array, whole)
    # Offloaded leaves need not all fit on the devices, so only one at a time goes there.
    return sums.block_until_ready() if in_host_memory(array) else sums


def _copies(array: jax.Array) -> list[np.ndarray]:
    return [np.asarray(shard.data) for shard in array.addressable_shards]


def _finish(header: str, copies: list[np.ndarray]) -> Digest:
    distinct = sorted({tuple(sums.tolist()) for sums in copies})
    text = header + "".join(f":{first:08x}{second:08x}" for first, second, _ in distinct)
    finite = not any(flag for _, _, flag in distinct)
    return Digest(hashlib.sha256(text.encode()).hexdigest()[:16], finite, len(distinct) == 1)


def _hashes(words: _Words, index: _Words) -> tuple[_Words, _Words]:
    first = _mix(words ^ (index * np.uint32(0x9E3779B1)))
    return first, _mix(first + index + np.uint32(1))


def _mix(words: _Words) -> _Words:
    """MurmurHash3's 32-bit finaliser."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    mixed: _Words = words ^ (words >> 16)
    return mixed


def _bits(dtype: np.dtype) -> int:
    return min(32, jax.dtypes.itemsize_bits(dtype))


def _on_host(array: np.ndarray, starts: np.ndarray | None = None) -> np.ndarray:
    """`array` is made of runs of equal length. `starts` has the index of each one's first word."""
    starts = np.zeros(1, np.uint32) if starts is None else (starts % 2**32).astype(np.uint32)
    flat, bits = np.ascontiguousarray(array).reshape(-1), _bits(array.dtype)
    inexact = jnp.issubdtype(array.dtype, jnp.inexact)
    sums, seen = np.zeros(3, np.uint32), 0
    for at in range(0, flat.size, _CHUNK):
        piece = flat[at : at + _CHUNK]
        words = piece.view(f"<u{max(1, bits // 8)}").astype(np.uint32) & np.uint32(2**bits - 1)
        if starts.size == 1:
            index = np.arange(words.size, dtype=np.uint32) + np.uint32(seen % 2**32) + starts
        else:
            length = flat.size * (words.size // piece.size) // starts.size
            run, within = np.divmod(np.arange(seen, seen + words.size), length)
            index = starts[run] + within.astype(np.uint32)
        sums[:2] += np.array([part.sum(dtype=np.uint32) for part in _hashes(words, index)])
        with np.errstate(invalid="ignore"):
            sums[2] |= inexact and not np.isfinite(piece).all()
        seen += words.size
    return sums


@jax.jit(static_argnames=("whole", "part_of"))
def _on_devices(
    array: jax.Array,
    whole: bool = False,
    start: jax.Array | None = None,
    part_of: tuple[int, ...] | None = None,
) -> jax.Array:
    """`whole` says that the array lies on one device.

    If it is a piece of a larger array, `part_of` is that shape, and `start` its first word's index.
    """
    if jax.typeof(array).memory_space != jax.memory.Space.Device:
        array = jax.device_put(array, jax.memory.Space.Device)
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    not_finite = (~jnp.isfinite(array)).astype(jnp.uint32)
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{_bits(array.dtype)}"))
    # Built from one iota for each axis: flattening a sharded array would gather it.
    index = jnp.uint32(0) if start is None else start
    for axis in range(array.ndim):
        stride = np.uint32(math.prod((part_of or array.shape)[axis + 1 :]) % 2**32)
        shape = [size if other == axis else 1 for other, size in enumerate(array.shape)]
        index += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    terms = (*_hashes(array.astype(jnp.uint32), index), not_finite)
    if not whole:
        return jnp.stack([*(term.sum(dtype=jnp.uint32) for term in terms[:2]), terms[2].max()])

    def add(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return a[0] + b[0], a[1] + b[1], a[2] | b[2]

    # One pass over the array instead of three. Between shards, XLA would gather for this form.
    if not_finite.shape != array.shape:  # 64-bit numbers have become two words each
        terms = (*terms[:2], jnp.broadcast_to(not_finite[..., None], array.shape))
    return jnp.stack(jax.lax.reduce(terms, (np.uint32(0),) * 3, add, range(array.ndim)))
