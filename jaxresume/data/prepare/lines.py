"""The text of a file, whatever its compression, byte-order mark and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxresume import extras
from jaxresume.data import signatures
from jaxresume.data.prepare.bad_records import MAX_CHARACTERS, TOO_LONG, BadRecord
from jaxresume.errors import Refused
from jaxresume.storage import files

HEAD_CHARACTERS = 2**16
# Text is decoded ahead of the line being read, so an exception there could not name its line.
_UNDECODABLE = "\udcff"
codecs.register_error("jaxresume.mark", lambda error: (_UNDECODABLE, error.end))


class TextFile:
    """Every line ends in a line feed here. `fault` finds what could not be decoded."""

    def __init__(self, file: io.BufferedReader, name: str) -> None:
        self.name = name
        self.line = 1  # The one that is being read.
        with self._damage_refused():
            plain = _decompressed(file, name)
            self.first_bytes: bytes = plain.peek(signatures.HEAD_BYTES)
        encoding = signatures.marked_encoding(self.first_bytes) or "utf-8"
        self._text = io.TextIOWrapper(plain, encoding, errors="jaxresume.mark")

    def read(self, count: int) -> str:
        with self._damage_refused():
            text = self._text.read(count)
        self.line += text.count("\n")
        return text

    def lines(self, check_encoding: bool = True) -> Iterator[str | BadRecord]:
        """Each line, without its end."""
        with self._damage_refused():
            while line := self._text.readline(MAX_CHARACTERS + 1):
                line = line.removesuffix("\n")
                if len(line) > MAX_CHARACTERS:
                    yield BadRecord(self.where(), f"it is {TOO_LONG}. Split it into several.")
                    while len(line) > MAX_CHARACTERS:
                        line = self._text.readline(MAX_CHARACTERS + 1).removesuffix("\n")
                elif check_encoding and (fault := self.fault(line)):
                    yield BadRecord(self.where(), fault)
                else:
                    # Files that were joined with cat have their marks in the middle.
                    yield line.removeprefix("\ufeff")
                self.line += 1

    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def fault(self, text: str) -> str | None:
        """Why this part of the file is not text, if it is not."""
        if _UNDECODABLE in text:
            place = text.removeprefix("\ufeff").index(_UNDECODABLE) + 1
            return (
                f"character {place} is not valid {self._text.encoding.upper()}. Save the file as "
                "UTF-8, or convert it, for example with `iconv -f WINDOWS-1252 -t UTF-8`."
            )
        if "\0" in text:
            return (
                "it has a NUL byte, so this is a binary file, or UTF-16 without a byte-order mark. "
                "Convert it to UTF-8 text."
            )
        return None

    def close(self) -> None:
        self._text.close()

    @contextlib.contextmanager
    def _damage_refused(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # The disk's fault. gzip and bz2 give no number.
                raise
            raise Refused(
                f"{self.where()} or soon after: the compressed data is damaged or cut short "
                f"({error}). Fetch the file again."
            ) from error


@contextlib.contextmanager
def open_text(path: Path, name: str) -> Iterator[TextFile]:
    with (
        files.reading(path),
        path.open("rb") as file,
        contextlib.closing(TextFile(file, name)) as text,
    ):
        yield text


def read_head(path: Path, name: str) -> str:
    """The start of the file's text. A file that is no text at all is refused."""
    with open_text(path, name) as text:
        if found := signatures.binary_format_name(text.first_bytes):
            raise Refused(f"{name} {_describe_format(found, name)}")
        head = text.read(HEAD_CHARACTERS).removeprefix("\ufeff")
    if head.startswith("version https://git-lfs."):
        raise Refused(f"{name} is a Git LFS pointer, not the data. Fetch that with `git lfs pull`.")
    # Refused even under --skip-bad: the few lines that happen to decode would be noise.
    if head.count(_UNDECODABLE) + head.count("\0") > max(100, len(head) / 4):
        lines = head.split("\n")
        bad = [number for number, line in enumerate(lines) if text.fault(line)]
        if len(bad) > len(lines) / 2:
            raise Refused(f"{name}, line {bad[0] + 1}: {text.fault(lines[bad[0]])}")
    return head


def _describe_format(found: str, name: str) -> str:
    if name.lower().endswith((".xlsx", ".xlsm", ".xls", ".ods", ".numbers")):
        return f"is a spreadsheet (a {found} file). Save the sheet as CSV in UTF-8, and name that."
    return (
        f"is in the {found} format. Unpack or convert it, and name the files that come out. "
        "`prepare` reads Parquet, and text, JSON and CSV, also under gzip, zstd, bzip2 or xz."
    )


def _decompressed(file: io.BufferedReader, name: str) -> Any:
    match signatures.archive_name(file.peek(signatures.HEAD_BYTES)):
        case "gzip":
            return gzip.open(file)
        case "xz" | "lzma":
            return lzma.open(file)
        case "bzip2":
            return bz2.open(file)
        case "zstd":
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
