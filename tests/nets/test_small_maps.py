import pytest
import torch
from torch import nn

from stabgap.nets.cpu_kernels.convolutions import WinogradConv, for_small_map


@pytest.mark.parametrize("side", [3, 4, 7, 8, 12, 14, 16])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 5e-6)])
@pytest.mark.parametrize("images", [1, 7, 24, 45])
def test_winograd_equals_the_convolution(side, dtype, error, images):
    torch.manual_seed(0)
    plain = nn.Conv2d(64, 80, 3, padding=1, bias=images % 2 == 0, dtype=dtype)
    quick = for_small_map(plain, (side, side))
    assert type(quick) is WinogradConv
    assert quick.state_dict().keys() == plain.state_dict().keys()
    x = torch.randn(images, 64, side, side, dtype=dtype, requires_grad=True)
    weights = torch.randn_like(plain(x))

    def outcome(conv):
        return [conv(x), *torch.autograd.grad(conv(x), [x, *conv.parameters()], weights)]

    for ours, theirs in zip(outcome(quick), outcome(plain), strict=True):
        assert (ours - theirs).norm() < error * theirs.norm()


@pytest.mark.parametrize(
    ("channels", "side", "replaced"),
    [(128, 28, True), (64, 28, False), (512, 7, True), (512, 5, False), (32, 8, False)],
)
def test_winograd_is_chosen_only_where_it_pays(channels, side, replaced):
    conv = nn.Conv2d(channels, channels, 3, padding=1, device="meta")
    assert bool(for_small_map(conv, (side, side))) == replaced


def test_winograd_leaves_other_sizes_small_batches_and_bf16_to_the_plain_path():
    plain = nn.Conv2d(64, 64, 3, padding=1)
    quick, other, usual = for_small_map(plain, (8, 8)), *(torch.randn(6, 64, 8, n) for n in (5, 8))
    assert not torch.equal(quick(usual), plain(usual))
    assert torch.equal(quick(usual[:5]), plain(usual[:5]))
    assert torch.equal(quick(other), plain(other))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(quick(usual), plain(usual))


@pytest.mark.parametrize(("channels", "plain_path"), [(64, True), (128, False)])
@torch.no_grad()
def test_without_gradients_winograd_is_for_wider_layers(channels, plain_path):
    plain, x = nn.Conv2d(channels, channels, 3, padding=1), torch.randn(6, channels, 8, 8)
    ours = for_small_map(plain, (8, 8))(x)
    assert torch.equal(ours, plain(x)) == plain_path
    torch.testing.assert_close(ours, plain(x), atol=1e-4, rtol=1e-4)
