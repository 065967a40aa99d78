"""A checkpoint, or a part of it, as a file or as a new Orbax checkpoint."""

import os
import re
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
from jaxresume.tasks.trained import Trained, model_weights

_WRITERS: dict[str, writers.WriteFile] = {
    "safetensors": writers.safetensors,
    "npz": writers.npz,
    "orbax": orbax_folder.write,
}
# The files that each kind of Hugging Face folder may have, if it is to be overwritten.
_TOKENIZER_FILES = r"tokenizer(_config)?\.json"
_FOLDERS = {
    "transformers": rf"{_TOKENIZER_FILES}|(generation_)?config\.json|"
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    "peft": rf"{_TOKENIZER_FILES}|adapter_config\.json|adapter_model\.safetensors",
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
    peft: bool = False,
    task: str | None = None,
) -> Export:
    """Write a checkpoint to `out`, in the format of its suffix.

    `out` appears only after every leaf in it has been checked.
    `transformers` writes a whole Hugging Face model, and `peft` a run's adapters alone. With
    either, `task` names a `Family` of your own, whose code is then run to export.
    """
    if transformers and peft:
        raise Refused("--transformers writes a whole model, and --peft its adapters. Give one.")
    if task and not (transformers or peft):
        raise Refused(
            "--task names the code that writes --transformers or --peft. Give both, or neither."
        )
    target = files.resolve(out)
    form = "transformers" if transformers else "peft" if peft else _format_of(target)
    if form == "orbax":
        paths.require_fit_for_checkpoints(target)
        if locate.is_draft_name(target.name):
            raise Refused(
                f"{target} has the name of a half-written checkpoint. Choose another name."
            )
    cast = None if dtype is None else float_type(dtype)
    if form == "npz" and cast is not None and writers.npz_type(cast) != cast:
        raise Refused(f"A .npz file cannot hold {cast}. Write a .safetensors file.")

    def attempt() -> Export:
        source = choose(path, step)
        _require_harmless(source, target, form)
        with reading(source):
            found = contents.read_checked(source)
            if form in _FOLDERS:
                chosen = model_weights(found, only)  # It is cast after the adapters are added.
            else:
                chosen = select(found, only, cast).for_inference()
            if chosen.averaged:
                log.warning(
                    "The optimizer is schedule-free, so the averaged weights are written, which "
                    "are the ones to evaluate. Include the optimizer to get params as stored."
                )
            layout = chosen.layout
            if not layout.arrays:
                raise Refused(
                    f"There are no arrays to export in this part of {source}. Check --only."
                )
            with publish.publishing(target, overwrite) as draft:
                if form in _FOLDERS:
                    trained = Trained(chosen, cast)
                    _write_model(draft, trained, task, peft)
                    layout = trained.layout_read
                else:
                    _WRITERS[form](draft, layout, chosen.pieces())
        checked = "digests" if chosen.contents.manifest else "readable"
        return Export(str(source), str(target), form, len(layout.arrays), layout.nbytes, checked)

    return despite_pruning(attempt)


def _write_model(folder: Path, trained: Trained, task: str | None, peft: bool) -> None:
    from jaxresume.tasks.find import BUILT_IN, find_family  # Only these formats need Flax.

    name = str(trained.arguments.get("name", ""))
    if task and os.path.basename(task) != name:
        raise Refused(f"This checkpoint is not of the task {task}: its task.name is {name!r}.")
    if peft and not (trained.lora and trained.lora.adapters):
        raise Refused(
            "--peft writes the adapters of a run with train.lora, and the chosen part of this "
            "checkpoint has none. Write the whole model with --transformers."
        )
    # The name in a checkpoint is never imported: reading one runs no code unless the user asks.
    family = find_family(task) if task else BUILT_IN.get(name)
    write = None if family is None else family.export_adapters if peft else family.export
    if write is None:
        able = " or ".join(key for key, one in BUILT_IN.items() if one.export)
        hook, what = ("export_adapters", "peft") if peft else ("export", "transformers")
        message = f"Only the params or the ema of the task {able} make a {what} model."
        if ":" in name:
            message += f" For {name}, name a jr.Family that has an {hook} with --task."
        raise Refused(message)
    files.make_folder(folder)
    write(folder, trained)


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
    """Refuse a target that is a run's checkpoint or an unrelated folder, even with `overwrite`."""
    if paths.lies_in(target, source) or paths.lies_in(source, target):
        raise Refused(f"{target} overlaps the checkpoint that is being read. Choose another path.")
    if locate.is_kept_by_a_run(target):
        raise Refused(f"{target} is among a run's own checkpoints. Name a place outside them.")
    inside = files.names(target)
    if form in _FOLDERS:
        if not all(re.fullmatch(_FOLDERS[form], name) for name in inside):
            raise Refused(f"{target} is a folder of other files, which is never overwritten.")
        return
    if form != "orbax" and (inside or os.path.isdir(target)):
        raise Refused(f"{target} is a folder. Name a file.")
    is_bare = items.STEP_METADATA in inside or items.TREE_METADATA in inside
    if inside and (not is_bare or locate.is_ours(target)):
        raise Refused(f"{target} is a folder of other files, which is never overwritten.")
