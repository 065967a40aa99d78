"""Every call into Orbax. It writes one folder; what is believed is decided elsewhere."""

import posixpath
import re
from collections.abc import Callable
from typing import Any

import orbax.checkpoint.experimental.v1 as ocp
from orbax.checkpoint._src.serialization import tensorstore_utils

from jaxresume.storage.files import Path

STATE = "state"
DATA = "data"
DATA_FILE = f"{DATA}/data.json"

# TensorStore's verdicts on bytes that it did read. Any other failure may pass.
_BAD_BYTES = re.compile(
    r"DATA_LOSS|FAILED_PRECONDITION|INVALID_ARGUMENT|OUT_OF_RANGE|NOT_FOUND|"
    r"Error decoding|ZSTD_decompress"  # These come with no status.
)
_NO_ANSWER = re.compile(
    r"UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|"
    r"ABORTED|OS error|os_error_code"
)


def _context() -> Any:
    context = ocp.Context()
    registry = ocp.handlers.local_registry()
    context.checkpointables.registry = registry.add(
        ocp.handlers.JsonHandler, checkpointable_name=DATA
    )
    # Weights hardly compress (8%), and trying doubles the time of a save.
    context.array.saving.use_compression = False
    return context


def begin_save(path: Path, state: Any, data: dict[str, Any]) -> Callable[[], None]:
    """Copy `state` to the host and write it in the background. Call the result to wait for that."""
    with _context():
        response = ocp.save_checkpointables_async(path, {STATE: state, DATA: data})
    wait: Callable[[], None] = response.result
    return wait


def kvstore(folder: Path) -> dict[str, Any]:
    """How TensorStore reaches `folder`. Orbax picks the driver for a bucket by its kind."""
    spec = tensorstore_utils.build_kvstore_tspec(str(folder), use_ocdbt=False)
    return {**spec, "path": posixpath.join(spec["path"], "")}


def blames_the_bytes(error: BaseException) -> bool:
    """Whether a failed load says that the stored bytes are wrong. Exception types do not tell."""
    text = " ".join(str(link) for link in _chain(error))
    return bool(_BAD_BYTES.search(text)) and not _NO_ANSWER.search(text)


def cause(error: BaseException) -> str:
    """The innermost message, without TensorStore's pages of bracketed detail."""
    root = _chain(error)[-1]
    return re.split(r" \[\w[\w ]*(?:\[\d+\])?='", str(root))[0][:600] or type(root).__name__


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *_chain(error.__cause__)] if error.__cause__ else [error]
