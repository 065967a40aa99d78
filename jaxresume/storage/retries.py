"""Try a request to a bucket again, for a limited time."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from jaxresume import messages

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8.0


def with_backoff(
    url: str,
    send: Callable[[], T],
    seconds: float,
    is_retryable: Callable[[Exception], bool],
    cause: Callable[[Exception], str],
) -> T:
    """The result of `send`. A retryable failure becomes an `OSError` after `seconds`."""
    deadline, pause = None, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return send()
        except Exception as error:
            if not is_retryable(error):
                raise
            deadline = deadline or time.monotonic() + seconds
            left = deadline - time.monotonic()
            if left <= 0:
                tried = f"{cause(error)} (still, after {messages.duration(seconds)} of retries)"
                raise OSError(errno.EIO, tried, url) from error
        time.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
