"""`training.compile`: the backbone's pass within a step as compiled code, or CUDA graphs."""

import threading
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


def compiled_forward(net: Net, x: Tensor, *, maps: bool) -> Output:
    """The head stays eager, since it changes shape with every task.

    Each of the `maps` that nothing reads would still be given a gradient, of zeros.
    """
    with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
        features, stages = _compiled(x.is_cuda and may_record_graphs())(net, x, maps)
    return Output(net.head(features), features, stages)


def may_record_graphs() -> bool:
    """Older torch's CUDA graphs fail in any thread but their first: PyTorch issue 123177."""
    return threading.current_thread() is _first_thread()


_first_thread = cache(threading.current_thread)


def _embed(net: Net, x: Tensor, maps: bool) -> Features:
    features, stages = net.embed(x)
    return features, stages if maps else []


@cache
def _compiled(graphs: bool) -> Callable[[Net, Tensor, bool], Features]:
    return torch.compile(_embed, dynamic=False, mode="reduce-overhead" if graphs else None)
