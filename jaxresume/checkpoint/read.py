"""Read a checkpoint, and believe it only once it has been checked."""

import json
from collections.abc import Mapping
from typing import Any

import jax

from jaxresume import hosts
from jaxresume.checkpoint import digest, leaves, manifest, orbax_io
from jaxresume.checkpoint.leaves import Tree
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.errors import ReadFailed
from jaxresume.storage import files
from jaxresume.storage.files import Path

Shardings = Mapping[str, jax.sharding.Sharding | None]


def check(path: Path, step: int | None = None) -> Manifest:
    """The manifest, once everything but the arrays' values has been checked against it."""
    described = manifest.read(path)
    if step is not None and described.step != step:
        raise Damaged(f"it holds step {described.step}")
    manifest.check_files(path, described)
    return described


def iterator_state(path: Path) -> dict[str, Any]:
    return dict(json.loads(files.read(path / orbax_io.DATA_FILE) or b"{}"))


def restore(path: Path, described: Manifest, like: Tree, shardings: Shardings) -> Tree:
    """The leaves that `like` names, in its structure, each verified against its digest."""
    wanted = {name: described.leaves[name] for name in leaves.named(like)}
    targets = {name: leaves.for_loading(leaf, shardings[name]) for name, leaf in wanted.items()}
    loaded = hosts.together(lambda: _load(path, targets), least=Damaged)
    state = leaves.map_named(
        lambda name, _: leaves.as_it_was(wanted[name], loaded.pop(name, None), shardings[name]),
        like,
    )
    verify(leaves.named(state), described)
    return state


def _load(path: Path, targets: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return orbax_io.load(path, targets)
    except ReadFailed:
        raise
    except Exception as error:
        if orbax_io.blames_the_bytes(error):
            raise Damaged(f"its arrays do not decode ({orbax_io.cause(error)})") from error
        raise ReadFailed(
            f"Could not read {path}: {orbax_io.cause(error)}. That is no sign of damage, so "
            "nothing was changed. Try again when it can be read."
        ) from error


def verify(values: Mapping[str, Any], described: Manifest) -> None:
    begun = {name: digest.begin(leaf) for name, leaf in values.items()}
    own = [name for name, finish in begun.items() if finish().text != described.digests[name]]
    if wrong := sorted({name for names in hosts.gather(own) for name in names}):
        more = f" and {len(wrong) - 3} more" if len(wrong) > 3 else ""
        raise Damaged(f"the values of {', '.join(wrong[:3])}{more} do not match their digest")
