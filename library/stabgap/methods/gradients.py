"""Parameters and their gradients as one vector, for the methods that do geometry on them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def trained(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def gradient_of(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Return the loss's gradient as one vector, leaving each parameter's `grad` alone."""
    return flat(torch.autograd.grad(loss, parameters, materialize_grads=True))


def step_gradient(parameters: Iterable[Tensor]) -> Tensor:
    """Return the step's gradient, which is zero where the backward pass did not reach."""
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)


def set_step_gradient(parameters: Sequence[Tensor], gradient: Tensor) -> None:
    for p, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
        if p.grad is not None:
            p.grad.copy_(part.view(p.shape))
