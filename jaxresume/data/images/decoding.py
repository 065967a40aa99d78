"""From the bytes of an image file to RGB pixels, with Pillow."""

import io
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jaxresume import extras

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # height, width

# Pillow knows more formats, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")


class Undecodable(Exception):
    """An image cannot be decoded. The message is the reason."""


def pillow_version() -> str:
    """The installed version. Raises `Refused` if Pillow is not installed."""
    return str(extras.require("PIL", "images", "A folder of images").__version__)


def decode(content: bytes, size: Size | None = None) -> NDArray[np.uint8]:
    """Upright pixels of [height, width, 3]. With `size`, scaled to cover it and then cropped."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as opened:
            opened.load()
            ImageOps.exif_transpose(opened, in_place=True)
            image = _as_rgb(opened)
            if size and size != (image.height, image.width):
                image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
            return np.array(image)
    except UnidentifiedImageError:
        raise Undecodable("it is in no known image format" if content else "it is empty") from None
    except (Undecodable, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise Undecodable(str(error).rstrip(".") or type(error).__name__) from error


def _as_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        # `convert` would clip these at 255, which makes a 16-bit image white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise Undecodable("its pixels are floats or 32-bit integers, whose scale is not known")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    elif image.mode == "P":  # Pillow warns if a palette with transparency goes straight to RGB.
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
