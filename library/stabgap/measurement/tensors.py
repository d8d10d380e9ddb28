"""Small operations that several classifiers share."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stabgap.any_device import sent

_BLOCK = 1 << 24
"""The most numbers in one intermediate result: 128 MiB of float64."""


def unit(features: Tensor) -> Tensor:
    """Each row at length 1, in float64."""
    return F.normalize(features.double(), dim=1)


def by_class(values: Tensor, labels: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    """The labels present, in rising order, and the rows of each, in the order given.

    With the labels on the host, it does not wait for the values' device.
    """
    present, sizes = labels.unique(return_counts=True)
    order = sent(labels.argsort(stable=True), values.device)
    return present, values.index_select(0, order).split(sizes.tolist())


def class_sizes(labels: Tensor, classes: int) -> Tensor:
    """As `bincount`, which waits for the device to learn its result's length."""
    return labels.new_zeros(classes).index_add_(0, labels, torch.ones_like(labels))


def widened(kept: Tensor, like: Tensor) -> Tensor:
    """Kept rows have no opinion on the features that a growing network has added since."""
    return F.pad(kept.to(like), (0, like.shape[1] - kept.shape[1]))


def in_blocks(score: Callable[[Tensor], Tensor], features: Tensor, width: int) -> Tensor:
    """Score a few rows at a time, where each row needs `width` numbers on the way."""
    return torch.cat([score(block) for block in features.split(max(1, _BLOCK // width))])
