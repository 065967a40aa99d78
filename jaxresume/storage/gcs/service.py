"""Objects in Cloud Storage, by URL. Nothing is cached, and failures are `OSError`s."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from jaxresume.errors import Refused
from jaxresume.storage import guards
from jaxresume.storage.gcs import client
from jaxresume.storage.gcs.client import SCHEME, split
from jaxresume.storage.gcs.client import limit_libraries as limit_libraries
from jaxresume.storage.gcs.costs import warn_of_billed_deletions as warn_of_billed_deletions
from jaxresume.storage.gcs.folders import remove_empty as remove_empty
from jaxresume.storage.service import Conflict
from jaxresume.storage.store import File, Generation, Limits, Path

T = TypeVar("T")

_UPLOAD_PART_BYTES = 32 * 2**20
_USUAL = Limits()

_known_buckets: set[str] = set()


def prepare(url: str) -> None:
    """Refuse a URL that a library would misread, and get ready for Orbax to use it."""
    key = split(url)[1]
    # Orbax reads the path as a URL, and gcsfs as a glob.
    if set(key) & set("#?*[") or ".." in key.split("/"):
        raise Refused(f"Cannot use the path {url!r}: leave out # ? * [ and '..'.")
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]|gs:(/|$)", key):
        raise Refused(
            f"Cannot use the path {url!r}: leave out control characters, bytes that are not "
            "UTF-8, and names that end in gs:."
        )
    client.prepare_for_orbax()


def kvstore(url: str) -> None:
    """TensorStore's spec for the URL. None, since Orbax makes it for Cloud Storage."""


def find(url: str, limits: Limits = _USUAL) -> File | None:
    if not split(url)[1]:
        return None

    def send() -> File:
        blob = _blob(url)
        blob.reload(**_once(limits))
        return _described(blob)

    with contextlib.suppress(FileNotFoundError):
        return client.request(url, send, limits.retry_timeout)
    _require_bucket(url)
    return None


def read(url: str, generation: Generation | None = None, limits: Limits = _USUAL) -> bytes | None:
    """The object's bytes. None if there is no such object, or that generation was replaced."""

    def send() -> bytes:
        return bytes(_blob(url, generation).download_as_bytes(**_once(limits)))

    with contextlib.suppress(FileNotFoundError):
        if split(url)[1]:
            return client.request(url, send, limits.retry_timeout)
    _require_bucket(url)
    return None


def read_part(found: File, start: int, count: int) -> bytes:
    end = min(start + count, found.size) - 1

    def send() -> bytes:
        blob = _blob(found.path, found.generation)
        options = {"start": start, "end": end, "raw_download": True, "checksum": None}
        return bytes(blob.download_as_bytes(**options, **_once()))

    return client.request(found.path, send) if start <= end else b""


def write(url: str, content: bytes, over: Generation | None = None, limits: Limits = _USUAL) -> int:
    """Write the object, and return its new generation.

    `over` makes the write conditional: it is the generation that must be there, or 0 for none.
    A `Conflict` may also mean that an earlier try went through and its reply was lost.
    """

    def send() -> int:
        blob = _blob(url)
        blob.upload_from_string(content, if_generation_match=over, **_once(limits))
        return int(blob.generation)

    try:
        return _change(url, send, limits)
    except FileNotFoundError:
        raise _no_bucket(url) from None


def require_preconditions(url: str, content: bytes, limits: Limits = _USUAL) -> None:
    """Refuse a server that ignores `over`. Cloud Storage does not. `url` holds `content` now."""


def upload(file: Path, url: str) -> None:
    def send() -> None:
        blob = _blob(url)
        blob.chunk_size = _UPLOAD_PART_BYTES
        blob.upload_from_filename(os.fspath(file), **_once())

    try:
        _change(url, send)
    except FileNotFoundError:
        raise _no_bucket(url) from None


def copy(source: File, target: str) -> None:
    """Copy an object on the server. The bytes do not pass through this machine."""
    original, blob = _blob(source.path, source.generation), _blob(target)
    token = None

    def send() -> object:
        return blob.rewrite(original, token=token, **_once())[0]

    while token := _change(target, send):
        pass


def delete(found: File, limits: Limits = _USUAL) -> None:
    """Delete that generation. One that is gone, or was replaced by a newer one, is no error."""

    def send() -> None:
        _blob(found.path).delete(if_generation_match=found.generation, **_once(limits))

    with contextlib.suppress(FileNotFoundError, Conflict):
        _change(found.path, send, limits)


def listing(
    prefix: str, delimiter: str | None = None, most: int | None = None
) -> tuple[list[File], list[str]]:
    """The objects whose URLs start with `prefix`; with a delimiter, also the folders."""
    name, key = split(prefix)

    def send() -> tuple[list[File], list[str]]:
        blobs = client.connect().list_blobs(name, most, prefix=key, delimiter=delimiter, **_once())
        objects = [_described(blob) for blob in blobs]
        return objects, [f"{SCHEME}{name}/{folder}" for folder in blobs.prefixes]

    try:
        listed = client.request(prefix, send)
    except FileNotFoundError:  # An empty folder is an empty list.
        raise _no_bucket(prefix) from None
    _known_buckets.add(name)
    return listed


def _require_bucket(url: str) -> None:
    """A missing bucket and a missing object get the same status. A listing tells them apart."""
    if split(url)[0] not in _known_buckets:
        listing(url, most=1)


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

    return client.request(url, guarded, limits.retry_timeout)


def _blob(url: str, generation: Generation | None = None) -> Any:
    name, key = split(url)
    return client.connect().bucket(name).blob(key, generation=generation)


def _once(limits: Limits = _USUAL) -> dict[str, float | None]:
    return {"retry": None, "timeout": limits.timeout}


def _described(blob: Any) -> File:
    now = client.store_time()
    age = now - blob.updated.timestamp() if now and blob.updated else None
    url = f"{SCHEME}{blob.bucket.name}/{blob.name}"
    return File(url, int(blob.size), int(blob.generation), blob.crc32c, age)
