"""The tensors of a .safetensors file, on a disk or in a bucket, read by ranges of rows."""

import json
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading.entries import Array
from jaxresume.errors import Refused
from jaxresume.storage import files
from jaxresume.storage.store import File

# NumPy's name of each type, and the format's.
TYPES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}
_DTYPES = {code: jnp.dtype(name) for name, code in TYPES.items()}
_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Tensor:
    file: File
    start: int  # of its bytes in the file
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, first: int, end: int) -> Array:
        """A range along the first axis, in one read. A scalar counts as one row."""
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        content = _read(self.file, self.start + first * row, (end - first) * row)
        return np.frombuffer(content, self.dtype).reshape(end - first, *self.shape[1:])


def read_header(file: File) -> dict[str, Tensor]:
    """The file's tensors, once it is known that they fill it exactly."""
    if file.size < _LENGTH_BYTES:
        raise Damaged(f"{file.path} has only {file.size} bytes")
    first = _read(file, 0, _LENGTH_BYTES)
    if first == b"version ":
        raise Refused(f"{file.path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    length = int.from_bytes(first, "little")
    if length > min(_LARGEST_HEADER, file.size - _LENGTH_BYTES):
        raise Damaged(f"{file.path} does not begin with a whole safetensors header")
    end = _LENGTH_BYTES + length
    try:
        header = json.loads(_read(file, _LENGTH_BYTES, length))
        header.pop("__metadata__", None)
        tensors = {name: _tensor(file, end, name, **about) for name, about in header.items()}
    except Refused:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{file.path} has a garbled header") from None
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        if tensor.start != end:
            raise Damaged(f"{file.path} has a header with a gap or an overlap before {name}")
        end += tensor.nbytes
    if end != file.size:
        raise Damaged(f"{file.path} has {file.size:,} bytes, and its header describes {end:,}")
    return tensors


def _tensor(
    file: File, start: int, name: str, dtype: str, shape: list[int], data_offsets: list[int]
) -> Tensor:
    if dtype not in _DTYPES:
        raise Refused(
            f"{name} in {file.path} has the type {dtype}, which cannot be read. Use a copy of the "
            "model in bfloat16, float16 or float32."
        )
    first, end = data_offsets
    if not all(type(number) is int and number >= 0 for number in (*shape, first, end)):
        raise ValueError(name)
    tensor = Tensor(file, start + first, tuple(shape), _DTYPES[dtype])
    if tensor.nbytes != end - first:
        raise ValueError(name)
    return tensor


def _read(file: File, start: int, count: int) -> bytes:
    with files.reading(file.path):
        content = files.store_for(file.path).read_part(file, start, count)
    if len(content) != count:
        raise Damaged(f"{file.path} became shorter while it was being read")
    return content
