"""Files of named arrays, written as the pieces come. A writer knows nothing of checkpoints."""

import itertools
import json
import zipfile
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from jaxresume.checkpoint.reading import safetensors_file
from jaxresume.checkpoint.reading.entries import Entry, Layout, Pieces, bytes_of
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import files
from jaxresume.storage.files import Path

# The path is new and on a local disk. The arrays come in the layout's order.
WriteFile = Callable[[Path, Layout, Pieces], None]


def safetensors(
    path: Path, layout: Layout, pieces: Pieces, metadata: Mapping[str, str] | None = None
) -> None:
    """The strings of the layout join `metadata`."""
    header: dict[str, object] = {}
    if texts := {**layout.texts, **(metadata or {})}:
        header["__metadata__"] = texts
    offsets, end = {}, 0
    # The format allows no gaps, so only this order aligns every array for a reader that maps it.
    for name, entry in sorted(layout.arrays.items(), key=lambda item: -item[1].dtype.itemsize):
        if entry.dtype.name not in safetensors_file.TYPES:
            raise Refused(
                f"{name} is {entry.dtype}, which a .safetensors file cannot hold. "
                "Write an Orbax checkpoint, or leave that leaf out."
            )
        offsets[name], end = end, end + entry.nbytes
        dtype = safetensors_file.TYPES[entry.dtype.name]
        header[name] = {"dtype": dtype, "shape": entry.shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "xb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for name, piece in pieces:
            file.seek(start + offsets[name])
            offsets[name] += file.write(bytes_of(piece).data)


def split_safetensors(
    path: Path, layout: Layout, pieces: Pieces, metadata: Mapping[str, str], largest: int
) -> None:
    """One file, or else several of at most `largest` bytes with an index, in Hugging Face's way.

    A tensor is never divided, so one that is larger gets a file of its own.
    """
    groups: list[dict[str, Entry]] = [{}]
    size = 0
    for name, entry in layout.arrays.items():
        if size and entry.nbytes and size + entry.nbytes > largest:
            groups.append({})
            size = 0
        groups[-1][name] = entry
        size += entry.nbytes
    if len(groups) == 1:
        safetensors(path, layout, pieces, metadata)
        return
    parts = {
        f"{path.stem}-{number:05}-of-{len(groups):05}{path.suffix}": group
        for number, group in enumerate(groups, 1)
    }
    file_of = {name: file for file, group in parts.items() for name in group}
    for file, own in itertools.groupby(pieces, key=lambda pair: file_of[pair[0]]):
        safetensors(path.parent / file, Layout(parts[file]), own, metadata)
    index = {"metadata": {"total_size": layout.nbytes}, "weight_map": file_of}
    files.write(path.parent / f"{path.name}.index.json", json.dumps(index, indent=1).encode())


def npz(path: Path, layout: Layout, pieces: Pieces) -> None:
    types = {name: npz_type(entry.dtype) for name, entry in layout.arrays.items()}
    for narrow in {entry.dtype for entry in layout.arrays.values()} - set(types.values()):
        log.warning(
            f"A .npz file cannot hold {narrow}, so those arrays are written as "
            f"{npz_type(narrow)}. No value changes."
        )
    with zipfile.ZipFile(path, "x") as archive:
        filled = ((name, piece) for name, piece in pieces if piece.size)
        for name, group in itertools.groupby(filled, key=lambda pair: pair[0]):
            header = {"descr": types[name].str, "fortran_order": False}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                shape = layout.arrays[name].shape
                np.lib.format.write_array_header_1_0(file, {**header, "shape": shape})
                for _, piece in group:
                    file.write(bytes_of(piece.astype(types[name], copy=False)).data)
        empty = {n: np.empty(e.shape, types[n]) for n, e in layout.arrays.items() if not e.size}
        for name, value in {**empty, **layout.texts}.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, np.asarray(value))


def npz_type(dtype: np.dtype) -> np.dtype:
    """The type to write. NumPy would store a foreign type, such as bfloat16, as raw bytes."""
    if dtype.type.__module__ == "numpy":
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int8)
