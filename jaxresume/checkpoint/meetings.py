"""Exchanges between the saving threads of all hosts.

They go through JAX's coordinator. A collective from such a thread could reach the devices before
a step on one host and after it on another, and both would wait for ever.
"""

from collections.abc import Callable
from typing import TypeVar

from jaxresume import hosts, noticeboard
from jaxresume.errors import SaveFailed

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 1200  # as in Orbax. A host that fails or is lost is noticed much sooner.


class FailedElsewhere(SaveFailed):
    """Another host could not do its part of a save, and reports the error itself."""


class Meetings:
    """The exchanges of one save. `number` is the same on every host, and new for each save."""

    def __init__(self, number: int) -> None:
        self._number = number

    def together(self, topic: str, function: Callable[[], T]) -> T:
        """Call `function` on each host. If it fails on any, it fails on all."""
        if hosts.count() == 1:
            return function()
        try:
            result = function()
        except Exception as error:
            self._meet(topic, str(error) or repr(error))
            raise
        self._meet(topic, None)
        for host, failure in sorted(noticeboard.read(f"save/{topic}").items()):
            if failure:
                raise FailedElsewhere(f"host {host}: {failure}")
        return result

    def collect(self, topic: str, value: T) -> list[T]:
        """On host 0, each host's `value`, which must be JSON. The others get an empty list."""
        if hosts.count() == 1:
            return [value]
        self._meet(topic, value)
        notes = noticeboard.read(f"save/{topic}") if hosts.is_first() else {}
        return [notes[host] for host in sorted(notes)]

    def _meet(self, topic: str, note: object) -> None:
        # This replaces the last save's note. No save begins before that one has ended everywhere.
        noticeboard.post(f"save/{topic}", note)
        noticeboard.wait_for_all(f"save/{self._number}/{topic}", _LONGEST_WAIT_SECONDS)
