"""A checkpoint, or a part of it, as a file or as a new Orbax checkpoint."""

import os
from dataclasses import dataclass

from jax.typing import DTypeLike

from jaxresume.checkpoint.export import orbax_folder, publish, writers
from jaxresume.checkpoint.reading import contents, items, locate
from jaxresume.checkpoint.reading.selection import Only, float_type, select
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.run.checkpoints import StepChoice, choose, despite_pruning, reading
from jaxresume.storage import files, paths
from jaxresume.storage.files import Path, PathLike
from jaxresume.tasks import hub
from jaxresume.tasks.trained import Trained

_WRITERS: dict[str, writers.WriteFile] = {
    "safetensors": writers.safetensors,
    "npz": writers.npz,
    "orbax": orbax_folder.write,
}


@dataclass(frozen=True)
class Export:
    path: str
    out: str
    format: str
    leaves: int
    bytes: int
    checked: str  # "digests", or "readable" where there are none


def export(
    path: PathLike,
    out: PathLike,
    step: StepChoice = "latest",
    *,
    only: Only = None,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    transformers: bool = False,
    task: str | None = None,
) -> Export:
    """`out` appears only once every leaf in it has been checked. Its suffix gives the format.

    With `transformers`, `task` names a `Family` of your own, whose code is then run to export.
    """
    if task and not transformers:
        raise Refused("--task names the code that writes --transformers. Give both, or neither.")
    target = files.resolve(out)
    form = "transformers" if transformers else _format_of(target)
    if form == "orbax":
        paths.require_fit_for_checkpoints(target)
        if locate.is_draft_name(target.name):
            raise Refused(f"{target} would be taken for a half-written checkpoint. Name another.")
    if dtype is not None:
        dtype = float_type(dtype)
        if form == "npz" and writers.npz_type(dtype) != dtype:
            raise Refused(f"A .npz file cannot hold {dtype}. Write a .safetensors file.")

    def attempt() -> Export:
        source = choose(path, step)
        _require_harmless(source, target, form)
        with reading(source):
            found = contents.sound(source)
            has_ema = any(name.startswith("ema/") for name in found.layout.arrays)
            evaluated = "ema" if has_ema else "params"
            chosen = select(found, only or (evaluated if transformers else None), dtype)
            chosen = chosen.for_inference()
            if chosen.averaged:
                log.warning(
                    "The optimizer is schedule-free, so the averaged weights are written, which "
                    "are the ones to evaluate. Include the optimizer to get params as stored."
                )
            layout = chosen.layout
            if not layout.arrays:
                raise Refused(f"What was chosen of {source} holds no arrays.")
            with publish.publishing(target, overwrite) as draft:
                if transformers:
                    _write_model(draft, Trained(chosen), task)
                else:
                    _WRITERS[form](draft, layout, chosen.pieces())
        checked = "digests" if chosen.contents.manifest else "readable"
        return Export(str(source), str(target), form, len(layout.arrays), layout.nbytes, checked)

    return despite_pruning(attempt)


def _write_model(folder: Path, trained: Trained, task: str | None) -> None:
    from jaxresume.tasks.find import BUILT_IN, find_family  # Only this format needs Flax.

    name = str(trained.arguments.get("name", ""))
    if task and os.path.basename(task) != name:
        raise Refused(f"This checkpoint is not of the task {task}: its task.name is {name!r}.")
    # The name in a checkpoint is never imported: reading one runs no code unless the user asks.
    family = find_family(task) if task else BUILT_IN.get(name)
    if family is None or family.export is None:
        able = " or ".join(key for key, one in BUILT_IN.items() if one.export)
        own = f" For {name}, name a jr.Family that has an export with --task." * (":" in name)
        raise Refused(
            f"Only the params or the ema of the task {able} make a transformers model.{own}"
        )
    files.make_folder(folder)
    family.export(folder, trained)


def _format_of(target: Path) -> str:
    suffix = target.suffix.removeprefix(".").lower()
    if suffix in _WRITERS:
        return suffix
    if suffix.isalpha() or suffix == "h5":
        raise Refused(
            f"Cannot write a .{suffix} file. End the name in .safetensors or .npz, or give it no "
            "suffix for an Orbax checkpoint."
        )
    return "orbax"


def _require_harmless(source: Path, target: Path, form: str) -> None:
    """Even with leave to overwrite, a slip of the hand must not cost a run or a folder of files."""
    if paths.lies_in(target, source) or paths.lies_in(source, target):
        raise Refused(f"{target} overlaps the checkpoint that is being read. Name another.")
    if locate.run_of(target):
        raise Refused(f"{target} is among a run's own checkpoints. Name a place outside them.")
    inside = files.names(target)
    if form == "transformers":
        if set(inside) - set(hub.FILES):
            raise Refused(f"{target} is a folder of other files, which is never overwritten.")
        return
    if form != "orbax" and (inside or os.path.isdir(target)):
        raise Refused(f"{target} is a folder. Name a file.")
    is_bare = items.STEP_METADATA in inside or items.TREE_METADATA in inside
    if inside and (not is_bare or locate.is_ours(target)):
        raise Refused(f"{target} is a folder of other files, which is never overwritten.")
