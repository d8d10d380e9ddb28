"""Batches by index, from images held as uint8 or streamed from their files."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stabgap import pulse
from stabgap.data.augment import DRAWS, Pipeline, resized_crop_boxes, upload
from stabgap.data.cache import Frame
from stabgap.data.decode import fit, open_image
from stabgap.data.source import Indices, Pixels, Split

Corrupt = Callable[[Pixels, int], Pixels]
_PREFETCH = 2
_DEVICE_SHARE = 0.1
"""Most of a GPU's memory that images may take; several runs can share one GPU."""


class Images:
    """One split of a run. Labels count classes in the order in which the run meets them."""

    def __init__(self, labels: Indices, pipeline: Pipeline) -> None:
        self.labels, self.pipeline, self.device = labels, pipeline, pipeline.device

    def of_classes(self, classes: range) -> Indices:
        return np.flatnonzero((self.labels >= classes.start) & (self.labels < classes.stop))

    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None
    ) -> Iterator[Tensor]:
        """The network's input for each group of indices; augmented if `rng` is given."""
        rng = None if self.pipeline.config.augment == "none" else rng
        requests = ((i, None if rng is None else rng.random((len(i), DRAWS))) for i in plan)
        for batch in self._load(requests):
            pulse.beat()
            yield batch

    def in_order(self, indices: Indices) -> Iterator[Tensor]:
        """Unaugmented batches, sized for inference."""
        height, width = self.pipeline.size
        budget = 1 << (23 if self.device.type == "cuda" else 18)
        size = int(np.clip(budget // (height * width), 16, 2048))
        return self.batches(indices[i : i + size] for i in range(0, len(indices), size))

    def content(self, classes: range) -> bytes:
        """A hash that changes when any image of these classes does."""
        indices = self.of_classes(classes)
        return hashlib.sha256(self.labels.tobytes() + self.content_of(indices)).digest()

    def content_of(self, indices: Indices) -> bytes:
        """A hash of all that these images' unaugmented input depends on, wherever they lie."""
        pipeline, config = self.pipeline, self.pipeline.config
        shapes = (pipeline.stored, pipeline.stored_channels, pipeline.size, config.resize)
        looks = repr((*shapes, config.interpolation, config.mean, config.std))
        return hashlib.sha256(looks.encode() + self._content(indices)).digest()

    def _content(self, indices: Indices) -> bytes:
        raise NotImplementedError

    def _load(self, requests: Iterable[tuple[Indices, np.ndarray | None]]) -> Iterator[Tensor]:
        raise NotImplementedError

    def _finish(self, pixels: Tensor, draws: np.ndarray | None) -> Tensor:
        pipeline = self.pipeline
        return pipeline.plain(pixels) if draws is None else pipeline.augmented(pixels, draws)


class HeldImages(Images):
    def __init__(self, pixels: Pixels, labels: Indices, pipeline: Pipeline) -> None:
        super().__init__(labels, pipeline)
        self._host = pixels
        self._resident: Tensor | None = None
        if self.device.type != "cuda" or pixels.nbytes < _DEVICE_SHARE * _memory(self.device):
            self._resident = torch.from_numpy(pixels).to(self.device)

    def _content(self, indices: Indices) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self._host[indices]).data).digest()

    def _load(self, requests: Iterable[tuple[Indices, np.ndarray | None]]) -> Iterator[Tensor]:
        for indices, draws in requests:
            if self._resident is None:
                pixels = upload(self._host[indices], self.device)
            else:
                pixels = self._resident.index_select(0, upload(indices, self.device))
            yield self._finish(pixels, draws)


class StreamedImages(Images):
    """Decodes a few batches ahead in threads; Pillow releases the GIL while it works."""

    def __init__(
        self,
        split: Split,
        labels: Indices,
        pipeline: Pipeline,
        frame: Frame,
        corrupt: Corrupt | None,
        digests: np.ndarray,
        *,
        crops_originals: bool,
    ) -> None:
        super().__init__(labels, pipeline)
        self._split, self._frame, self._corrupt = split, frame, corrupt
        self._digests, self._crops_originals = digests, crops_originals

    def _content(self, indices: Indices) -> bytes:
        config, content = self.pipeline.config, self._digests[indices].tobytes()
        if self._corrupt:
            # An image's damage follows from its task and its position.
            content += repr((config.corruptions, config.severity, config.split_seed)).encode()
            content += self.labels[indices].tobytes() + indices.tobytes()
        return repr(self._frame).encode() + content

    def _load(self, requests: Iterable[tuple[Indices, np.ndarray | None]]) -> Iterator[Tensor]:
        pool = ThreadPoolExecutor(torch.get_num_threads())
        ahead: deque[tuple[list[Future[Pixels]], np.ndarray | None]] = deque()
        try:
            for indices, draws in requests:
                own = draws if self._crops_originals else None
                reads = [
                    pool.submit(self._read, int(index), None if own is None else own[n])
                    for n, index in enumerate(indices)
                ]
                ahead.append((reads, draws))
                if len(ahead) > _PREFETCH:
                    yield self._collect(*ahead.popleft())
            while ahead:
                yield self._collect(*ahead.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _collect(self, reads: list[Future[Pixels]], draws: np.ndarray | None) -> Tensor:
        pixels = upload(np.stack([read.result() for read in reads]), self.device)
        if self._crops_originals and draws is not None:
            return self.pipeline.normalised(pixels)
        return self._finish(pixels, draws)

    def _read(self, index: int, draws: np.ndarray | None) -> Pixels:
        image = open_image(self._split.images[index], self._split.box(index))
        if draws is None:
            pixels = fit(image, self._frame)
        else:
            pad = self.pipeline.config.pad
            box = resized_crop_boxes(draws[None], image.height, image.width, pad)[0]
            top, left, height, width, flip = box.tolist()
            image = image.crop((left, top, left + width, top + height))
            pixels = np.asarray(image.resize(self.pipeline.size, Image.Resampling.BILINEAR))
            pixels = pixels[:, ::-1] if flip else pixels
        return self._corrupt(pixels, index) if self._corrupt else pixels


def _memory(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)
