"""Cropping, resizing, flipping and normalising images.

A `Pipeline` does that to a whole batch on its device. What a batch of one shape cannot do, cropping
whole photographs and RandAugment, is done to one image at a time on the host.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional as vision

from stabgap.data.images.decoding import FrameSize, Pixels, as_image, margin, shorter_side_to
from stabgap.runtime import sent
from stabgap.spec.schema import DataConfig

Boxes = NDArray[np.int64]
"""Per image: top, left, height, width and whether to flip. A box may reach into the padding."""

_TRIES = 10
DRAWS = 2 * _TRIES + 3
"""Uniform numbers that decide one image's box."""
RANDAUGMENT_DRAWS = 4
"""Uniform numbers for one image: two operations, each with a direction."""
_STRENGTH = 9 / 30
"""torchvision's default magnitude, as a share of each operation's range."""
_WEIGHT_STEPS = 1 << 22
"""Pillow's filters are in fixed point."""
Filters = tuple[Tensor, Tensor]
"""For the height and for the width: images × target × source."""


def resized_crop_box(draws: np.ndarray, height: int, width: int, pad: int) -> list[int]:
    """Draw a box as RandomResizedCrop does: 8% to 100% of the area, at an aspect of 3/4 to 4/3."""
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
    """Turns uint8 images × height × width × channels into the network's input.

    `stored` and `channels` are those images' shape. `frame` is what files were decoded to, and
    None for arrays.
    """

    def __init__(
        self,
        config: DataConfig,
        stored: tuple[int, int],
        channels: int,
        device: torch.device,
        frame: FrameSize | None = None,
    ) -> None:
        self.config, self.stored, self.device = config, stored, device
        self.stored_channels, self.frame = channels, frame
        self.channels = max(1 if config.grey else channels, len(config.mean), len(config.std))
        self.size = (config.size, config.size) if config.size else stored
        self.input_size = tuple(side + 2 * config.border for side in self.size)
        self.window = _window(config, stored)
        self.augments = config.augment != "none" or config.randaugment or config.brightness > 0
        self.draws = DRAWS + RANDAUGMENT_DRAWS * config.randaugment + (config.brightness > 0)
        """Uniform numbers for one training image: its box's, RandAugment's and its brightness."""
        self.waited_seconds = 0.0
        """The time spent so far waiting for threads to read images."""
        self._cubic = config.interpolation == "bicubic"
        self._scaled = _scaled(config, stored)
        mean, std = (torch.tensor(v).expand(self.channels) for v in (config.mean, config.std))
        gain, offset = 1 / (255 * std), -mean / std
        if self.channels > 1:  # A CPU vectorises a whole row, and not three channels.
            gain, offset = (row.repeat(self.input_size[1], 1) for row in (gain, offset))
        self._gain, self._offset = gain.to(device), offset.to(device)

    def describe(self) -> dict[str, Any]:
        return {
            "frame": self.frame,
            "stored": self.stored,
            "stored_channels": self.stored_channels,
            "crop": self.window,
            "size": self.input_size,
            "channels": self.channels,
            "mean": self.config.mean,
            "std": self.config.std,
        }

    def boxes(self, draws: np.ndarray) -> Boxes:
        (height, width), (h, w), pad = self.stored, self.window, self.config.pad
        if self.config.augment == "none":
            return self._centres(len(draws))
        if self.config.augment == "resized_crop":
            return np.array(
                [resized_crop_box(row, height, width, pad) for row in draws[:, :DRAWS]], np.int64
            )
        top = np.floor(draws[:, 0] * (height + 2 * pad - h + 1)) - pad
        left = np.floor(draws[:, 1] * (width + 2 * pad - w + 1)) - pad
        flip = (draws[:, 2] < 0.5) & (self.config.augment == "crop_flip")
        columns = np.broadcast_arrays(top, left, h, w, flip)
        return np.stack(columns, 1).astype(np.int64)

    def filters(self, draws: np.ndarray) -> Filters:
        boxes = sent(self.boxes(draws), self.device)
        rows, columns = box_filters(
            boxes, self.stored, self.size, self.config.pad, cubic=self._cubic
        )
        if self.config.brightness:  # a filter is linear, so it can carry the factor
            rows = rows * sent(self._brightness(draws), self.device)[:, None, None]
        return rows, columns

    def augmented(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        scale = filtered_as_pillow if self._cubic else filtered
        scaled = scale(pixels, rows, columns)
        return self.normalised(scaled.clamp_(max=255) if self.config.brightness else scaled)

    def recoloured(self, pixels: Pixels, draws: np.ndarray) -> Pixels:
        """Augment one image that is already cropped, on the host."""
        if self.config.randaugment:
            pixels = randaugment(pixels, draws[DRAWS : DRAWS + RANDAUGMENT_DRAWS])
        if self.config.brightness:
            pixels = (pixels * self._brightness(draws)).round().clip(max=255).astype(np.uint8)
        return pixels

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
        if border := self.config.border:
            pixels = F.pad(pixels, (0, 0, border, border, border, border))
        values = pixels.float()
        if self.config.grey and values.shape[3] == 3:
            values = vision.rgb_to_grayscale(values.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        spare = None if values is pixels or self.channels > values.shape[3] else values
        return torch.addcmul(self._offset, values, self._gain, out=spare).permute(0, 3, 1, 2)

    def _brightness(self, draws: np.ndarray) -> np.ndarray:
        return np.asarray(1 + self.config.brightness * (2 * draws[..., -1] - 1), np.float32)

    def _centres(self, count: int) -> Boxes:
        (height, width), (h, w) = self.stored, self.window
        return np.tile([(height - h) // 2, (width - w) // 2, h, w, 0], (count, 1))

    def _scaled_then_cropped(self, pixels: Tensor) -> Tensor:
        """Do as torchvision's `Resize` and `CenterCrop` do to a PIL image."""
        if self._scaled == self.stored:
            rows, columns = self._crop
            return pixels[:, rows, columns]
        return filtered_as_pillow(pixels, *self._plain_filters)

    @cached_property
    def _crop(self) -> list[slice]:
        pairs = zip(self._scaled, self.size, strict=True)
        starts = [margin(length, side, self.config.crop_rounding) for length, side in pairs]
        return [slice(start, start + side) for start, side in zip(starts, self.size, strict=True)]

    @cached_property
    def _plain_filters(self) -> list[Tensor]:
        whole = map(pillows_cubic, self.stored, self._scaled)
        return [
            weights[part].to(self.device) for weights, part in zip(whole, self._crop, strict=True)
        ]


def _scaled(config: DataConfig, stored: tuple[int, int]) -> tuple[int, int]:
    """Return the shape that `data.resize` gives a stored image."""
    resize = config.resize or config.size or stored
    return shorter_side_to(resize, stored) if isinstance(resize, int) else resize


def _window(config: DataConfig, stored: tuple[int, int]) -> tuple[int, int]:
    """Return how many stored pixels the centre crop covers."""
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


# Scaling a batch is separable, so it takes two batched matrix products.


def box_filters(
    boxes: Tensor,
    source: Sequence[int],
    target: Sequence[int],
    pad: int = 0,
    *,
    cubic: bool = False,
) -> Filters:
    """Return filters that cut each image's box and scale it as torchvision does, antialiased."""
    rows = _weights(boxes[:, 0], boxes[:, 2], source[0], target[0], pad, cubic)
    columns = _weights(boxes[:, 1], boxes[:, 3], source[1], target[1], pad, cubic)
    return rows, torch.where(boxes[:, 4, None, None] > 0, columns.flip(1), columns)


def filtered(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    (count, _, in_width, channels), height, width = pixels.shape, rows.shape[1], columns.shape[1]
    tall = (rows @ pixels.float().flatten(2)).view(count, height, in_width, channels)
    wide = columns @ tall.transpose(1, 2).flatten(2)
    return wide.view(count, width, height, channels).transpose(1, 2).contiguous()


def filtered_as_pillow(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Scale the width, then the height, clipping each to 8 bits, as a cubic filter overshoots."""
    for weights in (columns, rows):
        turned = pixels.float().transpose(1, 2)
        scaled = weights.expand(len(turned), -1, -1) @ turned.flatten(2)
        pixels = scaled.add_(0.5).floor_().clamp_(0, 255).unflatten(2, turned.shape[2:])
    return pixels


def pillows_cubic(source: int, target: int) -> Tensor:
    """Return the target × source filter that scales a whole side, made on the CPU in float64."""
    start, length = torch.tensor([[0], [source]], dtype=torch.float64)
    exact = _weights(start, length, source, target, 0, cubic=True)[0]
    return ((exact * _WEIGHT_STEPS).round() / _WEIGHT_STEPS).float()


def _weights(
    start: Tensor, length: Tensor, source: int, target: int, pad: int, cubic: bool
) -> Tensor:
    """Return filters of images × target × source. Weight that falls on padding is dropped."""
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


# One image at a time, on the host.


def cut(image: Image.Image | Pixels, box: list[int], size: tuple[int, int], mode: str) -> Pixels:
    """Cut the box out, scale it and perhaps flip it. torch's filter is Pillow's, but faster."""
    top, left, height, width, flip = box
    if isinstance(image, Image.Image):
        window = np.array(image.crop((left, top, left + width, top + height)))
    else:
        window = _padded_window(image, top, left, height, width)
    pixels = torch.from_numpy(window)[None].permute(0, 3, 1, 2)
    scaled = F.interpolate(pixels, size, mode=mode, antialias=True)
    return (scaled.flip(3) if flip else scaled)[0].permute(1, 2, 0).numpy()


def _padded_window(pixels: Pixels, top: int, left: int, height: int, width: int) -> Pixels:
    """Cut a window out, which is black where it reaches past the image."""
    window = np.zeros((height, width, pixels.shape[2]), np.uint8)
    inside = pixels[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    window[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return window


def randaugment(pixels: Pixels, draws: np.ndarray) -> Pixels:
    """Apply torchvision's `RandAugment()`.

    That class draws from the global random stream, which decoding threads may not touch, so
    `draws` chooses among its operations instead.
    """
    image = as_image(pixels)
    for choice, direction in draws.reshape(-1, 2):
        operation = _OPERATIONS[int(choice * len(_OPERATIONS))]
        image = operation(image, _STRENGTH if direction < 0.5 else -_STRENGTH)
    return np.atleast_3d(np.asarray(image))


def _sheared(image: Image.Image, x: float, y: float) -> Image.Image:
    angles = [math.degrees(math.atan(0.3 * shear)) for shear in (x, y)]
    sheared: Image.Image = vision.affine(image, 0, [0, 0], 1, angles, center=[0, 0])
    return sheared


def _shifted(image: Image.Image, x: float, y: float) -> Image.Image:
    by = [int(150 / 331 * share * side) for share, side in zip((x, y), image.size, strict=True)]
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
