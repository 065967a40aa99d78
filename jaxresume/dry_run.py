"""A launch that is only checked: it writes nothing, reads no weights, and stands in for others.

The check takes the launch's own path, which leads through the user's task and back into this
package, also on other threads. So the few places that must act otherwise ask `current()`.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jaxresume import messages
from jaxresume.errors import Error

# The most that a check downloads of data that can only be read whole.
_MOST_BYTES = 256 * 2**20


class CannotCheck(Error):
    """The launch would go on from here, and a check cannot. The message says why."""


@dataclass(frozen=True)
class Machines:
    """Those that the launch is for."""

    platform: str  # cpu, gpu or tpu
    devices: int
    hosts: int = 1
    is_this_one: bool = True
    is_remote: bool = False  # They may have files, packages and credentials that are missing here.


@dataclass(frozen=True)
class DryRun:
    machines: Machines
    scratch: Path  # for files that must be on a disk to be read; it is deleted afterwards
    unchecked: list[str] = field(default_factory=list)

    def leave_out(self, what: str) -> None:
        """Note something that only the launch can tell."""
        if what not in self.unchecked:
            self.unchecked.append(what)


_current: DryRun | None = None


def current() -> DryRun | None:
    return _current


@contextlib.contextmanager
def active(machines: Machines) -> Iterator[DryRun]:
    global _current
    with tempfile.TemporaryDirectory(prefix="jaxresume-check-") as scratch:
        _current = DryRun(machines, Path(scratch))
        try:
            yield _current
        finally:
            _current = None


def stop_before_weights() -> None:
    """Call it where weights have been found to fit, and would now be read."""
    if _current:
        raise CannotCheck("their names and shapes fit, but their values are not read")


def require_small(name: str, size: int) -> None:
    """Call it before data in a bucket is downloaded whole."""
    if _current and size > _MOST_BYTES:
        raise CannotCheck(f"{name} can only be read whole, and has {messages.size(size)}")


def require_at_hand(name: str) -> None:
    """Remote machines get the working directory. Any other local path means a file of theirs."""
    if _current and _current.machines.is_remote and "://" not in name:
        first = os.path.normpath(name).split(os.sep)[0]
        if first in ("", os.pardir) or first.startswith(("~", "${")):
            raise CannotCheck(f"{name} is outside the working directory, so it is a remote file")
