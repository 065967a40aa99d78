"""From a path that a user gives, which may be a run, a folder of steps or one step, to a step."""

from jaxresume.checkpoint import manifest
from jaxresume.checkpoint.folder import Folder, is_unfinished
from jaxresume.errors import Refused
from jaxresume.storage import files
from jaxresume.storage.files import Path, PathLike


def newest(path: PathLike) -> Path:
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
