"""`.npy` and `.npz` files. Nothing here unpickles."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxresume.data.changes.watch import Watch
from jaxresume.data.joined import read_part
from jaxresume.data.signatures import HEAD_BYTES, binary_format_name
from jaxresume.errors import ReadFailed, Refused

SUFFIXES = (".npy", ".npz")
_NPY, _NPZ = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
_HOW_TO_WRITE = "Write numeric arrays with numpy.save or numpy.savez."


def is_npy(path: Path) -> bool:
    return read_part(path, 0, len(_NPY)) == _NPY


def has_header(path: Path) -> bool:
    return read_part(path, 0, len(_NPY)).startswith((_NPY, *_NPZ))


def load(path: Path, watch: Watch) -> Any:
    """The array of a .npy file, which `watch` then watches; or a dict of a .npz file's."""
    if not has_header(path):
        raise Refused(f"Cannot use {path}: {_why_no_header(path)}")
    try:
        if is_npy(path):
            return watch.add_array(path, lambda: np.load(path, mmap_mode="r", allow_pickle=False))
        with np.load(path, allow_pickle=False) as loaded:
            return dict(loaded)
    except OSError as error:
        raise ReadFailed(f"Could not read {path}: {error.strerror}.") from error
    except Refused:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        # NumPy's own message advises loading it unsafely.
        cause = "it holds pickled objects" if "allow_pickle=False" in str(error) else error
        if "greater than file size" in str(error):
            cause = "it is shorter than its header says, so it was cut short"
        raise Refused(f"Cannot use {path}: {cause}. {_HOW_TO_WRITE}") from error


def _why_no_header(path: Path) -> str:
    head = read_part(path, 0, HEAD_BYTES)
    if not head:
        return f"it is empty. {_HOW_TO_WRITE}"
    if head.startswith(b"version https://git-lfs."):
        return "it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`."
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
