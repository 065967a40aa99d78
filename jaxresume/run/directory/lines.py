"""Encode and decode a journal's lines. Each has its own checksum, so damage loses only that line.

Older lines have no checksum. Their step numbers are checked against those of their neighbours.
"""

import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator

from pydantic_core import from_json

from jaxresume.messages import log
from jaxresume.storage import documents
from jaxresume.storage.files import Path

Line = documents.Document

HEADER = json.dumps({"format": documents.FORMAT}).encode() + b"\n"

_START = b'{"step":'
_BEFORE_START = re.compile(b"(?=%s)" % re.escape(_START))
_CHECKSUM_KEY = b',"crc":"'
_ENDING = _CHECKSUM_KEY + b'%08x"}'
_ENDING_BYTES = len(_ENDING % 0)
_LINES_AT_ONCE = 64  # Few enough that a reader who wants one line loses little time.
_ROW_KEYS = {"epoch", "offset", "examples", "batch", "records", "loss", "skipped", "time"}
_as_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Unchecked(documents.Document):
    """A line that has no checksum, so a changed digit in it would not show."""


def encode(line: Line) -> bytes:
    body = _as_json({"step": line["step"], **line}).encode()[:-1]
    return body + _ENDING % zlib.crc32(body) + b"\n"


def decode(path: Path, content: bytes, first: int = 0) -> Iterator[Line]:
    """The intact lines of a file, which are parsed as they are asked for.

    Most lines before step `first` are skipped, but not all.
    """
    # Two lines early, since a row with no checksum is judged by its neighbours.
    start = _line_before(content, content.find(b"\n%s%d," % (_START, first)), 2)
    earlier = _parse(content[start : content.find(b"\n", start)])
    if not (earlier and earlier["step"] < first):  # The step number that matched may be damaged.
        start = 0
    return _intact(path, content, start)


def decode_with(path: Path, content: bytes, key: str) -> list[Line]:
    """The intact lines that have `key`. Few other lines are parsed, unless there is damage."""
    found = list(_parse_where(content, json.dumps(key).encode()))
    if None in found or not content.startswith(HEADER):
        found = list(_intact(path, content, 0))
    return [line for line in found if line and key in line]


def _parse_where(content: bytes, word: bytes) -> Iterator[Line | None]:
    """The whole lines in which `word` is found. None stands for damage."""
    after = 0
    while (at := content.find(word, after)) >= 0 and (end := content.find(b"\n", at)) >= 0:
        start, after = content.rfind(b"\n", 0, at) + 1, end + 1
        line = _parse(content[start:end])
        if isinstance(line, Unchecked):
            previous = _parse(content[_line_before(content, start - 1, 1) : start - 1])
            following = _parse(content[after : content.find(b"\n", after)])
            line = line if _fits(previous, line, following) else None
        yield line


def decode_last(path: Path, content: bytes) -> Line | None:
    for start in (_line_before(content, content.rfind(b"\n"), 4), 0):
        if found := list(_intact(path, content, start)):
            return found[-1]
    return None


def _line_before(content: bytes, newline: int, count: int) -> int:
    """Where the line starts that lies `count` lines before the one after `newline`."""
    for _ in range(count):
        newline = content.rfind(b"\n", 0, max(0, newline))
    return newline + 1


def _intact(path: Path, content: bytes, start: int) -> Iterator[Line]:
    header, newline, _ = content[:4096].partition(b"\n")
    try:
        if newline:
            documents.parse(header, path)
            start = max(start, len(header) + 1)
    except documents.Malformed:
        log.warning(f"The first line of {path} is damaged.")
    # What follows the last newline was torn by a crash, or is being written right now.
    texts = content[start:].split(b"\n")[:-1]
    done, previous = 0, None
    while group := _parse_together(texts[done : done + _LINES_AT_ONCE]):
        done, previous = done + len(group), group[-1]
        yield from group
    # Lines are left only if the file is damaged, or older than the checksums.
    rest = itertools.chain.from_iterable(map(_parse_or_salvage, texts[done:]))
    damaged = 0
    try:
        for line in _in_sequence(previous, rest):
            if line is None:
                damaged += 1
            else:
                yield line
    finally:
        if damaged:
            log.warning(f"{damaged} damaged lines of {path} are left out.")


def _parse_together(texts: list[bytes]) -> list[Line] | None:
    """The fast way to do what `_parse` does. None unless every line has the right checksum."""
    bodies = [text[:-_ENDING_BYTES] for text in texts]
    endings = b"".join([text[-_ENDING_BYTES:] for text in texts])
    if not texts or endings != _ENDING * len(texts) % tuple(map(zlib.crc32, bodies)):
        return None
    try:
        # This gives the same values as `json.loads`, in less than half the time.
        found: list[Line] = from_json(b"[%s}]" % b"},".join(bodies), cache_strings="keys")
        kinds = [type(line["step"]) for line in found]
    except (ValueError, KeyError, TypeError):  # Unlike `json.loads`, it refuses lone surrogates.
        return None
    return found if kinds == [int] * len(texts) else None


def _parse_or_salvage(text: bytes) -> list[Line | None]:
    """None stands for damage. If a newline was damaged, the text may still hold intact lines."""
    if line := _parse(text):
        return [line]
    pieces = (piece[: piece.rfind(b"}") + 1] for piece in _BEFORE_START.split(text))
    return [None, *filter(None, map(_parse, pieces))]


def _parse(text: bytes) -> Line | None:
    text = text.removesuffix(b"\r")
    body, ending = text[:-_ENDING_BYTES], text[-_ENDING_BYTES:]
    checked = ending == _ENDING % zlib.crc32(body)
    if not checked and _CHECKSUM_KEY in text[-2 * _ENDING_BYTES :]:
        return None
    try:
        line = json.loads(body + b"}" if checked else text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(line, dict) or type(line.get("step")) is not int:
        return None
    if checked:
        return line
    line.pop("crc", None)  # Another program has rewritten the line in its own JSON style.
    lost_a_key = 1 < len(_ROW_KEYS & line.keys()) < len(_ROW_KEYS)  # A save has a time too.
    return None if lost_a_key else Unchecked(line)


def _in_sequence(previous: Line | None, lines: Iterable[Line | None]) -> Iterator[Line | None]:
    """The lines, with None in place of each unchecked line whose step is out of sequence."""
    for line, following in itertools.pairwise(itertools.chain(lines, [None])):
        if isinstance(line, Unchecked) and not _fits(previous, line, following):
            yield None
        else:
            previous = line
            yield line


def _fits(previous: Line | None, line: Line, following: Line | None) -> bool:
    if "reasons" in line:  # Saves skip steps. Rows follow one another, each with its evaluation.
        return True
    step, ahead = line["step"], following["step"] - line["step"] if following else None
    if previous is None:
        return ahead is None or ahead >= 0
    follows = step == previous["step"] + ("batch" in line)
    return bool(follows or (step > previous["step"] and ahead in (0, 1)))
