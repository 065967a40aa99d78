"""Whether the holder of a lease is known to be dead. One that may be alive never counts as dead."""

import os
import socket
from typing import NamedTuple

from jaxresume.errors import Refused
from jaxresume.storage.documents import Document

# A launcher names each machine that it makes, and lists those that it has seen deleted.
_MACHINE, _DELETED = "JAXRESUME_MACHINE", "JAXRESUME_DELETED_MACHINES"


def describe_self() -> Document:
    """The fields of a lease by which others can later tell that this process is gone."""
    name = os.environ.get(_MACHINE, "").strip() or None
    if name in _deleted_machines():
        raise Refused(
            f"{_DELETED} lists {name}, but {_MACHINE} says that this is that machine. Give each "
            "new machine a name that was never used before."
        )
    process = _process(os.getpid())
    return {
        "machine": _machine(),
        "pid": os.getpid(),
        "started": process and [_clock(), process.started],
        "machine_name": name,
    }


def has_died(fields: Document) -> bool:
    """Whether the holder with these `describe_self` fields is dead. Old leases have fewer."""
    name = fields.get("machine_name")
    if name in _deleted_machines() and name != os.environ.get(_MACHINE, "").strip():
        return True
    if not fields.get("machine") or fields["machine"] != _machine():
        return False
    try:
        os.kill(fields["pid"], 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass  # Another user's process has that id.
    if (now := _process(fields["pid"])) is None:
        return False
    clock, started = fields.get("started") or (None, None)
    is_another = clock == _clock() and started != now.started  # The id was given out again.
    return now.is_zombie or is_another


def _deleted_machines() -> list[str]:
    return os.environ.get(_DELETED, "").replace(",", " ").split()


def _machine() -> str | None:
    """An id of this boot and PID namespace. Within it, a process id has only one meaning."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return (
                f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
            )
    except OSError:
        return None


def _clock() -> str:
    """This process's time namespace. Start times can be compared only within one namespace."""
    try:
        return os.readlink("/proc/self/ns/time")
    except OSError:
        return ""


class _Process(NamedTuple):
    started: int  # in clock ticks since the boot
    is_zombie: bool  # It has ended, and its parent has not yet asked how.


def _process(pid: int) -> _Process | None:
    """What /proc says of a process. None if it is absent, or /proc is another namespace's."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        with open(f"/proc/{pid}/stat", "rb") as file:
            # See proc_pid_stat(5). The command's name, in brackets, may hold any character.
            fields = file.read().rpartition(b")")[2].split()
        state, threads, started = fields[0], int(fields[17]), int(fields[19])
    except (OSError, IndexError):
        return None
    # The first thread shows as a zombie once it has ended, even if others still run.
    return _Process(started, state == b"Z" and threads <= 1)
