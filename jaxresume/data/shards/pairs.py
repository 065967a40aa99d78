"""Formats that keep a shard in two files, the tokens and an index. A user may name either file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxresume.errors import Refused
from jaxresume.storage import inputs, ranged
from jaxresume.storage.ranged import Extent
from jaxresume.storage.store import File

_BYTES_AT_ONCE = 64 * 2**20


@dataclass(frozen=True)
class Pair:
    prefix: str
    tokens: File | None
    index: File | None


def find(name: str, files: Sequence[File], endings: tuple[str, str]) -> list[Pair]:
    """The pairs that have at least one file among `files`, the matches of `name`.

    `endings` are those of the tokens' file and of the index.
    """
    known = {file.path: file for file in files}
    prefixes = {path.removesuffix(end) for path in known for end in endings if path.endswith(end)}
    for ending, other in (endings, endings[::-1]):
        # One listing finds the partners of all the files.
        if name.endswith(ending):
            known |= {file.path: file for file in matches(name.removesuffix(ending) + other)}
    in_order = sorted(prefixes, key=lambda prefix: (prefix + endings[0]).split("/"))
    return [Pair(prefix, *(known.get(prefix + end) for end in endings)) for prefix in in_order]


def matches(name: str) -> list[File]:
    """The files that match `name`. No match is not an error, since the name is only a guess."""
    try:
        return inputs.match(name).files
    except Refused:
        return []


def read_in_groups(extents: Sequence[Extent]) -> Iterator[bytes]:
    """The bytes of each extent. Many are read at once, but not all: indexes can be large."""
    group: list[Extent] = []
    size = 0
    for extent in extents:
        group.append(extent)
        size += extent.size
        if size >= _BYTES_AT_ONCE:
            yield from ranged.read(group)
            group, size = [], 0
    yield from ranged.read(group)
