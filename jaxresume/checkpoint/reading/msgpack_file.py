"""The msgpack files of Flax and of older Orbax. They hold only data: nothing is unpickled."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import msgpack
import numpy as np

from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading.entries import Array, Keys, name_of
from jaxresume.errors import Error, Refused
from jaxresume.storage import files
from jaxresume.storage.files import Path

NAME = "checkpoint"  # in the folder of an Orbax pytree

_ARRAY, _COMPLEX, _NUMPY_SCALAR, _TUPLE = 1, 2, 3, 4  # msgpack's extension types
_CHUNKED = "__msgpack_chunked_array__"
_PLACEHOLDER = re.compile(r"(?:PLACEHOLDER|AGGREGATED)://(.*)", re.DOTALL)
_FLAX_PLACEHOLDER = "//GDAPlaceholder:"
# A map whose first key is a string.
_START = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)[\xa1-\xbf\xd9\xda]", re.DOTALL)
_TEXT = re.compile(rb"[ -~\s]+")


@dataclass(frozen=True)
class Placeholder:
    """Stands for an array that TensorStore holds beside the file."""

    name: str


def is_file(path: Path) -> bool:
    return files.head(path, 1) is not None


def is_flax_file(path: Path) -> bool:
    return bool(_START.match(files.head(path, 8) or b""))


def is_in(folder: Path) -> bool:
    """Whether `folder` has Orbax's file, even a damaged one. TensorFlow's of that name is text."""
    start = files.head(folder / NAME, 16)
    return start is not None and not _TEXT.fullmatch(start)


def read(path: Path) -> dict[Keys, object]:
    """Each leaf: an array, a number, a string, a `Placeholder`, None or an empty container."""
    if not is_file(path):
        raise Damaged(f"{path.name} is missing")
    try:
        return dict(_leaves(path, (), _unpack(path)))
    except Error:
        raise
    except (msgpack.UnpackException, ValueError, TypeError, KeyError, RecursionError) as error:
        why = str(error) or type(error).__name__
        raise Damaged(f"{path.name} is not readable msgpack ({why})") from error


def _unpack(path: Path) -> object:
    def extension(code: int, data: bytes) -> object:
        if code in (_ARRAY, _NUMPY_SCALAR):
            return _array(path, *msgpack.unpackb(data))
        if code == _COMPLEX:
            return complex(*msgpack.unpackb(data))
        if code == _TUPLE:
            return tuple(msgpack.unpackb(data, ext_hook=extension, strict_map_key=False))
        raise Refused(f"{path} holds a value of a type that Flax and Orbax do not write ({code}).")

    with files.reading(path), files.store_for(path).open(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        # The limit keeps a damaged length from asking for more memory than the file could fill.
        unpacker = msgpack.Unpacker(
            file, ext_hook=extension, strict_map_key=False, max_buffer_size=size + 1
        )
        tree = unpacker.unpack()
        if unpacker.tell() != size:
            raise ValueError("there are extra bytes after its end")
    return tree


def _array(path: Path, shape: list[int], type_name: str, content: bytes) -> Array:
    dtype = None if type_name.startswith(("str", "bytes", "void")) else jnp.dtype(type_name)
    if dtype is None or not (dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)):
        raise Refused(f"{path} holds an array of {type_name}, not of numbers. Load it with Flax.")
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"an array of {dtype}{shape} has {len(content)} bytes")
    return np.frombuffer(content, dtype).reshape(shape)


def _leaves(path: Path, keys: Keys, node: object) -> Iterator[tuple[Keys, object]]:
    if isinstance(node, dict) and _CHUNKED in node:
        shape, chunks = (_in_order(node.pop(part)) for part in ("shape", "chunks"))
        yield keys, np.concatenate(chunks).reshape(shape)
    elif _is_kept_elsewhere(node):
        raise Refused(
            f"{path} keeps {name_of(keys)} elsewhere, as T5X and Flax's multiprocess save do. "
            "Load it with the library that wrote it, and save it with Orbax."
        )
    elif isinstance(node, dict) and node:
        for key, child in node.items():
            yield from _leaves(path, (*keys, str(key)), child)
    elif isinstance(node, list | tuple) and node:
        for index, child in enumerate(node):
            yield from _leaves(path, (*keys, index), child)
    elif isinstance(node, str) and (found := _PLACEHOLDER.fullmatch(node)):
        yield keys, Placeholder(found[1])
    elif isinstance(node, bytes | msgpack.Timestamp):
        raise Refused(
            f"{name_of(keys)} in {path} is not an array, number or text. Load it with Flax."
        )
    else:
        yield keys, node


def _in_order(numbered: dict[str, Any]) -> list[Any]:
    return [numbered[str(index)] for index in range(len(numbered))]


def _is_kept_elsewhere(node: object) -> bool:
    if isinstance(node, str):
        return node.startswith(_FLAX_PLACEHOLDER)
    return isinstance(node, dict) and {"driver", "kvstore"} <= node.keys()
