"""Records in columns, read a whole batch at a time."""

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike, NDArray

from jaxresume.data import pytrees
from jaxresume.data.changes.watch import Watch
from jaxresume.data.joined import Expected, JoinedArray
from jaxresume.data.tokens.ends import DocumentEnds, Ends
from jaxresume.data.tokens.tokenizer import BYTES, Tokenizer
from jaxresume.errors import Refused
from jaxresume.storage.remote import RemoteBytes
from jaxresume.storage.store import File

Format = Literal["auto", "bytes", "uint16", "uint32", "images"]
HostBatch = dict[str, np.ndarray]
# Raises `Refused` for rows of a column that cannot be used.
Check = Callable[[np.ndarray], None]

# Up to this many bytes, data is read whole when it is fingerprinted or checked.
WHOLE_UP_TO = 256 * 2**20
_SAMPLED_BLOCKS = 1024
_BLOCK_BYTES = 4096
_CHUNK_BYTES = 16 * 2**20


class Source(Protocol):
    """Records that can be read in any order: what Grain calls a random-access source.

    Each record is a dict of arrays or numbers, or anything that a transform makes one from.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, record: int, /) -> object: ...


class Sliceable(Protocol):
    """An array, or something on disk that acts like one along its first axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def nbytes(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@runtime_checkable
class Rows(Sliceable, Protocol):
    """Rows in files, read on demand. `JoinedArray` has these methods, and describes them."""

    @property
    def ndim(self) -> int: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice | ArrayLike, /) -> np.ndarray: ...
    def windows(self, starts: ArrayLike, width: int) -> np.ndarray: ...
    def runs(self, starts: ArrayLike, counts: ArrayLike) -> np.ndarray: ...
    def expect(self, starts: ArrayLike, counts: ArrayLike = 1) -> Expected: ...


@dataclass
class Concerns:
    """Signs that a source's files are being read in the wrong format."""

    doubt: str | None = None  # A new run is refused with this message.
    warnings: list[str] = field(default_factory=list)
    shown: bool = False
    began_on_bytes: bool = False  # A run goes on with the bytes of files that have headers.


class Columns(ABC):
    """A Grain source whose records are stored by column, so that a batch is one gather."""

    tokenizer: Tokenizer | None = None  # of `tokens`, where it is known
    format: str | None = None  # what its files were read as, if they have no header
    files: Sequence[File] = ()  # set if they were named by one path or glob

    def __init__(
        self,
        name: str,
        stored: Mapping[str, Sliceable],
        small_file: bool,
        watch: Watch | None = None,
    ) -> None:
        self.name = name
        self.stored = stored
        self.watch = watch or Watch()
        self.concerns = Concerns()
        self._small_file = small_file
        self._checks: list[tuple[str, Check]] = []  # for each batch, by column

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _gather(self, records: NDArray[np.int64]) -> HostBatch: ...

    def __getitem__(self, record: int) -> HostBatch:
        if not 0 <= record < len(self):
            raise IndexError(record)
        return {key: column[0] for key, column in self.read(np.array([record])).items()}

    def read(self, records: NDArray[np.int64]) -> HostBatch:
        batch = {key: _native(column) for key, column in self._gather(records).items()}
        for key, check in self._checks:
            check(batch[key])
        return batch

    def expect(self, records: NDArray[np.int64]) -> Expected:
        """Begin to fetch what these records need from a bucket. Hold the result until `read`."""
        return []

    def in_buckets(self) -> list[RemoteBytes]:
        """What its batches read from buckets."""
        return self.watch.remote

    def about(self, record: int) -> dict[str, object]:
        """What a person would want to know of a record, such as its `text`."""
        return {}

    def require(self, key: str, allowed: range, why: str) -> None:
        """Refuse values outside `allowed`."""
        what = f"{key} in {self.name}"
        self.require_that(
            key, functools.partial(require_within, allowed=allowed, what=what, why=why)
        )

    def require_that(self, key: str, check: Check) -> None:
        """Check a column: now if it is stored and small, else as its rows are read."""
        if key in self.stored and self.stored[key].nbytes <= WHOLE_UP_TO:
            self.watch.read(lambda: check(self.stored[key][:]))
        else:
            self._checks.append((key, check))

    @functools.cached_property
    def content(self) -> dict[str, str]:
        """A hash of each column, keyed by how much of the column it covers."""
        hashes = {}
        for key, column in self.stored.items():
            whole = self._small_file or column.nbytes <= WHOLE_UP_TO
            digest = hashlib.sha256(f"{column.dtype.name}{list(column.shape)}".encode())
            for piece in _all_of(column) if whole else _blocks_of(column):
                digest.update(np.ascontiguousarray(_native(piece)).reshape(-1).view(np.uint8).data)
            hashes[f"{'whole' if whole else 'blocks'}:{key}"] = digest.hexdigest()[:32]
        return hashes


class Arrays(Columns):
    """Equally long arrays, in memory or mapped; record i is row i of each.

    With a `structure`, they are the leaves of a pytree, and each record is such a tree.
    """

    structure: PyTreeDef | None = None

    def __init__(
        self,
        arrays: Mapping[str, object],
        name: str = "the data",
        small_file: bool = False,
        watch: Watch | None = None,
    ) -> None:
        self._arrays = {
            key: x if isinstance(x, Rows) else np.asarray(x) for key, x in arrays.items()
        }
        super().__init__(name, self._arrays, small_file, watch)
        if not self._arrays:
            raise Refused(f"There are no arrays in {name}.")
        for key, array in self._arrays.items():
            if array.ndim == 0 or array.dtype.hasobject:
                found = "Python objects" if array.dtype.hasobject else "a single value"
                raise Refused(f"{key} in {name} holds {found}; it needs a row for each record.")
        lengths = {key: len(array) for key, array in self._arrays.items()}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{key} has {length}" for key, length in lengths.items())
            raise Refused(f"The arrays in {name} must be equally long, but {listed} rows.")

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def __getitem__(self, record: int) -> pytrees.Tree:
        return pytrees.rebuilt(self.structure, super().__getitem__(record))

    def _gather(self, records: NDArray[np.int64]) -> HostBatch:
        return {key: array[records] for key, array in self._arrays.items()}

    def expect(self, records: NDArray[np.int64]) -> Expected:
        return [piece for column in self.stored.values() for piece in expect_in(column, records, 1)]


class Windows(Columns):
    """One long sequence of tokens, cut into records of `length` inputs and the next token.

    Successive records share one token, so that each token but the first is predicted once.
    """

    def __init__(
        self, tokens: Sliceable, length: int, name: str, watch: Watch | None = None
    ) -> None:
        super().__init__(name, {"tokens": tokens}, small_file=False, watch=watch)
        self._tokens, self._length = tokens, length
        self._rows = tokens if isinstance(tokens, Rows) else None
        if tokens.shape[0] <= length:
            raise Refused(
                f"{name} holds {tokens.shape[0]} tokens, too few for one record of {length + 1}. "
                "Give more data, or a smaller sequence_length."
            )

    def __len__(self) -> int:
        return (self._tokens.shape[0] - 1) // self._length

    def _gather(self, records: NDArray[np.int64]) -> HostBatch:
        starts, width = records * self._length, self._length + 1
        if self._rows is not None:
            return {"tokens": self._rows.windows(starts, width)}
        if isinstance(self._tokens, np.ndarray):
            return {"tokens": np.lib.stride_tricks.sliding_window_view(self._tokens, width)[starts]}
        return {"tokens": np.stack([self._tokens[at : at + width] for at in starts.tolist()])}

    def expect(self, records: NDArray[np.int64]) -> Expected:
        return expect_in(self._tokens, records * self._length, self._length + 1)


class TextWindows(Windows):
    """`Windows` whose tokens are the bytes of a text."""

    tokenizer = BYTES

    def about(self, record: int) -> dict[str, object]:
        return {"text": self[record]["tokens"].tobytes().decode(errors="replace")}


def expect_in(column: object, starts: ArrayLike, counts: ArrayLike) -> Expected:
    """Begin to fetch these ranges of rows, if the column is in a bucket."""
    expected: Expected = column.expect(starts, counts) if hasattr(column, "expect") else []
    return expected


def slices_of(column: Sliceable | Ends, starts: list[int], count: int) -> Iterator[np.ndarray]:
    """`column[at : at + count]` for each start. From a bucket, all are fetched at once."""
    rows = len(column) if isinstance(column, DocumentEnds) else column.shape[0]
    expected = expect_in(column, starts, [min(count, rows - at) for at in starts])
    yield from (column[at : at + count] for at in starts)
    del expected


def require_within(values: np.ndarray, allowed: range, what: str, why: str) -> None:
    if values.size == 0:
        return
    for value in (int(values.max()), int(values.min())):
        if value not in allowed:
            raise Refused(f"{what} holds {value}, outside {allowed[0]}..{allowed[-1]}: {why}.")


def narrowed(dtype: np.dtype) -> tuple[range, str] | None:
    """For a 64-bit integer type, the values that survive JAX's cut to 32 bits, and why."""
    if (
        dtype.itemsize < 8
        or dtype.kind not in "iu"
        or jax.dtypes.canonicalize_dtype(dtype.name) == dtype.name
    ):
        return None
    return (
        range(-(2**31), 2**31) if dtype.kind == "i" else range(2**32),
        "JAX would cut it to 32 bits. Renumber the values, or set JAX_ENABLE_X64=1",
    )


def _native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _rows_in(count: int, column: Sliceable) -> int:
    return max(1, count * column.shape[0] // max(1, column.nbytes))


def _all_of(column: Sliceable) -> Iterator[np.ndarray]:
    step = _rows_in(_CHUNK_BYTES, column)
    return (column[at : at + step] for at in range(0, column.shape[0], step))


def _blocks_of(column: Sliceable) -> Iterator[np.ndarray]:
    step = _rows_in(_BLOCK_BYTES, column)
    starts = evenly_spaced(column.shape[0] - step + 1, _SAMPLED_BLOCKS)
    if isinstance(column, JoinedArray):  # Of a long row, only the start is fetched.
        row = math.prod(column.shape[1:])
        count = min(step * row, _BLOCK_BYTES)
        return slices_of(column.flattened(), [at * row for at in starts], count)
    return (block.flat[:_BLOCK_BYTES] for block in slices_of(column, starts, step))


def evenly_spaced(size: int, count: int) -> list[int]:
    """Up to `count` numbers from `range(size)`, the first and the last among them."""
    return sorted({i * (size - 1) // (count - 1) for i in range(count)})
