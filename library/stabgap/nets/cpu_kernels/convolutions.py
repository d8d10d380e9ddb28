"""Faster forms of a convolution on a small map, and the choice of the layers that get them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Sizes = dict[nn.Conv2d, list[tuple[int, ...]]]
"""The height and width of the map at each call of a convolution."""


def speed_up(model: nn.Module, example: Tensor, *, winograd: bool) -> None:
    """Replace each plain convolution that meets a small map when `model` sees `example`."""
    owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    places = {
        conv: (parent, name)
        for parent in model.modules()
        for name, conv in parent.named_children()
        if type(conv) is nn.Conv2d and _is_plain(conv) and owners[id(conv.weight)] == 1
    }
    with _Uses() as uses:
        met = _sizes_met(model, example, places)
    replaced = []
    for conv, sizes in met.items():
        # More uses than calls: other code reads the kernel, as a tied decoder does.
        if uses.counts[id(conv.weight)] != len(sizes) or len(set(sizes)) != 1:
            continue
        faster: nn.Module | None = for_tiny_map(conv, sizes[0])
        if faster is None and winograd:
            faster = for_small_map(conv, sizes[0])
        if faster is not None:
            setattr(*places[conv], faster)
            replaced.append(conv)
    # One that is still called is also held in a list or a closure, and would go untrained.
    with torch.random.fork_rng([]):
        for conv in _sizes_met(model, example, replaced) if replaced else ():
            setattr(*places[conv], conv)


def _is_plain(conv: nn.Conv2d) -> bool:
    """Tell whether a layer is dense, zero-padded and unmodified, as the faster forms need."""
    attributes, weight = vars(conv), conv.weight
    return (
        (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
        and attributes.keys() <= vars(nn.Conv2d(1, 1, 1, device="meta")).keys()
        and not any(value for name, value in attributes.items() if name.endswith("hooks"))
        and not (conv._buffers or conv._modules or conv._parameters.keys() - {"weight", "bias"})
        and type(weight) is nn.Parameter
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
    )


def _sizes_met(model: nn.Module, example: Tensor, convs: Iterable[nn.Conv2d]) -> Sizes:
    met: Sizes = defaultdict(list)

    def note(conv: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        met[conv].append(tuple(inputs[0].shape[2:]))

    hooks = [conv.register_forward_pre_hook(note) for conv in convs]
    model(example)
    for hook in hooks:
        hook.remove()
    return met


class _Uses(TorchFunctionMode):
    """Counts, by `id`, the operations that compute a tensor from each parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[int] = Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            given = tree_leaves((args, kwargs))
            self.counts.update(id(leaf) for leaf in given if isinstance(leaf, nn.Parameter))
        return result


# Convolutions on tiny maps as matrix products over the taps that meet real pixels.
#
# On 32×32 images ResNet-18's last stage runs 3×3 kernels on 1×1 maps, where eight taps in nine only
# meet padding. Leaving those out is the same function, and about three times as fast on a CPU.
# It decides the shapes of the parameters, so every device gets it: a run can then resume on any.

_MOST_PIXELS = 4


class LiveConv(nn.Module):
    """A convolution, for one input size, in which every output sees every input.

    `weight` holds the live taps only, so the dead ones cost nothing in the backward pass or the
    optimiser. The state dict has the whole kernel, as the plain convolution's does.
    """

    def __init__(self, conv: nn.Conv2d, rows: list[list[int]], columns: list[list[int]]) -> None:
        super().__init__()
        top, left = min(map(min, rows)), min(map(min, columns))
        bottom, right = max(map(max, rows)) + 1, max(map(max, columns)) + 1
        self.live = (..., slice(top, bottom), slice(left, right))
        self.output_size = (len(rows), len(columns))
        self.whole: Tensor
        self.taps: Tensor
        self.register_buffer("whole", conv.weight.detach(), persistent=False)
        self.weight = nn.Parameter(self.whole[self.live].clone(), conv.weight.requires_grad)
        self.bias = conv.bias
        taps = [
            (row - top) * (right - left) + column - left
            for tap_rows, tap_columns in product(rows, columns)
            for row, column in product(tap_rows, tap_columns)
        ]
        self.register_buffer("taps", torch.tensor(taps), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1).flatten(1)
        matrix = self.weight.permute(0, 2, 3, 1).flatten(1, 2)
        if self.output_size != (1, 1):
            matrix = matrix.index_select(1, self.taps)
        out = F.linear(pixels, matrix.reshape(-1, pixels.shape[1]))
        out = out.view(len(x), -1, *self.output_size).permute(0, 2, 3, 1).contiguous()
        return (out if self.bias is None else out + self.bias).permute(0, 3, 1, 2)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        whole = self.whole.clone()
        whole[self.live] = self.weight.detach()
        destination[f"{prefix}weight"] = whole

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        whole = state.get(f"{prefix}weight")
        if whole is not None and whole.shape == self.whole.shape:
            self.whole.copy_(whole)
            state[f"{prefix}weight"] = whole[self.live]
        super()._load_from_state_dict(state, prefix, *args)


def for_tiny_map(conv: nn.Conv2d, size: tuple[int, ...]) -> LiveConv | None:
    """Return the live form of a dense, zero-padded convolution at this input size, if any."""
    if isinstance(conv.padding, str) or size[0] * size[1] > _MOST_PIXELS:
        return None
    axes = []
    for side, kernel, stride, pad in zip(
        size, conv.kernel_size, conv.stride, conv.padding, strict=True
    ):
        outputs = range((side + 2 * pad - kernel) // stride + 1)
        taps = [[pixel - out * stride + pad for pixel in range(side)] for out in outputs]
        if not all(0 <= tap < kernel for row in taps for tap in row):
            return None
        axes.append(taps)
    return LiveConv(conv, axes[0], axes[1])


# Wide convolutions on small maps in Winograd's form, which trains about twice as fast with AVX2.
#
# It is the same function of the same parameters. On a GPU, cuDNN chooses among such forms itself.

_LEAST_CHANNELS = 64
"""With fewer, rearranging the pixels costs more than it saves."""
_LEAST_CHANNELS_WITHOUT_GRADIENTS = 128
"""With fewer, only the backward pass gains."""
_LEAST_TILES = 24
"""With fewer in a batch, transforming the kernels costs more than it saves."""
_TILE, _SPAN = 4, 6
_POINTS = (0, 1, -1, 0.5, -2)
"""With infinity, where Winograd's polynomials are evaluated; these round the least."""


class WinogradConv(nn.Conv2d):
    """3×3 with stride 1 by minimal filtering: 36 products for a 4×4 tile, in place of 144.

    It is made for square maps of one side. Other inputs take the plain path.
    """

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, 1, 1, bias=False, device="meta")
        self.weight, self.bias, self.side = conv.weight, conv.bias, side
        channels = min(conv.in_channels, conv.out_channels)
        self.wins_without_gradients = channels >= _LEAST_CHANNELS_WITHOUT_GRADIENTS
        self.tiles = tiles = _tiles(side)
        into = torch.zeros(_SPAN, tiles, _TILE * tiles + 2, dtype=torch.float64)
        back = torch.zeros(_TILE * tiles, _SPAN, tiles, dtype=torch.float64)
        for tile, start in enumerate(range(0, side, _TILE)):
            into[:, tile, start : start + _SPAN] = _powers(_SPAN).inverse().T
            back[start : start + _TILE, :, tile] = _powers(_TILE).T
        # Whole rows at a time, so tiling and padding need no copy.
        self.into, self.back = into[..., 1 : side + 1].flatten(0, 1), back[:side].flatten(1)
        self.spread = torch.kron(_powers(3), _powers(3))

    def forward(self, input: Tensor) -> Tensor:
        usual = input.is_cpu and input.shape[2:] == (self.side, self.side)
        # In bf16 the transforms would magnify the rounding.
        if (
            not usual
            or len(input) * self.tiles**2 < _LEAST_TILES
            or not (torch.is_grad_enabled() or self.wins_without_gradients)
            or torch.is_autocast_enabled("cpu")
        ):
            return super().forward(input)
        out = self._product(input).contiguous(memory_format=torch.channels_last)
        return out if self.bias is None else out.add_(self.bias[:, None, None])

    def _product(self, x: Tensor) -> Tensor:
        into, back, spread = (m.to(x.dtype) for m in (self.into, self.back, self.spread))
        side, points = self.side, len(into)
        kernels = spread @ self.weight.permute(2, 3, 1, 0).reshape(9, -1)
        x = into @ x.permute(2, 3, 0, 1).reshape(side, -1)
        x = torch.bmm(into.expand(points, -1, -1), x.view(points, side, -1))
        x = self._mixed(
            x.view(_SPAN, self.tiles, _SPAN, -1, self.in_channels),
            kernels.view(_SPAN, _SPAN, self.in_channels, self.out_channels),
        )
        x = torch.bmm(back.expand(points, -1, -1), x.reshape(points, points, -1))
        x = back @ x.view(points, -1)
        return x.view(side, side, -1, self.out_channels).permute(2, 3, 0, 1)

    def _mixed(self, x: Tensor, kernels: Tensor) -> Tensor:
        """Multiply each point's channels by its kernel, copying the pixels or the kernels."""
        if self.tiles > 1 and 2 * x.shape[3] < self.out_channels:
            return torch.einsum("atbni,abio->atbno", x, kernels)
        kernels = kernels[:, None].expand(-1, self.tiles, -1, -1, -1)
        return torch.bmm(x.flatten(0, 2), kernels.flatten(0, 2))


def for_small_map(conv: nn.Conv2d, size: tuple[int, ...]) -> WinogradConv | None:
    """Return Winograd's form of a dense, zero-padded convolution, if it pays at this input size."""
    side, channels = size[0], min(conv.in_channels, conv.out_channels)
    if (conv.kernel_size, conv.stride, conv.padding) != ((3, 3), (1, 1), (1, 1)):
        return None
    if size[1] != side or channels < _LEAST_CHANNELS:
        return None
    # The transforms grow with the side, and tiles that jut out of the map are waste.
    return WinogradConv(conv, side) if 3 * _tiles(side) <= side <= channels // 4 else None


def _tiles(side: int) -> int:
    return -(-side // _TILE)


def _powers(count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial of `count` coefficients at each point."""
    rows = [[point**power for power in range(count)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (count - 1) + [1]], dtype=torch.float64)
