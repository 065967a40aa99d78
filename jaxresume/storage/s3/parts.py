"""Large objects, which S3 takes in parts. An object appears only when its last part is there.

The parts of an upload that never ends are billed, and no listing of objects shows them.
"""

import base64
import contextlib
import functools
import hashlib
import math
import os
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxresume.messages import log
from jaxresume.storage.s3 import client
from jaxresume.storage.s3.client import SCHEME, split, target
from jaxresume.storage.store import Limits, Path

# The size of a part. S3 wants at least 5 MiB, and takes at most 5 GiB in one request.
UPLOAD_BYTES = 32 * 2**20
COPY_BYTES = 256 * 2**20

_MOST_PARTS = 10_000
_AT_ONCE = 4
# Tidying up after a failure must not double the wait for its error.
_BRIEFLY = Limits(retry_timeout=5.0)

# Given a client, the arguments that name a part, and its first and last byte. Returns its ETag.
SendPart = Callable[[Any, Mapping[str, object], int, int], str]


def body(content: bytes) -> dict[str, object]:
    """The arguments that send `content`, with a checksum that the server verifies."""
    digest = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(digest).decode()}


def upload(file: Path, url: str) -> None:
    def send(s3: Any, part: Mapping[str, object], first: int, last: int) -> str:
        content = os.pread(opened.fileno(), last + 1 - first, first)
        return str(s3.upload_part(**part, **body(content))["ETag"])

    with open(file, "rb") as opened:
        _assemble(url, os.fstat(opened.fileno()).st_size, UPLOAD_BYTES, send)


def copy(origin: Mapping[str, object], size: int, url: str) -> None:
    def send(s3: Any, part: Mapping[str, object], first: int, last: int) -> str:
        reply = s3.upload_part_copy(**part, **origin, CopySourceRange=f"bytes={first}-{last}")
        return str(reply["CopyPartResult"]["ETag"])

    _assemble(url, size, COPY_BYTES, send)


def abort_unfinished(url: str) -> None:
    """Delete the parts of every unfinished upload to `url`, or below it."""
    name, key = split(url.rstrip("/"))
    try:
        for found, number in _unfinished(url, name, key):
            if not key or f"{found}/".startswith(f"{key}/"):
                _abort(f"{SCHEME}{name}/{found}", number, client.change)
    except OSError as error:  # This needs more than the permissions for objects.
        _say_once(name, error.strerror)


def _assemble(url: str, size: int, part_bytes: int, send: SendPart) -> None:
    part_bytes = max(part_bytes, math.ceil(size / _MOST_PARTS))
    mark = {"upload": uuid.uuid4().hex}
    begun = client.change(url, lambda s3: s3.create_multipart_upload(**target(url), Metadata=mark))
    own = {**target(url), "UploadId": begun["UploadId"]}

    def send_part(first: int) -> dict[str, object]:
        number, last = {"PartNumber": first // part_bytes + 1}, min(first + part_bytes, size) - 1
        return {
            **number,
            "ETag": client.change(url, lambda s3: send(s3, own | number, first, last)),
        }

    try:
        with ThreadPoolExecutor(_AT_ONCE, "jaxresume-upload") as pool:
            sent = {"Parts": list(pool.map(send_part, range(0, size, part_bytes)))}
        try:
            client.change(url, lambda s3: s3.complete_multipart_upload(**own, MultipartUpload=sent))
        except FileNotFoundError:
            # The upload is also gone if an earlier try completed it, and the reply was lost.
            there = client.request(url, lambda s3: s3.head_object(**target(url)))["Metadata"]
            if mark["upload"] not in there.values():
                raise
    except BaseException:
        try:
            _abort(url, begun["UploadId"], client.request)
        except OSError as error:
            log.warning(f"The parts of {url} were not deleted, and are billed: {error.strerror}")
        raise
    abort_unfinished(url)  # of an earlier process, which was killed


def _unfinished(url: str, name: str, key: str) -> list[tuple[str, str]]:
    """The key and the number of each upload whose key starts with `key`."""
    found: list[tuple[str, str]] = []
    query = {"Bucket": name, "Prefix": key}
    while True:
        page = client.request(url, lambda s3: s3.list_multipart_uploads(**query), _BRIEFLY)
        found += [(entry["Key"], entry["UploadId"]) for entry in page.get("Uploads", ())]
        if not page.get("IsTruncated"):
            return found
        query["KeyMarker"] = page.get("NextKeyMarker", "")
        query["UploadIdMarker"] = page["NextUploadIdMarker"]


def _abort(url: str, number: str, request: Callable[..., object]) -> None:
    with contextlib.suppress(FileNotFoundError):
        request(url, lambda s3: s3.abort_multipart_upload(**target(url), UploadId=number), _BRIEFLY)


@functools.cache
def _say_once(name: str, cause: str) -> None:
    log.info(
        f"could not delete unfinished uploads in {SCHEME}{name}: {cause}. A lifecycle rule with "
        "AbortIncompleteMultipartUpload does that too"
    )
