"""A stand-in for `torch.cuda.graph`, on the card of pretend_cuda.py.

As on a GPU, a capture computes nothing and may not wait for the device, and a replay repeats its
operations on the very same tensors. It shows nothing of streams, kernels or a graph's memory pool.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def graph_calls(card):
    """Return what stands in for each of `torch.cuda`'s names for streams and graphs."""
    stream = SimpleNamespace(wait_stream=lambda other: None)

    @contextmanager
    def capture(graph, **_):
        waits, randomness = card.waits.total(), torch.get_rng_state()
        with _Capture(graph.calls) as captured:
            yield
        for tensor, before in reversed(captured.touched):
            tensor.copy_(before)
        torch.set_rng_state(randomness)  # the card draws from the CPU's generator
        if card.waits.total() > waits:
            raise RuntimeError("operation not permitted when stream is capturing")

    return {
        "Stream": lambda *_: stream,
        "current_stream": lambda *_: stream,
        "stream": nullcontext,
        "CUDAGraph": _Graph,
        "graph": capture,
    }


class _Graph:
    def __init__(self):
        self.calls = []

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, results in self.calls:
            for old, new in zip(results, tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


class _Capture(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls, self.touched = calls, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        # All of them, since BatchNorm does not declare that it changes its statistics.
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self.touched += [(tensor, tensor.clone()) for tensor in given if 0 not in tensor.stride()]
        returned = func(*args, **kwargs)
        self.calls.append((func, args, kwargs, tree_leaves(returned)))
        return returned
