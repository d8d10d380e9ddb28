"""A task's transform of its images, such as a rotation, applied batch by batch."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stabgap.data.images.batches import Images
from stabgap.data.inputs import Indices, InputsView
from stabgap.errors import StabgapError
from stabgap.runtime import sent

Transform = Callable[[Tensor], Tensor]
"""Changes a batch of images × channels × height × width in 0 to 1, and keeps its shape."""


class TransformedImages(InputsView):
    """Index i is the image `shown[i]` of `plain`, under `transforms[i]`. No copy is held."""

    def __init__(
        self, plain: Images, shown: Indices, transforms: Sequence[Transform | None]
    ) -> None:
        super().__init__(plain)
        self.labels, self._shown = plain.labels[shown], shown
        numbers = {transform: n for n, transform in enumerate(dict.fromkeys(transforms))}
        self._transforms = list(numbers)
        self._looks = np.array([numbers[transform] for transform in transforms])
        config = plain.pipeline.config
        self._mean, self._std = (
            torch.tensor(values).view(-1, 1, 1).to(self.device)
            for values in (config.mean, config.std)
        )
        self._marks = np.array([self._mark(transform) for transform in self._transforms])
        sources = self._all_sources()
        self._sources = None if sources is None else sent(sources, self.device)
        self._needs_black = sources is not None and sources.max() == sources.shape[1]

    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator[Tensor]:
        groups = list(plan)
        inputs = self.inputs.batches((self._shown[group] for group in groups), rng, start)
        for group, x in zip(groups[start:], inputs, strict=True):
            looks = self._looks[group]
            if self._sources is not None:
                yield self._moved(x, self._sources, looks)
                continue
            for look in np.unique(looks):
                if (transform := self._transforms[look]) is None:
                    continue
                rows = sent(np.flatnonzero(looks == look), self.device)
                changed = transform(torch.addcmul(self._mean, x.index_select(0, rows), self._std))
                x.index_copy_(0, rows, (changed - self._mean) / self._std)
            yield x

    def content_of(self, indices: Indices) -> bytes:
        marks = self._marks[self._looks[indices]].tobytes()
        return hashlib.sha256(self.inputs.content_of(self._shown[indices]) + marks).digest()

    def transforms_content(self) -> str:
        return hashlib.sha256(self._marks[self._looks].tobytes()).hexdigest()

    def _all_sources(self) -> Indices | None:
        """Return each transform's sources, if all of them only move pixels."""
        _, height, width = self.shape
        rows = []
        for transform in self._transforms:
            if transform is None:
                rows.append(np.arange(height * width))
            elif isinstance(transform, _Moving):
                rows.append(transform.sources(height, width))
            else:
                return None
        return np.stack(rows)

    def _moved(self, x: Tensor, sources: Tensor, looks: Indices) -> Tensor:
        """Move the pixels of a whole batch at once, however many tasks it mixes."""
        pixels = x.permute(0, 2, 3, 1).flatten(1, 2)
        if self._needs_black:
            black = (-self._mean / self._std).flatten().expand(len(x), 1, x.shape[1])
            pixels = torch.cat([pixels, black], 1)
        alike = len(looks) and (looks == looks[0]).all()
        taken = sources[looks[0]] if alike else sources.index_select(0, sent(looks, self.device))
        moved = pixels.permute(2, 0, 1).gather(2, taken.expand(x.shape[1], len(x), -1))
        channels_last = moved.permute(1, 2, 0).contiguous().view(len(x), *x.shape[2:], x.shape[1])
        return channels_last.permute(0, 3, 1, 2)

    def _mark(self, transform: Transform | None) -> int:
        """A function cannot be hashed, so what it does to a fixed batch stands for it."""
        if transform is None:
            return 0
        shape = (2, *self.shape)
        noise = torch.from_numpy(np.random.default_rng(0).random(shape, np.float32))
        changed, again = (transform(noise.to(self.device, copy=True)) for _ in range(2))
        alike = isinstance(changed, Tensor) and changed.shape == noise.shape
        if not alike or changed.dtype != noise.dtype:
            raise StabgapError("a task's transform must return a tensor like the one it is given.")
        if changed.is_meta:
            return 0
        if not changed.equal(again):
            raise StabgapError(
                "a task's transform gave two results for one batch; draw what is random once, "
                "from pool.rng, so that a run can resume."
            )
        levels = (changed * 255).round().cpu().contiguous().numpy()
        return int.from_bytes(hashlib.sha256(levels.tobytes()).digest()[:7])


def rotation(degrees: float) -> Transform:
    """Turn images counter-clockwise about the centre, to the nearest pixel, with black fill."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))

    def sources(height: int, width: int) -> Indices:
        middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
        y, x = np.arange(height)[:, None] - middle_y, np.arange(width) - middle_x
        rows = np.rint(middle_y + x * sin + y * cos).astype(np.int64)
        columns = np.rint(middle_x + x * cos - y * sin).astype(np.int64)
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return np.where(inside, rows * width + columns, height * width).ravel()

    return _Moving(sources)


def permutation(seed: int) -> Transform:
    """Put the pixels in one random order. A pixel keeps its colours together."""
    return _Moving(lambda height, width: np.random.default_rng(seed).permutation(height * width))


class _Moving:
    """`sources` gives the flat position that each pixel comes from; one past the last is black."""

    def __init__(self, sources: Callable[[int, int], Indices]) -> None:
        self.sources = cache(sources)

    def __call__(self, images: Tensor) -> Tensor:
        taken = sent(self.sources(*images.shape[2:]), images.device)
        pixels = F.pad(images.flatten(2), (0, 1))
        return pixels.gather(2, taken.expand(*images.shape[:2], -1)).view(images.shape)
