"""The nearest-mean classifier."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor


def prototypes(class_features: Iterable[Tensor]) -> Tensor:
    """Each class's normalised mean of normalised features."""
    means = [F.normalize(features, dim=1).mean(0) for features in class_features]
    return F.normalize(torch.stack(means), dim=1)


def nmc_scores(features: Tensor, means: Tensor) -> Tensor:
    """Minus the squared distance from each normalised feature to each prototype."""
    unit = F.normalize(features, dim=1)
    return 2 * unit @ means.T - unit.square().sum(1, keepdim=True) - means.square().sum(1)
