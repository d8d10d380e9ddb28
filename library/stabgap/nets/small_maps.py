"""Wide convolutions on small maps as matrix products, which a CPU runs about twice as fast.

Each is the same function of the same parameters. On a GPU, cuDNN chooses among such forms itself.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEAST_CHANNELS = 64
"""With fewer, rearranging the pixels costs more than it saves."""
_LEAST_TILES = 24
"""With fewer in a batch, transforming the kernels costs more than it saves."""
_LARGEST_GATHERED = 16
_TILE, _SPAN = 4, 6
_POINTS = (0, 1, -1, 0.5, -2)
"""With infinity, where Winograd's polynomials are evaluated; these round the least."""


class _OnCpu(nn.Conv2d):
    """For square maps of one side. Anything else takes the plain path."""

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        shape = (conv.in_channels, conv.out_channels, conv.kernel_size[0], conv.stride[0])
        super().__init__(*shape, conv.padding[0], bias=False, device="meta")
        self.weight, self.bias, self.side = conv.weight, conv.bias, side

    def forward(self, input: Tensor) -> Tensor:
        usual = input.is_cpu and input.shape[2:] == (self.side, self.side)
        if not usual or not self.suits(input):
            return super().forward(input)
        out = self.product(input).contiguous(memory_format=torch.channels_last)
        return out if self.bias is None else out + self.bias[:, None, None]

    def suits(self, x: Tensor) -> bool:
        return True

    def product(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class WinogradConv(_OnCpu):
    """3×3 with stride 1 by minimal filtering: 36 products for a 4×4 tile, in place of 144."""

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__(conv, side)
        self.tiles = tiles = _tiles(side)
        into = torch.zeros(_SPAN, tiles, _TILE * tiles + 2, dtype=torch.float64)
        back = torch.zeros(_TILE * tiles, _SPAN, tiles, dtype=torch.float64)
        for tile, start in enumerate(range(0, side, _TILE)):
            into[:, tile, start : start + _SPAN] = _powers(_SPAN).inverse().T
            back[start : start + _TILE, :, tile] = _powers(_TILE).T
        # Whole rows at a time, so tiling and padding need no copy.
        self.into, self.back = into[..., 1 : side + 1].flatten(0, 1), back[:side].flatten(1)
        self.spread = torch.kron(_powers(3), _powers(3))

    def suits(self, x: Tensor) -> bool:
        # In bf16 the transforms would magnify the rounding.
        return len(x) * self.tiles**2 >= _LEAST_TILES and not torch.is_autocast_enabled("cpu")

    def product(self, x: Tensor) -> Tensor:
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
        """Each point's channels times its kernel. One way copies the pixels, one the kernels."""
        if self.tiles > 1 and 2 * x.shape[3] < self.out_channels:
            return torch.einsum("atbni,abio->atbno", x, kernels)
        kernels = kernels[:, None].expand(-1, self.tiles, -1, -1, -1)
        return torch.bmm(x.flatten(0, 2), kernels.flatten(0, 2))


class GatheredConv(_OnCpu):
    """With a stride: gather each window and multiply, which has a far cheaper backward pass."""

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__(conv, side)
        kernel, stride = conv.kernel_size[0], conv.stride[0]
        self.margin = kernel // 2
        padded = side + 2 * self.margin
        pixels = torch.arange(padded * padded).view(padded, padded)
        self.windows = pixels.unfold(0, kernel, stride).unfold(1, kernel, stride).contiguous()

    def product(self, x: Tensor) -> Tensor:
        x = F.pad(x, [self.margin] * 4) if self.margin else x
        windows = x.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, self.windows.flatten())
        windows = windows.view(len(x), *self.windows.shape[:2], -1)
        return F.linear(windows, self.weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)


def for_small_map(conv: nn.Conv2d, size: tuple[int, ...]) -> nn.Conv2d | None:
    """A quicker form of a dense, zero-padded convolution at this input size, if there is one."""
    side, channels = size[0], min(conv.in_channels, conv.out_channels)
    if size[1] != side or channels < _LEAST_CHANNELS:
        return None
    match conv.kernel_size, conv.stride, conv.padding:
        # The transforms grow with the side, and tiles that jut out of the map are waste.
        case (3, 3), (1, 1), (1, 1) if 3 * _tiles(side) <= side <= channels // 4:
            return WinogradConv(conv, side)
        case ((3, 3), (2, 2), (1, 1)) | ((1, 1), (2, 2), (0, 0)) if side <= _LARGEST_GATHERED:
            return GatheredConv(conv, side)
    return None


def _tiles(side: int) -> int:
    return -(-side // _TILE)


def _powers(count: int) -> Tensor:
    """What evaluates a polynomial of `count` coefficients at each point."""
    rows = [[point**power for power in range(count)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (count - 1) + [1]], dtype=torch.float64)
