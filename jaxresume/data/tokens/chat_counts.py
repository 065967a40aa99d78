"""What a user wants to know of a chat store. Its manifest keeps these figures."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ChatCounts:
    """Counted tokens, and percentiles of the conversations' lengths, with no interpolation."""

    counted_tokens: int  # those that count in the loss
    shortest: int
    median: int
    p90: int
    p99: int
    longest: int


def count(ends: NDArray[np.int64], counted_tokens: int) -> ChatCounts:
    lengths = np.quantile(np.diff(ends, prepend=0), [0, 0.5, 0.9, 0.99, 1], method="inverted_cdf")
    return ChatCounts(counted_tokens, *map(int, lengths))
