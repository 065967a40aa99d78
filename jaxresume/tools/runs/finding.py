"""Find the runs at the paths that a user gives, and give each run a short name."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxresume.errors import ReadFailed, Refused
from jaxresume.storage import files, paths
from jaxresume.storage.files import Path, PathLike


@dataclass(frozen=True)
class Place:
    path: Path
    error: Refused | ReadFailed | None = None  # why there is no run to read
    name: str = ""


def find(given: Sequence[PathLike]) -> list[Place]:
    """Each run once, in the order given. Raises `Refused` if there is no run at all."""
    if not given:
        raise Refused("Give at least one run, or a folder that holds runs.")
    found: dict[Path, Place] = {}
    for path in map(files.resolve, given):
        absent = Refused(
            f"There is no run at {path}: it has no run.json, nor has any folder below it."
        )
        for place in list(_search(path, set())) or [Place(path, absent)]:
            found.setdefault(paths.real(place.path), place)
    places = list(found.values())
    if places[0].error and all(place.error for place in places):
        raise places[0].error
    names = short_names([os.fspath(place.path) for place in places])
    return [replace(place, name=name) for place, name in zip(places, names, strict=True)]


def is_run(path: Path) -> bool:
    """Whether `path` holds a run, even one that cannot be read."""
    return bool(files.find(path / "run.json") or files.numbered(path / "attempts"))


def short_names(full: Sequence[str]) -> list[str]:
    """The last parts of each path: as many as it takes to tell all of them apart."""
    parts = [path.split("/") for path in full]
    while all(len(each) > 1 and each[0] == parts[0][0] for each in parts):
        parts = [each[1:] for each in parts]
    for count in range(1, max(map(len, parts))):
        names = ["/".join(each[-count:]) for each in parts]
        if len(set(names)) == len(names):
            return names
    return ["/".join(each) for each in parts]


def _search(folder: Path, seen: set[Path]) -> Iterator[Place]:
    if (real := paths.real(folder)) in seen:  # A link leads here again.
        return
    seen.add(real)
    try:
        if is_run(folder):
            yield Place(folder)
            return
        names = files.folders(folder)
    except ReadFailed as error:
        yield Place(folder, error)
        return
    for name in sorted(names, key=_numbers_by_value):
        if not name.startswith(".") and name != "lost+found":
            yield from _search(folder / name, seen)


def _numbers_by_value(name: str) -> list[str | float]:
    """A sort key that puts seed-2 before seed-10, and lr-0.02 before lr-0.1."""
    pieces = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", name)
    return [float(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
