"""Blocking exchanges between hosts, for starts, saves and failures. On one host they cost nothing.

They are collectives, so every host must call them in the same order, from the main thread.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxresume.errors import Error, Refused

T = TypeVar("T")

_SHARED = "raised_on_every_host"
_LOST_PEER = re.compile(r"[Gg]loo|by peer|NCCL.*remote|[Cc]oordination ?[Ss]ervice")


def count() -> int:
    return int(jax.process_count())


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Each host's `value`, which must be JSON."""
    if count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Rounded up, since each new size is compiled anew.
    padded = np.frombuffer(text.ljust(max(256, 1 << longest.bit_length())), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def together(function: Callable[[], T], *, least: type[Error] | None = None) -> T:
    """Call `function` on each host. If it fails on any, the same error is raised on all.

    `function` must not itself exchange anything. Any other error goes before one of kind `least`.
    """
    if count() == 1:
        return function()
    try:
        result, own = function(), None
    except Exception as error:
        own = error
    reports = gather(own and _report(own))
    failed = [(host, *report) for host, report in enumerate(reports) if report]
    if not failed:
        return result
    host, kind, message = min(
        failed, key=lambda one: least is not None and one[1] == least.__name__
    )
    if own is None or (isinstance(own, Error) and _report(own) != [kind, message]):
        own = next(cls for cls in _kinds(Error) if cls.__name__ == kind)(f"host {host}: {message}")
    setattr(own, _SHARED, True)
    raise own


def on_first(function: Callable[[], T]) -> T:
    """Call `function` on host 0 alone. Every host gets its result, as JSON, or its error."""
    result: T = gather(together(lambda: function() if is_first() else None))[0]
    return result


def require_same(facts: Mapping[str, Any]) -> None:
    everyone = gather({name: json.dumps(value, sort_keys=True) for name, value in facts.items()})

    def compare() -> None:
        for host, theirs in enumerate(everyone):
            for name in sorted({*theirs, *everyone[0]}):
                if theirs.get(name) != everyone[0].get(name):
                    raise Refused(
                        f"The hosts disagree on {name}: host 0 has {everyone[0].get(name)}, and "
                        f"host {host} has {theirs.get(name)}. Give every host the same command, "
                        "config and data, and a run directory that they share."
                    )

    together(compare)


def is_shared(error: BaseException) -> bool:
    """Whether every host is known to be raising this error."""
    return hasattr(error, _SHARED)


def is_lost_peer(error: BaseException | None) -> bool:
    """A collective failed because another process is gone. XLA has no exception type for that."""
    from_xla = isinstance(error, RuntimeError | ValueError | TimeoutError) and count() > 1
    return from_xla and not isinstance(error, Error) and bool(_LOST_PEER.search(str(error)))


def _report(error: Exception) -> list[str]:
    if isinstance(error, Error):
        return [type(error).__name__, str(error)]
    return [Error.__name__, repr(error)]


def _kinds(base: type[Error]) -> Iterator[type[Error]]:
    yield base
    for kind in base.__subclasses__():
        yield from _kinds(kind)
