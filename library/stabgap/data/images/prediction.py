"""Preparing the images that a user gives to an exported model, as its run prepared its own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stabgap.data.images.augment import Pipeline
from stabgap.data.images.decoding import (
    Framing,
    Pixels,
    Reading,
    as_image,
    as_pixels,
    as_rgb,
    open_image,
    white_of,
)
from stabgap.errors import DataError
from stabgap.spec.schema import DataConfig

Picture = str | Path | Image.Image | np.ndarray | Tensor
Pictures = Picture | Iterable[Picture]
PREPROCESSING_KEYS = (
    "size",
    "resize",
    "border",
    "grey",
    "interpolation",
    "mean",
    "std",
    "crop_rounding",
)
"""The keys of `data` that change how an image is shown, and not which images there are."""
_BATCH = 64


def shape_in(description: dict[str, Any]) -> tuple[int, ...]:
    """Return the shape of one network input, from what `Images.describe` returned."""
    return (description["channels"], *description["size"])


class ImagePreprocessor:
    """Turns files, PIL images or unnormalised arrays into a network's input.

    Args:
        config: The `data` section of the run's spec.
        description: What `describe` returned for the run's training images.
        device: Where the batches go.
    """

    def __init__(
        self, config: DataConfig, description: dict[str, Any], device: torch.device
    ) -> None:
        self.shape = shape_in(description)
        self._stored: tuple[int, int] = tuple(description["stored"])
        self._channels: int = description["stored_channels"]
        self._pipeline = Pipeline(config, self._stored, self._channels, device)
        frame: Any = description["frame"] or self._stored
        self._framing = Framing.of(config, tuple(frame) if isinstance(frame, list) else frame)
        self._reading = Reading().under(config)

    def batches(self, examples: Pictures) -> Iterator[Tensor]:
        items = self._items(examples)
        for start in range(0, len(items), _BATCH):
            stack = np.stack([self._pixels(item) for item in items[start : start + _BATCH]])
            yield self._pipeline.plain(torch.from_numpy(stack).to(self._pipeline.device))

    def _items(self, images: Pictures) -> Any:
        if isinstance(images, str | Path | Image.Image):
            return [images]
        if not isinstance(images, np.ndarray | Tensor):
            return list(images)
        array = images.numpy(force=True) if isinstance(images, Tensor) else images
        if array.shape[:1] == (0,):
            return []
        # One image with channels has three axes, as a stack of grey ones does.
        single = array.ndim == 2
        if array.ndim == 3 and self._channels == 3:
            single = bool({array.shape[0], array.shape[2]} & {1, 3})
        elif array.ndim == 3:
            single = array.shape[2] in (1, 3) and array.shape[1:] != self._stored
        return self._as_pixels(array[None] if single else array)

    def _as_pixels(self, stack: np.ndarray) -> Pixels:
        white = self._reading.pixel_max
        with _as_data_error():
            pixels = as_pixels(stack, white=white)
        usual = stack.dtype == np.uint8 or (stack.any() and white_of(stack.max()) == 1)
        if usual and white and white > 255:
            raise DataError(
                f"these {stack.dtype} pixels would be nearly black, since this model was trained "
                f"with data.pixel_max={white:g}; give them on that scale."
            )
        return pixels

    def _pixels(self, item: Picture) -> Pixels:
        if isinstance(item, np.ndarray | Tensor):
            if len(stack := self._items(item)) != 1:
                raise DataError(f"an array of shape {tuple(item.shape)} is not one image.")
            pixels: Pixels = stack[0]
            if pixels.shape == (*self._stored, self._channels):
                return pixels
            image = as_image(pixels)
        elif isinstance(item, Image.Image):
            with _as_data_error():
                image = as_rgb(item, self._reading)
        elif isinstance(item, str | Path):
            image = open_image(str(item), reading=self._reading)
        else:
            raise DataError(
                f"a {type(item).__name__} is not an image; give files, PIL images or arrays."
            )
        if self._channels == 3:
            return self._framing(image.convert("RGB"))
        return self._framing(image.convert("L"))[..., None]


@contextmanager
def _as_data_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DataError(f"{error}.") from None
