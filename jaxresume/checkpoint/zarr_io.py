"""The arrays of an Orbax pytree, straight from TensorStore: in pieces, and on no device.

Orbax itself loads whole leaves, takes three times as long, wants the stored structure for each
call, and hides read errors in `metadata()`.
"""

import contextlib
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorstore as ts

from jaxresume.checkpoint import orbax_io, timeouts
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import entries
from jaxresume.checkpoint.reading.entries import Array, Entry
from jaxresume.errors import Error, ReadFailed, SaveFailed
from jaxresume.storage import lock
from jaxresume.storage.files import Path

_INDEX_CACHE_BYTES = 100 * 2**20
_OPENING_AT_ONCE = 256  # An array that is being opened takes twice the memory of an open one.
_IN_MEMORY = "in-memory/"
_NO_SUCH_FILE = "os_error_code='2'"


@dataclass(frozen=True)
class Stored:
    """One array. Its metadata is being read from the moment that it is made."""

    path: Path
    spec: Mapping[str, object]
    kvstore: ts.KvStore
    opening: ts.Future

    def shape_and_dtype(self) -> tuple[tuple[int, ...], np.dtype]:
        with _reading(self.path):
            array = timeouts.result(self.path, self.opening)
        return tuple(array.shape), array.dtype.numpy_dtype

    def begin_read(self, region: tuple[slice, ...]) -> Callable[[], Array]:
        """Call the result to wait for the values."""
        with _reading(self.path):
            reading = timeouts.result(self.path, self.opening)[region].read()

        def wait() -> Array:
            with _reading(self.path):
                return np.asarray(timeouts.result(self.path, reading))

        return wait

    def begin_read_into(self, region: tuple[slice, ...], target: Array) -> Callable[[], Array]:
        """Like `begin_read`, but the values go to `target`, which has their shape and type."""
        with _reading(self.path):
            source = timeouts.result(self.path, self.opening)[region].translate_to[0]
            copying = ts.array(target, copy=False, write=True).write(source).commit

        def wait() -> Array:
            with _reading(self.path):
                timeouts.result(self.path, copying)
            return target

        return wait

    def pieces(self) -> Iterator[Array]:
        with _reading(self.path):
            array = timeouts.result(self.path, self.opening)
            if array.size > math.prod(entries.piece_shape(array.shape)):
                # A chunk is read whole, and may be the whole array. Cutting pieces from cached
                # chunks holds it once; one read of it all would hold it twice.
                pool = ts.Context({"cache_pool": {"total_bytes_limit": _room_for(array)}})
                opening = ts.open(self.spec, kvstore=self.kvstore, read=True, context=pool)
                array = timeouts.result(self.path, opening)
            for region in entries.regions(array.shape):
                yield timeouts.result(self.path, array[region].read())


def open_all(
    path: Path,
    names: list[str],
    *,
    ocdbt: bool,
    zarr3: bool,
    every_chunk: bool,
    unmerged: Sequence[str] = (),
) -> dict[str, Stored]:
    """Start opening these arrays of the pytree at `path`.

    With `every_chunk`, a missing chunk is damage. Without it, a missing chunk stands for zeros.
    `unmerged` names the stores of the processes, where Orbax left them with no common index.
    """
    spec = {
        "driver": "zarr3" if zarr3 else "zarr",
        "recheck_cached_data": False,
        "recheck_cached_metadata": False,
        "fill_missing_data_reads": not every_chunk,
    }
    parsed, context = ts.Spec(spec), ts.Context()
    where = orbax_io.kvstore(path)
    stored: list[Stored] = []
    with _reading(path):
        if unmerged:
            root = _merged_in_memory(path, unmerged)
        else:
            root = ts.KvStore.open(_ocdbt(where) if ocdbt else where).result()
        for name in names:
            place = root / f"{name}/" if name else root  # A bare array has no name.
            opening = ts.open(parsed, kvstore=place, read=True, context=context)
            stored.append(Stored(path, spec, place, opening))
            if len(stored) > _OPENING_AT_ONCE:
                # Damage is raised again when that array is asked for, under its name.
                with contextlib.suppress(Damaged):
                    stored[-1 - _OPENING_AT_ONCE].shape_and_dtype()
    return dict(zip(names, stored, strict=True))


def _ocdbt(base: Mapping[str, object], **options: object) -> dict[str, object]:
    pool = {"total_bytes_limit": _INDEX_CACHE_BYTES}
    return {"driver": "ocdbt", "base": base, "cache_pool": pool, **options}


def _merged_in_memory(path: Path, stores: Sequence[str]) -> ts.KvStore:
    """The index that Orbax's merge would have written. The checkpoint is not changed.

    TensorStore copies references to values only between stores that have the same base. So that
    base is the folder, with memory laid over one prefix for the new index.
    """
    context = ts.Context()
    layers = [{"base": orbax_io.kvstore(path)}, {"prefix": _IN_MEMORY, "base": "memory://nodes/"}]
    base = {"driver": "kvstack", "layers": layers}
    prefixes = ("btree_node_data_prefix", "version_tree_node_data_prefix", "value_data_prefix")
    spec = _ocdbt(base, manifest="memory://manifest/", **dict.fromkeys(prefixes, _IN_MEMORY))
    merged = ts.KvStore.open(spec, context=context).result()
    transaction = ts.Transaction(atomic=True)
    for name in stores:
        store = ts.KvStore.open(_ocdbt({**base, "path": f"{name}/"}), context=context).result()
        timeouts.result(
            path, store.experimental_copy_range_to(merged.with_transaction(transaction))
        )
    transaction.commit_async().result()
    return merged


def create(path: Path, name: str, entry: Entry) -> ts.TensorStore:
    where = orbax_io.kvstore(path)
    if not lock.works_in(path):
        where.update(orbax_io.NO_FILE_LOCKS)
    spec = {
        "driver": "zarr3",
        "kvstore": {**where, "path": posixpath.join(where["path"], name, "")},
        "store_data_equal_to_fill_value": True,
    }
    chunks = ts.ChunkLayout(chunk_shape=entries.piece_shape(entry.shape))
    with _writing(path):
        return ts.open(
            spec, create=True, shape=entry.shape, dtype=ts.dtype(entry.dtype), chunk_layout=chunks
        ).result()


def write(path: Path, array: ts.TensorStore, at: int, piece: Array) -> None:
    """Put `piece` after the first `at` elements."""
    corner = map(int, np.unravel_index(at, array.shape))
    region = tuple(slice(start, start + n) for start, n in zip(corner, piece.shape, strict=True))
    with _writing(path):
        array[region].write(piece).result()


def _room_for(array: ts.TensorStore) -> int:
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
