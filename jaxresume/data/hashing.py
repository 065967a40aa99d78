"""The two hash functions that order, transforms and batch digests are built from.

Both are part of the stored format: see docs/reference/formats.md.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]


def keys(count: int, *parts: object) -> Words:
    """`count` 64-bit keys that depend on all of `parts`, unrelated to those of any other parts."""
    text = ":".join(map(str, ("jaxresume", *parts)))
    return np.frombuffer(hashlib.shake_256(text.encode()).digest(8 * count), dtype="<u8")


def mix(words: Words) -> Words:
    """SplitMix64's finaliser: a bijection in which every bit depends on every other."""
    words = words ^ (words >> np.uint64(30))
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words
