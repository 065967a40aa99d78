"""Blocking exchanges between hosts, for starts, saves and failures.

An exchange is a collective, so every host must make the same exchanges in the same order, from one
thread. Each exchange has a name. If two hosts make different exchanges, both fail with an error
that gives the two names. An exchange on a background thread, or inside another exchange, is an
error even on a single host, so that tests on one host find such mistakes.
"""

import json
import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxresume import dry_run, peers
from jaxresume.errors import Error, Refused, as_report, from_report

T = TypeVar("T")

# The names of jaxresume's background threads start with this. The loop may run on any other thread.
_BACKGROUND_THREAD = "jaxresume-"
_SHORT_BYTES = 504

_running = threading.local()  # `name` is set while this thread runs the function of an exchange


def count() -> int:
    return int(jax.process_count())


def count_in_launch() -> int:
    """Like `count`, but under `train --check` it is the number of hosts being checked for."""
    check = dry_run.current()
    return check.machines.hosts if check else count()


def is_first() -> bool:
    return jax.process_index() == 0


def compile_alike() -> None:
    """On several CPU hosts, leave file names and line numbers out of compiled code.

    With JAX 0.12, an all-reduce on CPUs hangs if these differ between the hosts, as they do when
    the hosts start the program in different ways.
    """
    if count() > 1 and jax.default_backend() == "cpu":
        jax.config.update("jax_traceback_in_locations_limit", 0)


def gather(name: str, value: T) -> list[T]:
    """Return every host's `value`, in the order of the hosts. It must be serializable as JSON."""
    _require_allowed(name)
    if count() == 1:
        return [value]
    peers.count_exchange()
    text = json.dumps([name, value]).encode()
    rows = [json.loads(row) for row in _gather_bytes(text)]
    for host, (theirs, _) in enumerate(rows):
        if theirs != rows[0][0]:
            error = Error(
                f"The hosts are out of step: host 0 is at {rows[0][0]!r}, and host {host} is at "
                f"{theirs!r}. Every host must run the same program, with the same jaxresume."
            )
            peers.mark_shared(error)
            raise error
    return [value for _, value in rows]


def together(name: str, function: Callable[[], T], *, least: type[Error] | None = None) -> T:
    """Call `function` on each host. If it fails on any, the same error is raised on all.

    `function` must not make an exchange itself. If hosts fail with different errors, an error of
    the class `least` is chosen only when there is no other.
    """
    _require_allowed(name)
    _running.name = name
    try:
        result, own = function(), None
    except Exception as error:
        if count() == 1:
            raise
        own = error
    finally:
        _running.name = None
    reports = gather(name, as_report(own) if own else None)
    failed = [(host, report) for host, report in enumerate(reports) if report]
    if not failed:
        return result
    host, report = min(failed, key=lambda one: least is not None and one[1][0] == least.__name__)
    if own is None or (isinstance(own, Error) and as_report(own) != report):
        own = from_report(host, report)
    peers.mark_shared(own)
    raise own


def on_first(name: str, function: Callable[[], T]) -> T:
    """Call `function` on host 0 alone. Every host gets its result through JSON, or its error."""
    own = together(name, lambda: [function()] if is_first() else [])
    return gather(name, own)[0][0]


def require_same(name: str, facts: Mapping[str, object]) -> None:
    """Refuse on every host unless all hosts have the same `facts`."""
    everyone = gather(name, {key: json.dumps(fact, sort_keys=True) for key, fact in facts.items()})
    for host, theirs in enumerate(everyone):
        for key in sorted({*theirs, *everyone[0]}):
            if theirs.get(key) != everyone[0].get(key):
                error = Refused(
                    f"The hosts disagree on {key}: host 0 has {everyone[0].get(key)}, and "
                    f"host {host} has {theirs.get(key)}. Give every host the same command, "
                    "config and data, and a run directory that they share."
                )
                peers.mark_shared(error)
                raise error


def is_lost_peer(error: BaseException | None) -> bool:
    """Whether the loss of another host caused `error`. Finding out may take some seconds."""
    return peers.explain(error) is not error


def _gather_bytes(text: bytes) -> list[bytes]:
    """Return every host's `text`, padded with spaces. A long text needs a second collective."""

    def gathered(content: bytes) -> list[bytes]:
        rows = multihost_utils.process_allgather(np.frombuffer(content, np.uint8))
        return [row.tobytes() for row in rows]

    starts = gathered(len(text).to_bytes(8) + text[:_SHORT_BYTES].ljust(_SHORT_BYTES))
    longest = max(int.from_bytes(start[:8]) for start in starts)
    if longest <= _SHORT_BYTES:
        return [start[8:] for start in starts]
    # The length is rounded up to a power of two, because XLA compiles once for each length.
    return gathered(text.ljust(1 << longest.bit_length()))


def _require_allowed(name: str) -> None:
    thread = threading.current_thread().name
    if thread.startswith(_BACKGROUND_THREAD):
        raise RuntimeError(f"The exchange {name!r} is made on {thread}, not on the loop's thread.")
    if outer := getattr(_running, "name", None):
        raise RuntimeError(
            f"The exchange {name!r} is made inside {outer!r}. If one host failed before it "
            f"reached {name!r}, the other hosts would wait for ever."
        )
