"""Decodes an image file to the square of pixels that an encoder takes, in training and serving."""

import io
import warnings

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from recurra.core.errors import BadInput, TooLarge
from recurra.core.limits import MAX_IMAGE_PIXELS

_TOO_LARGE = f"the image is over the limit of {MAX_IMAGE_PIXELS:,} pixels"

warnings.filterwarnings("ignore", module=r"PIL\.")  # of sizes that we refuse, and of odd EXIF


def opened(data: bytes) -> Image.Image:
    """Open an image and check its size. Only its header is read."""
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP"])
    except Image.DecompressionBombError:
        raise TooLarge(_TOO_LARGE) from None
    except Exception:  # Pillow's parsers raise many kinds
        raise BadInput("not a JPEG, PNG or WebP image, or its header is broken") from None
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise TooLarge(f"{_TOO_LARGE}: it is {image.width:,} by {image.height:,}")
    return image


def pixels(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """Decode an image to RGB, [size, size, 3]: upright, on white, and stretched without
    cropping."""
    try:
        image.draft(None, (2 * size, 2 * size))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":  # converting would clip it, and not scale it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        image = image.resize((size, size), Image.Resampling.BICUBIC)
    except Exception as error:
        raise BadInput(f"the image is broken: {error}") from None
    if mode == "RGBA":
        image = Image.alpha_composite(Image.new(mode, image.size, "white"), image).convert("RGB")
    return np.asarray(image)
