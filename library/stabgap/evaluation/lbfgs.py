"""L-BFGS for convex losses, which leaves every decision of a step to the device.

torch's own reads some 25 numbers from the device in each iteration, and waits for each of them.
This one has no line search. A step that raises the loss is not taken, but it still shows the
curvature along its direction, so the next one is nearly the right length.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_HISTORY = 10
_STEPS_PER_CHECK = 10


class _Step(NamedTuple):
    move: Tensor
    gradient_change: Tensor
    weight: Tensor
    """1 ÷ the product of those two, or 0 for a step too small to show any curvature."""


def minimise(
    objective: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    iterations: int,
    tolerance: float,
) -> Tensor:
    """Return the point of the lowest loss that was found.

    Args:
        objective: Gives the loss at a point, and its gradient. Both point and gradient are vectors.
        start: The first point.
        iterations: The most steps.
        tolerance: It stops once ten steps together lower the loss by no more than this.
    """
    point, (loss, gradient) = start, objective(start)
    history: deque[_Step] = deque(maxlen=_HISTORY)
    scale = 1 / gradient.abs().sum().clamp(min=1)
    length, checked_loss = torch.ones_like(loss), loss
    for number in range(1, iterations + 1):
        move = -length * _times_inverse_hessian(gradient, history, scale)
        new_loss, new_gradient = objective(point + move)

        change = new_gradient - gradient
        curvature, change_size = move @ change, change @ change
        is_curved = torch.minimum(curvature, change_size) > torch.finfo(loss.dtype).eps ** 2
        history.append(_Step(move, change, torch.where(is_curved, 1 / curvature, 0)))
        scale = torch.where(is_curved, curvature / change_size, scale)

        is_better = new_loss <= loss
        point = torch.where(is_better, point + move, point)
        loss = torch.where(is_better, new_loss, loss)
        gradient = torch.where(is_better, new_gradient, gradient)
        length = torch.where(is_better, 1, length / 2)

        if number % _STEPS_PER_CHECK == 0:
            if checked_loss - loss <= tolerance:
                break
            checked_loss = loss
    return point


def _times_inverse_hessian(gradient: Tensor, history: Sequence[_Step], scale: Tensor) -> Tensor:
    """Apply the two-loop recursion (Nocedal and Wright, Numerical Optimization, algorithm 7.4)."""
    result, shares = gradient.clone(), []
    for step in reversed(history):
        shares.append(step.weight * (step.move @ result))
        result.addcmul_(step.gradient_change, shares[-1], value=-1)
    result *= scale
    for step, share in zip(history, reversed(shares), strict=True):
        result.addcmul_(step.move, share - step.weight * (step.gradient_change @ result))
    return result
