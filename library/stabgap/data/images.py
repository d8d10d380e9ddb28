"""Batches by index, from images held as uint8 or streamed from their files."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stabgap import pulse
from stabgap.any_device import sent
from stabgap.data.augment import DRAWS, Pipeline, resized_crop_box
from stabgap.data.crops import RANDAUGMENT_DRAWS, as_image, cut, randaugment
from stabgap.data.damage import Damage
from stabgap.data.framing import Framing
from stabgap.data.kept import KeptFrames
from stabgap.data.prefetch import Draws, Request, prefetched
from stabgap.data.prescaled import Prescaled
from stabgap.data.source import Indices, Pixels, Split

_DEVICE_SHARE = 0.1
"""Most of a run's GPU memory that a split may take."""
_INFERENCE_PIXELS = {"cuda": 1 << 23, "mps": 1 << 21}
_FILTER_NUMBERS = {"cuda": 1 << 23}
_SMALLEST_CROP = 4
"""An image's side is at most about so many times that of a random crop."""


class Images:
    """One split of a run. Labels count classes in the order in which the run meets them."""

    def __init__(self, labels: Indices, pipeline: Pipeline) -> None:
        self.labels, self.pipeline, self.device = labels, pipeline, pipeline.device

    def of_classes(self, classes: range) -> Indices:
        return np.flatnonzero((self.labels >= classes.start) & (self.labels < classes.stop))

    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator[Tensor]:
        """The network's input for each group of indices from `start` on; augmented, given `rng`."""
        config = self.pipeline.config
        rng = rng if config.augment != "none" or config.randaugment else None
        count = DRAWS + RANDAUGMENT_DRAWS * config.randaugment
        requests = ((i, None if rng is None else rng.random((len(i), count))) for i in plan)
        for batch in self._load(islice(requests, start, None), augmented=rng is not None):
            pulse.beat()
            yield batch

    def in_order(self, indices: Indices) -> Iterator[Tensor]:
        """Unaugmented batches, sized for inference."""
        height, width = self.pipeline.size
        budget = _INFERENCE_PIXELS.get(self.device.type, 1 << 18)
        size = int(np.clip(budget // (height * width), 16, 2048))
        return self.batches(indices[i : i + size] for i in range(0, len(indices), size))

    def content_of(self, indices: Indices) -> bytes:
        """A hash of all that these images' unaugmented input depends on, wherever they lie."""
        pipeline, config = self.pipeline, self.pipeline.config
        shapes = (pipeline.stored, pipeline.stored_channels, pipeline.size, config.resize)
        looks = repr((*shapes, config.interpolation, config.mean, config.std))
        return hashlib.sha256(looks.encode() + self._content(indices)).digest()

    def _content(self, indices: Indices) -> bytes:
        raise NotImplementedError

    def _load(self, requests: Iterable[Request], *, augmented: bool) -> Iterator[Tensor]:
        raise NotImplementedError


class _FromHost(Images):
    """Threads fetch each image's frame, and the device augments the batch if it can."""

    _crops_originals = False

    def _frame(self, index: int) -> Pixels:
        raise NotImplementedError

    def _cropped(self, index: int, draws: np.ndarray) -> Pixels:
        pipeline = self.pipeline
        box = pipeline.boxes(draws[None])[0].tolist()
        return cut(self._frame(index), box, pipeline.size, pipeline.config.interpolation)

    def _load(self, requests: Iterable[Request], *, augmented: bool) -> Iterator[Tensor]:
        pipeline = self.pipeline
        one_by_one = augmented and (self._crops_originals or pipeline.config.randaugment)

        def read(index: int, draws: Draws) -> Pixels:
            if draws is None or not one_by_one:
                return self._frame(index)
            pixels = self._cropped(index, draws[:DRAWS])
            return randaugment(pixels, draws[DRAWS:]) if pipeline.config.randaugment else pixels

        shape = pipeline.size if one_by_one else pipeline.stored
        for pixels, draws in prefetched(requests, read, shape, pipeline):
            if one_by_one:
                yield pipeline.normalised(pixels)
            elif draws is None:
                yield pipeline.plain(pixels)
            else:
                yield pipeline.augmented(pixels, pipeline.filters(draws))


class HeldImages(_FromHost):
    """All in memory: the device's, if they leave it enough."""

    def __init__(self, pixels: Pixels, labels: Indices, pipeline: Pipeline) -> None:
        super().__init__(labels, pipeline)
        self._host = pixels
        self._resident: Tensor | None = None
        if pixels.nbytes < _DEVICE_SHARE * _memory(self.device):
            self._resident = torch.from_numpy(pixels).to(self.device)

    def _content(self, indices: Indices) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self._host[indices]).data).digest()

    def _frame(self, index: int) -> Pixels:
        return np.asarray(self._host[index])

    def _load(self, requests: Iterable[Request], *, augmented: bool) -> Iterator[Tensor]:
        pipeline, resident = self.pipeline, self._resident
        if resident is None or (augmented and pipeline.config.randaugment):
            yield from super()._load(requests, augmented=augmented)
        elif augmented:
            yield from self._augmented(resident, requests)
        else:
            for indices, _ in requests:
                yield pipeline.plain(resident.index_select(0, sent(indices, self.device)))

    def _augmented(self, resident: Tensor, requests: Iterable[Request]) -> Iterator[Tensor]:
        """Filters take some seventy operations, so those of many batches are made together."""
        pipeline = self.pipeline
        budget = _FILTER_NUMBERS.get(self.device.type, 1 << 21)
        most = budget // (max(pipeline.size) * max(pipeline.stored))
        for group in _grouped(requests, most):
            indices, draws = map(np.concatenate, zip(*group, strict=True))
            sizes = [len(own) for own, _ in group]
            parts = (sent(indices, self.device), *pipeline.filters(draws))
            for chosen, rows, columns in zip(*(own.split(sizes) for own in parts), strict=True):
                yield pipeline.augmented(resident.index_select(0, chosen), (rows, columns))


class StreamedImages(_FromHost):
    """Decoded when asked for, from the split's files or else from a pre-scaled `copy` of them."""

    def __init__(
        self,
        split: Split,
        labels: Indices,
        pipeline: Pipeline,
        *,
        digests: np.ndarray,
        framing: Framing,
        damage: Damage | None,
        copy: Prescaled | None,
        crops_originals: bool,
    ) -> None:
        super().__init__(labels, pipeline)
        self._split, self._copy = split, copy
        self._digests, self._framing, self._damage = digests, framing, damage
        self._decoding = repr((framing, split.reading, bool(copy))).encode()
        self._crops_originals = crops_originals
        self._kept: KeptFrames | None = None
        if pipeline.config.loading != "stream":
            self._kept = KeptFrames(len(labels), (*framing.shape, 3))

    def _content(self, indices: Indices) -> bytes:
        damage = self._damage.content_of(indices) if self._damage else b""
        return self._decoding + damage + self._digests[indices].tobytes()

    def _frame(self, index: int) -> Pixels:
        return self._kept.get(index, self._decoded) if self._kept else self._decoded(index)

    def _decoded(self, index: int) -> Pixels:
        return self._damaged(self._framing(as_image(self._open(index))), index)

    def _cropped(self, index: int, draws: np.ndarray) -> Pixels:
        if not self._crops_originals:
            return super()._cropped(index, draws)
        config, size = self.pipeline.config, self.pipeline.size
        # `pad` counts stored pixels, so with it they must stay as they are.
        image = self._open(index, None if config.pad else _SMALLEST_CROP * size[0])
        height, width = image.size[::-1] if isinstance(image, Image.Image) else image.shape[:2]
        box = resized_crop_box(draws, height, width, config.pad)
        return self._damaged(cut(image, box, size, config.interpolation), index)

    def _open(self, index: int, least: int | None = None) -> Image.Image | Pixels:
        return self._copy.open(index) if self._copy else self._split.open(index, least=least)

    def _damaged(self, pixels: Pixels, index: int) -> Pixels:
        return self._damage(pixels, index) if self._damage else pixels


def _grouped(requests: Iterable[Request], images: int) -> Iterator[list[Request]]:
    """A group ends with the request that brings it to so many images."""
    group, count = [], 0
    for request in requests:
        group.append(request)
        if (count := count + len(request[0])) >= images:
            yield group
            group, count = [], 0
    if group:
        yield group


def _memory(device: torch.device) -> float:
    """How much of a GPU's memory this process may use."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type != "cuda":
        return np.inf
    whole: int = torch.cuda.get_device_properties(device).total_memory
    return whole * torch.cuda.get_per_process_memory_fraction(device.index)
