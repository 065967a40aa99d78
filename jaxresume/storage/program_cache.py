"""The files of JAX's compilation cache, in a bucket or in a run's directory.

They have the names that JAX gives them. JAX's own code for them cannot reach S3, waits without
limit for a bucket that does not answer, and needs file locks to bound their size.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator

from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.storage import files
from jaxresume.storage.store import File, Limits, Path
from jaxresume.storage.stores import bucket_for

FOLDER = "compilation-cache"  # in a run's directory

_SUFFIX = "-cache"
_LIMIT_IN_A_RUN = 2**31
# Compiling again is better than a long wait.
_IMPATIENT = Limits(timeout=10.0, retry_timeout=3.0)


def is_for(place: str) -> bool:
    """Whether a cache at `place` needs a `ProgramCache`. Elsewhere, JAX's own code works."""
    return bool(bucket_for(place)) or os.path.basename(os.path.normpath(place)) == FOLDER


def is_nowhere(place: str) -> bool:
    """Whether `place` is a URL that neither jaxresume nor JAX can open."""
    try:
        Path(place)
    except KeyError:
        return True
    return False


class ProgramCache:
    """A cache that never raises. After a failed read or write it warns once, and stops trying."""

    def __init__(self, place: str, limit: int | None) -> None:
        """`limit` is in bytes. If it is None, only a cache in a run's directory has one."""
        self._path = place  # JAX reads this name.
        self._limit, self._bucket = limit, bucket_for(place)
        self._can_read = self._can_write = True
        self._in_use: set[str] = set()
        self._sizes: dict[str, int] | None = None

    def get(self, key: str) -> bytes | None:
        if not self._can_read:
            return None
        try:
            path = self._folder() / f"{key}{_SUFFIX}"
            self._in_use.add(path.name)
            if self._bucket:
                return self._bucket.service.read(os.fspath(path), limits=_IMPATIENT)
            with contextlib.suppress(OSError):  # It is missing, or the cache is read-only.
                os.utime(path)
            return files.read(path)
        except (OSError, Error) as error:
            self._can_read = self._can_write = False
            log.warning(
                f"Going on without the compilation cache {self._path}, which cannot be read: "
                f"{_cause(error)}"
            )
            return None

    def put(self, key: str, value: bytes) -> None:
        """Replaces an entry that is there."""
        if not self._can_write or self._limit == 0:
            return
        with self._writing():
            path = self._folder() / f"{key}{_SUFFIX}"
            self._in_use.add(path.name)
            if self._bucket:
                self._bucket.service.write(os.fspath(path), value, limits=_IMPATIENT)
            else:
                # Another process may be writing the same entry.
                draft = path.parent / f"{uuid.uuid4().hex}-draft{_SUFFIX}"
                files.make_folder(path.parent, parents=True)
                draft.write_bytes(value)
                os.replace(draft, path)
            self._keep_within_limit(path, len(value))

    def _folder(self) -> Path:
        return files.resolve(self._path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, Error) as error:
            self._can_write = False
            log.warning(
                f"The next start will compile again, since the compilation cache {self._path} "
                f"cannot be written: {_cause(error)}"
            )

    def _keep_within_limit(self, added: Path, size: int) -> None:
        """Delete the oldest entries, but none that this process has asked for."""
        folder = added.parent
        if self._limit is None and folder.name != FOLDER:
            return
        if self._sizes is None:
            self._sizes = {name: x for name, x in files.sizes(folder).items() if _is_entry(name)}
        self._sizes[added.name] = size
        excess = sum(self._sizes.values()) - (self._limit or _LIMIT_IN_A_RUN)
        # The user's own folder may have the same name.
        if excess <= 0 or (self._limit is None and not files.find(folder.parent / "run.json")):
            return
        found = self._list(folder)
        for name in sorted(self._sizes.keys() - self._in_use, key=lambda x: -_age(found.get(x))):
            if excess > 0:
                files.remove(folder / name)
                excess -= self._sizes.pop(name)

    def _list(self, folder: Path) -> dict[str, File]:
        if self._bucket:
            return self._bucket.below(folder)
        found = {}
        for entry in os.scandir(folder):
            with contextlib.suppress(FileNotFoundError):
                about = entry.stat()
                found[entry.name] = File(
                    entry.path, about.st_size, age=time.time() - about.st_mtime
                )
        return found


def _is_entry(name: str) -> bool:
    return name.endswith(_SUFFIX) and "/" not in name


def _age(file: File | None) -> float:
    return (file and file.age) or 0.0


def _cause(error: BaseException) -> str:
    """The error's cause, without the advice of a `ReadFailed` or a `SaveFailed`."""
    cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
    return str(getattr(cause, "strerror", None) or cause)
