"""File operations that are durable when they return, and whose errors say which kind they are.

A path is on a local disk or in a bucket. A bucket has no folders of its own: one is there while
something is below it.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator

from jaxresume.errors import ReadFailed, SaveFailed
from jaxresume.storage import bucket, bucket_folders, guards
from jaxresume.storage.growing import GrowingObject
from jaxresume.storage.paths import Path as Path
from jaxresume.storage.paths import PathLike as PathLike
from jaxresume.storage.paths import resolve as resolve

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_GCSFUSE_ADVICE = "gcsfuse says that when it cannot rename a folder: use a gs:// path instead"


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReadFailed(
            f"Could not read {error.filename or path}: {error.strerror or error}. "
            "Nothing was changed. Try again when it can be read."
        ) from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveFailed(
            f"Could not write {error.filename or path}: {error.strerror or error}. "
            "Earlier checkpoints are untouched; mend the cause and run the same command again."
        ) from error


def is_local(path: PathLike) -> bool:
    """Whether the operating system can open `path`, so that it needs no network request."""
    return not bucket.holds(path)


def names(folder: Path) -> list[str]:
    """What is in `folder`; nothing if there is no such folder."""
    with reading(folder), contextlib.suppress(*_ABSENT):
        if bucket.holds(folder):
            return bucket.names(os.fspath(folder))
        return sorted(os.listdir(folder))
    return []


def numbered(folder: Path, suffix: str = "") -> list[int]:
    """The numbers n, rising, for which `folder` holds something named n + suffix."""
    return numbers_in(names(folder), suffix)


def numbers_in(listing: Iterable[str], suffix: str = "") -> list[int]:
    stems = (name.removesuffix(suffix) for name in listing if name.endswith(suffix))
    return sorted(int(stem) for stem in stems if stem.isdecimal() and str(int(stem)) == stem)


def read(path: Path) -> bytes | None:
    """The file's content, or None if there is no such file."""
    with reading(path), contextlib.suppress(*_ABSENT):
        return bucket.read(os.fspath(path)) if bucket.holds(path) else bytes(path.read_bytes())
    return None


def sizes(folder: Path) -> dict[str, int]:
    """The size of every file below `folder`, by its relative name."""
    found = {}
    with reading(folder):
        if bucket.holds(folder):
            objects = sorted(bucket.below(os.fspath(folder)).items())
            return {name: each.size for name, each in objects if not each.url.endswith("/")}
        for parent, _, files in os.walk(folder, onerror=_raise_unless_absent):
            for file in (os.path.join(parent, name) for name in files):
                with contextlib.suppress(*_ABSENT):
                    found[os.path.relpath(file, folder)] = os.stat(file).st_size
    return dict(sorted(found.items()))


def write(path: Path, content: bytes) -> None:
    """Create or replace a file in one atomic step."""
    draft = f"{path}.draft"
    with writing(path):
        if bucket.holds(path):
            bucket.write(os.fspath(path), content)
            return
        guards.check(path)
        with open(draft, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
        _sync(path.parent)


def make_folder(folder: Path, *, parents: bool = False) -> None:
    with writing(folder):
        if not bucket.holds(folder) and not os.path.isdir(folder):
            if parents and not os.path.exists(folder.parent):
                make_folder(folder.parent, parents=True)
            folder.mkdir(exist_ok=True)
            _sync(folder.parent)


def move(source: Path, target: Path) -> None:
    """One atomic step on a disk. In a bucket it is a copy, and then a deletion."""
    with writing(target):
        if bucket.holds(source):
            bucket.copy_all(os.fspath(source), os.fspath(target))
            remove(source)
            return
        guards.check(source)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno == errno.EMFILE:  # A rename opens no file, so this is gcsfuse's "no".
                error.strerror = f"{error.strerror}. {_GCSFUSE_ADVICE}"
            raise
        for parent in {source.parent, target.parent}:
            _sync(parent)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there. A link goes, and what it points to stays."""
    with writing(path), contextlib.suppress(FileNotFoundError):
        if bucket.holds(path):
            if not bucket.remove(os.fspath(path)):
                bucket_folders.remove_empty(os.fspath(path))
            return
        guards.check(path)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def sync_below(folder: Path) -> None:
    """Make everything below `folder` durable. Orbax does so for array data only."""
    if bucket.holds(folder):
        return
    with writing(folder):
        for parent, _, files in os.walk(folder, topdown=False, onerror=_raise_unless_absent):
            for name in (*files, "."):
                _sync(os.path.join(parent, name))


def free_space(folder: Path) -> int | None:
    return None if bucket.holds(folder) else shutil.disk_usage(folder).free


class Appender:
    """A new file that grows at its end. What is added is durable after the next `sync`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = (
                GrowingObject(os.fspath(path)) if bucket.holds(path) else _GrowingFile(path)
            )

    def add(self, content: bytes) -> None:
        """Never waits for the network."""
        with writing(self._path):
            self._file.add(content)

    def sync(self) -> None:
        with writing(self._path):
            self._file.sync()

    def close(self) -> None:
        with writing(self._path):
            self._file.close()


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
