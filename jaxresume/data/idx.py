"""IDX files, as MNIST and its successors come, plain or gzipped."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from jaxresume.errors import ReadFailed, Refused

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK_BYTES = 2**24


def is_named_so(file: Path) -> bool:
    return bool(re.search(r"[.-]idx\d*(-\w+)?(\.gz)?$", file.name.lower()))


def load(file: Path) -> np.ndarray:
    try:
        with file.open("rb") as raw:
            packed = raw.peek(2)[:2] == b"\x1f\x8b"
            return _parse(gzip.GzipFile(fileobj=raw) if packed else raw)
    except FileNotFoundError:
        raise Refused(f"No such file: {file}.") from None
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise Refused(f"{file} is no whole IDX file: {error}. Fetch it again.") from error
    except OSError as error:
        raise ReadFailed(f"Could not read {file}: {error.strerror}.") from error


def _parse(stream: io.BufferedIOBase) -> np.ndarray:
    zero, kind, rank = struct.unpack(">HBB", stream.read(4))
    if zero or kind not in _TYPES or not rank:
        raise ValueError("it does not begin like one")
    shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
    size, content = math.prod(shape) * np.dtype(_TYPES[kind]).itemsize, bytearray()
    # Piece by piece, so that a wrong header cannot ask for more memory than there is data.
    while len(content) <= size and (piece := stream.read(_CHUNK_BYTES)):
        content += piece
    if len(content) != size:
        more = "more" if len(content) > size else "less"
        raise ValueError(f"it holds {more} than its header's {' x '.join(map(str, shape))}")
    return np.frombuffer(content, _TYPES[kind]).reshape(shape)
