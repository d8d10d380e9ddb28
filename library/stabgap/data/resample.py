"""Scaling a batch of images. That is separable, so it takes two batched matrix products."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WEIGHT_STEPS = 1 << 22
"""Pillow's filters are in fixed point."""
Filters = tuple[Tensor, Tensor]
"""For the height and for the width: images × target × source."""


def box_filters(
    boxes: Tensor,
    source: Sequence[int],
    target: Sequence[int],
    pad: int = 0,
    *,
    cubic: bool = False,
) -> Filters:
    """What cuts each image's box and scales it, as torchvision's antialiased resize does."""
    rows = _weights(boxes[:, 0], boxes[:, 2], source[0], target[0], pad, cubic)
    columns = _weights(boxes[:, 1], boxes[:, 3], source[1], target[1], pad, cubic)
    return rows, torch.where(boxes[:, 4, None, None] > 0, columns.flip(1), columns)


def filtered(pixels: Tensor, rows: Tensor, columns: Tensor, *, cubic: bool = False) -> Tensor:
    (count, _, in_width, channels), height, width = pixels.shape, rows.shape[1], columns.shape[1]
    if cubic:
        return filtered_as_pillow(pixels, rows, columns)
    tall = (rows @ pixels.float().flatten(2)).view(count, height, in_width, channels)
    wide = columns @ tall.transpose(1, 2).flatten(2)
    return wide.view(count, width, height, channels).transpose(1, 2).contiguous()


def filtered_as_pillow(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Width, then height, each rounded and clipped to 8 bits: a cubic filter overshoots."""
    for weights in (columns, rows):
        turned = pixels.float().transpose(1, 2)
        scaled = weights.expand(len(turned), -1, -1) @ turned.flatten(2)
        pixels = scaled.add_(0.5).floor_().clamp_(0, 255).unflatten(2, turned.shape[2:])
    return pixels


def pillows_cubic(source: int, target: int) -> Tensor:
    """The target × source filter that scales a whole side. Made in float64, so on the CPU."""
    start, length = torch.tensor([[0], [source]], dtype=torch.float64)
    exact = _weights(start, length, source, target, 0, cubic=True)[0]
    return ((exact * _WEIGHT_STEPS).round() / _WEIGHT_STEPS).float()


def _weights(
    start: Tensor, length: Tensor, source: int, target: int, pad: int, cubic: bool
) -> Tensor:
    """Filters, images × target × source. Weight that falls on padding is dropped."""
    kernel, radius = (_cubic, 2) if cubic else (_triangle, 1)
    start, length = start[:, None, None], length[:, None, None]
    scale = length / target
    centres = (torch.arange(target, device=start.device)[:, None] + 0.5) * scale
    stretch = scale.clamp(min=1)

    def weight(offsets: Tensor) -> Tensor:
        inside = (offsets >= 0) & (offsets < length)
        return kernel((offsets + 0.5 - centres).abs() / stretch) * inside

    # Normalise over the whole box, which holds at most this many pixels under one filter.
    reach = 2 * radius * math.ceil((source + 2 * pad) / target) + 3
    near = (centres - radius * stretch).floor() + torch.arange(reach, device=start.device)
    total = weight(near).sum(2, keepdim=True)
    return weight(torch.arange(source, device=start.device) - start) / total


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Keys' kernel with a = -1/2."""
    d = distance.clamp(max=2)
    return torch.where(d < 1, 1 + d * d * (1.5 * d - 2.5), (1 - d) * (2 - d) ** 2 / 2)
