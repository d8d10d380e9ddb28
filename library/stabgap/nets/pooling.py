"""Adaptive average pooling for where torch's own kernel refuses."""

import torch
from torch import Tensor, nn


class AdaptivePool(nn.AdaptiveAvgPool2d):
    """CUDA has no deterministic backward pass for it, and Apple's GPU takes only sides that
    divide each other. There it is two matrix products.
    """

    def __init__(self, side: int) -> None:
        super().__init__(side)
        self.side = side

    def forward(self, input: Tensor) -> Tensor:
        if input.is_mps or (input.is_cuda and torch.are_deterministic_algorithms_enabled()):
            return pool_by_products(input, self.side)
        return super().forward(input)


def pool_by_products(maps: Tensor, side: int) -> Tensor:
    rows, columns = (_bins(length, side, maps) for length in maps.shape[2:])
    return rows @ maps @ columns.T / rows.sum(1).outer(columns.sum(1))


def _bins(length: int, side: int, like: Tensor) -> Tensor:
    """side × length: 1 where an input position overlaps an output's span."""
    outputs = torch.arange(side, device=like.device)[:, None] * length
    inputs = torch.arange(length, device=like.device) * side
    return ((inputs + side > outputs) & (inputs < outputs + length)).to(like.dtype)
