"""One writer to a folder: a file lock, which the kernel frees when its process dies.

In a bucket, and on a file system that has no locks, it is a lease.
"""

import contextlib
import errno
import fcntl
import os
import socket
import tempfile
import time
import weakref
from collections.abc import Iterator
from typing import IO

from jaxresume.errors import Refused, SaveFailed
from jaxresume.messages import log
from jaxresume.storage import files, lease, lease_places
from jaxresume.storage.files import Path, PathLike
from jaxresume.storage.lease import HasEnded, InUse, Lease
from jaxresume.storage.stores import bucket_for

FILE = "lock"
NAMES = (FILE, lease_places.BUCKET_NAME, lease_places.DISK_NAME)
# A reader that asks whether the run is alive holds the lock for an instant.
_TIMEOUT_SECONDS = 0.5
_POLL_SECONDS = 0.1
_UNSIGNED = "a process that is starting"
# How file systems say that they have no locks. 524 is the Linux kernel's own ENOTSUPP.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)


class Lock:
    """The right to write to a run. Refused while another process has it."""

    def __init__(self, directory: Path, has_ended: HasEnded | None = None) -> None:
        self._file = None if bucket_for(directory) else _FileLock(directory)
        self._lease: Lease | None = None
        try:
            with files.writing(directory):
                self._acquire(directory, has_ended)
        except BaseException:
            self.release()
            raise

    def _acquire(self, directory: Path, has_ended: HasEnded | None) -> None:
        if self._file and self._file.acquire():
            if lease.is_on_disk(directory):  # Its holder may be on a machine that has no locks.
                Lease(directory, describe_process(), has_ended).release()
        else:
            self._lease = Lease(directory, describe_process(), has_ended)

    @property
    def lease_token(self) -> str | None:
        """The token that a later process passes to `has_ended`. None for a file lock."""
        return self._lease.token if self._lease else None

    def sign(self) -> None:
        """Record who holds the lock. This is a separate step, so that a refusal changes no file."""
        if self._file and self._lease:  # A lease names its holder from the start.
            self._file.warn_of_a_signature()
        elif self._file:
            self._file.sign()

    def check(self) -> None:
        """Fail unless this process still is the writer. Cheap enough for the training thread."""
        for held in self._parts():
            held.check()

    def confirm(self) -> None:
        """Like `check`, for a change that cannot be undone. With a lease, it asks the store."""
        self.check()
        if self._lease:
            self._lease.confirm()

    def release(self) -> None:
        for held in self._parts():
            held.release()

    def _parts(self) -> "list[_FileLock | Lease]":
        return [part for part in (self._file, self._lease) if part]


def holder(directory: Path) -> str | None:
    """Who is writing to the run, if anyone. Changes nothing, and does not wait."""
    if is_lease(directory):
        return lease.holder(directory)
    path = directory / FILE
    with (
        files.reading(path),
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        open(path, "rb") as file,
    ):
        try:
            _flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return _signature(path) or _UNSIGNED
    return None


def is_lease(directory: Path) -> bool:
    """Whether the folder's writer, if it has one, holds a lease instead of a file lock."""
    return bool(bucket_for(directory)) or lease.is_on_disk(directory)


@contextlib.contextmanager
def wait_for(folder: PathLike) -> Iterator[None]:
    """Hold the lock of a local folder, once it is free. Failures are `OSError`s."""
    directory = Path(folder)
    with open(directory / FILE, "wb") as file, contextlib.ExitStack() as held:
        if not _flock(file, fcntl.LOCK_EX):
            held.callback(_wait_for_lease(directory).release)
        yield


def works_in(folder: Path) -> bool:
    """False if the file system under this folder, which need not exist yet, has no locks."""
    if bucket_for(folder):
        return True
    existing = next(filter(os.path.isdir, (folder, *folder.parents)))
    # Any other failure is reported by the write that the caller is about to make.
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=existing) as file:
        return _flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return True


def _wait_for_lease(directory: Path) -> Lease:
    while True:
        if lease.holder(directory) is None:
            with contextlib.suppress(InUse):
                return Lease(directory, describe_process())
        time.sleep(_POLL_SECONDS)


def _flock(file: IO[bytes], operation: int) -> bool:
    """False if the file system has no locks."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return False
        raise
    return True


def _signature(path: Path) -> str:
    return (files.read(path) or b"").decode(errors="replace").strip()


class _FileLock:
    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE
        with files.writing(self._path):
            self._file = open(self._path, "a+b", buffering=0)  # noqa: SIM115
        _held.add(self)

    def acquire(self) -> bool:
        """False if the file system has no locks."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                return _flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
            except OSError as error:
                raise Refused(
                    f"Cannot lock {self._path}: {error.strerror}. Choose another file system."
                ) from error
        raise lease.in_use(self._path.parent, _signature(self._path) or _UNSIGNED)

    def sign(self) -> None:
        with files.writing(self._path):
            self._file.truncate(0)
            self._file.write(f"{describe_process()}\n".encode())

    def warn_of_a_signature(self) -> None:
        """Warn if the last writer used a file lock, which the holder of a lease cannot see."""
        if signature := _signature(self._path):
            log.warning(
                f"File locks do not work in {self._path.parent} on this machine, but they did for "
                f"its last writer: {signature}. If that process is still running, stop one of them."
            )
            with files.writing(self._path):
                self._file.truncate(0)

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
    """Close the inherited locks, so that a worker which outlives its parent does not hold them."""
    for lock in _held:
        lock.release()


os.register_at_fork(after_in_child=_let_go_in_child)
