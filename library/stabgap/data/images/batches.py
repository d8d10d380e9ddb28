"""Batches of images by index, from pixels held in memory or streamed from their files."""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from threadpoolctl import ThreadpoolController
from torch import Tensor

from stabgap import heartbeat, registry
from stabgap.data.cache import KeptFrames
from stabgap.data.images.augment import (
    DRAWS,
    Pipeline,
    cut,
    resized_crop_box,
)
from stabgap.data.images.cached import Prescaled
from stabgap.data.images.corruptions import Corruptions
from stabgap.data.images.decoding import Framing, Pixels, as_image
from stabgap.data.inputs import Indices, Inputs, RawInput
from stabgap.data.source import Split
from stabgap.runtime import sent, usable_memory

Draws = np.ndarray | None
"""The uniform numbers that decide how images are augmented, a row for each; None if not."""
Request = tuple[Indices, Draws]

_AHEAD = 2
"""How many batches are read ahead."""
_CHUNK = 16
"""The most images that a thread takes at once."""
_DEVICE_SHARE = 0.1
"""Most of a run's GPU memory that a split may take."""
_INFERENCE_PIXELS = {"cuda": 1 << 23, "mps": 1 << 21}
_FILTER_NUMBERS = {"cuda": 1 << 23}
_SMALLEST_CROP = 4
"""An image's side is at most about so many times that of a random crop."""


class Images(Inputs):
    """A split of images. A subclass says where their pixels come from."""

    _crops_originals = False

    def __init__(self, labels: Indices, pipeline: Pipeline) -> None:
        self.labels, self.pipeline, self.device = labels, pipeline, pipeline.device
        height, width = pipeline.input_size
        self.shape = (pipeline.channels, height, width)
        most_pixels = _INFERENCE_PIXELS.get(self.device.type, 1 << 18)
        self.inference_batch_size = int(np.clip(most_pixels // (height * width), 16, 2048))

    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator[Tensor]:
        return (raw.prepared() for raw in self.raw_batches(plan, rng, start))

    def raw_batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator[RawInput]:
        rng, count = rng if self.pipeline.augments else None, self.pipeline.draws
        requests = ((i, None if rng is None else rng.random((len(i), count))) for i in plan)
        for batch in self._load(islice(requests, start, None), augmented=rng is not None):
            heartbeat.beat()
            yield batch

    def example(self) -> Tensor:
        return torch.zeros(1, *self.shape, device=self.device)

    def describe(self) -> dict[str, Any]:
        return self.pipeline.describe()

    @property
    def waited_seconds(self) -> float:
        return self.pipeline.waited_seconds

    def ways_to_load_faster(self) -> list[str]:
        config, ways = self.pipeline.config, []
        dataset = registry.find("dataset", config.name).component
        photographs = self.pipeline.frame is not None and dataset.side is None
        if config.loading == "stream":
            ways.append("set data.loading: auto")
        elif photographs and config.loading != "prescaled":
            ways.append("set data.loading: prescaled")
        if config.loading == "prescaled":
            ways.append("put STABGAP_CACHE on a local disk")
        elif photographs:
            ways.append("copy the images to a local disk")
        if config.randaugment:
            ways.append("do without data.randaugment")
        return ways

    def content_of(self, indices: Indices) -> bytes:
        pipeline, config = self.pipeline, self.pipeline.config
        shapes: tuple[Any, ...] = (
            pipeline.stored,
            pipeline.stored_channels,
            pipeline.size,
            config.resize,
        )
        shapes += (config.border, config.grey) if config.border or config.grey else ()
        shapes += () if config.crop_rounding == "nearest" else (config.crop_rounding,)
        looks = repr((*shapes, config.interpolation, config.mean, config.std))
        return hashlib.sha256(looks.encode() + self._content(indices)).digest()

    def _content(self, indices: Indices) -> bytes:
        raise NotImplementedError

    def _frame(self, index: int) -> Pixels:
        raise NotImplementedError

    def _cropped(self, index: int, draws: np.ndarray) -> Pixels:
        pipeline = self.pipeline
        box = pipeline.boxes(draws[None])[0].tolist()
        return cut(self._frame(index), box, pipeline.size, pipeline.config.interpolation)

    def _load(self, requests: Iterable[Request], *, augmented: bool) -> Iterator[RawInput]:
        """Threads fetch each image's frame, and the device augments the batch if it can."""
        pipeline = self.pipeline
        one_by_one = augmented and (self._crops_originals or pipeline.config.randaugment)

        def read(index: int, draws: Draws) -> Pixels:
            if draws is None or not one_by_one:
                return self._frame(index)
            return pipeline.recoloured(self._cropped(index, draws[:DRAWS]), draws)

        shape = pipeline.size if one_by_one else pipeline.stored
        for pixels, draws in _prefetched(requests, read, shape, pipeline):
            if one_by_one:
                yield RawInput([pixels], pipeline.normalised)
            elif draws is None:
                yield RawInput([pipeline.plain(pixels)])
            else:
                yield RawInput([pixels, *pipeline.filters(draws)], pipeline.augmented)


class HeldImages(Images):
    """All pixels are in memory: in the device's, if they leave it enough."""

    def __init__(self, pixels: Pixels, labels: Indices, pipeline: Pipeline) -> None:
        super().__init__(labels, pipeline)
        self._host = pixels
        self._resident: Tensor | None = None
        if pixels.nbytes < _DEVICE_SHARE * usable_memory(self.device):
            self._resident = torch.from_numpy(pixels).to(self.device)

    def _content(self, indices: Indices) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self._host[indices]).data).digest()

    def _frame(self, index: int) -> Pixels:
        return np.asarray(self._host[index])

    def _load(self, requests: Iterable[Request], *, augmented: bool) -> Iterator[RawInput]:
        pipeline, resident = self.pipeline, self._resident
        if resident is None or (augmented and pipeline.config.randaugment):
            yield from super()._load(requests, augmented=augmented)
        elif augmented:
            yield from self._augmented(resident, requests)
        else:
            for indices, _ in requests:
                pixels = resident.index_select(0, sent(indices, self.device))
                yield RawInput([pipeline.plain(pixels)])

    def _augmented(self, resident: Tensor, requests: Iterable[Request]) -> Iterator[RawInput]:
        """Filters take some seventy operations, so those of many batches are made together."""
        pipeline = self.pipeline
        budget = _FILTER_NUMBERS.get(self.device.type, 1 << 21)
        most = budget // (max(pipeline.size) * max(pipeline.stored))
        for group in _grouped(requests, most):
            indices, draws = map(np.concatenate, zip(*group, strict=True))
            sizes = [len(batch) for batch, _ in group]
            parts = (sent(indices, self.device), *pipeline.filters(draws))
            for chosen, rows, columns in zip(*(part.split(sizes) for part in parts), strict=True):
                pixels = resident.index_select(0, chosen)
                yield RawInput([pixels, rows, columns], pipeline.augmented)


class StreamedImages(Images):
    """Images are decoded when asked for, from their files or from a pre-scaled `copy`."""

    def __init__(
        self,
        split: Split,
        labels: Indices,
        pipeline: Pipeline,
        *,
        digests: np.ndarray,
        framing: Framing,
        corruptions: Corruptions | None,
        copy: Prescaled | None,
        crops_originals: bool,
    ) -> None:
        super().__init__(labels, pipeline)
        if copy is None:
            split.verify()
        self._split, self._copy = split, copy
        self._digests, self._framing, self._corruptions = digests, framing, corruptions
        self._decoding = repr((framing, split.reading, bool(copy))).encode()
        self._crops_originals = crops_originals
        self._kept: KeptFrames | None = None
        if pipeline.config.loading != "stream":
            self._kept = KeptFrames(len(labels), (*framing.shape, 3))

    def _content(self, indices: Indices) -> bytes:
        corruptions = self._corruptions.content_of(indices) if self._corruptions else b""
        return self._decoding + corruptions + self._digests[indices].tobytes()

    def _frame(self, index: int) -> Pixels:
        return self._kept.get(index, self._decoded) if self._kept else self._decoded(index)

    def _decoded(self, index: int) -> Pixels:
        return self._corrupted(self._framing(as_image(self._open(index))), index)

    def _cropped(self, index: int, draws: np.ndarray) -> Pixels:
        if not self._crops_originals:
            return super()._cropped(index, draws)
        config, size = self.pipeline.config, self.pipeline.size
        # `pad` counts stored pixels, so with it they must stay as they are.
        image = self._open(index, None if config.pad else _SMALLEST_CROP * size[0])
        height, width = image.size[::-1] if isinstance(image, Image.Image) else image.shape[:2]
        box = resized_crop_box(draws, height, width, config.pad)
        return self._corrupted(cut(image, box, size, config.interpolation), index)

    def _open(self, index: int, least: int | None = None) -> Image.Image | Pixels:
        return self._copy.open(index) if self._copy else self._split.open(index, least=least)

    def _corrupted(self, pixels: Pixels, index: int) -> Pixels:
        return self._corruptions(pixels, index) if self._corruptions else pixels


def _prefetched(
    requests: Iterable[Request],
    read: Callable[[int, Draws], Pixels],
    shape: tuple[int, int],
    pipeline: Pipeline,
) -> Iterator[tuple[Tensor, Draws]]:
    """Yield each request's images on the device, which threads read ahead into pinned memory."""
    device, threads = pipeline.device, torch.get_num_threads()
    ahead: deque[tuple[Tensor, Draws, list[Future[None]]]] = deque()

    def fill(batch: Pixels, indices: Indices, draws: Draws, rows: range) -> None:
        for row in rows:
            batch[row] = read(int(indices[row]), None if draws is None else draws[row])

    def collect() -> tuple[Tensor, Draws]:
        batch, draws, chunks = ahead.popleft()
        started = time.perf_counter()
        for chunk in chunks:
            chunk.result()
        pipeline.waited_seconds += time.perf_counter() - started
        return sent(batch, device), draws

    pool = ThreadPoolExecutor(threads, initializer=_compute_alone)
    try:
        for indices, draws in requests:
            whole = (len(indices), *shape, pipeline.stored_channels)
            batch = torch.empty(whole, dtype=torch.uint8, pin_memory=device.type == "cuda")
            rows, step = range(len(indices)), min(_CHUNK, len(indices) // threads + 1)
            chunks = [
                pool.submit(fill, batch.numpy(), indices, draws, rows[first : first + step])
                for first in rows[::step]
            ]
            ahead.append((batch, draws, chunks))
            if len(ahead) > _AHEAD:
                yield collect()
        while ahead:
            yield collect()
    finally:
        pool.shutdown(cancel_futures=True)


def _compute_alone() -> None:
    """Keep torch's operations in the calling thread, which would else start a team of its own.

    `torch.set_num_threads` would also limit every thread that the process starts later.
    """
    torch.get_num_threads()  # a thread's first call of torch sets its count, and would undo ours
    _openmp().limit(limits=1)


@cache  # finding the libraries takes milliseconds
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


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
