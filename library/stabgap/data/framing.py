"""A decoded photograph to its frame: the pixels of one shape that a batch is cut from."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from stabgap.data.decode import fit
from stabgap.data.source import Pixels
from stabgap.spec.sections import DataConfig

Frame = int | tuple[int, int]
"""The side of the central square, or the height and width that a whole image is squashed to."""

_MOST_ELONGATED = 32


@dataclass(frozen=True)
class Framing:
    frame: Frame
    bicubic_crop: int | None = None
    """Under bicubic interpolation, the side that will be cropped from the frame's centre."""

    @classmethod
    def of(cls, config: DataConfig, frame: Frame) -> Self:
        if config.interpolation == "bilinear":
            return cls(frame)
        side = frame if isinstance(frame, int) else min(frame)
        return cls(frame, min(config.size or side, side))

    @property
    def shape(self) -> tuple[int, int]:
        return (self.frame, self.frame) if isinstance(self.frame, int) else self.frame

    def __call__(self, image: Image.Image) -> Pixels:
        side, crop = self.frame, self.bicubic_crop
        if crop is None:
            return fit(image, side)
        if isinstance(side, tuple):
            return np.asarray(image.resize(side[::-1], Image.Resampling.BICUBIC))
        # Scaling the whole of a sliver could take gigabytes.
        width, height = (min(own, _MOST_ELONGATED * min(image.size)) for own in image.size)
        if (width, height) != image.size:
            left, top = margin(image.width, width), margin(image.height, height)
            image = image.crop((left, top, left + width, top + height))
        image = image.resize(shorter_side_to(side, image.size), Image.Resampling.BICUBIC)
        # So placed that the frame's central crop is the whole image's, despite rounding twice.
        left, top = (margin(own, crop) - margin(side, crop) for own in image.size)
        return np.asarray(image.crop((left, top, left + side, top + side)))


def shorter_side_to(side: int, shape: tuple[int, int]) -> tuple[int, int]:
    """The scaled shape, rounded down as by torchvision's `Resize`."""
    return side * shape[0] // min(shape), side * shape[1] // min(shape)


def margin(length: int, crop: int) -> int:
    """Where a central crop starts, rounded as by torchvision's `CenterCrop`."""
    return round((length - crop) / 2)
