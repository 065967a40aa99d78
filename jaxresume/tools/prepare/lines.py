"""The lines of a file, whatever its compression, byte-order mark and line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Iterator
from typing import Any

from jaxresume import extras
from jaxresume.errors import Refused

MAX_CHARACTERS = 10_000_000

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Text is decoded ahead of the line being read, so an exception there could not name its line.
_UNDECODABLE = "\udcff"
codecs.register_error("jaxresume.mark", lambda error: (_UNDECODABLE, error.end))


def read_lines(file: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    """Each line's number, from 1, and its text without the line end."""
    number = 1
    try:
        plain = _decompressed(file, name)
        head = plain.peek(4)
        encoding = next((code for mark, code in _MARKS.items() if head.startswith(mark)), "utf-8")
        with io.TextIOWrapper(plain, encoding, errors="jaxresume.mark") as text:
            for number in itertools.count(1):
                if not (line := text.readline(MAX_CHARACTERS + 1)):
                    return
                # Files that were joined with cat have their marks in the middle.
                line = line.removesuffix("\n").removeprefix("\ufeff")
                if len(line) > MAX_CHARACTERS or _UNDECODABLE in line or "\0" in line:
                    raise Refused(f"{name}, line {number}: {_fault(line, encoding)}")
                yield number, line
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # The disk's fault. gzip and bz2 give no number.
            raise
        raise Refused(
            f"{name}, line {number} or soon after: the compressed data is damaged or cut short "
            f"({error}). Fetch the file again."
        ) from error


def _fault(line: str, encoding: str) -> str:
    if _UNDECODABLE in line:
        return (
            f"character {line.index(_UNDECODABLE) + 1} is not valid {encoding.upper()}. "
            "Convert the file, for example with `iconv -f WINDOWS-1252 -t UTF-8`."
        )
    if "\0" in line:
        return (
            "it has a NUL byte, so this is a binary file, or UTF-16 without a byte-order mark. "
            "Convert it to UTF-8 text."
        )
    return f"it is longer than the limit of {MAX_CHARACTERS:,} characters. Split it into several."


def _decompressed(file: io.BufferedReader, name: str) -> Any:
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return bz2.open(file)
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return io.BufferedReader(_Zstd(file, name))
    return file


class _Zstd(io.RawIOBase):
    """The library's own reader takes a file that was cut short for a whole one."""

    _FEED = 1024  # Small, since a byte may stand for 32,768.

    def __init__(self, file: io.BufferedReader, name: str) -> None:
        self._chunks = self._unpack(file, extras.require("zstandard", "text", f"Reading {name}"))
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._ready = self._ready or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _unpack(self, file: io.BufferedReader, zstandard: Any) -> Iterator[bytes]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        left_over = b""
        while data := left_over or file.read(self._FEED):
            frame = decompressor.decompressobj()
            try:
                yield frame.decompress(data)
                while not frame.eof:
                    if not (data := file.read(self._FEED)):
                        raise EOFError("it ends inside a zstd frame")
                    yield frame.decompress(data)
            except zstandard.ZstdError as error:
                raise OSError(str(error)) from error
            left_over = frame.unused_data
