"""Find the steps at a path, which may be a run, a folder of steps or one step."""

import re
from collections.abc import Iterable

from jaxresume.checkpoint import frozen, manifest, orbax_io
from jaxresume.checkpoint.folder import DIGEST, Folder, is_unfinished
from jaxresume.checkpoint.reading import items, msgpack_file
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import files, paths
from jaxresume.storage.files import Path, PathLike

# Orbax's managers name a step 100, 000100 or checkpoint_100.
_USUAL_NAME = re.compile(r"(?:.*_)?[0-9]+")
# Flax takes any prefix, as in model-100 or step100. The 5 of 0.5 or of 1e-5 is no step.
_STEP_NAME = re.compile(
    r"(?P<prefix>(?:.*[^0-9])?)(?<![0-9]\.)(?<![0-9]e-)(?P<number>[0-9]+)(?:\.(?:msgpack|ckpt|orbax))?"
)
_DRAFT_NAME = re.compile(
    rf"([0-9]+|{DIGEST.pattern})\.(saving|deleting)|.*\.orbax-checkpoint-tmp.*", re.DOTALL
)


def steps(path: PathLike) -> dict[int | None, Path]:
    """The finished steps of any Orbax writer, oldest first. A bare one may have no number."""
    place = files.resolve(path)
    inside = files.names(place)
    is_draft = is_unfinished(place) or is_draft_name(place.name) or _uncommitted(place, inside)
    if is_draft and "run.json" not in inside:
        raise Refused(f"{place} is half written or half deleted. Name another step.")
    if _is_checkpoint(place, inside):
        return {_number(place): place}
    # A step may have items such as params and ema2, and the second looks like a step itself.
    if place.name.isdecimal() and _has_items(place, inside):
        return {_number(place): place}
    found = _steps_in(place / "checkpoints" if "checkpoints" in inside else place)
    if found or "run.json" in inside:
        return dict(found.items())
    if _has_items(place, inside):
        return {_number(place): place}
    if place.name.isdecimal() and (siblings := _steps_in(place.parent)):
        if place in siblings.values():  # Too little is left of it to be known by its files.
            return {_number(place): place}
        raise Refused(
            f"There is no checkpoint at {place}. The steps beside it are {listed(siblings)}."
        )
    if is_gone(place):
        raise Refused(f"There is nothing at {place}. Check the path.")
    raise Refused(f"{place} is not a run, a folder of steps or an Orbax checkpoint.")


def is_draft_name(name: str) -> bool:
    """Whether jaxresume or Orbax gives such a name to a step that is being written or deleted."""
    return bool(_DRAFT_NAME.fullmatch(name))


def listed(numbers: Iterable[int | str | None]) -> str:
    words = list(map(str, numbers))
    return ", ".join(words if len(words) <= 20 else [*words[:5], "...", *words[-14:]])


def run_of(step: Path) -> Path | None:
    """The run that `step` lies in."""
    run = step.parent.parent
    return run if step.parent.name == "checkpoints" and files.exists(run / "run.json") else None


def is_ours(step: Path) -> bool:
    """Whether jaxresume wrote this step."""
    # A run's step counts even without a manifest, so that losing it does not turn the checks off.
    has_manifest = files.read(step / manifest.NAME) is not None
    return has_manifest or run_of(step) is not None or _is_frozen_copy(step)


def is_kept_by_a_run(path: Path) -> bool:
    """Whether `path` is, or lies in, one of a run's steps or frozen copies."""
    real = paths.real(path)
    places = {path, *path.parents, real, *real.parents}
    return any(run_of(place) or _is_frozen_copy(place) for place in places)


def is_gone(step: Path) -> bool:
    """Whether it has been pruned, or is being pruned."""
    # The marker is looked at first, since it is the first thing written and the last removed.
    return is_unfinished(step) or not files.exists(step)


def _is_frozen_copy(place: Path) -> bool:
    return place.parent.name == frozen.FOLDER and bool(DIGEST.fullmatch(place.name))


def _steps_in(folder: Path) -> dict[int, Path]:
    if run_of(folder / "0"):
        return {step: folder / str(step) for step in Folder(folder).steps()}
    names = [name for name in files.names(folder) if _STEP_NAME.fullmatch(name)]
    finished = [name for name in names if _is_finished_step(folder / name)]
    # A file that is too damaged to be known by its content must not let an older step be `latest`.
    flax_prefixes = {_prefix(name) for name in finished if msgpack_file.is_file(folder / name)}
    finished += [
        name
        for name in sorted(set(names) - set(finished))
        if _prefix(name) in flax_prefixes and msgpack_file.is_file(folder / name)
    ]
    found: dict[int, Path] = {}
    for name in _one_series(folder, finished):
        step, number = folder / name, int(_parts(name)["number"])
        if found.setdefault(number, step) != step:
            raise Refused(f"Both {found[number]} and {step} are step {number}. Name one of them.")
    return dict(sorted(found.items()))


def _one_series(folder: Path, names: list[str]) -> list[str]:
    """Steps with different prefixes, such as actor-1 and critic-2, have no common order."""
    if len({_prefix(name) for name in names}) <= 1:
        return names
    usual = [name for name in names if _USUAL_NAME.fullmatch(name)]
    if not usual:
        raise Refused(f"{folder} holds several series of steps: {listed(names)}. Name one step.")
    if others := sorted(set(names) - set(usual)):
        log.warning(f"These are not counted among the steps of {folder}: {listed(others)}.")
    return usual


def _parts(name: str) -> re.Match[str]:
    match = _STEP_NAME.fullmatch(name)
    assert match
    return match


def _prefix(name: str) -> str:
    return _parts(name)["prefix"]


def _number(step: Path) -> int | None:
    """The step in a single checkpoint's name, if any. The 2 in gpt2 is not a step."""
    match = _STEP_NAME.fullmatch(step.name)
    return int(match["number"]) if match and match["prefix"][-1:] in ("", "_", "-") else None


def _is_finished_step(step: Path) -> bool:
    if is_draft_name(step.name):
        return False
    inside = files.names(step)
    if not (_is_checkpoint(step, inside) or _has_items(step, inside)):
        return False
    return not _uncommitted(step, inside) and not is_unfinished(step)


def _is_checkpoint(place: Path, inside: list[str]) -> bool:
    if not inside:
        return msgpack_file.is_flax_file(place)
    if {items.STEP_METADATA, items.COMMITTED} & set(inside) or _is_pytree(place, inside):
        return True
    return "default" in inside and _is_pytree(place / "default", files.names(place / "default"))


def _is_pytree(place: Path, inside: list[str]) -> bool:
    if items.TREE_METADATA in inside or orbax_io.INDEX in inside:
        return True
    return msgpack_file.NAME in inside and msgpack_file.is_in(place)


def _has_items(place: Path, inside: list[str]) -> bool:
    """Whether it is a step of Orbax 0.4's manager, which wrote nothing beside the items."""
    if "run.json" in inside or any(map(is_draft_name, inside)):
        return False
    found = False
    for item in (place / name for name in inside if name != "lost+found"):
        names = files.names(item)
        if items.STEP_METADATA in names:  # A whole checkpoint, and not a part of one.
            return False
        if _is_pytree(item, names):
            if item.name.isdecimal() or item.name.startswith("checkpoint_"):
                return False
            found = found or _number(item) is None
    return found


def _uncommitted(place: Path, inside: list[str]) -> bool:
    """Whether stock Orbax has begun this step in a bucket, and not yet marked it complete."""
    sealed = items.COMMITTED in inside or manifest.NAME in inside
    return not files.store_for(place).renames and items.STEP_METADATA in inside and not sealed
