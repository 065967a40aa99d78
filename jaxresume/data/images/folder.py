"""`ImageFolder`: the images of a folder as a source of records."""

import copy
import functools
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.changes.watch import Watch
from jaxresume.data.images.decoding import Size, Undecodable, decode, pillow_version
from jaxresume.data.images.listing import Listing, canonical, list_images
from jaxresume.data.joined import Expected
from jaxresume.data.record_files import open_files
from jaxresume.data.sources import WHOLE_UP_TO, evenly_spaced
from jaxresume.errors import Refused, suggest, whole_number
from jaxresume.messages import log
from jaxresume.storage import inputs
from jaxresume.storage.remote import RemoteBytes

BadImages = Literal["stop", "blank"]
ImageSize = int | Sequence[int]
Record = dict[str, np.ndarray]

_FILES_HASHED_WHOLE_UP_TO = 4096
_SAMPLED_FILES = 64


@dataclass(frozen=True)
class EncodedImage:
    """An image that has been read. Any thread or process can decode it."""

    path: str
    content: bytes
    label: int
    size: Size | None  # The image is scaled to this size.
    required: Size | None  # Any other size is refused.
    blank: Size | None  # If it cannot be decoded, a black image of this size replaces it.

    def decode(self) -> Record:
        try:
            pixels = decode(self.content, self.size)
        except Undecodable as error:
            problem = f"Cannot decode the image {self.path}: {error}."
            if self.blank is None:
                raise Refused(
                    f"{problem} For a new run, repair or remove it. A run that has begun needs the "
                    "same files, so set data.bad_images: blank (in Python: "
                    "jr.ImageFolder(path, bad_images='blank')) to read it as a black image."
                ) from error
            log.warning(f"{problem} A black image is used instead.")
            pixels = np.zeros((*self.blank, 3), np.uint8)
        if self.required and pixels.shape[:2] != self.required:
            raise Refused(
                f"The image {self.path} has the height and width {list(pixels.shape[:2])}, but "
                f"others have {list(self.required)}. Set data.image_size, such as "
                f"{list(self.required)}, to scale and crop them all to one size."
            )
        return {"x": pixels, "y": np.array(self.label, np.int32)}


class ImageFolder:
    """A folder of images with one subfolder for each class, as a source for a `Stream`.

    A record has `x`, the upright RGB pixels as uint8 of [height, width, 3], and `y`, the number of
    its class. A `Stream` that is given such a folder's path opens it with the defaults.

    Args:
        path: The folder or a glob, on a disk or in a bucket.
        size: A side, or (height, width). Each image is scaled to cover it, and cropped in the
            middle. Without it, images of unequal sizes need a transform.
        classes: The names of the classes, in the order of their numbers. By default those of the
            subfolders, sorted.
        bad_images: For an image that cannot be decoded, "stop" raises `Refused`, and "blank"
            warns and gives a black image.

    Attributes:
        classes: The names of the classes, in the order of their numbers.
        labels: The class number of each image.
        files: The file of each image, with its `path` and `size`.

    Raises:
        Refused: Pillow is not installed, there are no images in subfolders, or a subfolder is not
            among `classes`.

    Example:
        >>> train = jr.ImageFolder("pets/train", size=64)
        >>> held_out = jr.ImageFolder("pets/val", size=64, classes=train.classes)
        >>> stream = jr.Stream(train, batch_size=32, readers=4)
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Listing,
        *,
        size: ImageSize | None = None,
        classes: Sequence[str] | None = None,
        bad_images: BadImages = "stop",
    ) -> None:
        pillow_version()
        if bad_images not in get_args(BadImages):
            hint = suggest(str(bad_images), get_args(BadImages))
            raise Refused(f"Unknown bad_images {bad_images!r}. {hint}")
        self._size, self._bad_images = _as_size(size), bad_images
        self._required: Size | None = None
        if not isinstance(path, Listing):
            path = list_images(os.fspath(path), inputs.match(os.fspath(path)))
        self.name, self._listing, self.watch = path.name, path, Watch()
        self.files, self._files = path.files, open_files(path.files, self.watch)
        self._has_given_classes = classes is not None
        self.classes = tuple(sorted(set(path.classes)) if classes is None else _as_names(classes))
        self.labels = self._labels_among(self.classes, "the given classes")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, record: int) -> Record:
        if not 0 <= record < len(self):
            raise IndexError(record)
        return self.read_encoded([record])[0].decode()

    def __getitems__(self, records: list[int]) -> list[Record]:
        return [image.decode() for image in self.read_encoded(records)]

    def read_encoded(self, records: list[int]) -> list[EncodedImage]:
        """The files of these records, read all at once and not yet decoded."""
        blank = self._first_size if self._bad_images == "blank" else None
        paths = (self._listing.files[record].path for record in records)
        contents = self._files.read(np.array(records, np.int64))
        return [
            EncodedImage(path, content, label, self._size, self._required, blank)
            for path, content, label in zip(
                paths, contents, self.labels[records].tolist(), strict=True
            )
        ]

    def expect(self, records: NDArray[np.int64]) -> Expected:
        """Begin to fetch these records, which will soon be read."""
        return self._files.expect(records)

    def in_buckets(self) -> list[RemoteBytes]:
        """What its records are read from, if the folder is in a bucket."""
        return self.watch.remote

    def about(self, record: int) -> dict[str, object]:
        """The file and the class of a record."""
        return {"file": self._listing.files[record].path, "class": self._listing.classes[record]}

    def numbered_like(self, classes: Sequence[str], whose: str) -> "ImageFolder":
        """This folder with the numbering of `classes`, unless the user gave it its own classes."""
        if self._has_given_classes or tuple(classes) == self.classes:
            return self
        other = copy.copy(self)
        other.classes = tuple(classes)
        other.labels = self._labels_among(classes, f"the classes of {whose}")
        return other

    def require_one_size(self) -> None:
        """Refuse images of unequal sizes: a sample of them now, and the others as they are read."""
        if self._size is None and self._required is None:
            self._required = self._first_size
            self.__getitems__(evenly_spaced(len(self), _SAMPLED_FILES))

    def stored_fingerprint(self) -> dict[str, str]:
        """Hashes of the files. The pixels are not hashed, since they depend on Pillow's version."""
        return {
            **self._hashes_of_files,
            "images:x": str(list(self._first_size)),
            "whole:y": hashlib.sha256(self.labels.astype("<i4").data).hexdigest()[:32],
        }

    @functools.cached_property
    def _hashes_of_files(self) -> dict[str, str]:
        sizes = np.array([file.size for file in self._listing.files], "<i8")
        is_small = len(sizes) <= _FILES_HASHED_WHOLE_UP_TO and sizes.sum() <= WHOLE_UP_TO
        numbers = range(len(sizes)) if is_small else evenly_spaced(len(sizes), _SAMPLED_FILES)
        digest = hashlib.sha256(sizes.data)
        for content in self._files.read(np.array(numbers)):
            digest.update(content)
        return {"sample": digest.hexdigest()[:32]}

    @functools.cached_property
    def _first_size(self) -> Size:
        """The size that was asked for, or else that of the first image that can be decoded."""
        if self._size:
            return self._size
        problems = []
        for record in range(min(len(self), _SAMPLED_FILES)):
            try:
                height, width, _ = decode(self._files.read(np.array([record]))[0]).shape
                return height, width
            except Undecodable as error:
                problems.append(f"{self._listing.files[record].path}: {error}")
        raise Refused(f"Cannot decode any of the first images of {self.name}. {problems[0]}.")

    def _labels_among(self, classes: Sequence[str], whose: str) -> NDArray[np.int32]:
        numbers = {name: number for number, name in enumerate(classes)}
        for unknown in sorted(set(self._listing.classes) - set(numbers)):
            raise Refused(
                f"{self.name} has the class {unknown!r}, which is not among {whose}. "
                f"{suggest(unknown, classes)} Rename or remove that subfolder."
            )
        return np.array([numbers[name] for name in self._listing.classes], np.int32)


def _as_size(size: ImageSize | None) -> Size | None:
    if size is None:
        return None
    sides = size if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2:
        raise Refused(f"size must be a side, or a height and a width, not {size!r}.")
    return whole_number("size", sides[0]), whole_number("size", sides[1])


def _as_names(classes: Sequence[str]) -> list[str]:
    names = [canonical(name) for name in classes if isinstance(name, str)]
    if isinstance(classes, str) or len(set(names)) != len(classes):
        raise Refused(f"classes must be a list of different names, not {classes!r}.")
    return names
