"""Extents of files, laid end to end."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from jaxresume.storage.range_client import Extent


class Layout:
    """Where each byte of the joined extents is. Empty extents are left out."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.extents = [extent for extent in extents if extent.size]
        # With the end of the last one.
        self.starts = list(itertools.accumulate((x.size for x in self.extents), initial=0))
        self.size = self.starts[-1]

    def cut(self, start: int, size: int) -> Iterator[tuple[int, int, int]]:
        """These bytes, cut at the extents' ends: each extent's number, a start and a stop."""
        stop, number = start + size, bisect.bisect_right(self.starts, start) - 1
        while start < stop:
            end = min(stop, self.starts[number + 1])
            yield number, start, end
            start, number = end, number + 1

    def extent(self, number: int, start: int, stop: int) -> Extent:
        """A result of `cut`, as an extent of its file."""
        file, offset, _ = self.extents[number]
        return Extent(file, offset + start - self.starts[number], stop - start)

    def extents_of(self, start: int, size: int) -> list[Extent]:
        return list(itertools.starmap(self.extent, self.cut(start, size)))
