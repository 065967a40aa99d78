"""Know the token files of llm.c and Megatron by their headers, and say how to use them."""

import struct
from pathlib import Path

_LLMC_TYPES = {struct.pack("<i", 20240520): "uint16", struct.pack("<i", 20240801): "uint32"}
_LLMC_HEADER_BYTES = 1024
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPE_AT = 17  # after the magic and a version of 8 bytes
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
# Token ids are never negative, so a signed type reads the same as the unsigned one.
_FORMAT_OF_TYPE = {"uint8": "bytes", "uint16": "uint16", "int16": "uint16", "int32": "uint32"}


def llmc_problem(file: Path, head: bytes) -> str | None:
    """Why `file` cannot be read as it is, if it is a shard of llm.c."""
    if (dtype := _LLMC_TYPES.get(head[:4])) is None:
        return None
    return (
        f"{file} is an llm.c shard of {dtype} tokens, and jaxresume does not read its header. Cut "
        f"that off with `tail -c +{_LLMC_HEADER_BYTES + 1} SHARD > tokens.bin`, and set "
        f"data.format: {dtype}."
    )


def megatron_problem(file: Path, format: str = "auto") -> str | None:
    """Why `file` cannot be read in this format, if it is Megatron's .bin or .idx."""
    if file.suffix not in (".bin", ".idx"):
        return None
    index, tokens = file.with_suffix(".idx"), file.with_suffix(".bin")
    try:
        with index.open("rb") as stream:
            header = stream.read(_MEGATRON_TYPE_AT + 1)
    except OSError:  # Most .bin files have no index.
        return None
    if not header.startswith(_MEGATRON_MAGIC):
        return None
    dtype = _MEGATRON_TYPES.get(header[-1], "unknown")
    right_format = _FORMAT_OF_TYPE.get(dtype)
    if file == tokens and format == right_format:
        return None
    way_out = (
        f"Name {tokens} alone, and set data.format: {right_format}."
        if right_format
        else "Save the tokens as a flat .npy file."
    )
    return (
        f"{file} is part of a Megatron dataset of {dtype} tokens, and jaxresume does not read its "
        f"index. {way_out}"
    )
