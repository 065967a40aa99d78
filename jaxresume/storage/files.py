"""File operations that are durable when they return, and whose errors say which kind they are.

A path is on a local disk or in a bucket. A bucket has no folders of its own: one is there while
something is below it.
"""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxresume.errors import ReadFailed, SaveFailed
from jaxresume.storage.bucket import AT_ONCE
from jaxresume.storage.paths import resolve as resolve
from jaxresume.storage.store import File
from jaxresume.storage.store import Path as Path
from jaxresume.storage.store import PathLike as PathLike
from jaxresume.storage.stores import bucket_for
from jaxresume.storage.stores import store_for as store_for


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise read_failed(error.filename or path, error) from error


def read_failed(path: PathLike, error: OSError) -> ReadFailed:
    return ReadFailed(
        f"Could not read {path}: {error.strerror or error}. "
        "Nothing was changed. Try again when it can be read."
    )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveFailed(
            f"Could not write {error.filename or path}: {error.strerror or error}. "
            "Earlier checkpoints are untouched; fix the cause and run the same command again."
        ) from error


def find(path: PathLike) -> File | None:
    """The file at `path`. None if there is nothing, or a folder."""
    with reading(path):
        return store_for(path).find(path)


def exists(path: Path) -> bool:
    """Whether a file, a folder or a link is there."""
    with reading(path):
        return store_for(path).exists(path)


def names(folder: Path) -> list[str]:
    """What is in `folder`; nothing if there is no such folder."""
    with reading(folder):
        return store_for(folder).names(folder)


def folders(folder: Path) -> list[str]:
    """Those of its `names` that are folders, or links to folders."""
    with reading(folder):
        return store_for(folder).folders(folder)


def numbered(folder: Path, suffix: str = "") -> list[int]:
    """The numbers n, rising, for which `folder` holds something named n + suffix."""
    return numbers_in(names(folder), suffix)


def numbers_in(listing: Iterable[str], suffix: str = "") -> list[int]:
    stems = (name.removesuffix(suffix) for name in listing if name.endswith(suffix))
    return sorted(int(stem) for stem in stems if stem.isdecimal() and str(int(stem)) == stem)


def read(path: Path) -> bytes | None:
    """The file's content, or None if there is no such file."""
    with reading(path):
        return store_for(path).read(path)


def read_each(paths: Sequence[Path]) -> Iterator[bytes | None]:
    """Like `read`, for small files of one store. A bucket is asked for several at once."""
    if len(paths) < 2 or not bucket_for(paths[0]):
        yield from map(read, paths)
        return
    for start in range(0, len(paths), AT_ONCE):
        with ThreadPoolExecutor(AT_ONCE, "jaxresume-bucket") as pool:
            found = pool.map(read, paths[start : start + AT_ONCE])
        yield from found


def head(path: PathLike, count: int) -> bytes | None:
    """The file's first `count` bytes, or None if there is no such file."""
    with reading(path):
        found = find(path)
        return store_for(path).read_part(found, 0, count) if found else None


def sizes(folder: Path) -> dict[str, int]:
    """The size of every file below `folder`, by its relative name."""
    with reading(folder):
        return store_for(folder).sizes(folder)


def write(path: Path, content: bytes) -> None:
    """Create or replace a file in one atomic step."""
    with writing(path):
        store_for(path).write(path, content)


def make_folder(folder: Path, *, parents: bool = False) -> None:
    with writing(folder):
        store_for(folder).make_folder(folder, parents)


def require_writable(folder: Path) -> None:
    """Fail as `make_folder` or a write in it would, without trying. A bucket cannot tell."""
    if bucket_for(folder):
        return
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    with writing(folder):
        if not os.path.isdir(nearest):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def move(source: Path, target: Path) -> None:
    """One atomic step in a store that `renames`. In others it is a copy, and then a deletion."""
    with writing(target):
        store_for(source).move(source, target)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there. For a link, only the link is deleted."""
    with writing(path), contextlib.suppress(FileNotFoundError):
        store_for(path).remove(path)


def sync_below(folder: Path) -> None:
    """Make everything below `folder` durable. Orbax does so for array data only."""
    with writing(folder):
        store_for(folder).sync_below(folder)


def free_space(folder: Path) -> int | None:
    """In bytes, or None if the store has no limit."""
    return store_for(folder).free_space(folder)


class Appender:
    """A new file that grows at its end. What is added is durable after the next `sync`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = store_for(path).grow(path)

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
