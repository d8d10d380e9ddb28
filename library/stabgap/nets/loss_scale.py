"""Gradients through a network that runs in fp16, where small ones would round to zero.

The loss is multiplied by a power of two, and the gradients are divided by it before anyone sees
them. If they overflow, the backward pass is repeated at a lower scale. torch's GradScaler would
skip that update instead, and gradients are largest just after a switch, where the gap is measured.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_LARGEST_SCALE = 2**24
_BACKOFF = 16
_STEPS_BEFORE_DOUBLING = 200


@dataclass
class LossScale:
    """Takes a network's gradients. Unless it is `needed`, it only calls torch."""

    needed: bool
    scale: int = 2**16
    steps: int = 0
    """Backward passes since the scale last changed."""

    def backward(self, loss: Tensor, parameters: Iterable[Tensor]) -> None:
        """Add to each parameter's `grad`, as `loss.backward()` does, and adapt the scale."""
        if not self.needed:
            loss.backward()
            return
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        gradients, scale = self._without_overflow(loss, trained)
        for parameter, gradient in zip(trained, gradients, strict=True):
            if gradient is None:
                continue
            if parameter.grad is None:  # in the parameter's layout, which optimisers rely on
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad.add_(gradient, alpha=1 / scale)
        self.scale, self.steps = scale, self.steps + 1 if scale == self.scale else 0
        if self.steps == _STEPS_BEFORE_DOUBLING:
            self.scale, self.steps = min(2 * scale, _LARGEST_SCALE), 0

    def grad(self, loss: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the loss's gradient for each input, which is zero if the loss does not use it.

        The scale stays as it is, so an evaluation may call this without changing the training.
        """
        if not self.needed:
            return torch.autograd.grad(loss, inputs, materialize_grads=True)
        gradients, scale = self._without_overflow(loss, inputs)
        return [
            torch.zeros_like(tensor) if gradient is None else gradient.float() / scale
            for tensor, gradient in zip(inputs, gradients, strict=True)
        ]

    def state_dict(self) -> dict[str, int]:
        return {"scale": self.scale, "steps": self.steps} if self.needed else {}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state:
            self.scale, self.steps = state["scale"], state["steps"]

    def _without_overflow(
        self, loss: Tensor, inputs: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor | None], int]:
        """Return scaled gradients and their scale. If they overflow at 1, training has diverged."""
        scale = self.scale
        while True:
            gradients = torch.autograd.grad(
                loss, inputs, torch.full_like(loss, scale), retain_graph=True, allow_unused=True
            )
            reached = [gradient for gradient in gradients if gradient is not None]
            if scale == 1 or torch.nn.utils.get_total_norm(reached, torch.inf).isfinite():
                return gradients, scale
            scale = max(scale // _BACKOFF, 1)
