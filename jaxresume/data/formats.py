"""Check that files without a header hold what they are read as: text, or bare token ids.

A new run refuses a doubtful file. A run that has already begun on it continues, with a warning.
"""

import codecs
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxresume.data.mixture import members_of
from jaxresume.data.shards.shard import suffix
from jaxresume.data.signatures import binary_format_name, marked_encoding
from jaxresume.data.sources import Columns, Concerns, evenly_spaced
from jaxresume.data.sources import Format as Format
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import ranged
from jaxresume.storage.ranged import Extent
from jaxresume.storage.store import File

TOKEN_TYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}

# The signature of tar lies furthest in, and ends at byte 265.
_HEAD_BYTES = 272
_SAMPLE_BYTES, _SAMPLED_FILES = 8192, 16
# No run has ever read these as text, so they are refused when they are opened.
_NEVER_TEXT = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"PAR1", b"\x93NUMPY")
# Formats whose first bytes say too little.
_BY_SUFFIX = {
    ".br": "Brotli",
    ".z": "compress (.Z)",
    ".lzma": "lzma",
    ".zlib": "zlib",
    ".zz": "zlib",
    ".pkl": "pickle",
    ".pickle": "pickle",
    ".tfrecord": "TFRecord",
    ".tfrecords": "TFRecord",
    ".safetensors": "safetensors",
}
_STRUCTURED = {
    ".jsonl": "JSON lines",
    ".ndjson": "JSON lines",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
}
# Control bytes other than white space, backspace and escape. They make up about a tenth of
# compressed data, and a twentieth or more of token ids.
_CONTROL_BYTES = bytes({*range(32)} - {*b"\b\t\n\v\f\r\x1b"})
_CONTROL_SHARE_OF_TEXT = 0.02
_TO_READ_BYTES = "To train on its bytes as they are, set data.format: bytes."
TO_READ_IMAGES = (
    "For a folder of images that holds other files too, such as labels, set data.format: images "
    "(in Python: format=)."
)


def require_known_format(source: object) -> None:
    """For a new run: refuse an opened source or mixture whose format is in doubt."""
    for concerns in _concerns_of(source):
        if concerns.doubt:
            raise Refused(concerns.doubt)
    warn_of_unknown_format(source)


def warn_of_unknown_format(source: object) -> None:
    """For a resumed run: warn, once for each source, about what a new run would refuse."""
    for concerns in _concerns_of(source):
        if not concerns.shown:
            concerns.shown = True
            if concerns.doubt:
                log.warning(f"{concerns.doubt}\nThe data is read anyway, but a new run refuses it.")
            for warning in concerns.warnings:
                log.warning(warning)


def _concerns_of(source: object) -> Iterator[Concerns]:
    return (member.concerns for member in members_of(source) if isinstance(member, Columns))


def read_heads(files: Sequence[File]) -> list[bytes]:
    """The first bytes of each file, enough for any signature. They are fetched in parallel."""
    return ranged.heads(files, _HEAD_BYTES)


def examine(files: Sequence[File], heads: Sequence[bytes], format: Format) -> Concerns:
    """Check samples of the files against `format`. Raises `Refused` if no run can read them."""
    concerns, warnings = Concerns(), []
    for sample in _samples(files, heads, format) if format != "bytes" else ():
        if format in TOKEN_TYPES:
            if problem := _problem_with_tokens(sample, format):
                raise Refused(problem)
            warnings.append(_warning_about_tokens(sample, format))
        elif sample.head.startswith(_NEVER_TEXT):
            raise Refused(
                _doubt_about_text(sample) or f"{sample.file.path} is not text. {_TO_READ_BYTES}"
            )
        elif doubt := _doubt_about_text(sample):
            concerns.doubt = concerns.doubt or doubt
        else:
            warnings.append(_warning_about_text(sample))
    # One for each kind, since a folder may hold thousands of such files.
    first_of_kind = dict(reversed(list(filter(None, warnings))))
    concerns.warnings = list(first_of_kind.values())
    return concerns


def _samples(files: Sequence[File], heads: Sequence[bytes], format: Format) -> list["_Sample"]:
    """A sample of each file. It is longer for a few evenly spaced files and for doubtful ones."""
    samples = [_Sample(file, head) for file, head in zip(files, heads, strict=True)]
    closer = set(evenly_spaced(len(files), _SAMPLED_FILES))
    for number, sample in enumerate(samples):
        is_text = format not in TOKEN_TYPES
        if _doubt_about_text(sample) if is_text else _problem_with_tokens(sample, format):
            closer.add(number)
    longer = [number for number in sorted(closer) if files[number].size > len(heads[number])]
    starts = ranged.heads([files[number] for number in longer], _SAMPLE_BYTES)
    large = [number for number in longer if files[number].size > _SAMPLE_BYTES]
    extents = [Extent(files[number], files[number].size // 2, _SAMPLE_BYTES) for number in large]
    middles = dict(zip(large, ranged.read(extents), strict=True))
    for number, start in zip(longer, starts, strict=True):
        samples[number] = _Sample(files[number], start, middles.get(number, b""))
    return samples


@dataclass(frozen=True)
class _Sample:
    file: File
    head: bytes
    middle: bytes = b""

    @property
    def is_binary(self) -> bool:
        both = self.head + self.middle
        controls = len(both) - len(both.translate(None, _CONTROL_BYTES))
        return controls > max(1, len(both) * _CONTROL_SHARE_OF_TEXT)

    @property
    def is_utf8(self) -> bool:
        # A piece may begin and end inside a character.
        pieces = (self.head, self.middle.lstrip(bytes(range(0x80, 0xC0))))
        try:
            for piece in pieces:
                codecs.getincrementaldecoder("utf-8")().decode(piece)
        except UnicodeDecodeError:
            return False
        return True

    @property
    def binary_format(self) -> str | None:
        by_suffix = _BY_SUFFIX.get(suffix(self.file))
        is_text = self.is_utf8 and not self.is_binary
        return binary_format_name(self.head) or (None if is_text else by_suffix)


def _doubt_about_text(sample: _Sample) -> str | None:
    file, head = sample.file.path, sample.head
    if (kind := sample.binary_format) in ("JPEG", "PNG"):
        return f"{file} is in the {kind} format, not text. {TO_READ_IMAGES} {_TO_READ_BYTES}"
    if kind:
        return (
            f"{file} is in the {kind} format, not text. Unpack or convert it first; `jaxresume "
            f"prepare` reads gzip, zstd, xz, bzip2 and Parquet. {_TO_READ_BYTES}"
        )
    if encoding := (marked_encoding(head) or "").upper():
        return (
            f"{file} is {encoding} text, and text is read as UTF-8. Convert it with `iconv -f "
            f"{encoding} -t UTF-8`, or use `jaxresume prepare`. {_TO_READ_BYTES}"
        )
    if head.startswith(b"version https://git-lfs."):
        return f"{file} is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`."
    if sample.is_binary or (suffix(sample.file) == ".bin" and not sample.is_utf8):
        return (
            f"{file} is not text, and has no header that says what it is. If it holds token ids, "
            "set data.format (in Python: format=) to uint16, as for nanoGPT's files, or to uint32. "
            "If it is UTF-16 or UTF-32 text, convert it to UTF-8. If it is not data, leave it out "
            f"with a glob. {_TO_READ_BYTES}"
        )
    return None


def _warning_about_text(sample: _Sample) -> tuple[str, str] | None:
    """The kind of the warning, and its text."""
    kind = _STRUCTURED.get(suffix(sample.file))
    path = sample.file.path
    if kind := kind or ("JSON lines" if _begins_with_json_line(sample.head) else None):
        return kind, (
            f"{path} is {kind}, and is read as plain text, so its syntax becomes tokens "
            "too. To train on one field, make a token store with `jaxresume prepare --field NAME`. "
            f"{_TO_READ_BYTES}"
        )
    if not sample.is_utf8:
        return "encoding", (
            f"{path} is not UTF-8; it may be Latin-1 or Windows-1252. Its bytes are the "
            "tokens, but prompts and samples are UTF-8. Convert it with `iconv`. "
            f"{_TO_READ_BYTES}"
        )
    return None


def _begins_with_json_line(head: bytes) -> bool:
    try:
        return isinstance(json.loads(head.partition(b"\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _problem_with_tokens(sample: _Sample, format: str) -> str | None:
    file, width = sample.file, TOKEN_TYPES[format].itemsize
    start = f"data.format is {format}, but {file.path}"
    if kind := sample.binary_format:
        return f"{start} is in the {kind} format. Unpack or rename it, or leave it out."
    if file.size and sample.is_utf8 and not sample.is_binary and suffix(file) != ".bin":
        return f"{start} is text. Leave it out with a glob, or use `jaxresume prepare`."
    if file.size % width:
        return (
            f"{start} has {file.size} bytes, which is not a multiple of {width}. It is cut short, "
            "or it has another format."
        )
    return None


def _warning_about_tokens(sample: _Sample, format: str) -> tuple[str, str] | None:
    tokens = np.frombuffer(sample.head, TOKEN_TYPES[format])
    # The upper halves of 32-bit ids are below 4 in a vocabulary of up to 262,144.
    if format == "uint16" and len(tokens) >= 64 and tokens[1::2].max() < 4 < tokens[::2].max():
        return "width", (
            f"data.format is uint16, but every second token of {sample.file.path} is 0 or close "
            "to it. It probably holds uint32."
        )
    return None
