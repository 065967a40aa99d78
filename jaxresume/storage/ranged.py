"""Read pieces of many files, on a disk or in a bucket. In a bucket, hundreds are read at once.

An object is read at the generation that was listed. Failures are `ReadFailed` and `Refused`.
"""

from collections.abc import Sequence

from jaxresume.storage import fetching, files
from jaxresume.storage.range_client import Extent as Extent
from jaxresume.storage.store import File
from jaxresume.storage.stores import bucket_for


def heads(found: Sequence[File], count: int) -> list[bytes]:
    """The first `count` bytes of each file, or all of a shorter one."""
    return read([Extent(file, 0, count) for file in found])


def read_whole(found: Sequence[File]) -> list[bytes]:
    return read([Extent.of(file) for file in found])


def read(extents: Sequence[Extent], background: bool = False) -> list[bytes]:
    """The bytes of each extent, as far as its file reaches."""
    parts = [_parts(extent) if is_remote(extent.file) else [] for extent in extents]
    requests = fetching.submit([part for own in parts for part in own], background)
    fetching.wait(requests)
    arrived = iter(requests)
    return [
        b"".join([next(arrived).result() for _ in own])
        if is_remote(extent.file)
        else _read_local(extent)
        for extent, own in zip(extents, parts, strict=True)
    ]


def is_remote(file: File) -> bool:
    """Whether each read of it is a request, so that it cannot be mapped into memory."""
    return bucket_for(file.path) is not None


def _parts(extent: Extent) -> list[Extent]:
    file, start, size = extent
    stop, step = min(start + size, file.size), fetching.PART_BYTES
    return [Extent(file, at, min(step, stop - at)) for at in range(start, stop, step)]


def _read_local(extent: Extent) -> bytes:
    with files.reading(extent.file.path):
        return files.store_for(extent.file.path).read_part(*extent)
