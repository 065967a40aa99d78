"""What any Orbax checkpoint holds, by its metadata, and its values, checked as they pass."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jaxresume.checkpoint import cpu_memory, digest, frozen, leaves, manifest, zarr_io
from jaxresume.checkpoint.frozen import CopyDamaged
from jaxresume.checkpoint.manifest import Damaged, Frozen, Manifest
from jaxresume.checkpoint.reading import entries, items, locate, nodes
from jaxresume.checkpoint.reading.entries import Array, Entry, Keys, Layout, name_of
from jaxresume.checkpoint.reading.items import TREE_METADATA, Items
from jaxresume.checkpoint.reading.nodes import Node
from jaxresume.errors import Refused
from jaxresume.storage.files import Path


@dataclass(frozen=True)
class Contents:
    """The whole state, with the leaves that a step keeps in its run's frozen copy."""

    path: Path
    manifest: Manifest | None  # None unless jaxresume wrote it
    items: Items
    layout: Layout
    unreadable: dict[str, str]  # leaves that the layout lacks, and what is wrong with each
    stored: dict[str, zarr_io.Stored]
    loaded: dict[str, Array] = field(default_factory=dict)  # the arrays of a msgpack file
    frozen_leaves: frozenset[str] = frozenset()  # those whose values are in the frozen copy
    frozen_copy: Path | None = None
    frozen_damage: str | None = None  # why the copy does not open. The other leaves still do.

    def pieces(self, name: str) -> Iterator[Array]:
        """A leaf's values, piece by piece. The digest is checked only after the last piece."""
        self.require([name])
        running = digest.Running(str(self.manifest.leaves[name])) if self.manifest else None
        try:
            for piece in self._unchecked_pieces(name):
                if running:
                    running.add(piece)
                yield piece
        except Damaged as damage:
            raise self.damage([name], f"{name} {damage}") from damage
        if running and self.manifest and running.text() != self.manifest.digests[name]:
            raise self.damage([name], f"{name} does not match its digest")

    def whole(self, name: str) -> Array:
        """All of a leaf's values, checked. For a large leaf, this starts JAX's devices."""
        entry = self.layout.arrays[name]
        if name not in self.stored or entry.nbytes < cpu_memory.HUGE_PAGE_BYTES:
            return entries.joined(entry, self.pieces(name))
        self.require([name])
        try:
            target = cpu_memory.aligned(entry.shape, entry.dtype)
            values = self.stored[name].begin_read_into((), target)()
        except Damaged as damage:
            raise self.damage([name], f"{name} {damage}") from damage
        if self.manifest:
            found = digest.of_whole(str(self.manifest.leaves[name]), values)
            if found.text != self.manifest.digests[name]:
                raise self.damage([name], f"{name} does not match its digest")
        return values

    def check_values(self, names: Iterable[str]) -> None:
        for name in names:
            for _ in self.pieces(name):
                pass  # The digest is compared after the last piece.

    def require(self, names: Iterable[str]) -> None:
        """Raise `CopyDamaged` if one of these leaves is in a frozen copy that does not open."""
        if self.frozen_damage and not self.frozen_leaves.isdisjoint(names):
            raise CopyDamaged(self.frozen_damage)

    def damage(self, names: Iterable[str], what: str) -> Damaged:
        """The error for wrong values in these leaves. It says whether the step is to blame."""
        if self.frozen_copy and self.frozen_leaves.issuperset(names):
            return frozen.damage_in(self.frozen_copy, what)
        return Damaged(what)

    def _unchecked_pieces(self, name: str) -> Iterator[Array]:
        if name in self.stored:
            yield from self.stored[name].pieces()
        elif name in self.loaded:
            array = self.loaded[name]
            yield from (np.asarray(array[region]) for region in entries.regions(array.shape))


def read_checked(path: Path) -> Contents:
    """The contents, after a check of the files and the metadata. Values are checked when read.

    Damage to a frozen copy is raised only when one of its leaves is asked for.
    """
    found = read(path)
    if found.manifest:
        manifest.check_files(path, found.manifest)
    if found.unreadable:
        raise Damaged(min(found.unreadable.values()))
    return found


def of_copy(path: Path, digest: str) -> Contents:
    """Like `read_checked`, for the frozen copy that has this digest."""
    frozen.require_digest(manifest.read(path), digest)
    return read_checked(path)


def read(path: Path, saved: Manifest | None = None) -> Contents:
    """`saved` is the manifest, if the caller has it. A draft has no file for it yet."""
    own = without_frozen_values(path, saved)
    if own.manifest and own.manifest.frozen and own.frozen_leaves:
        return _with_frozen_values(own, own.manifest.frozen)
    return own


def without_frozen_values(path: Path, saved: Manifest | None = None) -> Contents:
    """Like `read`, but the frozen copy is not opened. Its leaves are listed, and unreadable."""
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
            arrays[name] = _as_described(node.keys, described[name])
        else:
            constants[node.keys] = node.constant
    if saved and (odd := {*arrays, *unreadable} ^ set(described)):
        raise Damaged(f"its tree and its manifest disagree about {min(odd)}")
    for name in arrays.keys() & described.keys():
        if not _is_as_described(arrays[name], described[name]):
            unreadable[name] = f"{name} is {arrays.pop(name)} instead of {described[name]}"
    layout, elsewhere = Layout(arrays, constants), frozenset(saved.in_frozen_copy if saved else ())
    return Contents(path, saved, listed, layout, unreadable, stored, loaded, elsewhere)


def _with_frozen_values(own: Contents, reference: Frozen) -> Contents:
    try:
        path = frozen.find(own.path, reference.digest)
    except CopyDamaged as missing:
        return replace(own, frozen_damage=str(missing))
    try:
        copy = of_copy(path, reference.digest)
    except Damaged as damage:
        return replace(own, frozen_damage=str(frozen.damage_in(path, damage)))
    every = own.stored | {name: copy.stored[name] for name in own.frozen_leaves}
    stored = {name: every[name] for name in own.layout.arrays if name in every}
    return replace(own, stored=stored, frozen_copy=path)


def _nodes(path: Path, listed: Items) -> dict[str, Node]:
    """The leaves by name. With several pytrees, each name starts with that of its item."""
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


def _as_described(keys: Keys, leaf: manifest.Leaf) -> Entry:
    """For a leaf of which only the manifest knows: an empty array, or one in the frozen copy."""
    array = jax.ShapeDtypeStruct(leaf.shape, leaves.dtype_of(leaf))
    if leaf.key_impl:
        array = jax.eval_shape(jax.random.key_data, array)
    return Entry(keys, array.shape, np.dtype(array.dtype), leaf.key_impl)


def _is_as_described(entry: Entry, leaf: manifest.Leaf) -> bool:
    dtype, shape = entry.as_seen()
    same_type = entry.key_impl == leaf.key_impl if leaf.key_impl else dtype == leaf.dtype
    return same_type and shape == leaf.shape
