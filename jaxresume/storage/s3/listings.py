"""What is in a bucket: listings of any length, in which a folder is there only if an object is."""

import email.utils
import errno
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxresume.storage.s3 import client
from jaxresume.storage.s3.client import SCHEME, split
from jaxresume.storage.store import File

Reply = Mapping[str, Any]

_AT_ONCE = 16


def listing(prefix: str, delimiter: str | None = None) -> tuple[list[File], list[str]]:
    root, objects, folders = f"{SCHEME}{split(prefix)[0]}/", [], []
    for page in _pages(prefix, {"Delimiter": delimiter} if delimiter else {}):
        for entry in page.get("Contents", ()):
            objects.append(described(root + entry["Key"], entry["Size"], entry, page))
        folders += [root + entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
    if folders and _headers(page).get("server") != "AmazonS3":
        folders = _not_empty(root, prefix, folders)
    return objects, folders


def described(url: str, size: int, entry: Reply, reply: Reply) -> File:
    now, written = email.utils.parsedate_tz(_headers(reply).get("date")), entry.get("LastModified")
    age = email.utils.mktime_tz(now) - written.timestamp() if now and written else None
    return File(url, size, etag(entry), age=age)


def etag(entry: Reply) -> str:
    return str(entry.get("ETag", "")).strip('"')


def _not_empty(root: str, prefix: str, folders: list[str]) -> list[str]:
    """Those of `folders` that hold an object.

    A server that keeps real folders, as SeaweedFS does, also lists the empty ones. A pruned step
    would then look like a damaged one.
    """
    first = next(_pages(prefix, {}))
    below = [(root + entry["Key"]).removeprefix(prefix) for entry in first.get("Contents", ())]
    filled = {prefix + name[: name.find("/") + 1] for name in below}

    def holds_an_object(folder: str) -> bool:
        return any(page.get("Contents") for page in _pages(folder, {"MaxKeys": 1}))

    if first["IsTruncated"]:
        unseen = [folder for folder in folders if folder not in filled]
        with ThreadPoolExecutor(_AT_ONCE, "jaxresume-listing") as pool:
            filled.update(itertools.compress(unseen, pool.map(holds_an_object, unseen)))
    return [folder for folder in folders if folder in filled]


def _pages(prefix: str, options: Mapping[str, object]) -> Iterator[Reply]:
    name, key = split(prefix)
    query = {"Bucket": name, "Prefix": key, **options}
    while True:
        page = client.request(prefix, lambda s3: s3.list_objects_v2(**query))
        if "IsTruncated" not in page:
            raise OSError(errno.EIO, "the answer is not a listing. Check AWS_ENDPOINT_URL", prefix)
        yield page
        if not page["IsTruncated"]:
            return
        query["ContinuationToken"] = page["NextContinuationToken"]


def _headers(reply: Reply) -> Mapping[str, str]:
    return dict(reply["ResponseMetadata"]["HTTPHeaders"])
