"""BatchNorm of few channels on a CPU, over whole rows of pixels.

torch's channels-last kernel adds up one pixel at a time. With 20 channels its threads' sums
share cache lines, and it takes several times as long as on a wide input.
"""

from typing import Any

import torch
from torch import Tensor, nn

from stabgap.nets.cpu_kernels import win_on

_backward: Any = torch.ops.aten.native_batch_norm_backward.default


class NarrowNorm(nn.BatchNorm2d):
    """The same function of the same weights. It differs only in training, where it wins."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def forward(self, input: Tensor) -> Tensor:
        count = input.numel() // self.num_features
        if self.momentum is None or count < 2 or not self._is_usual(input):
            return super().forward(input)
        # Each column of a row of pixels has statistics of its own, which are then pooled.
        columns = torch.batch_norm_update_stats(_rows(input.detach()), None, None, 0)
        means, within = (stat.view(-1, self.num_features) for stat in columns)
        mean, between = torch.batch_norm_update_stats(means, self.running_mean, None, self.momentum)
        variance = between.add_(within.sum(0), alpha=1 / len(within))
        self.running_var.lerp_(variance * (count / (count - 1)), self.momentum)
        self.num_batches_tracked.add_(1)
        out: Tensor = _Normalise.apply(input, self.weight, self.bias, mean, variance, self.eps)
        return out

    def _is_usual(self, x: Tensor) -> bool:
        return (
            self.training
            and self.track_running_stats
            and win_on(x.device)
            and x.dtype == self.weight.dtype
            and x.is_contiguous(memory_format=torch.channels_last)
        )


class _Normalise(torch.autograd.Function):
    """Batch normalisation, given the mean and variance of `x` itself."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float
    ) -> Tensor:
        tiled = torch.stack([weight, bias, mean, var])[:, None].expand(4, x.shape[3], -1)
        gains, biases, means, variances = tiled.reshape(4, -1).unbind()
        ctx.save_for_backward(x, weight, gains, means, variances)
        ctx.eps = eps
        out = torch.native_batch_norm(_rows(x), gains, biases, means, variances, False, 0, eps)[0]
        return out.as_strided_(x.shape, x.stride())  # not a view, which no ReLU could overwrite

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gains, means, variances = ctx.saved_tensors
        eps, (count, channels, height, width) = ctx.eps, x.shape
        inverses = (variances + eps).rsqrt_()
        if torch.is_grad_enabled():  # for a gradient of this gradient
            stats = means[:channels], inverses[:channels]
            slopes = _backward(grad, x, weight, None, None, *stats, True, eps, [True] * 3)
            return *slopes, None, None, None
        rows, grads, gains, only_sums = _rows(x), _rows(grad), gains * inverses, [False, True, True]
        _, *parts = _backward(grads, rows, None, None, None, means, inverses, True, eps, only_sums)
        sums = torch.stack(parts).view(2, width, channels).sum(1)
        shares = (sums[:, None] * gains.view(width, -1)).mul_(-1 / (count * height * width))
        slopes, offsets = shares.view(2, -1).unbind()
        of_x = torch.native_batch_norm(rows, slopes, offsets, means, variances, False, 0, eps)[0]
        of_x.addcmul_(grads, gains)
        return of_x.as_strided_(x.shape, x.stride()), *sums.unbind(), None, None, None


def _rows(x: Tensor) -> Tensor:
    """Return a row for each row of pixels. It is a view if `x` is channels-last."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1] * x.shape[3])
