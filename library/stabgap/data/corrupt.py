"""Corruptions in the manner of ImageNet-C, for making tasks less alike."""

import numpy as np
from PIL import Image, ImageFilter

from stabgap.data.crops import as_image
from stabgap.data.source import Pixels

# By severity, 1 to 5.
_NOISE_STD = (0.08, 0.12, 0.18, 0.26, 0.38)
_CONTRAST = (0.4, 0.3, 0.2, 0.1, 0.05)
_PIXELATE = (0.6, 0.5, 0.4, 0.3, 0.25)
_IMPULSES = (0.03, 0.06, 0.09, 0.17, 0.27)
_BLUR_AT_224 = (1, 2, 3, 4, 6)
_LEAST_BLUR = (0.4, 0.6, 0.7, 0.8, 1.0)  # less would leave tiny images as they are


def corrupt(pixels: Pixels, kind: str, severity: int, rng: np.random.Generator) -> Pixels:
    """One image of height × width × channels."""
    level = severity - 1
    if kind == "none":
        return pixels
    if kind in ("pixelate", "blur"):
        image = as_image(pixels)
        if kind == "blur":
            radius = max(_BLUR_AT_224[level] * min(image.size) / 224, _LEAST_BLUR[level])
            image = image.filter(ImageFilter.GaussianBlur(radius))
        else:
            width, height = (max(1, int(side * _PIXELATE[level])) for side in image.size)
            coarse = image.resize((width, height), Image.Resampling.BOX)
            image = coarse.resize(image.size, Image.Resampling.NEAREST)
        return np.asarray(image).reshape(pixels.shape)
    values = pixels / 255
    if kind == "gaussian_noise":
        values += rng.normal(0, _NOISE_STD[level], values.shape)
    elif kind == "contrast":
        mean = values.mean(axis=(0, 1))
        values = mean + (values - mean) * _CONTRAST[level]
    else:
        hit = rng.random(values.shape) < _IMPULSES[level]
        values[hit] = rng.integers(2, size=int(hit.sum()))
    return np.asarray(np.rint(values.clip(0, 1) * 255), np.uint8)
