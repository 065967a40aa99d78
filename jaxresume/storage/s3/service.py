"""Objects in S3, by URL. Nothing is cached, and failures are `OSError`s.

An object's generation is its ETag, without the quotes. That may follow the content: the same
bytes, written again, can have the same generation. `gcs.service` describes each function.
"""

import contextlib
import errno
import os
import re
from typing import Any

from jaxresume.errors import Refused
from jaxresume.storage.s3 import client, parts
from jaxresume.storage.s3.client import USUAL, split, target
from jaxresume.storage.s3.costs import warn_of_billed_deletions as warn_of_billed_deletions
from jaxresume.storage.s3.libraries import kvstore as kvstore
from jaxresume.storage.s3.libraries import limit_libraries as limit_libraries
from jaxresume.storage.s3.listings import described, etag
from jaxresume.storage.s3.listings import listing as listing
from jaxresume.storage.service import Conflict
from jaxresume.storage.store import File, Generation, Limits, Path

_NO_SUCH_ETAG = "0" * 32


def prepare(url: str) -> None:
    key = split(url)[1]
    # The same paths as in Cloud Storage, so that a run can move between the two.
    if set(key) & set("#?*[") or ".." in key.split("/"):
        raise Refused(f"Cannot use the path {url!r}: leave out # ? * [ and '..'.")
    if "\\" in key:
        raise Refused(f"Cannot use the path {url!r}: some servers read a backslash as a slash.")
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", key):
        raise Refused(
            f"Cannot use the path {url!r}: leave out control characters, and bytes that are not "
            "UTF-8."
        )


def find(url: str, limits: Limits = USUAL) -> File | None:
    from botocore.exceptions import ClientError

    def send(s3: Any) -> File:
        try:
            reply = s3.head_object(**target(url))
        except ClientError as error:
            if client.status(error) in (400, 403):  # Only the answer to a GET says why.
                s3.get_object(**target(url))["Body"].close()
            raise
        return described(url, reply["ContentLength"], reply, reply)

    with contextlib.suppress(FileNotFoundError):
        if split(url)[1]:
            return client.request(url, send, limits)
    return None


def read(url: str, generation: Generation | None = None, limits: Limits = USUAL) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        if split(url)[1]:
            content = _get(url, generation, limits)
            # SeaweedFS answers for a folder as it does for an empty object.
            return content if content or find(url, limits) else None
    return None


def read_part(found: File, start: int, count: int) -> bytes:
    end = min(start + count, found.size)
    if start >= end:
        return b""
    content = _get(found.path, found.generation, USUAL, Range=f"bytes={start}-{end - 1}")
    if len(content) != end - start:
        wrong = f"the server sent {len(content)} bytes for a range of {end - start}"
        raise OSError(errno.EIO, wrong, found.path)
    return content


def write(url: str, content: bytes, over: Generation | None = None, limits: Limits = USUAL) -> str:
    arguments = {**target(url), **parts.body(content)}
    if over is not None:
        arguments |= {"IfMatch": f'"{over}"'} if over else {"IfNoneMatch": "*"}
    try:
        return etag(client.change(url, lambda s3: s3.put_object(**arguments), limits))
    except FileNotFoundError:  # S3's answer to If-Match, where there is no object.
        raise Conflict(errno.EEXIST, "another writer has deleted it", url) from None
    except client.Unsupported as error:
        if over is None:
            raise
        raise _no_preconditions(url, f"refuses them ({error.strerror})") from None


def require_preconditions(url: str, content: bytes, limits: Limits = USUAL) -> None:
    for over, header in ((0, "If-None-Match"), (_NO_SUCH_ETAG, "If-Match")):
        with contextlib.suppress(Conflict):
            write(url, content, over, limits)
            raise _no_preconditions(url, f"ignores {header}")
    if (found := find(url, limits)) and read(url, found.generation, limits) == content:
        try:
            write(url, content, found.generation, limits)
        except Conflict:
            if (now := find(url, limits)) and now.generation == found.generation:
                raise _no_preconditions(url, "refuses If-Match with the right ETag") from None


def upload(file: Path, url: str) -> None:
    if os.path.getsize(file) > parts.UPLOAD_BYTES:
        parts.upload(file, url)
    else:
        write(url, file.read_bytes())


def copy(source: File, url: str) -> None:
    origin = {"CopySource": target(source.path), "CopySourceIfMatch": f'"{source.generation}"'}
    try:
        if source.size > parts.COPY_BYTES:
            parts.copy(origin, source.size, url)
        elif not source.size:  # Not every server copies a placeholder for a folder.
            write(url, b"")
        else:
            client.change(url, lambda s3: s3.copy_object(**target(url), **origin))
    except (Conflict, FileNotFoundError):
        raise _replaced(source.path) from None


def delete(found: File, limits: Limits = USUAL) -> None:
    url, is_repeat = found.path, False

    def is_still_there(s3: Any) -> bool:
        return etag(s3.head_object(**target(url))) == found.generation

    def conditionally(s3: Any) -> None:
        nonlocal is_repeat
        # Many servers ignore If-Match here. After a lost reply they would delete a newer object.
        if is_repeat and not is_still_there(s3):
            return
        is_repeat = True
        s3.delete_object(**target(url), IfMatch=f'"{found.generation}"')

    def after_checking(s3: Any) -> None:
        if is_still_there(s3):
            s3.delete_object(**target(url))

    with contextlib.suppress(FileNotFoundError, Conflict):
        try:
            client.change(url, conditionally, limits)
        except client.Unsupported:
            client.change(url, after_checking, limits)


def remove_empty(url: str) -> None:
    """Delete what a listing does not show: in S3, the parts of uploads that never finished."""
    parts.abort_unfinished(url)


def _get(url: str, generation: Generation | None, limits: Limits, **more: str) -> bytes:
    if generation:
        more["IfMatch"] = f'"{generation}"'

    def send(s3: Any) -> bytes:
        reply = s3.get_object(**target(url), **more)
        with contextlib.closing(reply["Body"]) as body:
            if generation and etag(reply) != generation:  # The server has ignored If-Match.
                raise Conflict(errno.EEXIST, "another writer has changed it", url)
            return bytes(body.read())

    try:
        return client.request(url, send, limits)
    except Conflict:
        raise _replaced(url) from None


def _replaced(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object: it was replaced or deleted", url)


def _no_preconditions(url: str, what: str) -> Refused:
    return Refused(
        f"Cannot write to {url.rpartition('/')[0]}: only conditional writes keep a second writer "
        f"out, and the server {what}. Upgrade the server, or write to another store or to a disk. "
        "Data and checkpoints can still be read from this one."
    )
