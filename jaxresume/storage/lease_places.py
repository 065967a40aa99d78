"""Where a lease is kept: in a bucket or on a disk.

Both replace a lease only if it is still the version that the caller saw.
"""

import contextlib
import errno
import os
import shutil
import tempfile
import time
import uuid

from jaxresume.storage.service import Conflict, Service
from jaxresume.storage.store import File, Limits, Path, Version

BUCKET_NAME = "lease.json"
DISK_NAME = "lock.lease"

_ABSENT = (FileNotFoundError, NotADirectoryError)
_NOT_EMPTY = (errno.ENOTEMPTY, errno.EEXIST)
# A file that looks older or newer than this is compared with the file system's own clock.
_RECENT_SECONDS = 10.0


class InBucket:
    """The lease is an object, and its generation is the version."""

    has_one_clock = True

    def __init__(self, service: Service, directory: Path) -> None:
        self._service, self.path = service, directory / BUCKET_NAME
        self._url = os.fspath(self.path)

    def read(self, limits: Limits) -> Version | None:
        while found := self._service.find(self._url, limits):
            content = self._service.read(self._url, found.generation, limits)
            if content is not None:  # Otherwise it was renewed between the two requests.
                return Version(found.generation, content, found.age)
        return None

    def replace(self, old: Version | None, content: bytes, limits: Limits) -> bool:
        try:
            self._service.write(self._url, content, old.name if old else 0, limits)
        except Conflict:
            return False
        return True

    def delete(self, old: Version, limits: Limits) -> None:
        self._service.delete(File(self._url, 0, old.name), limits)

    def require_one_winner(self, content: bytes, limits: Limits) -> None:
        self._service.require_preconditions(self._url, content, limits)


class OnDisk:
    """The lease is the only file in the folder `held`, and its random name is the version.

    The file server decides every race. Only one process can rename or delete a file of a given
    name, and a folder cannot be renamed over one that holds a file.
    """

    has_one_clock = False  # On Lustre, a file's time comes from the machine that wrote it.

    def __init__(self, directory: Path) -> None:
        self.path = directory / DISK_NAME
        self._held = self.path / "held"

    def read(self, limits: Limits) -> Version | None:
        while name := self._name():
            # If the file is gone, it was renewed after the listing.
            with contextlib.suppress(FileNotFoundError), open(self._held / name, "rb") as file:
                return Version(name, file.read(), self._age(os.fstat(file.fileno()).st_mtime))
        return None

    def replace(self, old: Version | None, content: bytes, limits: Limits) -> bool:
        try:
            if old and old.content == content:
                os.utime(self._held / str(old.name))
                os.rename(self._held / str(old.name), self._held / uuid.uuid4().hex)
                return True
            if old:
                os.unlink(self._held / str(old.name))
        except FileNotFoundError:
            return False
        return self._create(content)

    def delete(self, old: Version, limits: Limits) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._held / str(old.name))
        for folder in (self._held, self.path):
            _remove_if_empty(folder)

    def require_one_winner(self, content: bytes, limits: Limits) -> None:
        pass

    def _name(self) -> str | None:
        with contextlib.suppress(*_ABSENT):
            return max(os.listdir(self._held), default=None)
        return None

    def _create(self, content: bytes) -> bool:
        draft = self.path / uuid.uuid4().hex
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path)
        try:
            os.mkdir(draft)
            (draft / draft.name).write_bytes(content)
            _remove_if_empty(self._held)  # Not every file system renames over an empty folder.
            os.rename(draft, self._held)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            # With ENOENT, the last holder has just removed the outer folder.
            if error.errno in (*_NOT_EMPTY, errno.ENOENT):
                return False
            raise
        return True

    def _age(self, written: float) -> float:
        age = time.time() - written
        if abs(age) > _RECENT_SECONDS:
            # A reader that may not write has only its own clock to go by.
            with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=self.path) as new:
                age = os.fstat(new.fileno()).st_mtime - written
        return age


def _remove_if_empty(folder: Path) -> None:
    try:
        os.rmdir(folder)
    except OSError as error:
        if error.errno not in (*_NOT_EMPTY, errno.ENOENT):
            raise
