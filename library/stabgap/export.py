"""Using a trained model: `stabgap.load(path).predict(images)`."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stabgap import registry
from stabgap.data.arrays import as_pixels
from stabgap.data.augment import Pipeline
from stabgap.data.crops import as_image
from stabgap.data.decode import Reading, as_rgb, open_image, white_of
from stabgap.data.framing import Framing
from stabgap.data.source import Pixels
from stabgap.errors import DataError, SpecError, StabgapError
from stabgap.measurement.classifiers.nmc import nmc_scores
from stabgap.resolve.catalog import load_plugins
from stabgap.training.files import read_file
from stabgap.training.process import float32_math
from stabgap.training.weights import PROTOTYPES, rebuild

Picture = str | Path | Image.Image | np.ndarray | Tensor
Pictures = Picture | Iterable[Picture]
Stored = Literal["head", "nmc"]
_BATCH = 64


class Model:
    """A run's network at the end of one task, with its prototypes and preprocessing."""

    def __init__(self, path: str | Path, device: str) -> None:
        try:
            tensors, header = read_file(Path(path).expanduser())
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}.") from None
        if PROTOTYPES not in tensors:
            raise DataError(f"{path} is a checkpoint; get a model with `stabgap export`.")
        failures = load_plugins()
        try:
            spec, self._net = rebuild(tensors, header, torch.device(device))
        except SpecError as error:
            if failures:  # which may be why its method is unknown
                raise StabgapError(f"{error} {'; '.join(failures)}") from None
            raise
        self.classes: list[str] = header["classes"]
        self.spec: dict[str, Any] = header["spec"]
        self.preprocessing: dict[str, Any] = header["preprocessing"]
        gives_task = registry.find("scenario", spec.scenario.name).component.gives_task
        self._sizes: list[int] | None = header["sizes"] if gives_task else None
        self._tf32 = spec.training.precision == "tf32"
        self._means = tensors[PROTOTYPES].to(device)
        self._stored: tuple[int, int] = tuple(self.preprocessing["stored"])
        self._channels: int = self.preprocessing["stored_channels"]
        self._pipeline = Pipeline(spec.data, self._stored, self._channels, self._net.device)
        frame: Any = self.preprocessing["frame"] or self._stored
        self._framing = Framing.of(spec.data, tuple(frame) if isinstance(frame, list) else frame)
        self._white: float | None = getattr(spec.data, "pixel_max", None)

    def predict(
        self, images: Pictures, classifier: Stored = "head", *, task: int | None = None
    ) -> list[str]:
        """The class name of each image: files, PIL images, or a stack of unnormalised arrays.

        A model of the scenario `task` must be told the images' `task`, from 1.
        """
        return [self.classes[best] for best in self.scores(images, classifier, task=task).argmax(1)]

    def scores(
        self, images: Pictures, classifier: Stored = "head", *, task: int | None = None
    ) -> np.ndarray:
        """Images × classes; higher is likelier. Classes outside a given `task` score −∞."""
        if classifier not in ("head", "nmc"):
            raise ValueError(f"classifier={classifier!r} is not stored; use 'head' or 'nmc'.")
        outside = self._outside(task)
        features = torch.from_numpy(self.features(images)).to(self._net.device)
        head, means = self._net.head, self._means
        with self._precision():
            scores = head(features) if classifier == "head" else nmc_scores(features, means)
        return np.where(outside, -np.inf, scores.cpu().numpy())

    def features(self, images: Pictures) -> np.ndarray:
        items = self._items(images)
        if not len(items):
            return np.zeros((0, self._net.head.dim), np.float32)
        groups = (items[i : i + _BATCH] for i in range(0, len(items), _BATCH))
        stacks = (torch.from_numpy(np.stack([self._pixels(x) for x in group])) for group in groups)
        inputs = (self._pipeline.plain(stack.to(self._net.device)) for stack in stacks)
        with self._precision():
            return self._net.features(inputs).cpu().numpy()

    def _outside(self, task: int | None) -> np.ndarray:
        """Which classes an image of this task cannot be."""
        if self._sizes is None:
            if task is not None:
                raise ValueError(
                    f"task={task!r} has no use: this model is told no task; remove it."
                )
            return np.zeros(len(self.classes), bool)
        if isinstance(task, bool) or task not in range(1, len(self._sizes) + 1):
            raise ValueError(
                f"task={task!r}: this model tells only the classes of one task apart; "
                f"pass the images' task, from 1 to {len(self._sizes)}."
            )
        return np.asarray(np.repeat(np.arange(len(self._sizes)) + 1, self._sizes) != task)

    def _precision(self) -> AbstractContextManager[None]:
        """The settings are the whole process's, so a model on the CPU leaves them alone."""
        return float32_math(tf32=self._tf32) if self._net.device.type == "cuda" else nullcontext()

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
        white = self._white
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
                image = as_rgb(item, self._white)
        elif isinstance(item, str | Path):
            image = open_image(str(item), reading=Reading(pixel_max=self._white))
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


def load(path: str | Path, device: str = "cpu") -> Model:
    """Open a file written by `stabgap export`, or a task's weights from `train`."""
    return Model(path, device)
