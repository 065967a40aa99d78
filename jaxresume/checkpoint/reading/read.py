"""Read a checkpoint, and believe it only once it has been checked."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Sharding, make_single_device_sharding

from jaxresume import hosts
from jaxresume.checkpoint import digest, leaves, manifest, orbax_io
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged, Leaf, Manifest
from jaxresume.checkpoint.reading import contents
from jaxresume.checkpoint.reading.contents import Contents
from jaxresume.checkpoint.zarr_io import Stored
from jaxresume.storage import files
from jaxresume.storage.files import Path

Shardings = Mapping[str, Sharding | None]

_READ_AHEAD_BYTES = 2**30


def check(path: Path, step: int | None = None) -> Manifest:
    """The manifest, once the step's own files have been checked against it, but for the values."""
    described = manifest.read(path)
    if step is not None and described.step != step:
        raise Damaged(f"it holds step {described.step}")
    manifest.check_files(path, described)
    return described


def iterator_state(path: Path) -> dict[str, Any]:
    return dict(json.loads(files.read(path / orbax_io.DATA_FILE) or b"{}"))


def restore(path: Path, described: Manifest, like: Tree, shardings: Shardings) -> Tree:
    """The leaves that `like` names, in its structure, each verified against its digest.

    Leaves that are not data are those of `like` itself. Raises `Damaged`, which is a `CopyDamaged`
    if the fault lies in the frozen copy.
    """
    wanted = {name: described.leaves[name] for name in leaves.named(like)}

    def load() -> tuple[Contents, dict[str, Any]]:
        found = contents.read(path)
        return found, _load(found, wanted, shardings)

    found, loaded = hosts.together("load the arrays", load, least=Damaged)

    def restored(name: str, leaf: object) -> object:
        if not leaves.is_data(leaf):
            return leaf
        return leaves.as_it_was(wanted[name], loaded.pop(name, None), shardings[name], leaf)

    with jax.set_mesh(None):  # The caller's mesh would refuse arrays that lie on other devices.
        state = leaves.map_named(restored, like)
    if wrong := _not_matching(leaves.named(state), described):
        more = f" and {len(wrong) - 3} more" if len(wrong) > 3 else ""
        what = f"the values of {', '.join(wrong[:3])}{more} do not match their digest"
        raise found.damage(wrong, what)
    return state


def _load(found: Contents, wanted: Mapping[str, Leaf], shardings: Shardings) -> dict[str, Any]:
    """Each host reads its own shards by itself, so one that fails leaves no other at a barrier."""
    if unreadable := wanted.keys() & found.unreadable.keys():
        raise Damaged(found.unreadable[min(unreadable)])
    found.require(wanted)
    loaded: dict[str, Any] = {}
    reading: dict[str, Callable[[], object]] = {}
    names, ahead = [name for name in wanted if name in found.stored], 0
    for name in names:
        entry, on_devices = found.layout.arrays[name], wanted[name].kind in ("array", "weak")
        sharding = shardings[name] or make_single_device_sharding(jax.local_devices()[0])
        stored = found.stored[name]
        reading[name] = (
            _begin(stored, entry.shape, sharding) if on_devices else stored.begin_read(())
        )
        ahead += entry.nbytes
        if ahead > _READ_AHEAD_BYTES or name == names[-1]:
            for waiting in list(reading):
                try:
                    loaded[waiting] = reading.pop(waiting)()
                except Damaged as damage:
                    raise found.damage([waiting], f"{waiting} {damage}") from damage
            ahead = 0
    return loaded


def _begin(stored: Stored, shape: tuple[int, ...], sharding: Sharding) -> Callable[[], jax.Array]:
    """Devices that hold the same shard share one read."""
    regions = {
        str(x): x for x in sharding.addressable_devices_indices_map(shape).values() if x is not None
    }
    reads = {key: stored.begin_read(region) for key, region in regions.items()}

    def place() -> jax.Array:
        shards = {key: wait() for key, wait in reads.items()}
        where = sharding.addressable_devices_indices_map(shape)
        arrays = [
            jax.device_put(
                shards[str(region)],
                make_single_device_sharding(device, memory_kind=sharding.memory_kind),
            )
            for device, region in where.items()
        ]
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

    return place


def _not_matching(values: Mapping[str, Any], described: Manifest) -> list[str]:
    begun = {name: digest.begin(leaf) for name, leaf in values.items()}
    own = [name for name, finish in begun.items() if finish().text != described.digests[name]]
    everyone = hosts.gather("the leaves that do not match their digests", own)
    return sorted({name for names in everyone for name in names})
