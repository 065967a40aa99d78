"""TensorBoard's event files, as a mirror of the surviving history.

An event is a protobuf of a few fields, which is written here by hand: TensorBoard's own writer
cannot reach a bucket without TensorFlow, and cannot take back the steps that a crash has lost.
"""

import contextlib
import functools
import re
import struct
import time
from collections.abc import Callable, Iterable, Iterator

import google_crc32c

from jaxresume.run.directory import journal
from jaxresume.run.directory.journal import Line
from jaxresume.storage import files
from jaxresume.storage.files import Path

FOLDER = "tensorboard"
_NAME = re.compile(r"events\.out\.tfevents\.\d{6}\.(\d{10})")
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_SESSION_START = b"\x08\x01"
_LARGEST_FLOAT = 3.4e38
_BURST_SECONDS = 1.0


@contextlib.contextmanager
def mirror(
    folder: Path, attempt: int, step: int, past: Callable[[int], Iterable[Line]]
) -> Iterator[Callable[[Line], None]]:
    """Lines have `step`, `time` and `values`. `past(first)` gives those from there to `step`."""
    found = {name: int(m[1]) for name in files.names(folder) if (m := _NAME.fullmatch(name))}
    # A crash may have cut the last file short; in a bucket, where uploads lag, the last two.
    doubtful = sorted([0, 0, *found.values()])[-1 if files.store_for(folder).appends else -2]
    first = min(journal.file_of(step), doubtful)
    for name in sorted((name for name in found if found[name] >= first), reverse=True):
        files.remove(folder / name)
    form = journal.Form(lambda at: f"events.out.tfevents.{attempt:06}.{at:010}", _header, _scalars)
    with contextlib.closing(journal.JournalWriter(folder, form)) as writer:
        for line in past(first):
            writer.add(line)
        yield from _in_bursts(writer)


def _in_bursts(writer: journal.JournalWriter) -> Iterator[Callable[[Line], None]]:
    """Yield a function that collects lines, and writes them about once a second."""
    # A step empties the processor's caches, so writing many lines together costs much less.
    waiting: list[Line] = []
    due = 0.0

    def flush() -> None:
        while waiting:
            writer.add(waiting.pop(0))

    def add(line: Line) -> None:
        nonlocal due
        waiting.append(line)
        if (now := time.monotonic()) >= due:
            due = now + _BURST_SECONDS
            flush()

    try:
        yield add
    finally:
        flush()


def _header(first: int) -> bytes:
    """The first events of a file that begins at step `first`."""
    # A session start makes a running TensorBoard forget its values from that step on.
    version = _event(time.time(), first, _field(_FILE_VERSION, b"brain.Event:2"))
    return version + _event(time.time(), first, _field(_SESSION_LOG, _SESSION_START))


def _scalars(line: Line) -> bytes:
    values = b"".join(
        _tagged(name) + struct.pack("<f", max(-_LARGEST_FLOAT, min(value, _LARGEST_FLOAT)))
        for name, value in line["values"].items()
    )
    return _event(line["time"], line["step"], _field(_SUMMARY, values))


@functools.lru_cache(maxsize=1024)
def _tagged(name: str) -> bytes:
    """A `Summary.Value`, up to the four bytes of its `simple_value`."""
    return _field(1, _field(1, name.encode()) + b"\x15" + bytes(4))[:-4]


def _event(wall_time: float, step: int, what: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", wall_time) + b"\x10" + _varint(step) + what
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
