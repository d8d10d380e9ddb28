"""Image arrays in any usual layout to images × height × width × channels."""

import hashlib
from collections.abc import Callable
from functools import lru_cache, wraps
from pathlib import Path
from typing import TypeVar

import numpy as np

from stabgap import pulse
from stabgap.data.decode import to_uint8, white_of
from stabgap.data.source import Pixels

T = TypeVar("T")
_IMAGES_PER_BEAT = 1024


def as_pixels(images: np.ndarray, layout: str = "auto", white: float | None = None) -> Pixels:
    """Raises ValueError, with the cause, for a shape or range that could be misread."""
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif" or not images.size:
        raise ValueError(
            f"{images.dtype} of shape {images.shape} is not a stack of images; "
            "use numbers shaped (N, H, W), (N, H, W, C) or (N, C, H, W)"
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


def content_of(pixels: Pixels) -> str:
    """A hash of a contiguous array's shape and values."""
    digest = hashlib.sha256(repr(pixels.shape).encode())
    for start in range(0, len(pixels), _IMAGES_PER_BEAT):
        digest.update(pixels[start : start + _IMAGES_PER_BEAT].data)
        pulse.beat()
    return digest.hexdigest()


def kept_warm(read: Callable[[Path], T]) -> Callable[[Path], T]:
    """Remember what a file decoded to until it changes, so that a reused actor starts at once."""

    @lru_cache(maxsize=8)
    def remembered(path: Path, *_: int) -> T:
        return read(path)

    @wraps(read)
    def checked(path: Path) -> T:
        stat = path.stat()
        return remembered(path, stat.st_size, stat.st_mtime_ns)

    return checked
