"""What any Orbax checkpoint holds, by its metadata, and its values, checked as they pass."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jaxresume.checkpoint import digest, leaves, manifest, zarr_io
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.checkpoint.reading import entries, items, locate, nodes
from jaxresume.checkpoint.reading.entries import Array, Entry, Keys, Layout, name_of
from jaxresume.checkpoint.reading.items import TREE_METADATA, Items
from jaxresume.checkpoint.reading.nodes import Node
from jaxresume.errors import Refused
from jaxresume.storage.files import Path


@dataclass(frozen=True)
class Contents:
    path: Path
    manifest: Manifest | None  # None unless jaxresume wrote it
    items: Items
    layout: Layout
    unreadable: dict[str, str]  # leaves that the layout lacks, and what is wrong with each
    stored: dict[str, zarr_io.Stored]
    loaded: dict[str, Array] = field(default_factory=dict)  # the arrays of a msgpack file

    def pieces(self, name: str) -> Iterator[Array]:
        """Damage may show only after the last piece, so believe none of them until then."""
        running = digest.Running(str(self.manifest.leaves[name])) if self.manifest else None
        try:
            for piece in self._unchecked_pieces(name):
                if running:
                    running.add(piece)
                yield piece
        except Damaged as damage:
            raise Damaged(f"{name} {damage}") from damage
        if running and self.manifest and running.text() != self.manifest.digests[name]:
            raise Damaged(f"{name} does not match its digest")

    def _unchecked_pieces(self, name: str) -> Iterator[Array]:
        if name in self.stored:
            yield from self.stored[name].pieces()
        elif name in self.loaded:
            array = self.loaded[name]
            yield from (np.asarray(array[region]) for region in entries.regions(array.shape))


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
    arrays, constants, unreadable, stored, loaded = {}, {}, {}, {}, {}
    for name, node in _nodes(path, listed).items():
        if node.stored:
            try:
                shape, dtype = node.stored.shape_and_dtype()
            except Damaged as damage:
                unreadable[name] = f"{name} {damage}"
                continue
            arrays[name] = Entry(node.keys, shape, dtype, node.key_impl, node.scalar)
            stored[name] = node.stored
        elif node.loaded is not None:
            loaded[name] = node.loaded
            arrays[name] = Entry(node.keys, node.loaded.shape, node.loaded.dtype, None, node.scalar)
        elif name in described:
            arrays[name] = _empty_array(node.keys, described[name])
        else:
            constants[node.keys] = node.constant
    if saved and (odd := {*arrays, *unreadable} ^ set(described)):
        raise Damaged(f"its tree and its manifest disagree about {min(odd)}")
    for name in arrays.keys() & described.keys():
        if not _is_as_described(arrays[name], described[name]):
            unreadable[name] = f"{name} is {arrays.pop(name)} instead of {described[name]}"
    return Contents(path, saved, listed, Layout(arrays, constants), unreadable, stored, loaded)


def _nodes(path: Path, listed: Items) -> dict[str, Node]:
    """Of several pytrees, each goes under its item's name."""
    named: dict[str, Node] = {}
    for tree in listed.trees:
        try:
            found = list(nodes.read(path, tree, listed))
        except (KeyError, TypeError, AttributeError) as error:
            raise Damaged(
                f"{posixpath.join(tree, TREE_METADATA)} is garbled ({error!r})"
            ) from error
        if len(listed.trees) > 1:
            found = [replace(node, keys=(*tree.split("/"), *node.keys)) for node in found]
        for node in found:
            if named.setdefault(name := name_of(node.keys), node) is not node:
                raise Refused(f"Two leaves of {path} have the name {name}. Load it with Orbax.")
    return named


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
