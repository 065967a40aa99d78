"""Give a class the same number in every folder of images that one run reads."""

from collections.abc import Mapping
from typing import TypeVar

from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.mixture import members_of
from jaxresume.data.sources import Source

S = TypeVar("S")


def folders_in(source: object) -> list[ImageFolder]:
    return [member for member in members_of(source) if isinstance(member, ImageFolder)]


def numbered_together(members: Mapping[str, Source]) -> dict[str, Source]:
    """The sources of a mixture. Its folders share the sorted classes of them all."""
    folders = {name: x for name, x in members.items() if isinstance(x, ImageFolder)}
    classes = sorted({name for folder in folders.values() for name in folder.classes})
    return {**members, **{n: x.numbered_like(classes, "the mixture") for n, x in folders.items()}}


def numbered_like(held_out: S, train: object) -> S | ImageFolder:
    """Evaluation data with the class numbers of the training data, if both are images."""
    if isinstance(held_out, ImageFolder) and (folders := folders_in(train)):
        return held_out.numbered_like(folders[0].classes, folders[0].name)
    return held_out
