"""Write a file that several processes, on several machines, may try to write at the same time."""

import contextlib
import errno
import os
import uuid

from jaxresume.storage import files
from jaxresume.storage.service import Conflict
from jaxresume.storage.store import Path
from jaxresume.storage.stores import bucket_for

_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)


def write_once(path: Path, content: bytes) -> None:
    """Create the file in one atomic step, unless it exists. The first writer's content stays."""
    if files.find(path):
        return
    with files.writing(path), contextlib.suppress(Conflict, FileExistsError):
        if bucket := bucket_for(path):
            bucket.service.write(os.fspath(path), content, 0)
        else:
            _on_disk(path, content)


def _on_disk(path: Path, content: bytes) -> None:
    draft = path.parent / f".{path.name}.{uuid.uuid4().hex}"
    files.write(draft, content)
    try:
        os.link(draft, path)  # Unlike a rename, it never replaces a file.
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if not os.path.exists(path):
            files.move(draft, path)
    finally:
        files.remove(draft)
