"""One image file to 8-bit RGB pixels."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from stabgap.errors import DataError

Pixels = NDArray[np.uint8]

MAX_PIXELS = 64_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_LEVELS = "stabgap\0levels"  # a file's own metadata has no key with a null in it
BLACK, DIM = 4, 32
"""Of 255. An image with no brighter value looks black, or was scaled from the wrong range."""
SET_SCALE = "set data.pixel_max to the stored value that means white"
_OVERSHOOT = 0.01
"""The share of the range by which rounding or resampling may leave a value outside it."""


@dataclass(frozen=True)
class Reading:
    """How a split's files become pixels."""

    as_published: bool = False
    """As torchvision's loader does, and so papers: EXIF rotation and transparency are ignored."""
    pixel_max: float | None = None
    """The stored value that means white, where it is not the largest of the file's depth."""


_USUAL = Reading()


def open_image(
    file: str | IO[bytes],
    box: Sequence[int] | None = None,
    reading: Reading = _USUAL,
    *,
    least: int | None = None,
) -> Image.Image:
    """A JPEG is decoded at a half, a quarter or an eighth if its sides stay `least` pixels long."""
    try:
        with Image.open(file, formats=_installed_formats()) as image:
            # The header gives the size, so a huge image is refused before it is decoded.
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if least and box is None:
                image.draft(None, (least, least))
            image.load()
            whole = _in_rgb(image) if reading.as_published else as_rgb(image, reading.pixel_max)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DataError(f"{file}: over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise DataError(f"{file}: not an image in a readable format") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise nearly anything on a damaged file
        raise DataError(f"{file}: {getattr(error, 'strerror', None) or error}") from None
    if box is None:
        return whole
    left, top = max(int(box[0]), 0), max(int(box[1]), 0)
    right, bottom = min(int(box[2]), whole.width), min(int(box[3]), whole.height)
    if left >= right or top >= bottom:
        raise DataError(f"{file}: its bounding box lies outside the image")
    return whole.crop((left, top, right, bottom))


@cache
def _installed_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def as_rgb(image: Image.Image, pixel_max: float | None = None) -> Image.Image:
    """Upright, and on white where it is transparent."""
    # 32-bit integers have no usual scale; NumPy users write 0 to 255 into them.
    unscaled = image.mode == "F" or (image.mode == "I" and image.format != "PPM")
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # which spares most images a copy
        image = ImageOps.exif_transpose(image)
    if unscaled or image.mode.startswith("I"):  # Pillow's own conversion clips them to white
        values = np.asarray(image)
        return _scaled(values, pixel_max or (white_of(values.max()) if unscaled else 65535))
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    image = _in_rgb(image)
    if pixel_max and pixel_max > 255:
        raise ValueError(f"it decodes to 8 bits, so data.pixel_max={pixel_max:g} cannot apply")
    return _scaled(np.asarray(image), pixel_max) if pixel_max else image


def _in_rgb(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")


def _scaled(values: np.ndarray, white: float) -> Image.Image:
    image = Image.fromarray(to_uint8(values, white)).convert("RGB")
    image.info[_LEVELS] = (
        255 * float(values.min()) / white,
        255 * float(values.max()) / white,
        white,
    )
    return image


def white_of(brightest: float) -> float:
    """The value that means white where no depth says it: 1 or 255, the two usual scales."""
    return 1 if brightest <= 1 + _OVERSHOOT else 255


def to_uint8(values: np.ndarray, white: float) -> Pixels:
    if values.dtype == np.uint8 and white == 255:
        return values
    low, high = float(values.min()), float(values.max())
    if not -_OVERSHOOT * white <= low <= high <= (1 + _OVERSHOOT) * white:
        fix = SET_SCALE if low >= 0 else "store them unnormalised, in 0 to 1 or 0 to 255"
        raise ValueError(f"pixels range from {low:g} to {high:g}, not 0 to {white:g}; {fix}")
    scaled = values.astype(np.float32)
    scaled *= 255 / white
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def levels(image: Image.Image) -> tuple[float, float, float]:
    """Its darkest and brightest value of 255, and what white was stored as if it was scaled."""
    if _LEVELS in image.info:
        darkest, brightest, white = image.info[_LEVELS]
        return darkest, brightest, white
    bands = np.array(image.getextrema())
    return bands.min(), bands.max(), 0


def array_levels(pixels: Pixels) -> NDArray[np.float32]:
    """`levels`, for each of a stack of images."""
    flat = pixels.reshape(len(pixels), -1)
    return np.stack([flat.min(1), flat.max(1), np.zeros(len(flat))], 1).astype(np.float32)


def fit(image: Image.Image, frame: int | tuple[int, int]) -> Pixels:
    """Scale the shorter side to `frame` and keep the central square, or squash to a pair."""
    resampling = Image.Resampling.BILINEAR
    if isinstance(frame, tuple):
        return np.asarray(image.resize(frame[::-1], resampling))
    if image.size != (frame, frame):
        image = ImageOps.fit(image, (frame, frame), resampling)
    return np.asarray(image)


# MAX_PIXELS is the stricter limit, and it names the file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
