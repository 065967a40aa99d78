"""What any Orbax checkpoint holds, by its metadata, and its values, checked as they pass."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxresume.checkpoint import digest, items, leaves, locate, manifest, zarr_io
from jaxresume.checkpoint.entries import Array, Entry, Keys, Layout, name_of
from jaxresume.checkpoint.items import TREE_METADATA, Items
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.errors import Refused
from jaxresume.storage.files import Path

LIST_KEY, DICT_KEY = 1, 2
STRINGS = "_strings.json"
KEY_TYPES = "array_metadatas/process_0"
_HOLLOW: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": ()}


@dataclass(frozen=True)
class Contents:
    path: Path
    manifest: Manifest | None  # None unless jaxresume wrote it
    items: Items
    layout: Layout
    unreadable: dict[str, str]  # leaves that the layout lacks, and what is wrong with each
    stored: dict[str, zarr_io.Stored]

    def pieces(self, name: str) -> Iterator[Array]:
        """Damage may show only after the last piece, so believe none of them until then."""
        running = digest.Running(str(self.manifest.leaves[name])) if self.manifest else None
        try:
            for piece in self.stored[name].pieces() if name in self.stored else ():
                if running:
                    running.add(piece)
                yield piece
        except Damaged as damage:
            raise Damaged(f"{name} {damage}") from damage
        if running and self.manifest and running.text() != self.manifest.digests[name]:
            raise Damaged(f"{name} does not match its digest")


@dataclass(frozen=True)
class _Node:
    keys: Keys
    value_type: str
    constant: Any = None
    stored: zarr_io.Stored | None = None
    key_impl: str | None = None


def sound(path: Path) -> Contents:
    """The contents, once all but the arrays' values has been checked."""
    found = read(path)
    if found.manifest:
        manifest.check_files(path, found.manifest)
    if found.unreadable:
        raise Damaged(min(found.unreadable.values()))
    return found


def read(path: Path, saved: Manifest | None = None) -> Contents:
    """`saved` is the manifest of a draft, which has no file for it yet."""
    if saved is None and locate.is_ours(path):
        saved = manifest.read(path)
    listed = items.read(path)
    if not saved and not listed.trees:
        if not listed.documents:
            raise Damaged(f"{TREE_METADATA} is missing")
        raise Refused(f"{path} holds JSON items only, and no pytree.")
    described = saved.leaves if saved else {}
    arrays, constants, unreadable, stored = {}, {}, {}, {}
    for name, node in _nodes(path, listed).items():
        if node.stored:
            try:
                shape, dtype = node.stored.shape_and_dtype()
            except Damaged as damage:
                unreadable[name] = f"{name} {damage}"
                continue
            arrays[name] = Entry(
                node.keys, shape, dtype, node.key_impl, node.value_type == "scalar"
            )
            stored[name] = node.stored
        elif name in described:
            arrays[name] = _empty_array(node.keys, described[name])
        else:
            constants[node.keys] = node.constant
    if saved and (odd := {*arrays, *unreadable} ^ set(described)):
        raise Damaged(f"its tree and its manifest disagree about {min(odd)}")
    for name in arrays.keys() & described.keys():
        if not _is_as_described(arrays[name], described[name]):
            unreadable[name] = f"{name} is {arrays.pop(name)} instead of {described[name]}"
    return Contents(path, saved, listed, Layout(arrays, constants), unreadable, stored)


def _nodes(path: Path, listed: Items) -> dict[str, _Node]:
    """Of several pytrees, each goes under its item's name."""
    nodes: dict[str, _Node] = {}
    for tree in listed.trees:
        prefix = tuple(tree.split("/")) if len(listed.trees) > 1 else ()
        try:
            found = list(_nodes_of(path, tree, prefix, listed))
        except (KeyError, TypeError, AttributeError) as error:
            raise Damaged(
                f"{posixpath.join(tree, TREE_METADATA)} is garbled ({error!r})"
            ) from error
        for node in found:
            if nodes.setdefault(name := name_of(node.keys), node) is not node:
                raise Refused(f"Two leaves of {path} have the name {name}. Load it with Orbax.")
    return nodes


def _nodes_of(path: Path, tree: str, prefix: Keys, listed: Items) -> Iterator[_Node]:
    def has(name: str) -> bool:
        return posixpath.join(tree, name) in listed.sizes

    def document(name: str) -> dict[str, Any]:
        return items.read_object(path, posixpath.join(tree, name))

    about = document(TREE_METADATA)
    values = {_keys(node): node["value_metadata"] for node in about["tree_metadata"].values()}
    names = {keys: ".".join(map(str, keys)) for keys in values}
    kinds = {keys: value["value_type"] for keys, value in values.items()}
    if any(values[keys]["skip_deserialize"] and kinds[keys] not in _HOLLOW for keys in values):
        raise Refused(
            f"{path} keeps leaves in Orbax's old msgpack file. Load it and save it again."
        )
    strings = document(STRINGS) if "string" in kinds.values() else {}
    arrays = document(KEY_TYPES)["array_metadatas"] if has(KEY_TYPES) else []
    key_impls = {
        array["param_name"]: (array.get("ext_metadata") or {}).get("random_key_impl")
        for array in (each["array_metadata"] for each in arrays)
    }
    stored = zarr_io.open_all(
        path / tree,
        [names[keys] for keys, kind in kinds.items() if kind not in (*_HOLLOW, "string")],
        ocdbt=has("manifest.ocdbt") or bool(about.get("use_ocdbt")),
        zarr3=bool(about.get("use_zarr3")),
        every_chunk=bool(about.get("store_array_data_equal_to_fill_value")),
    )
    for keys, kind in kinds.items():
        name = names[keys]
        if kind in (*_HOLLOW, "string"):
            yield _Node(prefix + keys, kind, strings[name] if kind == "string" else _HOLLOW[kind])
        else:
            yield _Node(prefix + keys, kind, None, stored[name], key_impls.get(name))


def _keys(node: dict[str, Any]) -> Keys:
    keys = node["key_metadata"]
    return tuple(int(k["key"]) if k["key_type"] == LIST_KEY else k["key"] for k in keys)


def _empty_array(keys: Keys, leaf: manifest.Leaf) -> Entry:
    """Orbax takes none, so only the manifest knows of it."""
    array = jax.ShapeDtypeStruct(leaf.shape, leaves.dtype_of(leaf))
    if leaf.key_impl:
        array = jax.eval_shape(jax.random.key_data, array)
    return Entry(keys, array.shape, np.dtype(array.dtype), leaf.key_impl)


def _is_as_described(entry: Entry, leaf: manifest.Leaf) -> bool:
    dtype, shape = entry.as_seen()
    same_type = entry.key_impl == leaf.key_impl if leaf.key_impl else dtype == leaf.dtype
    return same_type and shape == leaf.shape
