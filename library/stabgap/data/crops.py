"""Augmenting one image on the host, for what a batch of one shape cannot do."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms import functional as vision

from stabgap.data.source import Pixels

RANDAUGMENT_DRAWS = 4
"""Uniform numbers for one image: two operations, each with a direction."""
_STRENGTH = 9 / 30
"""torchvision's default magnitude, as a share of each operation's range."""


def as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def cut(image: Image.Image, box: np.ndarray, size: tuple[int, int], interpolation: str) -> Pixels:
    """The box, scaled and perhaps flipped, exactly as torchvision does it to a PIL image."""
    image = _crop(image, box).resize(size[::-1], Image.Resampling[interpolation.upper()])
    return np.atleast_3d(np.asarray(_flip(image, box)))


def cut_quickly(
    image: Image.Image, box: np.ndarray, size: tuple[int, int], interpolation: str
) -> Pixels:
    """`cut` by torch's vectorised filter, which rounds a few values the other way."""
    pixels = torch.from_numpy(np.array(_flip(_crop(image, box), box))[None]).permute(0, 3, 1, 2)
    scaled = F.interpolate(pixels, size, mode=interpolation, antialias=True)
    return scaled[0].permute(1, 2, 0).numpy()


def _crop(image: Image.Image, box: np.ndarray) -> Image.Image:
    top, left, height, width, _ = box.tolist()
    return image.crop((left, top, left + width, top + height))


def _flip(image: Image.Image, box: np.ndarray) -> Image.Image:
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if box[4] else image


def randaugment(pixels: Pixels, draws: np.ndarray) -> Pixels:
    """torchvision's `RandAugment()`. That class draws from the global random stream, which
    decoding threads may not touch, so `draws` chooses among its operations instead.
    """
    image = as_image(pixels)
    for choice, direction in draws.reshape(-1, 2):
        operation = _OPERATIONS[int(choice * len(_OPERATIONS))]
        image = operation(image, _STRENGTH if direction < 0.5 else -_STRENGTH)
    return np.atleast_3d(np.asarray(image))


def _sheared(image: Image.Image, x: float, y: float) -> Image.Image:
    angles = [math.degrees(math.atan(0.3 * own)) for own in (x, y)]
    sheared: Image.Image = vision.affine(image, 0, [0, 0], 1, angles, center=[0, 0])
    return sheared


def _shifted(image: Image.Image, x: float, y: float) -> Image.Image:
    by = [int(150 / 331 * own * side) for own, side in zip((x, y), image.size, strict=True)]
    shifted: Image.Image = vision.affine(image, 0, by, 1, [0, 0])
    return shifted


_OPERATIONS: list[Callable[[Image.Image, float], Image.Image]] = [
    lambda image, _: image,
    lambda image, strength: _sheared(image, strength, 0),
    lambda image, strength: _sheared(image, 0, strength),
    lambda image, strength: _shifted(image, strength, 0),
    lambda image, strength: _shifted(image, 0, strength),
    lambda image, strength: vision.rotate(image, 30 * strength),
    lambda image, strength: vision.adjust_brightness(image, 1 + 0.9 * strength),
    lambda image, strength: vision.adjust_saturation(image, 1 + 0.9 * strength),
    lambda image, strength: vision.adjust_contrast(image, 1 + 0.9 * strength),
    lambda image, strength: vision.adjust_sharpness(image, 1 + 0.9 * strength),
    lambda image, strength: vision.posterize(image, 8 - round(4 * abs(strength))),
    lambda image, strength: vision.solarize(image, 255 * (1 - abs(strength))),
    lambda image, _: vision.autocontrast(image),
    lambda image, _: vision.equalize(image),
]
