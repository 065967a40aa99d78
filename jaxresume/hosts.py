"""Blocking exchanges between hosts, for starts, saves and failures. On one host they cost nothing.

They are collectives, so every host must call them in the same order, from the main thread.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxresume import peers
from jaxresume.errors import Error, Refused, as_report, from_report

T = TypeVar("T")


def count() -> int:
    return int(jax.process_count())


def is_first() -> bool:
    return jax.process_index() == 0


def compile_alike() -> None:
    """On several CPU hosts, leave file names and line numbers out of compiled code.

    With JAX 0.12, an all-reduce on CPUs hangs if these differ between the hosts, as they do when
    the hosts start the program in different ways.
    """
    if count() > 1 and jax.default_backend() == "cpu":
        jax.config.update("jax_traceback_in_locations_limit", 0)


def gather(value: Any) -> list[Any]:
    """Each host's `value`, which must be JSON."""
    if count() == 1:
        return [value]
    peers.count_exchange()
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
    reports = gather(own and as_report(own))
    failed = [(host, report) for host, report in enumerate(reports) if report]
    if not failed:
        return result
    host, report = min(failed, key=lambda one: least is not None and one[1][0] == least.__name__)
    if own is None or (isinstance(own, Error) and as_report(own) != report):
        own = from_report(host, report)
    peers.mark_shared(own)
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


def is_lost_peer(error: BaseException | None) -> bool:
    """Whether `error` came about because another process is gone. This may take some seconds."""
    return peers.explain(error) is not error
