"""Where the documents of a store end, over all its parts."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxresume.data.joined import Expected, JoinedArray

Numbers = NDArray[np.int64]


class DocumentEnds:
    """Acts like one rising array, though each part counts its ends from its own first token.

    In a bucket, slices are read in place. Any other use needs all the ends on this machine.

    Args:
        stored: The ends as the parts have them, end to end.
        documents: The number of documents in each part.
        tokens: The number of tokens in each part.
    """

    def __init__(self, stored: JoinedArray, documents: Sequence[int], tokens: Sequence[int]):
        self.stored = stored
        self._first_document = np.cumsum([0, *documents])
        self._first_token = np.cumsum([0, *tokens])

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, documents: slice | ArrayLike) -> Numbers:
        if isinstance(documents, slice):
            numbers, own = np.arange(*documents.indices(len(self))), self.stored[documents]
        else:
            numbers = np.asarray(documents, np.int64)
            self.load()
            own = self.stored[numbers]
            numbers = np.where(numbers < 0, numbers + len(self), numbers)
        parts = np.searchsorted(self._first_document, numbers, side="right") - 1
        return np.asarray(own + self._first_token[parts], np.int64)

    def load(self) -> None:
        """Download the ends, if they are in a bucket."""
        if self.stored.remote:
            self.stored.load()

    def expect(self, starts: ArrayLike, counts: ArrayLike) -> Expected:
        """Begin to fetch these slices."""
        return self.stored.expect(starts, counts)

    def searchsorted(self, values: ArrayLike, side: Literal["left", "right"] = "left") -> Numbers:
        wanted = np.asarray(values, np.int64)
        parts = np.searchsorted(self._first_token[1:-1], wanted, side=side)
        found = np.empty(wanted.shape, np.int64)
        for part in np.unique(parts).tolist():
            first, stop = self._first_document[part : part + 2]
            own = wanted[parts == part] - self._first_token[part]
            found[parts == part] = first + self.stored.searchsorted(range(first, stop), own, side)
        return found


Ends = DocumentEnds | Numbers
