"""An exponential moving average of the network, which is only ever evaluated."""

from copy import deepcopy

import torch
from torch import Tensor

from stabgap.nets.net import Net

_FIRST_TASK_DECAY = 0.9
"""The average must soon leave the initial weights behind."""


class Ema:
    """Averages parameters and BatchNorm statistics (Soutif-Cormerais et al., 2023)."""

    def __init__(self, live: Net, decay: float) -> None:
        self._live, self._decay = live, decay
        self.net = self._copy()
        self._followed: dict[str, Tensor] = {}
        self._rate = 1 - decay

    @torch.no_grad()
    def begin_task(self, number: int) -> None:
        """Take on the live network's structure. What is new in it starts as a copy."""
        averages, self.net = _tensors(self.net), self._copy()
        # A method may move a tensor under another name, or put a wider one under the same.
        former = {tensor: name for name, tensor in self._followed.items()}
        live = _tensors(self._live)
        for name, target in _tensors(self.net).items():
            source = former.get(live[name], name)
            if source in self._followed and averages[source].ndim == target.ndim:
                shared = tuple(map(slice, map(min, averages[source].shape, target.shape)))
                target[shared] = averages[source][shared]
        self._followed = live
        self._rate = 1 - (min(self._decay, _FIRST_TASK_DECAY) if number == 1 else self._decay)

    @torch.no_grad()
    def update(self) -> None:
        pairs = list(zip(_tensors(self.net).values(), _tensors(self._live).values(), strict=True))
        averages, live = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
        torch._foreach_lerp_(averages, live, self._rate)
        if counts := [pair for pair in pairs if not pair[0].is_floating_point()]:
            copies, originals = zip(*counts, strict=True)
            torch._foreach_copy_(copies, originals)

    def _copy(self) -> Net:
        return deepcopy(self._live).requires_grad_(False).eval()


def _tensors(net: Net) -> dict[str, Tensor]:
    return dict(net.named_parameters()) | dict(net.named_buffers())
