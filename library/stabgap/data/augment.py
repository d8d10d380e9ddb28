"""Cropping, resizing, flipping and normalising a whole batch as tensor operations."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stabgap.spec.sections import DataConfig

Boxes = NDArray[np.int64]
"""Per image: top, left, height, width and whether to flip. A box may reach into the padding."""

_TRIES = 10
DRAWS = 2 * _TRIES + 3
"""Uniform numbers that decide one image's box."""


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def resized_crop_boxes(draws: np.ndarray, height: int, width: int, pad: int) -> Boxes:
    """RandomResizedCrop's law: 8% to 100% of the area, aspect 3/4 to 4/3, the first that fits."""
    height, width = height + 2 * pad, width + 2 * pad
    area = height * width * (0.08 + 0.92 * draws[:, 3 : 3 + _TRIES])
    aspect = np.exp(math.log(4 / 3) * (2 * draws[:, 3 + _TRIES :] - 1))
    heights, widths = np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))
    fits = (heights >= 1) & (heights <= height) & (widths >= 1) & (widths <= width)
    pick, found = (np.arange(len(draws)), fits.argmax(1)), fits.any(1)
    h = np.where(found, heights[pick], min(height, round(width * 4 / 3)))
    w = np.where(found, widths[pick], min(width, round(height * 4 / 3)))
    top = np.where(found, np.floor(draws[:, 0] * (height - h + 1)), (height - h) // 2)
    left = np.where(found, np.floor(draws[:, 1] * (width - w + 1)), (width - w) // 2)
    return np.stack([top - pad, left - pad, h, w, draws[:, 2] < 0.5], 1).astype(np.int64)


def resample(pixels: Tensor, boxes: Tensor, height: int, width: int, pad: int = 0) -> Tensor:
    """Cut each image's box and scale it, as torchvision's antialiased bilinear resize does.

    The resize is separable, so with padding and flip it is two batched matrix products.
    """
    count, in_height, in_width, channels = pixels.shape
    rows = _weights(boxes[:, 0], boxes[:, 2], in_height, height, pad)
    columns = _weights(boxes[:, 1], boxes[:, 3], in_width, width, pad)
    columns = torch.where(boxes[:, 4, None, None] > 0, columns.flip(1), columns)
    tall = (rows @ pixels.float().flatten(2)).view(count, height, in_width, channels)
    wide = columns @ tall.transpose(1, 2).flatten(2)
    return wide.view(count, width, height, channels).transpose(1, 2).contiguous()


def _weights(start: Tensor, length: Tensor, source: int, target: int, pad: int) -> Tensor:
    """Triangle filters, images × target × source. Weight that falls on padding is dropped."""
    start, length = start[:, None, None], length[:, None, None]
    scale = length / target
    centres = (torch.arange(target, device=start.device)[:, None] + 0.5) * scale
    support = scale.clamp(min=1)

    def triangle(offsets: Tensor) -> Tensor:
        inside = (offsets >= 0) & (offsets < length)
        return (1 - (offsets + 0.5 - centres).abs() / support).clamp(min=0) * inside

    # Normalise over the whole box, which holds at most this many pixels under one filter.
    reach = 2 * math.ceil((source + 2 * pad) / target) + 3
    near = (centres - support).floor() + torch.arange(reach, device=start.device)
    total = triangle(near).sum(2, keepdim=True)
    return triangle(torch.arange(source, device=start.device) - start) / total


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
        mean, std = (torch.tensor(v).expand(self.channels) for v in (config.mean, config.std))
        self._gain, self._offset = (1 / (255 * std)).to(device), (-mean / std).to(device)

    def boxes(self, draws: np.ndarray) -> Boxes:
        (height, width), (h, w), pad = self.stored, self.window, self.config.pad
        if self.config.augment == "resized_crop":
            return resized_crop_boxes(draws, height, width, pad)
        top = np.floor(draws[:, 0] * (height + 2 * pad - h + 1)) - pad
        left = np.floor(draws[:, 1] * (width + 2 * pad - w + 1)) - pad
        columns = np.broadcast_arrays(top, left, h, w, draws[:, 2] < 0.5)
        return np.stack(columns, 1).astype(np.int64)

    def augmented(self, pixels: Tensor, draws: np.ndarray) -> Tensor:
        boxes = upload(self.boxes(draws), self.device)
        return self.normalised(resample(pixels, boxes, *self.size, self.config.pad))

    def plain(self, pixels: Tensor) -> Tensor:
        (height, width), (h, w) = self.stored, self.window
        top, left = (height - h) // 2, (width - w) // 2
        if self.window == self.size:
            return self.normalised(pixels[:, top : top + h, left : left + w])
        boxes = upload(np.tile([top, left, h, w, 0], (len(pixels), 1)), self.device)
        return self.normalised(resample(pixels, boxes, *self.size))

    def normalised(self, pixels: Tensor) -> Tensor:
        """The permuted view is channels-last, which is the fast layout for convolutions."""
        return torch.addcmul(self._offset, pixels.float(), self._gain).permute(0, 3, 1, 2)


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
