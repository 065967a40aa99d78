"""The store for objects in a bucket, of any provider. Nothing is cached."""

import errno
import io
import os
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from jaxresume.storage.bucket_path import BucketPath
from jaxresume.storage.growing import GrowingObject
from jaxresume.storage.lease_places import InBucket
from jaxresume.storage.service import Service
from jaxresume.storage.store import File, Growing, LeasePlace, Path, PathLike, Retries

AT_ONCE = 8  # The client keeps ten connections.
# A request that moves no byte for this long has failed.
_SILENCE_SECONDS = 30


class Bucket:
    renames = appends = False
    poll_seconds = 2.0

    def __init__(self, service: Service) -> None:
        self.service = service
        self._path_type: type[Path] = type("BucketPath", (BucketPath,), {"bucket": self})

    def find(self, path: PathLike) -> File | None:
        return self.service.find(os.fspath(path))

    def exists(self, path: Path) -> bool:
        return bool(self.find(path) or self.names(path))

    def names(self, folder: Path) -> list[str]:
        objects, folders = self._children(folder)
        return sorted(objects | folders)

    def folders(self, folder: Path) -> list[str]:
        return sorted(self._children(folder)[1])

    def below(self, folder: PathLike) -> dict[str, File]:
        """Every object below `folder` by its relative name, placeholders for folders included."""
        prefix = _inside(folder)
        return {found.path.removeprefix(prefix): found for found in self.service.listing(prefix)[0]}

    def sizes(self, folder: Path) -> dict[str, int]:
        objects = sorted(self.below(folder).items())
        return {name: found.size for name, found in objects if not found.path.endswith("/")}

    def read(self, path: Path) -> bytes | None:
        return self.service.read(os.fspath(path))

    def read_part(self, file: File, start: int, count: int) -> bytes:
        return self.service.read_part(file, start, count)

    def open(self, path: Path) -> BinaryIO:
        return io.BytesIO(self.read(path) or b"")

    def write(self, path: Path, content: bytes) -> None:
        self.service.write(os.fspath(path), content)

    def grow(self, path: Path) -> Growing:
        return GrowingObject(self.service, os.fspath(path))

    def make_folder(self, folder: Path, parents: bool) -> None:
        pass

    def copy(self, source: Path, target: Path, last: Collection[str] = ()) -> None:
        url, objects = os.fspath(source), self._tree(source)
        if not objects:
            raise FileNotFoundError(errno.ENOENT, "No such object", url)
        late = {f"{url}/{name}" for name in last}
        for turn in (False, True):
            each(
                lambda found: self.service.copy(found, f"{target}{found.path.removeprefix(url)}"),
                [found for found in objects if (found.path in late) == turn],
            )

    def move(self, source: Path, target: Path) -> None:
        self.copy(source, target)
        self.remove(source)

    def remove(self, path: Path) -> None:
        objects = self._tree(path)
        each(self.service.delete, objects)
        if [found.path for found in objects] != [os.fspath(path)]:
            self.remove_hidden_folders(path)

    def remove_hidden_folders(self, folder: Path) -> None:
        self.service.remove_empty(os.fspath(folder))

    def sync_below(self, folder: Path) -> None:
        pass

    def drop_from_memory(self, folder: Path) -> None:
        pass

    def free_space(self, folder: Path) -> int | None:
        return None

    def lease_place(self, directory: Path) -> LeasePlace:
        return InBucket(self.service, directory)

    def literal(self, path: Path) -> Path:
        # Where Orbax has its own client, `Service.prepare` has refused every wildcard.
        return self._path_type(path) if self.kvstore(path) else path

    def kvstore(self, path: PathLike) -> dict[str, Any] | None:
        return self.service.kvstore(os.fspath(path))

    def limit_libraries(self) -> Retries:
        # TensorStore reads these variables at its first request.
        for name in ("LOW_SPEED_TIME", "CONNECT_TIMEOUT"):
            os.environ.setdefault(f"TENSORSTORE_CURL_{name}_SECONDS", str(_SILENCE_SECONDS))
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
        return self.service.limit_libraries()

    def warn_of_settings(self, folder: Path) -> None:
        self.service.warn_of_billed_deletions(os.fspath(folder))

    def _children(self, folder: Path) -> tuple[set[str], set[str]]:
        """The names of the objects directly in `folder`, and the names of its subfolders."""
        prefix = _inside(folder)
        objects, folders = self.service.listing(prefix, delimiter="/")

        def names(urls: Iterable[str]) -> set[str]:
            # The empty name is a placeholder object, which some tools create for the folder itself.
            return {url.removeprefix(prefix).rstrip("/") for url in urls} - {""}

        return names(found.path for found in objects), names(folders)

    def _tree(self, path: Path) -> list[File]:
        return [*filter(None, [self.find(path)]), *self.below(path).values()]


def each(action: Callable[[File], None], objects: list[File]) -> None:
    """Call `action` on several objects at once. A failure cancels the calls that have not begun."""
    with ThreadPoolExecutor(AT_ONCE, "jaxresume-bucket") as pool:
        list(pool.map(action, objects) if len(objects) > 1 else map(action, objects))


def _inside(folder: PathLike) -> str:
    return os.fspath(folder).rstrip("/") + "/"
