"""Parameters and their gradients as one vector, for the methods that do geometry on them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

import torch
from torch import Tensor, nn

from stabgap.nets.heads import LinearHead
from stabgap.nets.net import Chain, Net, evaluating
from stabgap.runtime import HALF_TYPES

Criterion = Callable[[Tensor, Tensor], Tensor]
"""From logits and labels to a loss."""


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def trained(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def gradient_of(net: Net, loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Return the loss's gradient as one vector, leaving each parameter's `grad` alone."""
    return flat(net.loss_scale.grad(loss, parameters))


def step_gradient(parameters: Iterable[Tensor]) -> Tensor:
    """Return the step's gradient, which is zero where the backward pass did not reach."""
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)


def set_step_gradient(parameters: Sequence[Tensor], gradient: Tensor) -> None:
    for p, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
        if p.grad is not None:
            p.grad.copy_(part.view(p.shape))


def gradients_by_batch(
    net: Net,
    batches: Sequence[tuple[Tensor, Tensor]],
    loss: Criterion,
    parameters: Sequence[Tensor],
) -> Tensor:
    """Return a row for each batch of inputs and labels: its `loss`'s gradient, in eval mode."""
    if not _is_dense(net, parameters):
        with evaluating(net):
            losses = (loss(net(x).logits, y) for x, y in batches)
            return torch.stack([gradient_of(net, batch_loss, parameters) for batch_loss in losses])
    sizes = [len(y) for _, y in batches]

    def total(logits: Tensor) -> Tensor:
        pairs = zip(logits.split(sizes), batches, strict=True)
        return torch.stack([loss(part, y) for part, (_, y) in pairs]).sum()

    factors = _factors(net, torch.cat([x for x, _ in batches]), total)
    rows = parameters[0].new_empty(len(sizes), sum(p.numel() for p in parameters))
    for p, block in zip(parameters, rows.split([p.numel() for p in parameters], 1), strict=True):
        slopes, inputs = factors[p]
        pieces = zip(
            slopes.T.split_with_sizes(sizes, 1), inputs.split_with_sizes(sizes), strict=True
        )
        for (left, right), row in zip(pieces, block.unflatten(1, (len(p), -1)), strict=True):
            torch.mm(left, right, out=row)
    return rows


def squared_gradients(
    net: Net, x: Tensor, y: Tensor, losses: Criterion, parameters: Sequence[Tensor]
) -> Tensor:
    """Return the sum of the squares of each example's gradient. `losses` gives one for each."""
    if _is_dense(net, parameters):
        factors = _factors(net, x, lambda logits: losses(logits, y).sum())
        pairs = (factors[p] for p in parameters)
        return flat(slopes.square().T @ inputs.square() for slopes, inputs in pairs)
    total = torch.zeros_like(flat(parameters))
    for one, label in zip(x.split(1), y.split(1), strict=True):
        total += gradient_of(net, losses(net(one).logits, label).sum(), parameters).square()
    return total


# In a network of linear layers, an example's gradient for a layer is an outer product: of the
# loss's slope at the layer's output, and the layer's input. So one pass gives every example's.


def _is_dense(net: Net, parameters: Sequence[Tensor]) -> bool:
    """Tell whether the network is a plain MLP in float32, in which `parameters` all train."""
    plain = (Chain, nn.ModuleList, nn.Sequential, nn.Flatten, nn.ReLU, nn.Linear)
    layers = [layer for _, layer in net.extractor.named_modules(remove_duplicate=False)]
    return (
        net.precision not in HALF_TYPES
        and type(net.head) is LinearHead
        and not net.head.corrections
        and all(type(layer) in plain for layer in layers)
        and [type(layer) for layer in layers if not any(layer.children())][:1] == [nn.Flatten]
        and len(set(layers)) == len(layers)
        and not any(getattr(layer, "inplace", False) for layer in layers)
        and all(p.requires_grad for p in net.extractor.parameters())
        and set(parameters) <= set(net.parameters())
    )


def _factors(
    net: Net, x: Tensor, loss: Callable[[Tensor], Tensor]
) -> dict[Tensor, tuple[Tensor, Tensor]]:
    """Return each parameter's slopes and inputs, with a row for each example."""
    passed: list[tuple[nn.Linear, Tensor, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda linear, given, out: passed.append((linear, *given, out)))
        for layer in net.extractor.modules()
        if isinstance(layer, nn.Linear)
    ]
    try:
        out = net(x)
    finally:
        for hook in hooks:
            hook.remove()
    outputs = [output for _, _, output in passed]
    *slopes, of_logits = torch.autograd.grad(loss(out.logits), [*outputs, out.logits])

    head = net.head
    linears: list[tuple[Tensor, Tensor | None, Tensor, Tensor]] = [
        (linear.weight, linear.bias, inputs, slope)
        for (linear, inputs, _), slope in zip(passed, slopes, strict=True)
    ]
    blocks = list(zip_longest(head.weights, head.biases))
    if future := list(head.future.values()):
        blocks += zip_longest(future[:1], future[1:])
    start = 0
    for rows, bias in blocks:
        linears.append((rows, bias, out.features, of_logits[:, start : start + len(rows)]))
        start += len(rows)

    ones, factors = of_logits.new_ones(len(x), 1), {}
    for weight, bias, inputs, slope in linears:
        factors[weight] = slope, inputs.detach()
        if bias is not None:
            factors[bias] = slope, ones
    return factors
