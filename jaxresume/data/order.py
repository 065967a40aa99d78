"""Which records make a batch."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.cursor import Batching, Cursor, Span
from jaxresume.data.sampler import IndexSampler

# The sampler costs about the same for one offset as for thousands, so it is asked for blocks.
_BLOCK = 16384

Numbers = NDArray[np.int64]


class Order:
    """The records of each batch, from blocks of the sampler's permutation."""

    def __init__(self, sampler: IndexSampler, batching: Batching) -> None:
        self._sampler, self._batching = sampler, batching
        self._held = (-1, -1)
        self._block: Numbers = np.empty(0, np.int64)

    def of(self, span: Span) -> tuple[Numbers, Numbers]:
        """The epoch and the record number of each row of the global batch."""
        pieces = list(self._pieces(span.start))
        if len(pieces) == 1:
            return np.full(len(pieces[0][1]), pieces[0][0]), pieces[0][1]
        epochs = np.repeat([epoch for epoch, _ in pieces], [len(piece) for _, piece in pieces])
        return epochs, np.concatenate([piece for _, piece in pieces])

    def _pieces(self, start: Cursor) -> Iterator[tuple[int, Numbers]]:
        epoch, offset, wanted = start.epoch, start.offset, self._batching.batch_size_at(start)
        while wanted:
            first = offset - offset % _BLOCK
            if self._held != (epoch, first):
                offsets = np.arange(first, min(first + _BLOCK, self._sampler.size))
                self._held, self._block = (epoch, first), self._sampler.indices(epoch, offsets)
            piece = self._block[offset - first :][:wanted]
            yield epoch, piece
            offset, wanted = offset + len(piece), wanted - len(piece)
            if offset == self._sampler.size:
                # Padding is the same epoch's first records: varied, so batch statistics stay sane.
                epoch, offset = epoch + (self._batching.tail == "carry"), 0


def digest_of_records(records: Numbers) -> str:
    """A digest of the record numbers alone, which no transform can change."""
    return hashlib.sha256(records.astype("<i8").data).hexdigest()[:8]
