"""Copy large files between disks and buckets, in bounded memory."""

import os
import shutil

from jaxresume.storage import bucket, copies, files
from jaxresume.storage.files import Path


def copy_file(source: Path, target: Path) -> None:
    """An object appears whole or not at all. A file on a disk does not, and is not synced."""
    files.make_folder(target.parent, parents=True)
    found = None
    if bucket.holds(source):
        with files.reading(source):
            if (found := bucket.find(os.fspath(source))) is None:
                raise FileNotFoundError("No such object")
    else:
        with files.reading(source):
            open(source, "rb").close()
    with files.writing(target):
        if found and bucket.holds(target):
            bucket.copy(found, os.fspath(target))
        elif found:
            copies.download(found, target)
        elif bucket.holds(target):
            bucket.upload(source, os.fspath(target))
        else:
            shutil.copyfile(source, target)
