"""Which corruption each image of a split suffers."""

from dataclasses import dataclass

import numpy as np

from stabgap import seeds
from stabgap.data.corrupt import corrupt
from stabgap.data.source import Indices, Pixels


@dataclass(frozen=True)
class Damage:
    kinds: np.ndarray
    """For each image, a corruption's name or "none"."""
    severity: int
    seed: int
    role: str

    def __call__(self, pixels: Pixels, index: int) -> Pixels:
        rng = seeds.generator(self.seed, "corruption", self.role, index)
        return corrupt(pixels, str(self.kinds[index]), self.severity, rng)

    def content_of(self, indices: Indices) -> bytes:
        """All that decides what happens to these images."""
        kinds = self.kinds[indices]
        damaged = indices[kinds != "none"]
        return repr(
            (self.severity, self.seed, self.role, kinds.tolist(), damaged.tolist())
        ).encode()
