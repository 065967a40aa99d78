"""The store for paths on a local or a network file system."""

import contextlib
import errno
import glob
import os
import shutil
from collections.abc import Collection, Iterator
from typing import BinaryIO, Self

from etils import epath
from etils.epath import gpath

from jaxresume.messages import log
from jaxresume.storage import guards, mounts
from jaxresume.storage.lease_places import OnDisk
from jaxresume.storage.store import File, Growing, LeasePlace, Path, PathLike, Retries

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_GCSFUSE_ADVICE = "gcsfuse says that when it cannot rename a folder: use a gs:// path instead"


class Disk:
    renames = appends = True
    poll_seconds = 0.2

    def find(self, path: PathLike) -> File | None:
        return File(os.fspath(path), os.path.getsize(path)) if os.path.isfile(path) else None

    def exists(self, path: Path) -> bool:
        return os.path.lexists(path)

    def names(self, folder: Path) -> list[str]:
        with contextlib.suppress(*_ABSENT):
            return sorted(os.listdir(folder))
        return []

    def folders(self, folder: Path) -> list[str]:
        return [name for name in self.names(folder) if os.path.isdir(os.path.join(folder, name))]

    def sizes(self, folder: Path) -> dict[str, int]:
        found = {}
        for parent, _, files in os.walk(folder, onerror=_raise_unless_absent):
            for file in (os.path.join(parent, name) for name in files):
                with contextlib.suppress(*_ABSENT):
                    found[os.path.relpath(file, folder)] = os.stat(file).st_size
        return dict(sorted(found.items()))

    def read(self, path: Path) -> bytes | None:
        with contextlib.suppress(*_ABSENT):
            return bytes(path.read_bytes())
        return None

    def read_part(self, file: File, start: int, count: int) -> bytes:
        with open(file.path, "rb") as opened:
            opened.seek(start)
            return opened.read(count)

    def open(self, path: Path) -> BinaryIO:
        return open(path, "rb")

    def write(self, path: Path, content: bytes) -> None:
        draft = f"{path}.draft"
        guards.check(path)
        with open(draft, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
        _sync(path.parent)

    def grow(self, path: Path) -> Growing:
        return _GrowingFile(path)

    def make_folder(self, folder: Path, parents: bool) -> None:
        if not os.path.isdir(folder):
            if parents and not os.path.exists(folder.parent):
                self.make_folder(folder.parent, parents)
            folder.mkdir(exist_ok=True)
            _sync(folder.parent)

    def copy(self, source: Path, target: Path, last: Collection[str] = ()) -> None:
        if not os.path.isdir(source):
            shutil.copyfile(source, target)
            return
        self.make_folder(target, parents=False)
        for name in sorted(os.listdir(source), key=lambda name: name in last):
            self.copy(source / name, target / name)

    def move(self, source: Path, target: Path) -> None:
        guards.check(source)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno == errno.EMFILE:  # A rename opens no file, so this is gcsfuse's "no".
                error.strerror = f"{error.strerror}. {_GCSFUSE_ADVICE}"
            raise
        for parent in {source.parent, target.parent}:
            _sync(parent)

    def remove(self, path: Path) -> None:
        guards.check(path)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)

    def remove_hidden_folders(self, folder: Path) -> None:
        pass

    def sync_below(self, folder: Path) -> None:
        for parent, _, files in os.walk(folder, topdown=False, onerror=_raise_unless_absent):
            for name in (*files, "."):
                _sync(os.path.join(parent, name))

    def drop_from_memory(self, folder: Path) -> None:
        if not hasattr(os, "posix_fadvise"):  # macOS
            return
        for parent, _, files in os.walk(folder):
            for name in files:
                # It is only advice, so a refusal or a file that has just gone does not matter.
                with contextlib.suppress(OSError), open(os.path.join(parent, name), "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def free_space(self, folder: Path) -> int | None:
        return shutil.disk_usage(folder).free

    def lease_place(self, directory: Path) -> LeasePlace:
        return OnDisk(directory)

    def literal(self, path: Path) -> Path:
        return _LiteralPath(path)

    def kvstore(self, path: PathLike) -> None:
        return None

    def limit_libraries(self) -> Retries | None:
        return None

    def warn_of_settings(self, folder: Path) -> None:
        if mounts.is_gcsfuse(folder):
            log.warning(
                f"{folder.parent} is in a bucket that gcsfuse has mounted. A lock there does "
                "not keep out other machines, and a kill can leave a checkpoint half renamed. "
                "Give the run directory as gs://BUCKET/PATH instead."
            )


@epath.register_path_cls
class _LiteralPath(gpath.PosixGPath):
    """A local path whose own name is never a pattern.

    Orbax finds each process's store with `glob`, and etils joins the folder's name to the pattern
    unescaped. Under `lr[0.1]` it would find none, and skip the merge.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return (self / name for name in glob.glob(pattern, root_dir=os.fspath(self)))


class _GrowingFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._new = True
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def add(self, content: bytes) -> None:
        while content:
            content = content[os.write(self._descriptor, content) :]

    def sync(self) -> None:
        os.fsync(self._descriptor)
        if self._new:
            _sync(self._path.parent)
            self._new = False

    def close(self) -> None:
        try:
            self.sync()
        finally:
            os.close(self._descriptor)


def _sync(path: PathLike) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, _ABSENT):
        raise error
