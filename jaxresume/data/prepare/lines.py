"""The text of a file, whatever its compression, byte-order mark and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from jaxresume import extras
from jaxresume.data import signatures
from jaxresume.data.prepare.bad_records import MAX_CHARACTERS, TOO_LONG, BadRecord
from jaxresume.errors import Refused
from jaxresume.storage import files
from jaxresume.storage.streams import REQUEST_BYTES, Readable

HEAD_CHARACTERS = 2**16
HEAD_BYTES = 2**17  # enough for HEAD_CHARACTERS in most files
# Text is decoded ahead of the line being read, so an exception there could not name its line.
_UNDECODABLE = "\udcff"
codecs.register_error("jaxresume.mark", lambda error: (_UNDECODABLE, error.end))


@dataclass(frozen=True)
class Block:
    """Whole lines of a file, decoded but not checked."""

    name: str
    first_line: int
    text: str
    encoding: str
    ends_paragraph: bool
    ends_file: bool

    def open(self) -> "TextFile":
        text = io.StringIO(self.text, newline="\n")
        return TextFile(text, self.name, self.encoding, self.first_line)


class TextFile:
    """Decoded text, with every line ending turned into a line feed. `fault` finds bad bytes."""

    def __init__(self, text: TextIO, name: str, encoding: str, line: int = 1) -> None:
        self.name = name
        self.line = line  # The one that is being read.
        self.first_bytes = b""  # after any decompression
        self._text, self._encoding = text, encoding

    @classmethod
    def from_start(cls, file: io.BufferedReader, name: str) -> "TextFile":
        with _damage_refused(lambda: f"{name}, line 1"):
            plain = _decompressed(file, name)
            first_bytes = plain.peek(signatures.HEAD_BYTES)
        text = cls.from_plain(plain, name, signatures.marked_encoding(first_bytes) or "utf-8")
        text.first_bytes = first_bytes
        return text

    @classmethod
    def from_plain(cls, file: io.BufferedReader, name: str, encoding: str) -> "TextFile":
        return cls(io.TextIOWrapper(file, encoding, errors="jaxresume.mark"), name, encoding)

    def read(self, count: int) -> str:
        with _damage_refused(self.where):
            text = self._text.read(count)
        self.line += text.count("\n")
        return text

    def blocks(self, size: int, whole_paragraphs: bool = False) -> Iterator[Block]:
        """Blocks of whole lines, of about `size` characters each.

        A line above the length limit is truncated, but stays above the limit. With
        `whole_paragraphs`, a block extends to the next blank line, if that comes soon enough.
        """
        while True:
            first_line = self.line
            if not (text := self.read(size)):
                return
            more = [self._rest_of_line()]
            ends_paragraph, room = not more[0], size
            while whole_paragraphs and not ends_paragraph and room > 0:
                more.append(line := self._rest_of_line())
                room -= len(line)
                ends_paragraph = not line.strip() and room > 0
            text = "".join([text, *more])
            yield Block(self.name, first_line, text, self._encoding, ends_paragraph, not more[-1])

    def _rest_of_line(self) -> str:
        with _damage_refused(self.where):
            kept = last = self._text.readline(MAX_CHARACTERS + 1)
            while len(last) > MAX_CHARACTERS and not last.endswith("\n"):
                last = self._text.readline(MAX_CHARACTERS + 1)
        self.line += last.endswith("\n")
        return kept if last is kept else f"{kept}\n"

    def lines(self, check_encoding: bool = True) -> Iterator[str | BadRecord]:
        """Each line, without its end."""
        with _damage_refused(self.where):
            while line := self._text.readline(MAX_CHARACTERS + 1):
                line = line.removesuffix("\n")
                if len(line) > MAX_CHARACTERS:
                    yield BadRecord(self.where(), f"it is {TOO_LONG}. Split it into several.")
                    while len(line) > MAX_CHARACTERS:
                        line = self._text.readline(MAX_CHARACTERS + 1).removesuffix("\n")
                elif check_encoding and (fault := self.fault(line)):
                    yield BadRecord(self.where(), fault)
                else:
                    # Files that were joined with cat have byte-order marks in the middle.
                    yield line.removeprefix("\ufeff")
                self.line += 1

    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def fault(self, text: str) -> str | None:
        """Why this part of the file is not text, if it is not."""
        if _UNDECODABLE in text:
            place = text.removeprefix("\ufeff").index(_UNDECODABLE) + 1
            return (
                f"character {place} is not valid {self._encoding.upper()}. Save the file as "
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
def _damage_refused(where: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # A storage error. Those of gzip and bz2 have no errno.
            raise
        raise Refused(
            f"{where()} or soon after: the compressed data is damaged or cut short "
            f"({error}). Fetch the file again."
        ) from error


@contextlib.contextmanager
def open_text(content: Readable, name: str, request: int = REQUEST_BYTES) -> Iterator[TextFile]:
    with (
        files.reading(content.path),
        content.open(request=request) as file,
        contextlib.closing(TextFile.from_start(file, name)) as text,
    ):
        yield text


def read_head(content: Readable, name: str) -> str:
    """The start of the file's text. A file that is no text at all is refused."""
    with open_text(content, name, HEAD_BYTES) as text:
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
    """Decompresses zstd. Unlike the library's own reader, it notices a truncated file."""

    _FEED = 1024  # Small, since one compressed byte can expand to 32,768.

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
