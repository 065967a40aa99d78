"""What training and the supervisor of `train --restarts` tell each other.

The exit code alone does not tell the supervisor enough. Without a supervisor, no event is sent.
"""

import contextlib
import enum
import os
import time


class Event(enum.Enum):
    LOST_PEER = b"L"
    JOIN_TIMED_OUT = b"J"
    STOP_REQUEST = b"R"  # The hosts have begun to obey `jaxresume stop`.
    STOP_SIGNAL = b"S"  # The hosts have begun to stop, for a signal or a notice on any host.


_pipe: int | None = None
_first_start: float | None = None
_told: set[Event] = set()


def attach(pipe: int, first_start: float) -> None:
    """Called in the supervisor's new child. `first_start` is a `time.monotonic()`."""
    global _pipe, _first_start
    _pipe, _first_start = pipe, first_start


def tell(event: Event) -> None:
    # Send each event only once. The pipe is read only after this process ends, so it must not fill.
    if _pipe is not None and event not in _told:
        _told.add(event)
        with contextlib.suppress(BrokenPipeError):  # This process is about to be killed too.
            os.write(_pipe, event.value)


def start_time() -> float:
    """When `train.max_time` begins to count: now, or under a supervisor at its first start."""
    return time.monotonic() if _first_start is None else _first_start
