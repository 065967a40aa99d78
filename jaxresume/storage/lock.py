"""One writer to a run: a file lock, which the kernel frees when its process dies, or a lease."""

import contextlib
import fcntl
import os
import socket
import time
import weakref

from jaxresume.errors import Refused, SaveFailed
from jaxresume.storage import bucket, files, lease
from jaxresume.storage.files import Path

_NAME = "lock"
NAMES = (_NAME, lease.NAME)
# A reader that asks whether the run is alive holds the lock for an instant.
_PATIENCE = 0.5


class Lock:
    """The right to write to a run. Refused while another process has it."""

    def __init__(self, directory: Path) -> None:
        in_bucket = bucket.holds(directory)
        self._held = (
            lease.Lease(directory, describe_process()) if in_bucket else _FileLock(directory)
        )

    def sign(self) -> None:
        """Say who holds the lock. This is apart from taking it, so a refusal leaves no trace."""
        self._held.sign()

    def check(self) -> None:
        """Fail unless this process still is the writer. Cheap enough for the training thread."""
        self._held.check()

    def release(self) -> None:
        self._held.release()


def holder(directory: Path) -> str | None:
    """Who is writing to the run, if anyone. Changes nothing, and does not wait."""
    if bucket.holds(directory):
        return lease.holder(directory)
    path = directory / _NAME
    with (
        files.reading(path),
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        open(path, "rb") as file,
    ):
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return _signature(path)
    return None


def _signature(path: Path) -> str:
    text = (files.read(path) or b"").decode(errors="replace").strip()
    return text or "a process that is starting"


class _FileLock:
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
        raise Refused(
            f"The run {self._path.parent} is in use by {_signature(self._path)}. "
            "Wait for it to end, stop it, or choose another run directory."
        )

    def sign(self) -> None:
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


_held: weakref.WeakSet[_FileLock] = weakref.WeakSet()


def _let_go_in_child() -> None:
    """A forked worker that outlived its parent would otherwise keep the run locked."""
    for lock in _held:
        lock.release()


os.register_at_fork(after_in_child=_let_go_in_child)
