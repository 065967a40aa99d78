"""Give a class the same number in every folder of images that one run reads."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from jaxresume.data.images.folder import ImageFolder
from jaxresume.data.mixture import members_of
from jaxresume.data.sources import Source
from jaxresume.messages import log

S = TypeVar("S")

_CLASSES_SHOWN = 10


def folders_in(source: object) -> list[ImageFolder]:
    return [member for member in members_of(source) if isinstance(member, ImageFolder)]


def announce(train: object, *held_out: object) -> None:
    """Say what was found in each folder of images, so that a wrong folder is noticed at once."""
    trained = folders_in(train)
    for folder in (*trained, *(folder for data in held_out for folder in folders_in(data))):
        found = [folder.classes[number] for number in np.unique(folder.labels)]
        shown = ", ".join(found[:_CLASSES_SHOWN]) + (", ..." if len(found) > _CLASSES_SHOWN else "")
        kinds = "1 class" if len(found) == 1 else f"{len(found):,} classes"
        log.info(f"{folder.name} has {len(folder):,} images in {kinds}: {shown}")
    if trained and len(trained[0].classes) == 1:
        log.warning(
            f"All the images of {trained[0].name} are in one subfolder, {trained[0].classes[0]}, "
            "so every y is 0 and a classifier learns nothing. Give each class a subfolder."
        )


def numbered_together(members: Mapping[str, Source]) -> dict[str, Source]:
    """The sources of a mixture, with one numbering of the classes for all image folders."""
    folders = {name: x for name, x in members.items() if isinstance(x, ImageFolder)}
    classes = sorted({name for folder in folders.values() for name in folder.classes})
    return {**members, **{n: x.numbered_like(classes, "the mixture") for n, x in folders.items()}}


def numbered_like(held_out: S, train: object) -> S | ImageFolder:
    """Evaluation data with the class numbers of the training data, if both are images."""
    if isinstance(held_out, ImageFolder) and (folders := folders_in(train)):
        return held_out.numbered_like(folders[0].classes, folders[0].name)
    return held_out
