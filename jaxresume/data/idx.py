"""IDX files, as MNIST and its successors come, plain or gzipped."""

import gzip
import io
import math
import re
import struct
import zlib

import numpy as np

from jaxresume.data.whole_file import open_whole
from jaxresume.errors import Refused
from jaxresume.storage.store import File

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK_BYTES = 2**24


def has_idx_name(file: File) -> bool:
    return bool(re.search(r"[.-]idx\d*(-\w+)?(\.gz)?$", file.path.lower()))


def load(file: File) -> np.ndarray:
    with open_whole(file) as raw:
        packed = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        try:
            return _parse(gzip.GzipFile(fileobj=raw) if packed else raw)
        except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
            raise Refused(
                f"{file.path} is not a valid IDX file: {error}. Fetch it again."
            ) from error


def _parse(stream: io.BufferedIOBase) -> np.ndarray:
    zero, kind, rank = struct.unpack(">HBB", stream.read(4))
    if zero or kind not in _TYPES or not rank:
        raise ValueError("it does not begin with an IDX header")
    shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
    size, content = math.prod(shape) * np.dtype(_TYPES[kind]).itemsize, bytearray()
    # Piece by piece, so that a wrong header cannot ask for more memory than there is data.
    while len(content) <= size and (piece := stream.read(_CHUNK_BYTES)):
        content += piece
    if len(content) != size:
        more = "more" if len(content) > size else "less"
        raise ValueError(f"it holds {more} than the {' x '.join(map(str, shape))} in its header")
    return np.frombuffer(content, _TYPES[kind]).reshape(shape)
