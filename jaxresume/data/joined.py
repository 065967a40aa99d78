"""Extents of several files as one array, on a disk or in a bucket, read on demand."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jaxresume.data.changes.watch import Watch
from jaxresume.data.mapped import LocalBytes
from jaxresume.storage import cache, ranged
from jaxresume.storage.ranged import Extent as Extent
from jaxresume.storage.remote import Piece, Range, RemoteBytes

# Pieces that are being fetched ahead. They stay in memory while someone holds this list.
Expected = list[Piece]

# A long slice of an array of up to this size suggests that the whole array is about to be read.
_READ_WHOLE_UP_TO, _LONG_SLICE_BYTES = 256 * 2**20, 2**20


def open_array(
    extents: Sequence[Extent], dtype: DTypeLike, watch: Watch, row_shape: Sequence[int] = ()
) -> "JoinedArray":
    """These extents end to end, as rows of this shape. Their files are added to `watch`.

    It makes no request. The extents are all on a disk, or all in buckets.
    """
    if not any(extent.size and ranged.is_remote(extent.file) for extent in extents):
        return JoinedArray(LocalBytes(extents, watch), np.dtype(dtype), tuple(row_shape))
    watch.remote.append(content := RemoteBytes(extents, cache.current_limit()))
    return JoinedArray(content, np.dtype(dtype), tuple(row_shape))


class JoinedArray:
    """Acts like an array along its first axis, but reads only the rows that are asked for."""

    def __init__(
        self, content: LocalBytes | RemoteBytes, dtype: np.dtype, row_shape: tuple[int, ...]
    ) -> None:
        self._content, self.dtype, self.nbytes = content, dtype, content.size
        self._row_bytes = dtype.itemsize * math.prod(row_shape)
        self.shape: tuple[int, ...] = (self.nbytes // max(1, self._row_bytes), *row_shape)
        self.ndim = len(self.shape)
        self.remote = content if isinstance(content, RemoteBytes) else None
        self._array: np.ndarray | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | ArrayLike) -> np.ndarray:
        if not isinstance(rows, slice):
            return self.take(rows)
        start, stop, step = rows.indices(len(self))
        if step != 1:
            return self.take(np.arange(start, stop, step))
        is_long = (stop - start) * self._row_bytes >= min(self.nbytes, _LONG_SLICE_BYTES)
        if self.remote and is_long and self.nbytes <= _READ_WHOLE_UP_TO:
            self.remote.copy_now()  # Or the copy would fetch the same bytes once more.
        if (array := self._as_one_array()) is not None:
            return array[rows]
        return self.runs([start], [max(0, stop - start)])

    def take(self, rows: ArrayLike) -> np.ndarray:
        """The rows with these numbers, which may have any shape."""
        numbers = np.asarray(rows, np.int64)
        if (array := self._as_one_array()) is not None:
            return np.asarray(array[numbers])
        flat = np.where(numbers < 0, numbers + len(self), numbers).ravel()
        return self.windows(flat, 1).reshape(numbers.shape + self.shape[1:])

    def windows(self, starts: ArrayLike, width: int) -> np.ndarray:
        """The `width` rows from each start: an array of [starts, width, ...]."""
        first = np.asarray(starts, np.int64)
        shape = (len(first), width, *self.shape[1:])
        if (array := self._as_one_array()) is not None and self.ndim == 1:
            return np.asarray(sliding_window_view(array, width)[first])
        if isinstance(self._content, LocalBytes):
            self._require_inside(first, first + width)
            rows = self._content.gather(first * self._row_bytes, width * self._row_bytes)
            return rows.view(self.dtype).reshape(shape)
        return self.runs(first, width).reshape(shape)

    def runs(self, starts: ArrayLike, counts: ArrayLike) -> np.ndarray:
        """`counts[i]` rows from `starts[i]`, for each i, concatenated."""
        if (array := self._as_one_array()) is not None and np.ndim(counts):
            return array[places_in_runs(np.asarray(starts), np.asarray(counts))]
        content = bytearray().join(self._content.read(self._ranges(starts, counts)))
        return np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])

    def expect(self, starts: ArrayLike, counts: ArrayLike = 1) -> Expected:
        """Begin to fetch these rows, windows or runs. Hold the result until they have been read."""
        if self.remote is None or self._as_one_array() is not None:
            return []
        return self.remote.expect(self._ranges(starts, counts))

    def load(self) -> np.ndarray:
        """All rows, for quick reads at random: in memory, or mapped from one file or its copy."""
        if (array := self._as_one_array()) is None:
            array = self._array = self._as_rows(self.remote.load()) if self.remote else self[:]
        return array

    def searchsorted(
        self, rows: range, values: ArrayLike, side: Literal["left", "right"]
    ) -> NDArray[np.int64]:
        """`np.searchsorted` within these rows. It loads an array that is in a bucket."""
        wanted = np.asarray(values)
        if isinstance(self._content, RemoteBytes) or self._as_one_array() is not None:
            return np.searchsorted(self.load()[rows.start : rows.stop], wanted, side)
        start, size = rows.start * self._row_bytes, len(rows) * self._row_bytes
        found: NDArray[np.int64] = self._content.in_place(
            start, size, lambda content: np.searchsorted(content.view(self.dtype), wanted, side)
        )
        return found

    def flattened(self) -> "JoinedArray":
        return JoinedArray(self._content, self.dtype, ())

    def _as_one_array(self) -> np.ndarray | None:
        """All rows, if they are in one piece of memory."""
        if self._array is None:
            content = self._content
            whole = content.whole if isinstance(content, LocalBytes) else content.in_memory
            self._array = None if whole is None else self._as_rows(whole)
        return self._array

    def _as_rows(self, content: object) -> np.ndarray:
        values = np.frombuffer(content, self.dtype, math.prod(self.shape))  # type: ignore[call-overload]
        return np.reshape(values, self.shape)

    def _ranges(self, starts: ArrayLike, counts: ArrayLike) -> list[Range]:
        first, rows = np.broadcast_arrays(
            np.asarray(starts, np.int64), np.asarray(counts, np.int64)
        )
        self._require_inside(first, first + rows)
        places, sizes = (first * self._row_bytes).tolist(), (rows * self._row_bytes).tolist()
        return [(place, size) for place, size in zip(places, sizes, strict=True) if size]

    def _require_inside(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        if starts.size and (starts.min() < 0 or stops.max() > len(self)):
            raise IndexError(f"Rows {starts.min()} to {stops.max()} of {len(self)} were asked for.")

    def __reduce__(self) -> tuple[object, ...]:
        return JoinedArray, (self._content, self.dtype, self.shape[1:])


def places_in_runs(starts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The numbers in `range(start, start + count)` for each run, end to end."""
    shifts = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return np.asarray(shifts + np.arange(counts.sum()), np.int64)
