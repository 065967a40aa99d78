"""Name the format of a file from its first bytes."""

import codecs
import re

# Enough for every signature here. That of tar lies furthest in.
HEAD_BYTES = 512

# Each is long enough that a file of bare token ids will not begin with it by chance.
_ARCHIVES = {
    "gzip": rb"\x1f\x8b\x08[\0-\x1f]",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "xz": rb"\xfd7zXZ\0",
    "lzma": rb"\x5d\0\0..\xff{8}",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "lz4": rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18",
    "lzip": rb"LZIP\x01",
    "lzop": rb"\x89LZO\0",
    "Snappy": rb"\xff\x06\0\0sNaPpY",
    "zip": rb"PK(\x03\x04|\x05\x06|\x07\x08)",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
    "tar": rb".{257}ustar(\0|  \0)",
}
_OTHERS = {
    "Parquet": rb"PAR1\x15",
    "Arrow": rb"ARROW1\0\0",
    "Avro": rb"Obj\x01",
    "NumPy": rb"\x93NUMPY",
    "llm.c multiple-choice": rb"\x8a\xd8\x34\x01[\x01\x02]\0\0\0",
    "HDF5": rb"\x89HDF\r\n",
    "SQLite": rb"SQLite format 3\0",
    "pickle": rb"\x80[\x04\x05]\x95....\0{4}",
    "PDF": rb"%PDF-\d\.\d",
    "PNG": rb"\x89PNG\r\n",
    "JPEG": rb"\xff\xd8\xff[\xdb\xe0\xe1\xe2\xee]",
    "Microsoft Office": rb"\xd0\xcf\x11\xe0\xa1\xb1",
}
# UTF-32's little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def marked_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if `head` begins with the byte-order mark of one of them."""
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def archive_name(head: bytes) -> str | None:
    """The archive or compression that begins with `head`, such as "zip" or "xz"."""
    return _first_match(_ARCHIVES, head)


def binary_format_name(head: bytes) -> str | None:
    """The known binary format that begins with `head`, such as "zip", "Parquet" or "PDF"."""
    return archive_name(head) or _first_match(_OTHERS, head)


def _first_match(signatures: dict[str, bytes], head: bytes) -> str | None:
    matching = (name for name, start in signatures.items() if re.match(start, head, re.DOTALL))
    return next(matching, None)
