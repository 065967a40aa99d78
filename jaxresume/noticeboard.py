"""Small notes between hosts, kept by JAX's coordinator on host 0.

Unlike a collective, the notes can be used from any thread, and while another host is stuck or gone.
Do not use them before all hosts have joined: XLA would abort the process.
"""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import distributed

from jaxresume import messages
from jaxresume.messages import log

_FIRST_REMINDER_SECONDS = 10
_REMINDER_SECONDS = 120
_MOST_NAMES = 8


@dataclass(frozen=True)
class Timeouts:
    """In seconds. `jr.connect` describes them."""

    join: int = 1800
    heartbeat: int = 100
    exit: int = 3600


class Unreachable(Exception):
    """Host 0 is gone, or the program has shut `jax.distributed` down."""


def post(topic: str, value: Any) -> None:
    """Replace this host's note on `topic`."""
    key = f"jaxresume/{topic}/{distributed.global_state.process_id}"
    try:
        _client().key_value_set(key, json.dumps(value), allow_overwrite=True)
    except jax.errors.JaxRuntimeError as error:
        raise Unreachable from error


def read(topic: str) -> dict[int, Any]:
    """The note on `topic` of each host that has posted one."""
    try:
        notes = _client().key_value_dir_get(f"jaxresume/{topic}/")
    except jax.errors.JaxRuntimeError as error:
        raise Unreachable from error
    return {int(key.rpartition("/")[2]): json.loads(value) for key, value in notes}


def wait_for_all(name: str, seconds: int) -> None:
    """Wait until every host has called this with `name`. A host that is lost ends the wait."""
    _client().wait_at_barrier(f"jaxresume/{name}", seconds * 1000)


def other_hosts() -> list[int]:
    state = distributed.global_state
    count = state.num_processes if state.client else 0
    return [host for host in range(count) if host != state.process_id]


def name_hosts(hosts: Sequence[int]) -> str:
    more = f" and {len(hosts) - _MOST_NAMES} more" if len(hosts) > _MOST_NAMES else ""
    return f"host{'s' * (len(hosts) != 1)} {', '.join(map(str, hosts[:_MOST_NAMES]))}{more}"


class Wait:
    """Times a wait for other hosts, and logs a reminder of it now and then."""

    def __init__(self, first_reminder: float = _FIRST_REMINDER_SECONDS) -> None:
        self._began, self._next_reminder = time.monotonic(), first_reminder

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def reminder_is_due(self) -> bool:
        return self.seconds >= self._next_reminder

    def remind(self, awaited: str, advice: str = "") -> None:
        if self.reminder_is_due:
            self._next_reminder = self.seconds + _REMINDER_SECONDS
            waited = messages.duration(round(self.seconds))
            text = f"Waiting for {awaited} ({waited} so far). {advice}".rstrip()
            # `handle` bypasses the logger's level, which hides warnings on hosts other than 0.
            log.handle(log.makeRecord(log.name, logging.WARNING, __file__, 0, text, (), None))


def _client() -> Any:
    if (client := distributed.global_state.client) is None:
        raise Unreachable
    return client
