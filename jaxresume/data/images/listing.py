"""Which files of a folder are images, and of which class."""

import glob
import itertools
import re
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from jaxresume.data import leftovers
from jaxresume.data.shards.shard import is_beside_the_data, suffix
from jaxresume.data.sources import evenly_spaced
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import inputs, ranged
from jaxresume.storage.store import File

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|BM....\0{4}|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftypavi[fs]"
    rb"|P[1-6]\s",
    re.DOTALL,
)
_SAMPLED_FILES = 16
_SLASH = "\0"  # It sorts before any letter, so that the folder `cat` comes before `cat-like`.
_SPLIT = re.compile(
    r"(seg_)?(train|training|val|valid|validation|dev|eval|test|testing)"
    r"([ _-]?(set|data|images))?[_-]?[0-9]*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    """The images of a folder, in an order that is the same on every machine."""

    name: str
    files: Sequence[File]
    classes: Sequence[str]  # the class of each file


def holds_images(name: str, found: inputs.Matches) -> bool:
    """Whether at least half of the files are named as images, and those begin as images do."""
    files = [file for file in found.files if not leftovers.is_in_system_folder(file, name)]
    images = [file for file in files if suffix(file) in SUFFIXES]
    if found.is_file or not images:
        return False
    if 2 * len(images) < sum(not is_beside_the_data(file) for file in files):
        return False
    sample = [images[number] for number in evenly_spaced(len(images), _SAMPLED_FILES)]
    heads = ranged.heads(sample, 16)
    return 2 * sum(bool(_SIGNATURE.match(head)) for head in heads) >= len(heads)


def list_images(name: str, found: inputs.Matches) -> Listing:
    """List the images among `found`, the matches of `name`. Warn once about the other files."""
    own = [n for n, file in enumerate(found.files) if not leftovers.is_in_system_folder(file, name)]
    images = [number for number in own if suffix(found.files[number]) in SUFFIXES]
    paths = {number: _sortable(found.names[number]) for number in images}
    depth = _depth_of_classes(name, found, [*paths.values()])
    in_class = sorted((x for x in images if paths[x].count(_SLASH) > depth), key=paths.__getitem__)
    if not in_class:
        has = "has its images in no subfolder" if images else "holds no images"
        raise Refused(
            f"{name} {has}. Name a folder with one subfolder for each class, as in "
            f"train/cat/1.jpg. Images are known by the endings {', '.join(SUFFIXES)}."
        )
    classes = [sys.intern(paths[number].split(_SLASH)[depth]) for number in in_class]
    flat = {
        x for x, n in zip(classes, in_class, strict=True) if paths[n].count(_SLASH) == depth + 1
    }
    _require_classes_not_splits(name, sorted(set(classes)), flat)
    unused = (found.files[x] for x in sorted(set(own).difference(in_class)))
    if strays := [file for file in unused if not is_beside_the_data(file)]:
        log.warning(
            f"{name}: left out {leftovers.listed(strays)}: only images in subfolders are read."
        )
    return Listing(name, [found.files[number] for number in in_class], classes)


def canonical(name: str) -> str:
    """One spelling for a name with accents, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", name)


def _parts(path: str) -> list[str]:
    return [part for part in canonical(path).split("/") if part not in ("", ".")]


def _sortable(path: str) -> str:
    """A sort key for a path. It is a string and not a list, since there may be millions."""
    return _SLASH.join(_parts(path))


def _depth_of_classes(name: str, found: inputs.Matches, images: list[str]) -> int:
    """The depth of the named folder, or of the deepest folder that a glob's matches share."""
    named = _parts(inputs.expand(name))
    if found.is_folder or found.is_file:
        return len(named)
    depth = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), named)))
    if not images:
        return depth
    first_and_last = zip(min(images).split(_SLASH), max(images).split(_SLASH), strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], first_and_last)))
    return max(depth, min(shared, min(path.count(_SLASH) for path in images) - 1))


def _require_classes_not_splits(name: str, folders: list[str], flat: set[str]) -> None:
    """Refuse subfolders such as train and test. `flat` are those that hold images directly."""
    splits = [folder for folder in folders if _SPLIT.fullmatch(folder)]
    # A single such name may well be a class: a train is also a vehicle.
    are_splits = len(splits) > 1 and (splits == folders or not flat.issuperset(splits))
    if are_splits or (len(folders) == 1 and not flat):
        example = next((x for x in splits if "train" in x.lower()), folders[0])
        raise Refused(
            f"The subfolders of {name} are {', '.join(folders)}, which look like whole sets and "
            f"not classes. Name the folder that has one subfolder for each class, such as "
            f"{example}. If they are classes, rename them."
        )
    if len(splits) > 1 or (flat and not flat.issuperset(splits)):
        log.warning(
            f"{name}: each subfolder is read as a class, also {', '.join(splits)}. If that is a "
            "whole set with classes of its own, name its folder instead."
        )
