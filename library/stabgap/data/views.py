"""Images under their tasks' transforms, applied batch by batch so that no copy is held."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from stabgap.any_device import sent
from stabgap.data.dealing import Transform
from stabgap.data.images import Images
from stabgap.data.source import Indices
from stabgap.errors import StabgapError


class Views(Images):
    """Index i is the image `shown[i]` of `plain`, under `transforms[i]`."""

    def __init__(
        self, plain: Images, shown: Indices, transforms: Sequence[Transform | None]
    ) -> None:
        super().__init__(plain.labels[shown], plain.pipeline)
        self._plain, self._shown = plain, shown
        numbers = {transform: n for n, transform in enumerate(dict.fromkeys(transforms))}
        self._transforms = list(numbers)
        self._looks = np.array([numbers[transform] for transform in transforms])
        config = self.pipeline.config
        self._mean, self._std = (
            torch.tensor(values).view(-1, 1, 1).to(self.device)
            for values in (config.mean, config.std)
        )
        self._marks = np.array([self._mark(transform) for transform in self._transforms])

    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator[Tensor]:
        groups = list(plan)
        inputs = self._plain.batches((self._shown[group] for group in groups), rng, start)
        for group, x in zip(groups[start:], inputs, strict=True):
            looks = self._looks[group]
            for look in np.unique(looks):
                if (transform := self._transforms[look]) is None:
                    continue
                rows = sent(np.flatnonzero(looks == look), self.device)
                changed = transform(torch.addcmul(self._mean, x.index_select(0, rows), self._std))
                x.index_copy_(0, rows, (changed - self._mean) / self._std)
            yield x

    def content_of(self, indices: Indices) -> bytes:
        marks = self._marks[self._looks[indices]].tobytes()
        return hashlib.sha256(self._plain.content_of(self._shown[indices]) + marks).digest()

    def transforms_content(self) -> str:
        return hashlib.sha256(self._marks[self._looks].tobytes()).hexdigest()

    def _mark(self, transform: Transform | None) -> int:
        """A function cannot be hashed, so what it does to a fixed batch stands for it."""
        if transform is None:
            return 0
        shape = (2, self.pipeline.channels, *self.pipeline.size)
        noise = torch.from_numpy(np.random.default_rng(0).random(shape, np.float32))
        changed, again = (transform(noise.to(self.device, copy=True)) for _ in range(2))
        if not isinstance(changed, Tensor) or (changed.shape, changed.dtype) != (
            shape,
            noise.dtype,
        ):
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
