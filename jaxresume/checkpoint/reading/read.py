"""Restore a run's checkpoint onto the devices, and check it against its manifest."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Sharding, make_single_device_sharding

from jaxresume import hosts
from jaxresume.checkpoint import digest, leaves, manifest, orbax_io
from jaxresume.checkpoint.digest import Digest
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged, Leaf, Manifest
from jaxresume.checkpoint.reading import contents
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.checkpoint.reading.loading import ArrayLoader
from jaxresume.storage import files
from jaxresume.storage.files import Path

Shardings = Mapping[str, Sharding | None]
# Begins a function that any thread may run, and returns one that waits for its result.
Begin = Callable[[Callable[[], Any]], Callable[[], Any]]

_READ_AHEAD_BYTES = 2**30


def check(path: Path, step: int | None = None) -> Manifest:
    """Check the step's files against its manifest, and return that. No array is read."""
    described = manifest.read(path)
    if step is not None and described.step != step:
        raise Damaged(f"it holds step {described.step}")
    manifest.check_files(path, described)
    return described


def iterator_state(path: Path) -> dict[str, Any]:
    return dict(json.loads(files.read(path / orbax_io.DATA_FILE) or b"{}"))


def restore(
    path: Path, described: Manifest, like: Tree, shardings: Shardings, begin: Begin | None = None
) -> Tree:
    """The leaves that `like` names, in its structure, each verified against its digest.

    Leaves that are not data are those of `like` itself. `begin` is given the part of the work that
    any thread may do. Raises `Damaged`, which is a `CopyDamaged` if the fault lies in the frozen
    copy.
    """
    wanted = {name: described.leaves[name] for name in leaves.named(like)}

    def load() -> tuple[Contents, dict[str, Any], dict[str, Digest]]:
        found = contents.read(path, described)
        return found, *_load(found, wanted, shardings)

    loading = begin(load) if begin else load
    found, loaded, digests = hosts.together("load the arrays", loading, least=Damaged)

    def restored(name: str, leaf: object) -> object:
        if not leaves.is_data(leaf):
            return leaf
        as_read = loaded.pop(name, None)
        value = leaves.as_it_was(wanted[name], as_read, shardings[name], leaf)
        if value is not as_read:  # The digest must be of the very array that the run gets.
            digests.pop(name, None)
        return value

    with jax.set_mesh(None):  # The caller's mesh would refuse arrays that lie on other devices.
        state = leaves.map_named(restored, like)
    if wrong := _not_matching(leaves.named(state), digests, described):
        more = f" and {len(wrong) - 3} more" if len(wrong) > 3 else ""
        what = f"the values of {', '.join(wrong[:3])}{more} do not match their digest"
        raise found.damage(wrong, what)
    return state


def _load(
    found: Contents, wanted: Mapping[str, Leaf], shardings: Shardings
) -> tuple[dict[str, Any], dict[str, Digest]]:
    """The arrays, and those of their digests that need no other host.

    Each host reads its own shards by itself, so one that fails leaves no other at a barrier.
    """
    if unreadable := wanted.keys() & found.unreadable.keys():
        raise Damaged(found.unreadable[min(unreadable)])
    found.require(wanted)
    names, one_device = [name for name in wanted if name in found.stored], jax.local_devices()[0]
    on_devices = {
        name: (
            found.layout.arrays[name],
            shardings[name] or make_single_device_sharding(one_device),
        )
        for name in names
        if wanted[name].kind in ("array", "weak")
    }
    loader, ahead = ArrayLoader(on_devices), 0
    loaded: dict[str, Any] = {}
    reading: dict[str, Callable[[], object]] = {}
    digests: dict[str, Callable[[], Digest]] = {}

    def finish(name: str) -> None:
        try:
            loaded[name] = array = reading.pop(name)()
        except Damaged as damage:
            raise found.damage([name], f"{name} {damage}") from damage
        is_final = wanted[name].kind == "array" and not wanted[name].key_impl
        if is_final and not digest.needs_collectives(array):
            digests[name] = digest.begin(array)  # while the next ones are being read

    for name in names:
        stored = found.stored[name]
        reading[name] = loader.begin(name, stored) if name in on_devices else stored.begin_read(())
        ahead += found.layout.arrays[name].nbytes
        while reading and (ahead > _READ_AHEAD_BYTES or name == names[-1]):
            finish(oldest := next(iter(reading)))
            ahead -= found.layout.arrays[oldest].nbytes
    return loaded, {name: wait() for name, wait in digests.items()}


def _not_matching(
    values: Mapping[str, Any], known: Mapping[str, Digest], described: Manifest
) -> list[str]:
    begun = {name: digest.begin(leaf) for name, leaf in values.items() if name not in known}
    digests = {**known, **{name: finish() for name, finish in begun.items()}}
    own = [name for name, found in digests.items() if found.text != described.digests[name]]
    everyone = hosts.gather("the leaves that do not match their digests", own)
    return sorted({name for names in everyone for name in names})
