"""The state of `train --check`, during which nothing is written and no weights are read.

A check runs the same code as a launch. That code calls the user's task, which calls back into this
package, also on other threads. No argument could be passed along that path, so the few places that
must behave differently in a check ask `current()`.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jaxresume import messages
from jaxresume.errors import Error

# The largest download that a check makes for data that can only be read whole.
_MOST_BYTES = 256 * 2**20


class CannotCheck(Error):
    """A check has to stop here, although a launch would continue. The message says why."""


@dataclass(frozen=True)
class Machines:
    """The machines on which the launch would run."""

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
        """Add a line `not checked` to the summary."""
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
    """In a check, stop. Call it after the weights' shapes are checked, before they are read."""
    if _current:
        raise CannotCheck("their names and shapes fit, but their values are not read")


def require_small(name: str, size: int) -> None:
    """In a check, stop if `size` is too large. Call it before a whole file is downloaded."""
    if _current and size > _MOST_BYTES:
        raise CannotCheck(f"{name} can only be read whole, and has {messages.size(size)}")


def require_at_hand(name: str) -> None:
    """With `--remote`, stop at a local path outside the working directory, which is not sent."""
    if _current and _current.machines.is_remote and "://" not in name:
        first = os.path.normpath(name).split(os.sep)[0]
        if first in ("", os.pardir) or first.startswith(("~", "${")):
            raise CannotCheck(f"{name} is outside the working directory, so it is a remote file")
