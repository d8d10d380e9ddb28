"""Transforms that only move pixels."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stabgap.any_device import sent
from stabgap.data.dealing import Transform
from stabgap.data.source import Indices


def rotation(degrees: float) -> Transform:
    """Counter-clockwise about the centre, to the nearest pixel, with black fill."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))

    def sources(height: int, width: int) -> Indices:
        middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
        y, x = np.arange(height)[:, None] - middle_y, np.arange(width) - middle_x
        rows = np.rint(middle_y + x * sin + y * cos).astype(np.int64)
        columns = np.rint(middle_x + x * cos - y * sin).astype(np.int64)
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return np.where(inside, rows * width + columns, height * width).ravel()

    return _moving(sources)


def permutation(seed: int) -> Transform:
    """A pixel keeps its colours together."""
    return _moving(lambda height, width: np.random.default_rng(seed).permutation(height * width))


def _moving(sources: Callable[[int, int], Indices]) -> Transform:
    """`sources` gives the flat position that each pixel comes from; one past the last is black."""

    @cache
    def on_device(height: int, width: int, device: torch.device) -> Tensor:
        return sent(sources(height, width), device)

    def transform(images: Tensor) -> Tensor:
        taken = on_device(*images.shape[2:], images.device)
        pixels = F.pad(images.flatten(2), (0, 1))
        return pixels.gather(2, taken.expand(*images.shape[:2], -1)).view(images.shape)

    return transform
