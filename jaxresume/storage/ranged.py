"""Read pieces of many files, on a disk or in a bucket. In a bucket, hundreds are read at once.

An object is read at the generation that was listed. Failures are `ReadFailed` and `Refused`.
"""

import itertools
from collections.abc import Iterator, Sequence

from jaxresume.storage import fetching, files
from jaxresume.storage.range_client import Extent as Extent
from jaxresume.storage.store import File
from jaxresume.storage.stores import bucket_for

_GROUP = 1024


def heads(found: Sequence[File], count: int) -> list[bytes]:
    """The first `count` bytes of each file, or all of a shorter one."""
    return read([Extent(file, 0, count) for file in found])


def read_whole(found: Sequence[File]) -> list[bytes]:
    return read([Extent.of(file) for file in found])


def read(extents: Sequence[Extent]) -> list[bytes]:
    """The bytes of each extent, as far as its file reaches."""
    arrived = _fetch(part for each in extents if is_remote(each.file) for part in _parts(each))
    return [
        b"".join([next(arrived) for _ in _parts(extent)])
        if is_remote(extent.file)
        else _read_local(extent)
        for extent in extents
    ]


def is_remote(file: File) -> bool:
    """Whether each read of it is a request, so that it cannot be mapped into memory."""
    return bucket_for(file.path) is not None


def _fetch(parts: Iterator[Extent]) -> Iterator[bytes]:
    """The bytes of each part. They are requested in groups, since a queued request takes 1 kB."""
    coming = fetching.submit([*itertools.islice(parts, _GROUP)])
    while coming:
        group, coming = coming, fetching.submit([*itertools.islice(parts, _GROUP)])
        fetching.wait(group)
        yield from (request.result() for request in group)


def _parts(extent: Extent) -> list[Extent]:
    file, start, size = extent
    stop, step = min(start + size, file.size), fetching.PART_BYTES
    return [Extent(file, at, min(step, stop - at)) for at in range(start, stop, step)]


def _read_local(extent: Extent) -> bytes:
    with files.reading(extent.file.path):
        return files.store_for(extent.file.path).read_part(*extent)
