"""`training.compile`: the backbone's pass within a step as compiled code, or CUDA graphs."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from stabgap.learning.phase import Draw
from stabgap.nets.extractors import Features
from stabgap.nets.net import Net, Output

# Each phase, teacher and DER branch is a variant, and torch gives up after eight by default.
_MOST_VARIANTS = 256


def usual_size(draws: Sequence[Draw]) -> int:
    """The one batch size of an epoch that is compiled; a short last batch would not repay it."""
    return Counter(len(draw.indices) for draw in draws).most_common(1)[0][0]


def compiled_forward(net: Net, x: Tensor) -> Output:
    """The head stays eager, since it changes shape with every task."""
    with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
        features, maps = _embed(x.is_cuda)(net, x)
    return Output(net.head(features), features, maps)


@cache
def _embed(cuda: bool) -> Callable[[Net, Tensor], Features]:
    return torch.compile(Net.embed, dynamic=False, mode="reduce-overhead" if cuda else None)
