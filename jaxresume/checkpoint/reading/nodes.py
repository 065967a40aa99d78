"""The leaves of one stored pytree, whichever version of Orbax or Flax wrote it."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxresume.checkpoint import orbax_io, zarr_io
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import items, msgpack_file
from jaxresume.checkpoint.reading.entries import Array, Keys, name_of
from jaxresume.checkpoint.reading.items import TREE_METADATA, Items
from jaxresume.checkpoint.reading.msgpack_file import Placeholder
from jaxresume.errors import Refused
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

LIST_KEY, DICT_KEY = 1, 2
STRINGS = "_strings.json"
KEY_TYPES = "array_metadatas/process_0"
_HOLLOW: dict[str, object] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": ()}


@dataclass(frozen=True, slots=True)
class Node:
    """An array in TensorStore, an array that was loaded from a msgpack file, or a constant."""

    keys: Keys
    stored: zarr_io.Stored | None = None
    loaded: Array | None = None
    constant: object = None
    scalar: bool = False  # It was a Python number.
    key_impl: str | None = None


def read(path: Path, tree: str, listed: Items) -> Iterator[Node]:
    """`tree` is one of `listed.trees`."""
    if listed.is_file:
        yield from (_from_value(keys, x) for keys, x in msgpack_file.read(path).items())
        return

    def document(name: str) -> Document:
        return items.read_object(path, posixpath.join(tree, name))

    inside = set(listed.files_in(tree))
    if TREE_METADATA in inside or msgpack_file.NAME not in inside:
        about = document(TREE_METADATA)
        described = {_keys(x): x["value_metadata"] for x in about["tree_metadata"].values()}
        values = _values(path / tree, described)
    else:
        about, described, values = {}, {}, msgpack_file.read(path / tree / msgpack_file.NAME)
    kinds = {keys: value["value_type"] for keys, value in described.items()}
    strings = document(STRINGS) if STRINGS in inside else {}
    for keys, value in values.items():
        if isinstance(value, Placeholder) and (
            kinds.get(keys) == "string" or value.name in strings
        ):
            if value.name not in strings:
                raise Damaged(f"{posixpath.join(tree, STRINGS)} is missing, or lacks {value.name}")
            values[keys] = strings[value.name]
    arrays = document(KEY_TYPES)["array_metadatas"] if KEY_TYPES in inside else []
    key_impls = {
        array["param_name"]: (array.get("ext_metadata") or {}).get("random_key_impl")
        for array in (each["array_metadata"] for each in arrays)
    }
    names = [value.name for value in values.values() if isinstance(value, Placeholder)]
    stored = _open(path / tree, names, about, inside) if names else {}
    for keys, value in values.items():
        if isinstance(value, Placeholder):
            scalar, key_impl = kinds.get(keys) == "scalar", key_impls.get(value.name)
            yield Node(keys, stored[value.name], scalar=scalar, key_impl=key_impl)
        else:
            yield _from_value(keys, value)


def _values(folder: Path, described: dict[Keys, Document]) -> dict[Keys, object]:
    """For each leaf that `_METADATA` describes, its value or the name that it is stored under."""
    values: dict[Keys, object] = {}
    in_msgpack = []
    for keys, value in described.items():
        if value["value_type"] in _HOLLOW:
            values[keys] = _HOLLOW[value["value_type"]]
        else:
            values[keys] = Placeholder(".".join(map(str, keys)))
            if value["skip_deserialize"]:
                in_msgpack.append(keys)
    if in_msgpack:
        # The two files may disagree on whether a node is a list or a dict with the keys 0, 1, ...
        found = msgpack_file.read(folder / msgpack_file.NAME)
        by_text = {tuple(map(str, keys)): value for keys, value in found.items()}
        for keys in in_msgpack:
            if (text := tuple(map(str, keys))) not in by_text:
                raise Damaged(f"{msgpack_file.NAME} lacks {name_of(keys)}")
            values[keys] = by_text[text]
    return values


def _open(
    folder: Path, names: list[str], about: Document, inside: set[str]
) -> dict[str, zarr_io.Stored]:
    every_chunk = bool(about.get("store_array_data_equal_to_fill_value"))
    top = {name.partition("/")[0] for name in inside}
    return zarr_io.open_all(
        folder,
        names,
        ocdbt=orbax_io.INDEX in inside or bool(about.get("use_ocdbt")),
        zarr3=bool(about.get("use_zarr3")),
        every_chunk=every_chunk,
        # Without `every_chunk`, the part of a store that is lost would read as zeros.
        unmerged=orbax_io.unmerged_stores(top) if every_chunk else [],
    )


def _from_value(keys: Keys, value: object) -> Node:
    if isinstance(value, Placeholder):
        raise Refused(f"{name_of(keys)} is stored beside that file. Name the folder that has both.")
    if isinstance(value, np.ndarray | bool | int | float | complex):
        return Node(keys, loaded=np.asarray(value), scalar=not isinstance(value, np.ndarray))
    return Node(keys, constant=value)


def _keys(node: Document) -> Keys:
    keys = node["key_metadata"]
    return tuple(int(k["key"]) if k["key_type"] == LIST_KEY else k["key"] for k in keys)
