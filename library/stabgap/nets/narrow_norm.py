"""BatchNorm of few channels on a CPU, over whole rows of pixels.

torch's channels-last kernel adds up one pixel at a time. With 20 or 40 channels its threads' sums
share cache lines, and it takes several times as long as on a wide input.
"""

from typing import Any

import torch
from torch import Tensor, nn

_backward: Any = torch.ops.aten.native_batch_norm_backward


class NarrowNorm(nn.BatchNorm2d):
    """The same function of the same weights. All but training on a CPU takes the plain path."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def forward(self, input: Tensor) -> Tensor:
        count = input.numel() // self.num_features
        if self.momentum is None or count < 2 or not self._is_usual(input):
            return super().forward(input)
        with torch.no_grad():
            by_column = torch.batch_norm_update_stats(_rows(input), None, None, 0)
            means, variances = (own.view(-1, self.num_features) for own in by_column)
            between, mean = torch.var_mean(means, 0, correction=0)
            variance = between + variances.mean(0)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (count / (count - 1)), self.momentum)
            self.num_batches_tracked += 1
        inverse = (variance + self.eps).rsqrt()
        out: Tensor = _Normalise.apply(input, self.weight, self.bias, mean, inverse, self.eps)
        return out

    def _is_usual(self, x: Tensor) -> bool:
        return (
            self.training
            and self.track_running_stats
            and x.is_cpu
            and x.dtype == self.weight.dtype
            and x.is_contiguous(memory_format=torch.channels_last)
            and not torch.compiler.is_compiling()
        )


class _Normalise(torch.autograd.Function):
    """`mean` and `inverse`, which is 1 / deviation, are those of `x` itself."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, inverse)
        ctx.eps, gain = eps, weight * inverse
        return _affine(x, gain, bias - mean * gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a gradient of this gradient
            own = _backward(grad, x, weight, None, None, mean, inverse, True, ctx.eps, [True] * 3)
            return *own, None, None, None
        width, grads = x.shape[3], _rows(grad)
        stats, only_sums = torch.stack([mean, inverse]).repeat(1, width), [False, True, True]
        _, *sums = _backward(grads, _rows(x), None, None, None, *stats, True, ctx.eps, only_sums)
        of_weight, of_bias = (own.view(width, -1).sum(0) for own in sums)
        gain = weight * inverse
        share = gain * (-len(mean) / x.numel())
        slope = share * inverse * of_weight
        of_x = _affine(x, slope, share * of_bias - slope * mean)
        _rows(of_x).addcmul_(grads, gain.repeat(width))
        return of_x, of_weight, of_bias, None, None, None


def _affine(x: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    gain, offset = torch.stack([gain, offset]).repeat(1, x.shape[3])
    out = torch.empty_like(x)
    torch.addcmul(offset, _rows(x), gain, out=_rows(out))
    return out


def _rows(x: Tensor) -> Tensor:
    """A view, if `x` is channels-last."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1] * x.shape[3])
