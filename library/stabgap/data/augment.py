"""Cropping, resizing, flipping and normalising a whole batch as tensor operations."""

import math
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stabgap.any_device import sent
from stabgap.data.framing import margin, shorter_side_to
from stabgap.data.resample import Filters, box_filters, filtered, filtered_as_pillow, pillows_cubic
from stabgap.spec.sections import DataConfig

Boxes = NDArray[np.int64]
"""Per image: top, left, height, width and whether to flip. A box may reach into the padding."""

_TRIES = 10
DRAWS = 2 * _TRIES + 3
"""Uniform numbers that decide one image's box."""


def resized_crop_box(draws: np.ndarray, height: int, width: int, pad: int) -> list[int]:
    """RandomResizedCrop's law: 8% to 100% of the area, aspect 3/4 to 4/3, the first that fits."""
    down, across, flip, *tries = draws.tolist()
    height, width = height + 2 * pad, width + 2 * pad
    for size, shape in zip(tries[:_TRIES], tries[_TRIES:], strict=True):
        area = height * width * (0.08 + 0.92 * size)
        aspect = math.exp(math.log(4 / 3) * (2 * shape - 1))
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 1 <= h <= height and 1 <= w <= width:
            top, left = int(down * (height - h + 1)), int(across * (width - w + 1))
            break
    else:
        h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
        top, left = (height - h) // 2, (width - w) // 2
    return [top - pad, left - pad, h, w, int(flip < 0.5)]


class Pipeline:
    """uint8 images × height × width × channels to the network's input."""

    def __init__(
        self, config: DataConfig, stored: tuple[int, int], channels: int, device: torch.device
    ) -> None:
        self.config, self.stored, self.device = config, stored, device
        self.stored_channels = channels
        self.channels = max(channels, len(config.mean), len(config.std))
        self.size = (config.size, config.size) if config.size else stored
        self.window = _window(config, stored)
        self.waited_seconds = 0.0
        """Spent so far waiting for threads to read images."""
        self._cubic = config.interpolation == "bicubic"
        self._scaled = _scaled(config, stored)
        mean, std = (torch.tensor(v).expand(self.channels) for v in (config.mean, config.std))
        gain, offset = 1 / (255 * std), -mean / std
        if self.channels > 1:  # A CPU vectorises a whole row, and not three channels.
            gain, offset = gain.repeat(self.size[1], 1), offset.repeat(self.size[1], 1)
        self._gain, self._offset = gain.to(device), offset.to(device)

    def boxes(self, draws: np.ndarray) -> Boxes:
        (height, width), (h, w), pad = self.stored, self.window, self.config.pad
        if self.config.augment == "none":
            return self._centres(len(draws))
        if self.config.augment == "resized_crop":
            return np.array([resized_crop_box(own, height, width, pad) for own in draws], np.int64)
        top = np.floor(draws[:, 0] * (height + 2 * pad - h + 1)) - pad
        left = np.floor(draws[:, 1] * (width + 2 * pad - w + 1)) - pad
        columns = np.broadcast_arrays(top, left, h, w, draws[:, 2] < 0.5)
        return np.stack(columns, 1).astype(np.int64)

    def filters(self, draws: np.ndarray) -> Filters:
        boxes = sent(self.boxes(draws), self.device)
        return box_filters(boxes, self.stored, self.size, self.config.pad, cubic=self._cubic)

    def augmented(self, pixels: Tensor, filters: Filters) -> Tensor:
        return self.normalised(filtered(pixels, *filters, cubic=self._cubic))

    def plain(self, pixels: Tensor) -> Tensor:
        if self._cubic:
            return self.normalised(self._scaled_then_cropped(pixels))
        if self.window == self.size:
            top, left, h, w, _ = self._centres(1)[0].tolist()
            return self.normalised(pixels[:, top : top + h, left : left + w])
        boxes = sent(self._centres(len(pixels)), self.device)
        return self.normalised(filtered(pixels, *box_filters(boxes, self.stored, self.size)))

    def normalised(self, pixels: Tensor) -> Tensor:
        """The permuted view is channels-last, which is the fast layout for convolutions."""
        values = pixels.float()
        spare = None if values is pixels or self.channels > self.stored_channels else values
        return torch.addcmul(self._offset, values, self._gain, out=spare).permute(0, 3, 1, 2)

    def _centres(self, count: int) -> Boxes:
        (height, width), (h, w) = self.stored, self.window
        return np.tile([(height - h) // 2, (width - w) // 2, h, w, 0], (count, 1))

    def _scaled_then_cropped(self, pixels: Tensor) -> Tensor:
        """torchvision's `Resize` and `CenterCrop` of a PIL image."""
        if self._scaled == self.stored:
            rows, columns = self._crop
            return pixels[:, rows, columns]
        return filtered_as_pillow(pixels, *self._plain_filters)

    @cached_property
    def _crop(self) -> list[slice]:
        starts = map(margin, self._scaled, self.size)
        return [slice(start, start + side) for start, side in zip(starts, self.size, strict=True)]

    @cached_property
    def _plain_filters(self) -> list[Tensor]:
        whole = map(pillows_cubic, self.stored, self._scaled)
        return [own[part].to(self.device) for own, part in zip(whole, self._crop, strict=True)]


def _scaled(config: DataConfig, stored: tuple[int, int]) -> tuple[int, int]:
    """The shape that `data.resize` gives a stored image."""
    resize = config.resize or config.size or stored
    return shorter_side_to(resize, stored) if isinstance(resize, int) else resize


def _window(config: DataConfig, stored: tuple[int, int]) -> tuple[int, int]:
    """The stored pixels that the centre crop covers."""
    if config.size is None:
        return stored
    resize = config.resize or config.size
    if isinstance(resize, int):
        side = max(1, round(min(stored) * config.size / resize))
        return side, side
    height, width = (
        max(1, round(s * config.size / r)) for s, r in zip(stored, resize, strict=True)
    )
    return height, width
