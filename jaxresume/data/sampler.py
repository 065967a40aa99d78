"""The order of an epoch, as a pure function of (size, seed, epoch).

This order is a stored format: a checkpoint holds only a position in it. Grain's own shuffle is
not used because it is no permutation at some sizes, and reuses orders between seeds and epochs.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxresume.data.hashing import Words, keys, mix
from jaxresume.errors import Refused, whole_number

_MAX_SIZE = 2**62
_ROUNDS = 8
# A Feistel network over few bits is visibly biased, so small datasets are sorted by random keys.
_SORTED_UP_TO = 4096


@dataclass(frozen=True)
class IndexSampler:
    """A permutation of `range(size)` for each epoch, read at any offset in constant memory.

    Args:
        size: The number of records, from 1 to 2**62.
        seed: Decides the order of every epoch. A whole number, 0 or more.
        shuffle: False gives the records in order.

    Raises:
        Refused: `size` or `seed` is not a whole number in its range.

    Example:
        >>> sampler = jr.IndexSampler(size=5, seed=0)
        >>> sorted(sampler.indices(epoch=0, offsets=range(5)).tolist())
        [0, 1, 2, 3, 4]
    """

    size: int
    seed: int = 0
    shuffle: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", whole_number("size", self.size))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, minimum=0))
        if self.size > _MAX_SIZE:
            raise Refused(f"size is {self.size}; the most that can be sampled is 2**62.")

    def indices(self, epoch: int, offsets: ArrayLike) -> NDArray[np.int64]:
        """The record numbers at `offsets` of `epoch`, in the same shape. Both count from 0.

        Raises:
            Refused: `epoch` is negative, or an offset is not an integer in `range(size)`.
        """
        epoch = whole_number("epoch", epoch, minimum=0)
        wanted = np.asarray(offsets)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise Refused(f"offsets must be integers, not {wanted.dtype}.")
        if wanted.size and (int(wanted.min()) < 0 or int(wanted.max()) >= self.size):
            raise Refused(
                f"offsets must lie in 0..{self.size - 1}; these span "
                f"{wanted.min()}..{wanted.max()}."
            )
        flat = wanted.astype(np.int64).ravel()
        if self.shuffle:
            flat = self._permute(epoch, flat)
        return flat.reshape(wanted.shape)

    def _permute(self, epoch: int, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        identity = ("order", self.size, self.seed, epoch)
        if self.size <= _SORTED_UP_TO:
            return np.argsort(keys(self.size, *identity), kind="stable")[offsets]
        round_keys, bits = keys(_ROUNDS, *identity), (self.size - 1).bit_length()
        records = _feistel(offsets.view(np.uint64), round_keys, bits)
        # The network permutes a power of two. Applying it again to whatever lands past the end
        # leaves a permutation of the records alone.
        outside = np.flatnonzero(records >= self.size)
        while outside.size:
            records[outside] = _feistel(records[outside], round_keys, bits)
            outside = outside[records[outside] >= self.size]
        return records.view(np.int64)


def _feistel(values: Words, round_keys: Words, bits: int) -> Words:
    left_bits, right_bits = bits - bits // 2, bits // 2
    left, right = values >> np.uint64(right_bits), values & np.uint64((1 << right_bits) - 1)
    for key in round_keys:
        left, right = right, left ^ (mix(right + key) >> np.uint64(64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    permuted: Words = (left << np.uint64(right_bits)) | right
    return permuted
