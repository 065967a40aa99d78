"""Write one folder with Orbax. Other modules check it and commit it."""

import contextvars
import os
import posixpath
import re
import threading
import time
import types
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

import jax
import orbax.checkpoint.experimental.v1 as ocp
from orbax.checkpoint._src.futures.synchronization import OperationIdGenerator
from orbax.checkpoint._src.serialization import jax_array_handlers, tensorstore_utils
from orbax.checkpoint.experimental.v1._src.handlers import pytree_handler
from orbax.checkpoint.experimental.v1._src.saving import execution
from orbax.checkpoint.experimental.v1._src.synchronization import compatibility

from jaxresume import background
from jaxresume.checkpoint import sharding_file, timeouts
from jaxresume.checkpoint.host_copy import HostArray
from jaxresume.checkpoint.leaves import Tree
from jaxresume.storage import files, lock, paths
from jaxresume.storage.files import Path

STATE = "state"
DATA = "data"
DATA_FILE = f"{DATA}/data.json"
# Each process writes its arrays to a store of its own. Orbax then merges their indexes into one.
_PROCESS_STORE = "ocdbt.process_"
INDEX = "manifest.ocdbt"
# Keeps TensorStore from locking each file that it writes. Each of ours has only one writer.
NO_FILE_LOCKS = {"file_io_locking": {"mode": "none"}}

_SLOWEST_BYTES_A_SECOND = 100_000
# TensorStore sends each file in one request, and all of it again after a failure.
_OBJECT_BYTES = 128 * 2**20
# TensorStore syncs a file once it is whole. With several, the disk starts while others are filled.
_SMALLEST_FILE_BYTES = 8 * 2**20
_MOST_FILES_A_HOST = 64
_TURN_SECONDS = 1200

# TensorStore's errors for bytes that it read and found wrong. Other errors may be temporary.
_BAD_BYTES = re.compile(
    r"DATA_LOSS|FAILED_PRECONDITION|INVALID_ARGUMENT|OUT_OF_RANGE|NOT_FOUND|"
    r"Error decoding|ZSTD_decompress"  # These come with no status.
)
_NO_ANSWER = re.compile(
    r"UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|"
    r"ABORTED|OS error|os_error_code"
)

# These two time a save by the wall clock, so a jump of that clock would fail it.
pytree_handler.time = compatibility.time = types.SimpleNamespace(time=time.monotonic)

_ANY_FOLDER = "/checkpoint"  # It stands in specs only, and is never opened.
_stock_kvstore_spec = tensorstore_utils.build_kvstore_tspec
_stock_directory_check = execution._check_directory_consistency
_stock_write_shardings = jax_array_handlers._async_serialize_shardings
_stock_next_operation = OperationIdGenerator.next_operation_id

_in_our_save = contextvars.ContextVar("in_our_save", default=False)
_file_bytes: dict[str, int] = {}  # the size of data files, for each draft that is being written
_turns: list[threading.Event] = []


def _check_directory(path: Path) -> None:
    """Orbax compares the hosts' paths with collectives, which the saving thread must not launch.

    A run has already proved that its hosts share one directory.
    """
    if not _in_our_save.get():
        _stock_directory_check(path)


def _write_shardings(*arguments: Any, **options: Any) -> Awaitable[None]:
    write = sharding_file.write if _in_our_save.get() else _stock_write_shardings
    return write(*arguments, **options)


def take_turn() -> Callable[[], None]:
    """Make the program's own Orbax calls wait until the result is called, after `begin_save`.

    Orbax numbers its operations in the order in which they begin, and every host must use the
    same numbers. That order would otherwise be a race between two threads.
    """
    _turns[:] = [*(turn for turn in _turns if not turn.is_set()), threading.Event()]
    return _turns[-1].set


def _next_operation() -> int:
    for turn in [] if _in_our_save.get() else list(_turns):
        turn.wait(_TURN_SECONDS)
    return int(_stock_next_operation())


def _kvstore_spec(directory: str, name: str | None = None, **options: Any) -> dict[str, Any]:
    """Orbax's spec for TensorStore, also in a store that Orbax would take for a local folder.

    There it is the spec for a disk, with the store in the disk's place. So the files are those
    that Orbax writes anywhere else, and each host sends its own straight to the bucket.
    """
    if (place := files.store_for(directory).kvstore(directory)) is None:
        spec = dict(_stock_kvstore_spec(directory, name, **options))
        for draft, size in list(_file_bytes.items()):
            # Orbax's own option would also cut the arrays into smaller chunks.
            if directory.startswith(draft) and "target_data_file_size" in spec:
                spec["target_data_file_size"] = size
        return spec

    def moved(on_disk: Mapping[str, str]) -> dict[str, Any]:
        return {**place, "path": place["path"] + on_disk["path"].removeprefix(_ANY_FOLDER)}

    spec = dict(_stock_kvstore_spec(_ANY_FOLDER, name, **options))
    if spec["driver"] != "ocdbt":
        return moved(spec)
    del spec["manifest"]  # On a disk it is written apart from the rest, with a lock.
    return {**spec, "base": moved(spec["base"])}


tensorstore_utils.build_kvstore_tspec = _kvstore_spec
execution._check_directory_consistency = _check_directory
jax_array_handlers._async_serialize_shardings = _write_shardings
OperationIdGenerator.next_operation_id = staticmethod(_next_operation)


def _context() -> ocp.Context:
    context = ocp.Context()
    registry = ocp.handlers.local_registry()
    context.checkpointables.registry = registry.add(
        ocp.handlers.JsonHandler, checkpointable_name=DATA
    )
    # Weights hardly compress (8%), and trying doubles the time of a save.
    context.array.saving.use_compression = False
    context.memory.deepcopy_host_arrays = False
    return context


def begin_save(path: Path, state: Tree, data: Mapping[str, object]) -> Callable[[], None]:
    """Start writing `state` in the background, and return a function that waits for the end.

    `state` must not change until then. This launches no collective, so any thread may call it.
    """
    paths.require_fit_for_arrays(path)
    if not lock.works_in(path):
        _write_without_file_locks()
    context = _context()
    if retries := timeouts.limit(path):
        # Orbax has no option for this, so the limits hold for all its work in this process.
        tensorstore_utils._BASE_TS_CONTEXT.update(retries)
        tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT.update(retries)
        # Orbax gives a whole save 20 minutes, however large it is.
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(state))
        context.asynchronous.timeout_secs += size // _SLOWEST_BYTES_A_SECOND
    store = files.store_for(path)
    if store.kvstore(path):
        context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
        context.array.saving.ocdbt_target_data_file_size = _OBJECT_BYTES
        # With any limit, Orbax creates the arrays outside a transaction. A transaction fails with
        # ALREADY_EXISTS when the reply to its own commit is lost.
        context.memory.write_concurrent_bytes = 2**62
    literal = store.literal(path)
    if not retries:
        own = sum(x.slices.nbytes for x in jax.tree.leaves(state) if isinstance(x, HostArray))
        _file_bytes[os.fspath(path)] = max(_SMALLEST_FILE_BYTES, own // _MOST_FILES_A_HOST)
    token = _in_our_save.set(True)
    try:
        with context:
            response = ocp.save_checkpointables_async(literal, {STATE: state, DATA: data})
    finally:
        _in_our_save.reset(token)

    def wait() -> None:
        try:
            _wait_within_limits(path, response) if retries else response.result()
        finally:
            _file_bytes.pop(os.fspath(path), None)

    return wait


def _wait_within_limits(path: Path, response: ocp.AsyncResponse) -> None:
    try:
        timeouts.result(path, background.start("wait", response.result))
    except OSError:
        # Otherwise Orbax's threads go on trying, and the process cannot exit until they end.
        response._thread_runner._future.cancel()
        raise


def _write_without_file_locks() -> None:
    # Orbax has no option for this, so the change holds for the rest of the process.
    tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT.update(NO_FILE_LOCKS)


def unmerged_stores(names: Collection[str]) -> list[str]:
    """The stores of the processes among the `names` in a pytree's folder, if no merge was made."""
    if INDEX in names or "d" in names:  # A merge writes both. With one alone, the other was lost.
        return []
    return sorted(name for name in names if name.startswith(_PROCESS_STORE))


def own_store(path: Path) -> Path:
    """The folder to which this process writes its arrays, in the checkpoint at `path`."""
    return path / STATE / f"{_PROCESS_STORE}{jax.process_index()}"


def kvstore(folder: Path) -> dict[str, Any]:
    """How TensorStore reaches `folder`. Orbax picks the driver for a bucket by its kind."""
    paths.require_fit_for_arrays(folder)
    spec = files.store_for(folder).kvstore(folder)
    spec = spec or _stock_kvstore_spec(str(folder), use_ocdbt=False)
    return {**spec, **timeouts.limit(folder), "path": posixpath.join(spec["path"], "")}


def blames_the_bytes(error: BaseException) -> bool:
    """Whether a failed load says that the stored bytes are wrong. Exception types do not tell."""
    text = " ".join(str(link) for link in _chain(error))
    return bool(_BAD_BYTES.search(text)) and not _NO_ANSWER.search(text)


def cause(error: BaseException) -> str:
    """The innermost message, without TensorStore's pages of bracketed detail."""
    root = _chain(error)[-1]
    said = re.split(r" \[\w[\w ]*(?:\[\d+\])?='", str(root))[0][:600] or type(root).__name__
    # Of an answer from S3 that has no body, the message itself says only "Unknown".
    status = re.search(r"\[http_response_code='(\d+)'", str(root))
    return f"{said} (HTTP {status[1]})" if status else said


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *_chain(error.__cause__)] if error.__cause__ else [error]
