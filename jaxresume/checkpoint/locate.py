"""From a path that a user gives, which may be a run, a folder of steps or one step, to a step."""

import os
import re
from collections.abc import Iterable

from jaxresume.checkpoint import items, manifest
from jaxresume.checkpoint.folder import Folder, is_unfinished
from jaxresume.errors import Refused
from jaxresume.storage import bucket, files
from jaxresume.storage.files import Path, PathLike

# Orbax's managers name a step 100, 000100 or checkpoint_100.
_STEP_NAME = re.compile(r"(?:.*_)?([0-9]+)")
_DRAFT_NAME = re.compile(r"[0-9]+\.(saving|deleting)|.*\.orbax-checkpoint-tmp.*")


def newest(path: PathLike) -> Path:
    """Among the steps that jaxresume wrote."""
    place = files.resolve(path)
    if is_unfinished(place):
        raise Refused(f"{place} is half written or half deleted. Name another step.")
    inside = files.names(place)
    if manifest.NAME in inside:
        return place
    folder = Folder(place / "checkpoints" if "checkpoints" in inside else place)
    if steps := folder.steps():
        return folder.of(steps[-1])
    siblings = Folder(place.parent).steps() if place.name.isdecimal() else []
    kept = f" The steps beside it are {', '.join(map(str, siblings))}." if siblings else ""
    raise Refused(f"There is no checkpoint at {place}.{kept}")


def steps(path: PathLike) -> dict[int | None, Path]:
    """The finished steps of any Orbax writer, oldest first. A bare one may have no number."""
    place = files.resolve(path)
    inside = files.names(place)
    if is_unfinished(place) or _DRAFT_NAME.fullmatch(place.name) or _uncommitted(place, inside):
        raise Refused(f"{place} is half written or half deleted. Name another step.")
    if _is_checkpoint(place, inside):
        return {_number(place): place}
    found = _steps_in(place / "checkpoints" if "checkpoints" in inside else place)
    if found or "run.json" in inside:
        return dict(found.items())
    if place.name.isdecimal() and (siblings := _steps_in(place.parent)):
        if place in siblings.values():  # Too little is left of it to be known by its files.
            return {_number(place): place}
        raise Refused(
            f"There is no checkpoint at {place}. The steps beside it are {listed(siblings)}."
        )
    if is_gone(place):
        raise Refused(f"There is nothing at {place}. Check the path.")
    raise Refused(f"{place} is not a run, a folder of steps or an Orbax checkpoint.")


def listed(numbers: Iterable[int | None]) -> str:
    words = list(map(str, numbers))
    return ", ".join(words if len(words) <= 20 else [*words[:5], "...", *words[-14:]])


def run_of(step: Path) -> Path | None:
    """The run that `step` lies in."""
    inside = step.parent.name == "checkpoints" and files.read(step.parent.parent / "run.json")
    return step.parent.parent if inside else None


def is_ours(step: Path) -> bool:
    """A step of a run is, even without its manifest: losing that must not switch the checks off."""
    return files.read(step / manifest.NAME) is not None or run_of(step) is not None


def is_gone(step: Path) -> bool:
    """Whether it has been pruned, or is being pruned."""
    # The marker is looked at first, since it is the first thing written and the last removed.
    if is_unfinished(step):
        return True
    if not bucket.holds(step):
        return not os.path.lexists(step)
    return not files.names(step)


def _steps_in(folder: Path) -> dict[int, Path]:
    if run_of(folder / "0"):
        return {step: folder / str(step) for step in Folder(folder).steps()}
    found: dict[int, Path] = {}
    for step in (folder / name for name in files.names(folder) if _STEP_NAME.fullmatch(name)):
        inside, number = files.names(step), _number(step) or 0
        if not _is_checkpoint(step, inside) or _uncommitted(step, inside) or is_unfinished(step):
            continue
        if found.setdefault(number, step) != step:
            raise Refused(f"Both {found[number]} and {step} are step {number}. Name one of them.")
    return dict(sorted(found.items()))


def _number(step: Path) -> int | None:
    match = _STEP_NAME.fullmatch(step.name)
    return int(match[1]) if match else None


def _is_checkpoint(place: Path, inside: list[str]) -> bool:
    if {items.STEP_METADATA, items.TREE_METADATA, items.COMMITTED} & set(inside):
        return True
    # Older managers wrote nothing beside their items.
    return "default" in inside and items.TREE_METADATA in files.names(place / "default")


def _uncommitted(place: Path, inside: list[str]) -> bool:
    """In a bucket, stock Orbax writes a step where it stands and then seals it."""
    sealed = items.COMMITTED in inside or manifest.NAME in inside
    return bucket.holds(place) and items.STEP_METADATA in inside and not sealed
