"""Corruptions in the manner of ImageNet-C, which make tasks less alike."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from stabgap import seeds
from stabgap.data.images.decoding import Pixels, as_image
from stabgap.data.inputs import Indices

# By severity, 1 to 5.
_NOISE_STD = (0.08, 0.12, 0.18, 0.26, 0.38)
_CONTRAST = (0.4, 0.3, 0.2, 0.1, 0.05)
_PIXELATE = (0.6, 0.5, 0.4, 0.3, 0.25)
_IMPULSES = (0.03, 0.06, 0.09, 0.17, 0.27)
_BLUR_AT_224 = (1, 2, 3, 4, 6)
_LEAST_BLUR = (0.4, 0.6, 0.7, 0.8, 1.0)  # less would leave tiny images as they are


def corrupt(pixels: Pixels, kind: str, severity: int, rng: np.random.Generator) -> Pixels:
    """Corrupt one image of height × width × channels."""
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


@dataclass(frozen=True)
class Corruptions:
    """Gives each image of a split its corruption, the same every time that it is read."""

    kinds: np.ndarray
    """For each image, a corruption's name or "none"."""
    severity: int
    seed: int
    role: str

    def __call__(self, pixels: Pixels, index: int) -> Pixels:
        rng = seeds.generator(self.seed, "corruption", self.role, index)
        return corrupt(pixels, str(self.kinds[index]), self.severity, rng)

    def content_of(self, indices: Indices) -> bytes:
        """Return all that decides what happens to these images."""
        kinds = self.kinds[indices]
        corrupted = indices[kinds != "none"]
        return repr(
            (self.severity, self.seed, self.role, kinds.tolist(), corrupted.tolist())
        ).encode()
