"""One writer to a run: a file lock, which the kernel frees when its process dies."""

import contextlib
import fcntl
import os
import socket
import time
import weakref

from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage import files
from jaxresume.storage.files import Path

_NAME = "lock"
# A reader that asks whether the run is alive holds the lock for an instant.
_PATIENCE = 0.5


class Lock:
    def __init__(self, directory: Path) -> None:
        self._path = directory / _NAME
        with files.writing(self._path):
            self._file = open(self._path, "a+b", buffering=0)  # noqa: SIM115
        _held.add(self)
        try:
            self._acquire()
        except BaseException:
            self.release()
            raise

    def _acquire(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
            except OSError as error:
                raise Refused(
                    f"Cannot lock {self._path}: {error.strerror}. Keep the run on a file system "
                    "that has locks (for Lustre, one mounted with -o flock)."
                ) from error
            else:
                return
        holder = (files.read(self._path) or b"").decode(errors="replace").strip()
        raise Refused(
            f"The run {self._path.parent} is in use by {holder or 'a process that is starting'}. "
            "Wait for it to end, stop it, or choose another run directory."
        )

    def sign(self) -> None:
        """Say who holds the lock. This is apart from taking it, so a refusal writes nothing."""
        with files.writing(self._path):
            self._file.truncate(0)
            self._file.write(f"{describe_process()}\n".encode())

    def check(self) -> None:
        """Fail if the directory is gone: Orbax would make it anew and carry on."""
        with files.writing(self._path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._file.fileno())):
                return
        raise SaveFailed(
            f"The run directory {self._path.parent} was deleted, moved or replaced while the run "
            "was using it, so nothing more can be saved there."
        )

    def release(self) -> None:
        self._file.close()


def describe_process() -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S %Z")
    return f"process {os.getpid()} on {socket.gethostname()}, since {since}"


_held: weakref.WeakSet[Lock] = weakref.WeakSet()


def _let_go_in_child() -> None:
    """A forked worker that outlived its parent would otherwise keep the run locked."""
    for lock in _held:
        lock.release()


os.register_at_fork(after_in_child=_let_go_in_child)
