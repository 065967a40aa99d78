"""`.npy` and `.npz` files. Nothing here unpickles."""

import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from tokenize import TokenError

import numpy as np

from jaxresume.data.changes.watch import Watch
from jaxresume.data.joined import JoinedArray, open_array
from jaxresume.data.signatures import binary_format_name
from jaxresume.data.whole_file import open_whole
from jaxresume.errors import Refused
from jaxresume.storage import inputs, ranged
from jaxresume.storage.files import reading
from jaxresume.storage.ranged import Extent
from jaxresume.storage.store import File

SUFFIXES = (".npy", ".npz")
_NPY, _NPZ = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
_HOW_TO_WRITE = "Write numeric arrays with numpy.save or numpy.savez."
_LONGEST_HEADER = 2**14  # NumPy refuses one of more than 10,000 bytes.


@dataclass(frozen=True)
class Header:
    """What a .npy file says of its array, which begins at byte `start`."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_npy(head: bytes) -> bool:
    return head.startswith(_NPY)


def is_npz(head: bytes) -> bool:
    return head.startswith(_NPZ)


def read_headers(files: Sequence[File], heads: Sequence[bytes]) -> list[Header]:
    """Parse the headers of .npy files, given their first bytes. A truncated file is refused."""
    by_file = dict(zip(files, heads, strict=True))
    cut = [file for file, head in by_file.items() if is_npy(head) and _header_end(head) > len(head)]
    by_file |= zip(cut, ranged.heads(cut, _LONGEST_HEADER), strict=True)
    return [_parse(file, by_file[file]) for file in files]


def open_npy(file: File, head: bytes, watch: Watch) -> np.ndarray | JoinedArray:
    """The array of a .npy file, which `watch` then watches."""
    [header] = read_headers([file], [head])
    if header.nbytes and header.shape and not header.is_fortran and header.dtype.kind in "biufc":
        extent = Extent(file, header.start, header.nbytes)
        return open_array([extent], header.dtype, watch, header.shape[1:])
    [path] = inputs.fetch([file])
    with reading(path):
        return watch.add_array(path, lambda: np.load(path, mmap_mode="r", allow_pickle=False))


def load_npz(file: File) -> dict[str, np.ndarray]:
    with open_whole(file) as stream:
        try:
            with np.load(stream, allow_pickle=False) as loaded:
                return dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            # NumPy's own message advises loading it unsafely.
            cause = "it holds pickled objects" if "allow_pickle=False" in str(error) else error
            raise _unusable(file, cause) from error


def _header_end(head: bytes) -> int:
    length_ends = 10 if head[6:7] == b"\x01" else 12
    return length_ends + int.from_bytes(head[8:length_ends], "little")


def _parse(file: File, head: bytes) -> Header:
    if is_npz(head):
        raise _unusable(file, "it holds several arrays, where one is needed")
    if not is_npy(head):
        raise Refused(f"Cannot use {file.path}: {_why_no_header(head)}")
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        header = Header(*read(stream), start=stream.tell())
    except (ValueError, SyntaxError, TokenError) as error:
        raise _unusable(file, "its header is damaged, or it was cut short") from error
    if header.dtype.hasobject:
        raise _unusable(file, "it holds pickled objects")
    if min(header.shape, default=0) < 0:
        raise _unusable(file, "its header is damaged")
    if file.size < header.start + header.nbytes:
        raise _unusable(file, "it is shorter than its header says, so it was cut short")
    return header


def _unusable(file: File, cause: object) -> Refused:
    return Refused(f"Cannot use {file.path}: {cause}. {_HOW_TO_WRITE}")


def _why_no_header(head: bytes) -> str:
    if not head:
        return f"it is empty. {_HOW_TO_WRITE}"
    if head.startswith(b"version https://git-lfs."):
        return "it is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`."
    kind = binary_format_name(head)
    if kind == "pickle" or head.startswith(
        (b"\x80\x02c", b"\x80\x02}", b"\x80\x03c", b"\x80\x03}")
    ):
        return f"it holds pickled objects. {_HOW_TO_WRITE}"
    if kind:
        return f"it is in the {kind} format. Unpack or convert it first."
    return (
        "it has no NumPy header; numpy.memmap and tofile write none. If it holds token ids, name "
        "it alone or with a glob, and set data.format (in Python: format=) to uint16 or uint32. "
        "Otherwise write it with numpy.save."
    )
