"""Copy large files between disks and buckets, in bounded memory."""

import os
import tempfile

from jaxresume.storage import copies, files
from jaxresume.storage.files import Path
from jaxresume.storage.stores import bucket_for


def copy_file(source: Path, target: Path) -> None:
    """Copy one file. In a bucket the copy is atomic. On a disk it is neither atomic nor synced.

    From one provider to another, the object passes through the temporary folder.
    """
    files.make_folder(target.parent, parents=True)
    found, bucket = None, bucket_for(target)
    with files.reading(source):
        if not bucket_for(source):
            open(source, "rb").close()
        elif (found := files.find(source)) is None:
            raise FileNotFoundError("No such object")
    with files.writing(target):
        if found and bucket and bucket is bucket_for(source):
            bucket.service.copy(found, os.fspath(target))
        elif found and bucket:
            with tempfile.TemporaryDirectory(prefix="jaxresume-") as scratch:
                copies.download(found, Path(scratch) / "object")
                bucket.service.upload(Path(scratch) / "object", os.fspath(target))
        elif found:
            copies.download(found, target)
        elif bucket:
            bucket.service.upload(source, os.fspath(target))
        else:
            files.store_for(source).copy(source, target)
