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


def as_image(pixels: Pixels | Image.Image) -> Image.Image:
    if isinstance(pixels, Image.Image):
        return pixels
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def cut(image: Image.Image | Pixels, box: list[int], size: tuple[int, int], mode: str) -> Pixels:
    """The box, scaled and perhaps flipped. torch's filter is Pillow's to rounding, and faster."""
    top, left, height, width, flip = box
    if isinstance(image, Image.Image):
        window = np.array(image.crop((left, top, left + width, top + height)))
    else:
        window = _window(image, top, left, height, width)
    pixels = torch.from_numpy(window)[None].permute(0, 3, 1, 2)
    scaled = F.interpolate(pixels, size, mode=mode, antialias=True)
    return (scaled.flip(3) if flip else scaled)[0].permute(1, 2, 0).numpy()


def _window(pixels: Pixels, top: int, left: int, height: int, width: int) -> Pixels:
    """Black where it reaches past the image."""
    window = np.zeros((height, width, pixels.shape[2]), np.uint8)
    inside = pixels[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    window[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return window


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
