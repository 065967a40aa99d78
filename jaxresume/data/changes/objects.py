"""The checksums that a bucket lists for a source's objects, to be compared at the next resume.

A fingerprint only samples large data. A bucket's listing has a checksum of every object for free.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxresume.data.lookahead import in_buckets
from jaxresume.data.mixture import members_of
from jaxresume.data.sources import Columns, Source

# For each source. Every checkpoint stores the groups, so many objects share one group.
_MOST_GROUPS = 256


class Group(NamedTuple):
    name: str
    checksum: str


def groups(source: Source) -> dict[str, Group]:
    """The groups of objects, keyed by a digest of their paths, so moved data is not compared."""
    found = {}
    for member in members_of(source):
        if _is_hashed_whole(member):
            continue
        objects = [file for content in in_buckets(member) for file in content.objects]
        size = max(1, math.ceil(len(objects) / _MOST_GROUPS))
        for start in range(0, len(objects), size):
            group = objects[start : start + size]
            name = group[0].path + (f" or one of the next {len(group) - 1}" * (len(group) > 1))
            checksum = digest(file.checksum or "" for file in group)
            found[digest(file.path for file in group)] = Group(name, checksum)
    return found


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def _is_hashed_whole(source: Source) -> bool:
    content = source.content if isinstance(source, Columns) else {}
    return bool(content) and all(key.startswith("whole:") for key in content)
