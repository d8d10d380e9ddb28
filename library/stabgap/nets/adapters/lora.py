"""LoRA (Hu et al., 2022): a weight W moves only as W₀ + BA/r, with thin factors B and A.

The network keeps its plain layers, and the sum is written into them after every update. So whatever
evaluates, averages or stores the network needs no adapter, and there is nothing left to merge.
"""

import torch
from torch import Tensor, nn

from stabgap.nets.cpu_kernels.convolutions import LiveConv


class LowRank(nn.Module):
    """The factors of one weight, or of some `rows` of it. A kernel has a row for each channel.

    Keep it in the method, train `up` and `down`, and call `start` in `begin_task`,
    `before_forward` in `before_step`, `after_backward`, and `after_update` in `after_step`.

    Args:
        weight: The network's parameter that is to move.
        rank: The inner size of the two factors.
        rows: The rows of `weight` that move.
    """

    def __init__(self, weight: Tensor, rank: int, rows: slice = slice(None)) -> None:
        super().__init__()
        self._adapted = (weight,)  # in a tuple, so that it stays the network's parameter alone
        self.rows, inputs = rows, weight[0].numel()
        self.base = nn.Buffer(torch.zeros(weight[rows].shape))
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-1, 1) * inputs**-0.5)
        self.up = nn.Parameter(torch.zeros(len(self.base), rank))

    @property
    def weight(self) -> Tensor:
        return self._adapted[0]

    @torch.no_grad()
    def start(self) -> None:
        """Go on from the weight as it is now, with no change yet."""
        self.base.copy_(self.weight[self.rows])
        self.up.zero_()

    def change(self) -> Tensor:
        return (self.up @ self.down / len(self.down)).view_as(self.base)

    def before_forward(self) -> None:
        """Let the frozen weight have a gradient, since the factors get theirs through it."""
        self.weight.requires_grad_(True)

    def after_backward(self) -> None:
        if (slope := self.weight.grad) is not None:
            torch.autograd.backward(self.change(), slope[self.rows])
        self.weight.grad = None

    @torch.no_grad()
    def after_update(self) -> None:
        self.weight[self.rows].copy_(self.base + self.change())


def dense_weights(module: nn.Module) -> list[Tensor]:
    """Return the weights of linear layers and ungrouped convolutions, a tied weight once."""
    layers = (m for m in module.modules() if isinstance(m, nn.Linear | nn.Conv2d | LiveConv))
    weights = (m.weight for m in layers if getattr(m, "groups", 1) == 1)
    # A reparametrised weight is computed at each pass, so nothing can be written into it.
    return list(dict.fromkeys(w for w in weights if isinstance(w, nn.Parameter)))
