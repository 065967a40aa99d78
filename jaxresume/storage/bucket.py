"""Objects in Cloud Storage, by URL. Nothing is cached, and failures are `OSError`s."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxresume.errors import Refused
from jaxresume.storage import client, guards

T = TypeVar("T")

SCHEME = "gs://"
_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]+[a-z0-9]")
_TIMEOUT_SECONDS = 30.0
_UPLOAD_PART_BYTES = 32 * 2**20
_AT_ONCE = 8  # The client keeps ten connections.

_known_buckets: set[str] = set()


@dataclass(frozen=True)
class Object:
    """One generation of an object. Each write makes a new one."""

    url: str
    generation: int
    size: int
    crc32c: str | None
    age: float | None  # seconds since it was written, by the store's clock alone


@dataclass(frozen=True)
class Limits:
    timeout: float = _TIMEOUT_SECONDS  # of one try
    patience: float | None = None  # for further tries


_USUAL = Limits()


def holds(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith(SCHEME)


def split(url: str) -> tuple[str, str]:
    name, _, key = url.removeprefix(SCHEME).partition("/")
    if not _BUCKET_NAME.fullmatch(name):
        raise Refused(f"Cannot use {url}: {name!r} is no bucket's name. Write gs://bucket/path.")
    return name, key


def find(url: str, limits: Limits = _USUAL) -> Object | None:
    if not split(url)[1]:
        return None

    def send() -> Object:
        blob = _blob(url)
        blob.reload(**_once(limits))
        return _described(blob)

    with contextlib.suppress(FileNotFoundError):
        return client.request(url, send, limits.patience)
    _require_bucket(url)
    return None


def read(url: str, generation: int | None = None, limits: Limits = _USUAL) -> bytes | None:
    """None if there is no such object, or that generation has been replaced."""

    def send() -> bytes:
        return bytes(_blob(url, generation).download_as_bytes(**_once(limits)))

    with contextlib.suppress(FileNotFoundError):
        if split(url)[1]:
            return client.request(url, send, limits.patience)
    _require_bucket(url)
    return None


def read_part(found: Object, start: int, count: int) -> bytes:
    end = min(start + count, found.size) - 1

    def send() -> bytes:
        blob = _blob(found.url, found.generation)
        options = {"start": start, "end": end, "raw_download": True, "checksum": None}
        return bytes(blob.download_as_bytes(**options, **_once()))

    return client.request(found.url, send) if start <= end else b""


def names(folder: str) -> list[str]:
    """The objects and folders directly in `folder`."""
    prefix = _inside(folder)
    objects, folders = _list(prefix, delimiter="/")
    urls = [*(found.url for found in objects), *folders]
    # Some tools stand an empty object, named like the folder with a slash, in for a folder.
    return sorted({url.removeprefix(prefix).rstrip("/") for url in urls} - {""})


def below(folder: str) -> dict[str, Object]:
    """Every object below `folder` by its relative name, placeholders for folders included."""
    prefix = _inside(folder)
    return {found.url.removeprefix(prefix): found for found in starting_with(prefix)}


def starting_with(prefix: str) -> list[Object]:
    return _list(prefix)[0]


def write(url: str, content: bytes, replacing: int | None = None, limits: Limits = _USUAL) -> int:
    """Returns the new generation. `replacing` is the one that must be there, or 0 for none.

    A `Conflict` may also mean that an earlier try went through and its reply was lost.
    """

    def send() -> int:
        blob = _blob(url)
        blob.upload_from_string(content, if_generation_match=replacing, **_once(limits))
        return int(blob.generation)

    try:
        return _change(url, send, limits)
    except FileNotFoundError:
        raise _no_bucket(url) from None


def upload(file: os.PathLike[str], url: str) -> None:
    def send() -> None:
        blob = _blob(url)
        blob.chunk_size = _UPLOAD_PART_BYTES
        blob.upload_from_filename(os.fspath(file), **_once())

    try:
        _change(url, send)
    except FileNotFoundError:
        raise _no_bucket(url) from None


def copy(source: Object, target: str) -> None:
    """Within the store: the bytes do not pass through this machine."""
    original, blob = _blob(source.url, source.generation), _blob(target)
    token = None

    def send() -> Any:
        return blob.rewrite(original, token=token, **_once())[0]

    while token := _change(target, send):
        pass


def delete(found: Object, limits: Limits = _USUAL) -> None:
    """Delete that generation. One that is gone, or was replaced by a newer one, is no error."""

    def send() -> None:
        _blob(found.url).delete(if_generation_match=found.generation, **_once(limits))

    with contextlib.suppress(FileNotFoundError, client.Conflict):
        _change(found.url, send, limits)


def remove(url: str) -> bool:
    """Delete the object of that name, and everything below it. Says whether it was one object."""
    objects = _tree(url)
    each(delete, objects)
    return [found.url for found in objects] == [url]


def copy_all(source: str, target: str, last: Iterable[str] = ()) -> None:
    """Copy an object, or a folder with the names in `last` after all the others."""
    objects = _tree(source)
    if not objects:
        raise FileNotFoundError(errno.ENOENT, "No such object", source)
    late = {f"{source}/{name}" for name in last}
    for turn in (False, True):
        each(
            lambda found: copy(found, target + found.url.removeprefix(source)),
            [found for found in objects if (found.url in late) == turn],
        )


def each(action: Callable[[Object], T], objects: list[Object]) -> list[T]:
    """Several at once. The first failure drops those that have not begun."""
    if len(objects) < 2:
        return [action(found) for found in objects]
    with ThreadPoolExecutor(_AT_ONCE, "jaxresume-bucket") as pool:
        return list(pool.map(action, objects))


def _tree(url: str) -> list[Object]:
    return [*filter(None, [find(url)]), *below(url).values()]


def _list(prefix: str, **options: Any) -> tuple[list[Object], list[str]]:
    name, key = split(prefix)

    def send() -> tuple[list[Object], list[str]]:
        listing = client.connect().list_blobs(name, prefix=key, **options, **_once())
        objects = [_described(blob) for blob in listing]
        return objects, [f"{SCHEME}{name}/{folder}" for folder in listing.prefixes]

    try:
        listed = client.request(prefix, send)
    except FileNotFoundError:  # An empty folder is an empty list.
        raise _no_bucket(prefix) from None
    _known_buckets.add(name)
    return listed


def _require_bucket(url: str) -> None:
    """A missing bucket and a missing object get the same status. A listing tells them apart."""
    if split(url)[0] not in _known_buckets:
        _list(url, max_results=1)


def _no_bucket(url: str) -> Refused:
    name = split(url)[0]
    return Refused(
        f"There is no bucket {SCHEME}{name}. Check its name, or create it: "
        f"gcloud storage buckets create {SCHEME}{name} --soft-delete-duration=0"
    )


def _change(url: str, send: Callable[[], T], limits: Limits = _USUAL) -> T:
    def guarded() -> T:
        guards.check(url)
        return send()

    return client.request(url, guarded, limits.patience)


def _inside(folder: str) -> str:
    return folder.rstrip("/") + "/"


def _blob(url: str, generation: int | None = None) -> Any:
    name, key = split(url)
    return client.connect().bucket(name).blob(key, generation=generation)


def _once(limits: Limits = _USUAL) -> dict[str, Any]:
    return {"retry": None, "timeout": limits.timeout}


def _described(blob: Any) -> Object:
    now = client.store_time()
    age = now - blob.updated.timestamp() if now and blob.updated else None
    url = f"{SCHEME}{blob.bucket.name}/{blob.name}"
    return Object(url, int(blob.generation), int(blob.size), blob.crc32c, age)
