"""Which store keeps a path. A new kind of bucket is one more line in `BY_SCHEME`."""

import os

from jaxresume.storage.bucket import Bucket
from jaxresume.storage.disk import Disk
from jaxresume.storage.gcs import service as gcs
from jaxresume.storage.s3 import service as s3
from jaxresume.storage.store import PathLike, Store

BY_SCHEME = {"gs://": Bucket(gcs), "s3://": Bucket(s3)}
_DISK = Disk()


def store_for(path: PathLike) -> Store:
    return bucket_for(path) or _DISK


def bucket_for(path: PathLike) -> Bucket | None:
    """For `storage/` only, whose code moves bytes between a bucket and the disk."""
    return BY_SCHEME.get("".join(os.fspath(path).partition("://")[:2]))
