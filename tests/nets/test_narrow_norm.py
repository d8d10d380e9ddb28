import pytest
import torch
from torch import nn

from stabgap.nets.cpu_kernels.narrow_norm import NarrowNorm

pytestmark = pytest.mark.usefixtures("instruction_set")


def pair(dtype=torch.float64, **options):
    torch.manual_seed(0)
    plain, narrow = (kind(20, dtype=dtype, **options) for kind in (nn.BatchNorm2d, NarrowNorm))
    for weight in plain.parameters():
        nn.init.normal_(weight)
    narrow.load_state_dict(plain.state_dict())
    return plain, narrow


def images(count, height, width, dtype=torch.float64):
    pixels = 2 + 3 * torch.randn(count, height, width, 20, dtype=dtype)
    return pixels.permute(0, 3, 1, 2).requires_grad_()


@pytest.mark.parametrize("shape", [(7, 8, 5), (1, 1, 6), (1, 6, 1), (9, 1, 1)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 2e-6)])
def test_outputs_gradients_and_statistics_are_batch_norms(shape, dtype, error):
    plain, narrow = pair(dtype)
    x = images(*shape, dtype)
    weights = torch.randn(x.shape, dtype=dtype)

    def outcome(norm):
        norm(x + 1)
        out = norm(x)
        gradients = torch.autograd.grad(out, [x, *norm.parameters()], weights)
        return [out, *gradients, *(stat.to(dtype) for stat in norm.buffers())]

    ours = outcome(narrow)
    assert "Normalise" in ours[0].grad_fn.name()
    for found, theirs in zip(ours, outcome(plain), strict=True):
        assert (found - theirs).norm() < error * theirs.norm()


def test_a_gradient_of_the_gradient_is_batch_norms():
    norms, x = pair(), images(4, 3, 3)

    def outcome(norm):
        (first,) = torch.autograd.grad(norm(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, *norm.parameters()])

    torch.testing.assert_close(*map(outcome, norms))


@pytest.mark.parametrize(
    "change",
    [
        lambda norm, x: (norm.eval(), x),
        lambda norm, x: (norm, x.contiguous()),
        lambda norm, x: (norm, x.bfloat16()),
        lambda norm, x: (setattr(norm, "momentum", None) or norm, x),
        lambda norm, x: (setattr(norm, "track_running_stats", False) or norm, x),
    ],
)
def test_any_other_use_takes_the_plain_path(change):
    x = images(4, 3, 3, torch.float32)
    (plain, x), (narrow, _) = (change(norm, x) for norm in pair(torch.float32))
    assert torch.equal(narrow(x), plain(x))
    torch.testing.assert_close(narrow.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_another_instruction_set_takes_the_plain_path(instruction_set):
    instruction_set("AVX512")
    assert "Normalise" not in pair()[1](images(4, 3, 3)).grad_fn.name()
