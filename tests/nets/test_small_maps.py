import pytest
import torch
from torch import nn

from stabgap.nets.cpu_kernels.convolutions import GatheredConv, WinogradConv, for_small_map


@pytest.mark.parametrize(
    ("side", "kernel", "stride", "form"),
    [(side, 3, 1, WinogradConv) for side in (3, 4, 7, 8, 12, 14, 16)]
    + [(side, kernel, 2, GatheredConv) for side in (2, 7, 8) for kernel in (1, 3)],
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 5e-6)])
@pytest.mark.parametrize("images", [1, 7, 24, 45])
def test_each_form_equals_the_convolution(side, kernel, stride, form, dtype, error, images):
    torch.manual_seed(0)
    plain = nn.Conv2d(64, 80, kernel, stride, kernel // 2, bias=images % 2 == 0, dtype=dtype)
    quick = for_small_map(plain, (side, side))
    assert type(quick) is form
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


@pytest.mark.parametrize("kernel", [1, 3])
def test_gathering_in_bf16_rounds_about_as_the_convolution_does(kernel):
    torch.manual_seed(0)
    plain = nn.Conv2d(64, 80, kernel, 2, kernel // 2, bias=False)
    x = torch.randn(5, 64, 8, 8).bfloat16().requires_grad_()
    weights = torch.randn(5, 80, 4, 4)

    def outcome(conv, bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            out = conv(x if bf16 else x.float())
        assert out.dtype == (torch.bfloat16 if bf16 else torch.float32)
        return [out, *torch.autograd.grad((out * weights).sum(), [x, conv.weight])]

    quick = for_small_map(plain, (8, 8))
    for ours, exact in zip(outcome(quick, True), outcome(plain, False), strict=True):
        assert (ours.float() - exact).norm() < 2**-7 * exact.norm()
