"""From an image file or an array to 8-bit pixels, and from those to a frame of one shape."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from stabgap.errors import DataError
from stabgap.spec.schema import DataConfig

Pixels = NDArray[np.uint8]
FrameSize = int | tuple[int, int]
"""The side of the central square, or the height and width that a whole image is squashed to."""

MAX_PIXELS = 64_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_MOST_ELONGATED = 32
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
    assume_16_bits: bool = False
    """White is 65535 even where a TIFF's header states fewer bits."""

    def under(self, config: DataConfig) -> Self:
        """Add what a spec says. Only the readers of a user's files have `pixel_max`."""
        pixel_max = getattr(config, "pixel_max", None)
        return replace(self, pixel_max=pixel_max, assume_16_bits=config.legacy_reading)


_USUAL = Reading()


def open_image(
    file: str | IO[bytes],
    box: Sequence[int] | None = None,
    reading: Reading = _USUAL,
    *,
    least: int | None = None,
) -> Image.Image:
    """Decode a file to RGB, or raise a `DataError` that names it.

    Args:
        file: Its path, or the open file.
        box: The left, top, right and bottom of the part to keep.
        reading: How its values become pixels.
        least: Lets a JPEG be decoded at a half, a quarter or an eighth of its size, as long as its
            sides stay this long.
    """
    try:
        with Image.open(file, formats=_installed_formats()) as image:
            # The header gives the size, so a huge image is refused before it is decoded.
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if least and box is None:
                image.draft(None, (least, least))
            image.load()
            whole = _in_rgb(image) if reading.as_published else as_rgb(image, reading)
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


def as_rgb(image: Image.Image, reading: Reading = _USUAL) -> Image.Image:
    """Return the image in 8-bit RGB, upright, and on white where it is transparent."""
    pixel_max, depth = reading.pixel_max, 16
    if image.format == "TIFF" and not reading.assume_16_bits:
        # Pillow widens 12 bits to 16 without scaling the values.
        depth = int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, depth)))
    # 32-bit integers have no usual scale; NumPy users write 0 to 255 into them.
    unscaled = image.mode == "F" or (image.mode == "I" and image.format != "PPM")
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # which spares most images a copy
        image = ImageOps.exif_transpose(image)
    if unscaled or image.mode.startswith("I"):  # Pillow's own conversion clips them to white
        values = np.asarray(image)
        white = white_of(values.max()) if unscaled else 2**depth - 1
        return _scaled(values, pixel_max or white)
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
    """Return the value that means white where no bit depth says it: 1 or 255."""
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
    """Return the darkest and brightest value, of 255, and the stored white, or 0 if unscaled."""
    if _LEVELS in image.info:
        darkest, brightest, white = image.info[_LEVELS]
        return darkest, brightest, white
    bands = np.array(image.getextrema())
    return bands.min(), bands.max(), 0


def array_levels(pixels: Pixels) -> NDArray[np.float32]:
    """Return the `levels` of each image of a stack."""
    flat = pixels.reshape(len(pixels), -1)
    return np.stack([flat.min(1), flat.max(1), np.zeros(len(flat))], 1).astype(np.float32)


def as_pixels(images: np.ndarray, layout: str = "auto", white: float | None = None) -> Pixels:
    """Return a stack of images in any usual layout as images × height × width × channels.

    Raises ValueError, with the cause, for a shape or a range that could be misread.
    """
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif" or not images.size:
        raise ValueError(
            f"{images.dtype} of shape {images.shape} is not a stack of images; "
            "use numbers shaped (N, H, W), (N, H, W, C) or (N, C, H, W), or for features "
            "N × d and data.name: vectors"
        )
    if images.ndim == 3:
        images = images[..., None]
    else:
        first = images.shape[1] in (1, 3) and layout != "channels_last"
        last = images.shape[3] in (1, 3) and layout != "channels_first"
        if first and last:
            raise ValueError(f"shape {images.shape} could be read either way; set data.layout")
        if not (first or last) and images.shape[2] in (1, 3):
            raise ValueError(f"shape {images.shape} has its channels on axis 2; move them last")
        if not (first or last):
            raise ValueError(f"shape {images.shape} has no axis of 1 or 3 channels; convert it")
        images = images.transpose(0, 2, 3, 1) if first else images
    white = white or (255 if images.dtype == np.uint8 else white_of(images.max()))
    return np.require(to_uint8(images, white), requirements=["C", "W"])


def as_image(pixels: Pixels | Image.Image) -> Image.Image:
    if isinstance(pixels, Image.Image):
        return pixels
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


@dataclass(frozen=True)
class Framing:
    """Turns a decoded image into its frame: the pixels of one shape that a batch is cut from."""

    frame: FrameSize
    crop: int | None = None
    """The side that will be cropped from the frame's centre, if it must be placed to the pixel."""
    bicubic: bool = False
    rounding: str = "nearest"

    @classmethod
    def of(cls, config: DataConfig, frame: FrameSize) -> Self:
        if config.interpolation == "bilinear" and config.crop_rounding == "nearest":
            return cls(frame)
        side = frame if isinstance(frame, int) else min(frame)
        bicubic = config.interpolation == "bicubic"
        return cls(frame, min(config.size or side, side), bicubic, config.crop_rounding)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.frame, self.frame) if isinstance(self.frame, int) else self.frame

    def __call__(self, image: Image.Image) -> Pixels:
        side, crop = self.frame, self.crop
        resampling = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
        if isinstance(side, tuple):
            return np.asarray(image.resize(side[::-1], resampling))
        if crop is None:
            if image.size != (side, side):
                image = ImageOps.fit(image, (side, side), resampling)
            return np.asarray(image)
        # Scaling the whole of a sliver could take gigabytes.
        width, height = (min(length, _MOST_ELONGATED * min(image.size)) for length in image.size)
        if (width, height) != image.size:
            left, top = margin(image.width, width), margin(image.height, height)
            image = image.crop((left, top, left + width, top + height))
        image = image.resize(shorter_side_to(side, image.size), resampling)
        # So placed that the frame's central crop is the whole image's, despite rounding twice.
        inner = margin(side, crop, self.rounding)
        left, top = (margin(length, crop, self.rounding) - inner for length in image.size)
        return np.asarray(image.crop((left, top, left + side, top + side)))


def shorter_side_to(side: int, shape: tuple[int, int]) -> tuple[int, int]:
    """Return the scaled shape, rounded down as by torchvision's `Resize`."""
    return side * shape[0] // min(shape), side * shape[1] // min(shape)


def margin(length: int, crop: int, rounding: str = "nearest") -> int:
    """Return where a central crop starts. `nearest` rounds as torchvision's `CenterCrop` does."""
    return round((length - crop) / 2) if rounding == "nearest" else (length - crop) // 2


# MAX_PIXELS is the stricter limit, and it names the file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
