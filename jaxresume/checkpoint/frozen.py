"""The copy of a run's frozen leaves: its name, and where a step finds it.

A copy is an Orbax checkpoint with a manifest, like a step. Its tree is the state's, with None for
the leaves that it does not hold. A step that refers to it has None for the leaves that it holds.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping

from jaxresume.checkpoint.commits import marker
from jaxresume.checkpoint.folder import is_unfinished
from jaxresume.checkpoint.manifest import Damaged, Manifest
from jaxresume.storage import files, paths
from jaxresume.storage.files import Path

FOLDER = "frozen"

_MOST_LINKS = 40  # Linux follows no more.


class CopyDamaged(Damaged):
    """A step's frozen copy is damaged or missing. The step itself may be intact."""


def digest_of(digests: Mapping[str, str]) -> str:
    """The name of the copy that holds leaves with these names and digests."""
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]


def require_digest(copy: Manifest, digest: str) -> None:
    if digest_of(copy.digests) != digest:
        raise Damaged(f"the leaves are not those of the copy {digest}")


def find(step: Path, digest: str) -> Path:
    """The copy that `step` refers to: in its run, or beside it. Raises `CopyDamaged`."""
    places = [folder / FOLDER / digest for folder in dict.fromkeys(_folders_around(step))]
    for place in places:
        if files.exists(place) and not is_unfinished(place):
            return place
    is_marked = is_unfinished(places[0])
    what = (
        f"is half written, as {marker(places[0]).name} beside it says"
        if is_marked
        else "is missing"
    )
    raise CopyDamaged(f"its frozen leaves are kept in {places[0]}, which {what}")


def damage_in(copy: Path, damage: Damaged | str) -> CopyDamaged:
    return CopyDamaged(f"in its frozen copy {copy}, {damage}")


def explain(step: Path, damage: CopyDamaged) -> str:
    """The whole message for a reader of `step`."""
    return f"{step} is incomplete: {damage}. {way_out(step)}"


def way_out(step: Path) -> str:
    if _is_in_a_run(step) and files.exists(step.parent.parent / "run.json"):
        return (
            "Put that folder back from a backup or a fork. Or start the run again with its "
            "init_from, which writes the folder anew. The other leaves can still be read with "
            "--only."
        )
    return (
        f"A step's folder does not hold the frozen leaves, so copy the run's {FOLDER}/ beside it. "
        "For a whole copy of a step, use `jaxresume fork` or `jaxresume restore` on the run."
    )


def _folders_around(step: Path) -> Iterator[Path]:
    """The folders that may hold `frozen/`: those around `step`, and around each link's target."""
    for _ in range(_MOST_LINKS):
        yield from _homes_of(step)
        step = paths.real(step.parent) / step.name
        yield from _homes_of(step)
        if not os.path.islink(step):
            return
        step = step.parent / os.readlink(step)


def _homes_of(step: Path) -> list[Path]:
    return [step.parent.parent, step.parent] if _is_in_a_run(step) else [step.parent]


def _is_in_a_run(step: Path) -> bool:
    return step.parent.name in ("checkpoints", "damaged") and not paths.is_root(step.parent)
