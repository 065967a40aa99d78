"""Which bytes of the input each part tokenizes. Each part computes the same answer on its own.

The rules are a stored format: parts that two releases have made must fit together.
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxresume.data import signatures
from jaxresume.data.prepare.inputs import Input, Named
from jaxresume.errors import Refused
from jaxresume.storage import files

# A boundary between parts moves by up to 1/20 of a share, if it then falls between two files.
_NEAR = 20
_PROBE_BYTES = 2**14
# To name a line by its number in the whole file, at most this many bytes before a share are read.
_MOST_COUNTED_BYTES = 2**30


@dataclass(frozen=True)
class Shard:
    """Part `number` of `count`, from 0."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if not found or not int(found[2]):
            raise Refused(f"--shard takes I/N, such as 0/8 for the first of 8 parts, not {text!r}.")
        number, count = int(found[1]), int(found[2])
        if number >= count:
            raise Refused(
                f"--shard counts from 0: the parts are 0/{count} to {count - 1}/{count}, so there "
                f"is no {text}."
            )
        return cls(number, count)


def share_of(shard: Shard, listed: Sequence[Named], sizes: Sequence[int]) -> dict[int, Named]:
    """The files of this part, by their number among all, each with its bytes.

    `sizes` are those that the files had when the store was begun.
    """
    edges = [0, *itertools.accumulate(sizes)]
    start, stop = (_cut(edges, shard.number + step, shard.count) for step in (0, 1))
    own = {}
    for number, (named, (first, last)) in enumerate(
        zip(listed, itertools.pairwise(edges), strict=True)
    ):
        # A file that was empty belongs to the part that has the next byte, or to the last part.
        is_last = shard.number == shard.count - 1
        if start <= first and last <= stop and (first < stop or is_last):
            own[number] = named
        elif share := range(max(start, first) - first, min(stop, last) - first):
            own[number] = replace(named, share=share)
    return own


def _cut(edges: list[int], number: int, count: int) -> int:
    even = edges[-1] * number // count
    after = bisect.bisect_left(edges, even)
    nearest = min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - even))
    return nearest if abs(nearest - even) * count * _NEAR <= edges[-1] else even


def among(count: int, source: Input) -> range:
    """Which of a file's `count` entries are in its share: the same fraction as of its bytes."""
    size = source.file.size
    return range(count * source.share.start // size, count * source.share.stop // size)


def whole_lines(source: Input, paragraphs: bool) -> range | None:
    """The share, with both ends moved on to where a line or a paragraph begins.

    None if the file can be decoded only from its start.
    """
    with source.content.open(request=_PROBE_BYTES) as file:
        head = file.read(_PROBE_BYTES)
        has_only_returns = b"\r" in head and b"\n" not in head
        if signatures.archive_name(head) or signatures.marked_encoding(head) or has_only_returns:
            return None

        def past_line() -> bool:
            """Move to the start of the next line. True if only white space lay before it."""
            is_blank = True
            while text := file.readline(_PROBE_BYTES):
                is_blank = is_blank and not text.strip()
                if text.endswith(b"\n"):
                    break
            return is_blank

        def next_start(at: int) -> int:
            if at in (0, source.file.size):
                return at
            file.seek(at - 1)
            past_line()
            while paragraphs and not past_line():
                pass
            return file.tell()

        return range(next_start(source.share.start), next_start(source.share.stop))


def name_from(name: str, start: int) -> str:
    """The file's name in messages, when its lines are counted from byte `start`."""
    return f"{name} after byte {start}" if start else name


def with_true_line(message: str, source: Input) -> str:
    """The message, with a line number after a `name_from` recounted from the file's start."""
    found = re.match(rf"{re.escape(source.name)} after byte (\d+), line (\d+)", message)
    if not found or int(found[1]) > _MOST_COUNTED_BYTES:
        return message
    line = int(found[2])
    with files.reading(source.file.path), source.content.open(range(int(found[1]))) as file:
        while chunk := file.read(2**20) + file.readline():
            line += chunk.count(b"\n") + chunk.count(b"\r") - chunk.count(b"\r\n")
    return f"{source.name}, line {line}{message[found.end() :]}"
