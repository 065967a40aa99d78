"""Give up on a bucket that does not answer, and never on one that is only slow.

By itself, TensorStore waits for an answer without limit, and tries a failed request again for a
quarter of an hour.
"""

import concurrent.futures
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import tensorstore as ts

from jaxresume import messages
from jaxresume.storage.gcs import client

# A request that moves no byte for this long has failed.
_SILENCE_SECONDS = 30
# gcsfs tries six times, and writes only small files.
_GCSFS_SILENCE_SECONDS = 15
_POLL_SECONDS = 0.5


def limit_silence() -> None:
    """Holds for the whole process. TensorStore reads these variables at its first request."""
    import aiohttp

    for name in ("LOW_SPEED_TIME", "CONNECT_TIMEOUT"):
        os.environ.setdefault(f"TENSORSTORE_CURL_{name}_SECONDS", str(_SILENCE_SECONDS))
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
    client.orbax_file_system().requests_timeout = aiohttp.ClientTimeout(
        sock_connect=_GCSFS_SILENCE_SECONDS, sock_read=_GCSFS_SILENCE_SECONDS
    )


def retries() -> dict[str, object]:
    """For a TensorStore context: five pauses, each twice the last, as long in all as our own."""
    first = client.RETRY_SECONDS / 31
    pauses = {"max_retries": 5, "initial_delay": f"{first:f}s", "max_delay": f"{16 * first:f}s"}
    return {"gcs_request_retries": pauses}


def result(future: ts.Future) -> Any:
    """The result of work that TensorStore does in a bucket.

    Six tries that each wait for an answer take minutes, so this also stops waiting once requests
    have kept failing, with none answered between, for as long as our own are tried.
    """
    failed_at: list[float] = []  # since the last answer
    answers, failures = _answers(), _failures()
    while not _is_done(future):
        if answers != (answers := _answers()):
            failed_at.clear()
        if failures != (failures := _failures()):
            failed_at.append(time.monotonic())
        # Two failures may be chance, during uploads that take minutes.
        if len(failed_at) > 2 and failed_at[-1] - failed_at[0] >= client.RETRY_SECONDS:
            tried = messages.duration(client.RETRY_SECONDS)
            raise OSError(f"the bucket does not answer (still, after {tried} of retries)")
    return future.result()


def call(wait: Callable[[], object]) -> None:
    """Like `result`, for work that can only be waited for by calling `wait`."""
    future: concurrent.futures.Future[object] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(wait())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="jaxresume-wait", daemon=True).start()
    result(future)


def _is_done(future: ts.Future) -> bool:
    try:
        future.exception(timeout=_POLL_SECONDS)
    except TimeoutError:
        return False
    return True


def _answers() -> int:
    """How many requests of this process got an answer that TensorStore does not try again."""
    counts = {int(x["code"]): x["value"] for x in _counts("/tensorstore/http/response_codes")}
    return sum(n for code, n in counts.items() if 200 <= code < 500 and code not in (408, 429))


def _failures() -> int:
    return sum(x["value"] for x in _counts("/tensorstore/kvstore/gcs/retries"))


def _counts(name: str) -> list[dict[str, Any]]:
    return [
        x for metric in ts.experimental_collect_matching_metrics(name) for x in metric["values"]
    ]
