"""One image file to upright 8-bit RGB pixels."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stabgap.data.source import Pixels
from stabgap.errors import DataError

MAX_PIXELS = 64_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")


def open_image(
    file: str | IO[bytes], box: Sequence[int] | None = None, *, rough: bool = False
) -> Image.Image:
    """`rough` still reads the whole file, but decodes a JPEG small: enough to check it."""
    try:
        with Image.open(file, formats=_installed_formats()) as image:
            # The header gives the size, so a huge image is refused before it is decoded.
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if rough and box is None:
                image.draft(None, (1, 1))
            upright = as_rgb(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DataError(f"{file}: over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise DataError(f"{file}: not an image in a readable format") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise nearly anything on a damaged file
        raise DataError(f"{file}: {getattr(error, 'strerror', None) or error}") from None
    if box is None:
        return upright
    left, top = max(int(box[0]), 0), max(int(box[1]), 0)
    right, bottom = min(int(box[2]), upright.width), min(int(box[3]), upright.height)
    if left >= right or top >= bottom:
        raise DataError(f"{file}: its bounding box lies outside the image")
    return upright.crop((left, top, right, bottom))


@cache
def _installed_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def as_rgb(image: Image.Image) -> Image.Image:
    # 32-bit integers have no usual scale; NumPy users write 0 to 255 into them.
    unscaled = image.mode == "F" or (image.mode == "I" and image.format != "PPM")
    image = ImageOps.exif_transpose(image)
    if unscaled:
        image = Image.fromarray(to_uint8(np.asarray(image)))
    elif image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to white
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_uint8(values: np.ndarray) -> Pixels:
    """Floats in 0 to 1, or any numbers in 0 to 255. Anything else has no certain scale."""
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    if not 0 <= low <= high <= 255:
        raise ValueError(
            f"pixels range from {low:g} to {high:g}; store them unnormalised, in 0 to 1 or 0 to 255"
        )
    scale = 255 if high <= 1 else 1
    return np.rint(values.astype(np.float32) * scale).astype(np.uint8)


def fit(image: Image.Image, frame: int | tuple[int, int]) -> Pixels:
    """Scale the shorter side to `frame` and keep the central square, or squash to a pair."""
    if isinstance(frame, tuple):
        return np.asarray(image.resize(frame[::-1], Image.Resampling.BILINEAR))
    if image.size != (frame, frame):
        image = ImageOps.fit(image, (frame, frame), Image.Resampling.BILINEAR)
    return np.asarray(image)


# MAX_PIXELS is the stricter limit, and it names the file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
