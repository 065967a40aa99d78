"""The token ids of many shards as one array of one type."""

import copy
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxresume.data.changes.watch import Watch
from jaxresume.data.joined import Expected, open_array
from jaxresume.data.order import Numbers
from jaxresume.data.shards.shard import Shard
from jaxresume.data.sources import Rows
from jaxresume.errors import Refused

# Up to this many ids of a wide type are read at the start, to see whether 16 bits hold them all.
SCANNED_UP_TO = 2**26
_FIRST_SCAN, _LONGEST_SCAN = 2**12, 2**22


def open_ids(shards: Sequence[Shard], dtype: np.dtype | None, watch: Watch) -> Rows:
    """Join non-empty shards into one array of `dtype`. By default that is uint16 or uint32."""
    wanted = np.dtype(np.uint16) if dtype is None else dtype
    if all(shard.dtype == wanted for shard in shards):
        return open_array([shard.extent for shard in shards], wanted, watch, shards[0].shape[1:])
    ids = _ConvertedIds(shards, watch)
    return watch.read(ids.narrowed) if dtype is None else ids.as_type(dtype)


class _ConvertedIds:
    """Acts like a `JoinedArray`, though each shard may store its ids in a type of its own."""

    def __init__(self, shards: Sequence[Shard], watch: Watch) -> None:
        self._shards = shards
        self._bytes = open_array([shard.extent for shard in shards], np.dtype(np.uint8), watch)
        self._first_token = np.cumsum([0, *(shard.tokens for shard in shards)])
        self._first_byte = np.cumsum([0, *(shard.extent.size for shard in shards)])
        self._item_sizes = np.array([shard.dtype.itemsize for shard in shards])
        self._stored = shards[0].dtype if len({shard.dtype for shard in shards}) == 1 else None
        self._row_size = math.prod(shards[0].shape[1:])
        self.shape = (sum(shard.shape[0] for shard in shards), *shards[0].shape[1:])
        self.ndim = len(self.shape)
        self.dtype: np.dtype = np.dtype(np.uint32)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return int(self._first_token[-1]) * self.dtype.itemsize

    def as_type(self, dtype: np.dtype) -> "_ConvertedIds":
        other = copy.copy(self)
        other.dtype = dtype
        return other

    def narrowed(self) -> "_ConvertedIds":
        """As uint16 if every id is known to fit: by the stored types, or by reading them all."""
        if self._item_sizes.max() > 2:
            if self._first_token[-1] > SCANNED_UP_TO:
                return self
            # In growing steps, since a large vocabulary shows in the first few ids.
            at, step = 0, _FIRST_SCAN
            while at < len(self):
                rows = max(1, step // self._row_size)
                if self[at : at + rows].max() >= 2**16:
                    return self
                at, step = at + rows, min(4 * step, _LONGEST_SCAN)
        return self.as_type(np.dtype(np.uint16))

    def __getitem__(self, rows: slice | ArrayLike) -> np.ndarray:
        if not isinstance(rows, slice):
            numbers = np.asarray(rows, np.int64)
            return self.windows(numbers.ravel(), 1).reshape(*numbers.shape, *self.shape[1:])
        start, stop, _ = rows.indices(len(self))
        starts, counts = np.array([start]), np.array([max(0, stop - start)])
        [first], [size] = self._in_bytes(starts, counts)
        return self._ids_in(self._bytes[first : first + size], starts, counts)

    def windows(self, starts: ArrayLike, width: int) -> np.ndarray:
        """The `width` rows from each start."""
        starts = np.asarray(starts, np.int64)
        if self._stored is None:
            ids = self.runs(starts, width)
        else:
            row_bytes = self._row_size * self._stored.itemsize
            content = self._bytes.windows(starts * row_bytes, width * row_bytes)
            ids = self._converted(content.view(self._stored).ravel(), starts, width)
        return ids.reshape(len(starts), width, *self.shape[1:])

    def runs(self, starts: ArrayLike, counts: ArrayLike) -> np.ndarray:
        """The given number of rows from each start, end to end."""
        starts, counts = np.broadcast_arrays(np.asarray(starts, np.int64), counts)
        return self._ids_in(self._bytes.runs(*self._in_bytes(starts, counts)), starts, counts)

    def expect(self, starts: ArrayLike, counts: ArrayLike = 1) -> Expected:
        if self._bytes.remote is None:
            return []
        return self._bytes.expect(*self._in_bytes(starts, counts))

    def _in_bytes(self, starts: ArrayLike, counts: ArrayLike) -> tuple[Numbers, Numbers]:
        tokens = np.array([starts, np.add(starts, counts)], np.int64) * self._row_size
        shard = np.searchsorted(self._first_token[:-1], tokens, side="right") - 1
        inside = (tokens - self._first_token[shard]) * self._item_sizes[shard]
        first, last = self._first_byte[shard] + inside
        return first, last - first

    def _ids_in(self, content: np.ndarray, starts: Numbers, counts: Numbers) -> np.ndarray:
        if self._stored is None:
            ids = self._converted_by_shard(content, starts, counts)
        else:
            ids = self._converted(content.view(self._stored), starts, counts)
        return ids.reshape(-1, *self.shape[1:])

    def _converted_by_shard(
        self, content: np.ndarray, starts: Numbers, counts: Numbers
    ) -> np.ndarray:
        pieces, used = [np.empty(0, self.dtype)], 0
        for row, stop in zip(starts.tolist(), (starts + counts).tolist(), strict=True):
            while row < stop:
                number = self._shard_at(row * self._row_size)
                rows = min(stop, int(self._first_token[number + 1]) // self._row_size) - row
                size = rows * self._row_size * int(self._item_sizes[number])
                stored = content[used : used + size].view(self._shards[number].dtype)
                pieces.append(self._converted(stored, np.array([row]), rows))
                row, used = row + rows, used + size
        return np.concatenate(pieces)

    def _converted(self, stored: np.ndarray, starts: Numbers, counts: ArrayLike) -> np.ndarray:
        """`starts` and `counts` say which rows `stored` holds, to name the file of a bad id."""
        with np.errstate(invalid="ignore"):
            ids = stored.astype(self.dtype, copy=False)
        if np.can_cast(stored.dtype, self.dtype) or not (changed := ids != stored).any():
            return ids
        bad = int(changed.argmax())
        ends = np.cumsum(np.broadcast_to(counts, starts.shape) * self._row_size)
        run = int(np.searchsorted(ends, bad, side="right"))
        token = int(np.add(starts, counts)[run] * self._row_size - (ends[run] - bad))
        number = self._shard_at(token)
        raise Refused(
            f"{self._shards[number].file.path} holds {stored[bad]} as its token number "
            f"{token - self._first_token[number]}. A token id is a whole number from 0 to "
            f"{np.iinfo(self.dtype).max}. The file is damaged, or it holds something else."
        )

    def _shard_at(self, token: int) -> int:
        return int(np.searchsorted(self._first_token, token, side="right")) - 1
