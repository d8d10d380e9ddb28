"""The network's inputs for images that are evaluated after every update, made once."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from stabgap.data.images import Images
from stabgap.data.source import Indices

_MOST_NUMBERS = 1 << 26
"""256 MiB of float32. More than that are made anew each time."""


class HeldInputs:
    """Stands in for `images`, and gives the same batches."""

    def __init__(self, images: Images, indices: Indices) -> None:
        self._images, self.indices = images, indices
        numbers = len(indices) * images.pipeline.channels * math.prod(images.pipeline.size)
        self._batches = list(images.in_order(indices)) if numbers <= _MOST_NUMBERS else None

    def in_order(self, indices: Indices) -> Iterator[Tensor]:
        if self._batches is None or indices is not self.indices:
            return self._images.in_order(indices)
        # Copies, since a backbone may change its input in place.
        return (batch.clone() for batch in self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._images, name)
