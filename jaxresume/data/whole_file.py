"""A file that a library reads from its start to its end, such as an archive."""

import contextlib
import io
from collections.abc import Iterator

from jaxresume.storage import inputs, ranged
from jaxresume.storage.files import reading
from jaxresume.storage.store import File

_IN_MEMORY_UP_TO = 64 * 2**20


@contextlib.contextmanager
def open_whole(file: File) -> Iterator[io.BufferedIOBase]:
    """Open a file on a disk or in a bucket. A small one is read into memory, and needs no copy."""
    if file.size <= _IN_MEMORY_UP_TO:
        yield io.BytesIO(ranged.read_whole([file])[0])
        return
    [path] = inputs.fetch([file])
    with reading(path), path.open("rb") as stream:
        yield stream
