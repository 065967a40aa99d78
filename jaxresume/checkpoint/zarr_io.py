"""The arrays of an Orbax pytree, straight from TensorStore: in pieces, and on no device.

Orbax itself loads whole leaves, takes three times as long, wants the stored structure for each
call, and hides read errors in `metadata()`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorstore as ts

from jaxresume.checkpoint import entries, orbax_io
from jaxresume.checkpoint.entries import Array, Entry
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.errors import Error, ReadFailed, SaveFailed
from jaxresume.storage.files import Path

_INDEX_CACHE_BYTES = 100 * 2**20
_NO_SUCH_FILE = "os_error_code='2'"


@dataclass(frozen=True)
class Stored:
    """One array. Its metadata is being read from the moment that it is made."""

    path: Path
    spec: dict[str, Any]
    kvstore: Any
    opening: Any

    def shape_and_dtype(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        with _reading(self.path):
            array = self.opening.result()
        return tuple(array.shape), array.dtype.numpy_dtype

    def begin_read(self, region: tuple[slice, ...]) -> Callable[[], Array]:
        """Call the result to wait for the values."""
        with _reading(self.path):
            reading = self.opening.result()[region].read()

        def wait() -> Array:
            with _reading(self.path):
                return np.asarray(reading.result())

        return wait

    def pieces(self) -> Iterator[Array]:
        with _reading(self.path):
            array = self.opening.result()
            if array.size > math.prod(entries.piece_shape(array.shape)):
                # A chunk is read whole, and may be the whole array. Cutting pieces from cached
                # chunks holds it once; one read of it all would hold it twice.
                pool = ts.Context({"cache_pool": {"total_bytes_limit": _room_for(array)}})
                array = ts.open(self.spec, kvstore=self.kvstore, read=True, context=pool).result()
            for region in entries.regions(array.shape):
                yield array[region].read().result()


def open_all(
    path: Path, names: list[str], *, ocdbt: bool, zarr3: bool, every_chunk: bool
) -> dict[str, Stored]:
    """Unless `every_chunk` was written, one that is absent stands for zeros."""
    where = orbax_io.kvstore(path)
    if ocdbt:
        where = {
            "driver": "ocdbt",
            "base": where,
            "cache_pool": {"total_bytes_limit": _INDEX_CACHE_BYTES},
        }
    spec = {
        "driver": "zarr3" if zarr3 else "zarr",
        "recheck_cached_data": False,
        "recheck_cached_metadata": False,
        "fill_missing_data_reads": not every_chunk,
    }
    with _reading(path):
        root = ts.KvStore.open(where).result()
        places = {
            name: root / f"{name}/" if name else root for name in names
        }  # A bare array has no name.
        return {
            name: Stored(path, spec, place, ts.open(spec, kvstore=place, read=True))
            for name, place in places.items()
        }


def create(path: Path, name: str, entry: Entry) -> Any:
    spec = {
        "driver": "zarr3",
        "kvstore": orbax_io.kvstore(path / name),
        "store_data_equal_to_fill_value": True,
    }
    chunks = ts.ChunkLayout(chunk_shape=entries.piece_shape(entry.shape))
    with _writing(path):
        return ts.open(
            spec, create=True, shape=entry.shape, dtype=ts.dtype(entry.dtype), chunk_layout=chunks
        ).result()


def write(path: Path, array: Any, at: int, piece: Array) -> None:
    """Put `piece` after the first `at` elements."""
    corner = map(int, np.unravel_index(at, array.shape))
    region = tuple(slice(start, start + n) for start, n in zip(corner, piece.shape, strict=True))
    with _writing(path):
        array[region].write(piece).result()


def _room_for(array: Any) -> int:
    """The bytes of the chunks that one piece can touch, with some to spare."""
    chunk, piece = array.chunk_layout.read_chunk.shape, entries.piece_shape(array.shape)
    rows = (piece[0] // chunk[0] + 1) * chunk[0]
    rest = (math.ceil(n / step) * step for n, step in zip(array.shape[1:], chunk[1:], strict=True))
    return int(1.1 * rows * math.prod(rest) * array.dtype.numpy_dtype.itemsize)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if orbax_io.blames_the_bytes(error) or _NO_SUCH_FILE in str(error):
            raise Damaged(f"does not read ({orbax_io.cause(error)})") from error
        raise ReadFailed(
            f"Could not read {path}: {orbax_io.cause(error)}. That is no sign of damage. "
            "Try again when it can be read."
        ) from error


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SaveFailed(f"Could not write {path}: {orbax_io.cause(error)}.") from error
