"""Give up on a bucket that does not answer, and never on one that is only slow.

By itself, TensorStore waits for an answer without limit, and tries a failed request again for a
quarter of an hour.
"""

import time
from typing import Any

import tensorstore as ts

from jaxresume import messages
from jaxresume.storage.files import Path, store_for

_POLL_SECONDS = 0.5


def limit(path: Path) -> dict[str, object]:
    """Make requests for `path` time out. Returns the keys that a TensorStore context needs too."""
    if (retries := store_for(path).limit_libraries()) is None:
        return {}
    first = retries.seconds / 31  # Five pauses, each twice the last, as long in all as our own.
    pauses = {"max_retries": 5, "initial_delay": f"{first:f}s", "max_delay": f"{16 * first:f}s"}
    return {retries.resource: pauses}


def result(path: Path, future: ts.Future) -> Any:
    """The result of work that TensorStore does at `path`.

    Six tries that each wait for an answer take minutes, so this also stops waiting once requests
    have kept failing, with none answered between, for as long as our own are tried.
    """
    if future.done() or (retries := store_for(path).limit_libraries()) is None:
        return future.result()
    failed_at: list[float] = []  # since the last answer
    answers, failures = _answers(), _failures(retries.metric)
    while not _is_done(future):
        if answers != (answers := _answers()):
            failed_at.clear()
        if failures != (failures := _failures(retries.metric)):
            failed_at.append(time.monotonic())
        # Two failures may be chance, during uploads that take minutes.
        if len(failed_at) > 2 and failed_at[-1] - failed_at[0] >= retries.seconds:
            tried = messages.duration(retries.seconds)
            raise OSError(f"the bucket does not answer (still, after {tried} of retries)")
    return future.result()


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


def _failures(metric: str) -> int:
    return sum(x["value"] for x in _counts(metric))


def _counts(name: str) -> list[dict[str, Any]]:
    return [
        x for metric in ts.experimental_collect_matching_metrics(name) for x in metric["values"]
    ]
