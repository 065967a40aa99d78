"""A path that Orbax can use in a bucket which `etils.epath` cannot reach by itself.

Orbax writes its small files through such a path. Arrays go through TensorStore.
"""

import errno
import fnmatch
import io
import os
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any, ClassVar, Self

from etils.epath import gpath

if TYPE_CHECKING:
    from jaxresume.storage.bucket import Bucket


class BucketPath(gpath.PosixGPath):
    """Each `Bucket` makes its own subclass, since a path derives new paths from its class alone."""

    bucket: ClassVar["Bucket"]

    def exists(self) -> bool:
        return self.bucket.exists(self)

    def is_dir(self) -> bool:
        return bool(self.bucket.names(self))

    def is_file(self) -> bool:
        return self.bucket.find(self) is not None

    def iterdir(self) -> Iterator[Self]:
        return iter([self / name for name in self.bucket.names(self)])

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        found = [path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, first)]
        return iter([below for path in found for below in path.glob(rest)] if rest else found)

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        pass

    def rmtree(self, missing_ok: bool = False) -> None:
        self.bucket.remove(self)

    def unlink(self, missing_ok: bool = False) -> None:
        if found := self.bucket.find(self):
            self.bucket.service.delete(found)
        elif not missing_ok:
            raise self._absent()

    def open(self, mode: str = "r", **_: Any) -> IO[Any]:  # type: ignore[override]
        if mode in ("w", "wb"):
            file: io.BytesIO = _Upload(self)
        elif mode not in ("r", "rb"):
            raise ValueError(f"An object in a bucket cannot be opened with the mode {mode!r}.")
        elif (content := self.bucket.read(self)) is None:
            raise self._absent()
        else:
            file = io.BytesIO(content)
        return file if "b" in mode else io.TextIOWrapper(file, "utf-8")

    def _absent(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "No such object", os.fspath(self))


class _Upload(io.BytesIO):
    """The object is written when this is closed."""

    def __init__(self, path: BucketPath) -> None:
        super().__init__()
        self._path = path

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._path.bucket.write(self._path, content)
