"""Only plain convolutions give way to the faster forms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import stabgap
from stabgap.nets.cpu_kernels.convolutions import LiveConv, WinogradConv, speed_up
from stabgap.nets.net import Net
from support.inputs import CPU, resolved
from support.tiny_runs import Run

FASTER = (LiveConv, WinogradConv)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 64, 3, 1, 1)

    def forward(self, x):
        return self.conv(x)


def ignore(*_):
    pass


def subclass(block):
    block.conv = Standardised(64, 64, 3, 1, 1)


def own_forward(block):
    usual = block.conv.forward
    block.conv.forward = lambda x: 2 * usual(x)


def shared_weight(block):
    block.twin = nn.Conv2d(64, 64, 3)
    block.twin.weight = block.conv.weight


def kernel_read_elsewhere(block):
    block.forward = lambda x: F.conv_transpose2d(block.conv(x), weight=block.conv.weight)


def held_in_a_list(block):
    layers = [block.conv]
    block.forward = lambda x: layers[0](x)


CHANGES = {
    "forward hook": lambda block: block.conv.register_forward_hook(ignore),
    "forward pre-hook": lambda block: block.conv.register_forward_pre_hook(ignore),
    "backward hook": lambda block: block.conv.register_full_backward_hook(ignore),
    "state hook": lambda block: block.conv.register_state_dict_post_hook(ignore),
    "gradient hook": lambda block: block.conv.weight.register_hook(torch.zeros_like),
    "accumulation hook": lambda block: block.conv.weight.register_post_accumulate_grad_hook(ignore),
    "spectral_norm": lambda block: nn.utils.spectral_norm(block.conv),
    "weight_norm": lambda block: nn.utils.weight_norm(block.conv),
    "parametrization": lambda block: parametrizations.spectral_norm(block.conv),
    "pruned": lambda block: prune.l1_unstructured(block.conv, "weight", 0.5),
    "buffer": lambda block: block.conv.register_buffer("mask", torch.ones(1)),
    "second name": lambda block: block.add_module("alias", block.conv),
} | {
    change.__name__: change
    for change in (subclass, own_forward, shared_weight, kernel_read_elsewhere, held_in_a_list)
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("change", CHANGES)
def test_a_convolution_that_was_changed_is_left_alone(change):
    for side, form in ((1, LiveConv), (4, WinogradConv)):
        plain, changed = Block().eval(), Block().eval()
        CHANGES[change](changed)
        before = changed.conv
        for block in (plain, changed):
            speed_up(block, torch.zeros(2, 64, side, side), winograd=True)
        assert type(plain.conv) is form
        assert changed.conv is before


def test_a_frozen_kernel_stays_frozen():
    block = Block().requires_grad_(False)
    speed_up(block, torch.zeros(2, 64, 1, 1), winograd=True)
    assert type(block.conv) is LiveConv and not block.conv.weight.requires_grad


def test_the_instruction_set_chooses_the_kernels_and_never_a_parameters_shape(instruction_set):
    config = resolved({"data": "cifar10", "model": "resnet18"}).model
    kinds, shapes = {}, []
    for name in ("AVX2", "AVX512"):
        instruction_set(name)
        net = Net(config, 3, (32, 32), CPU)
        kinds[name] = {type(module) for module in net.modules()} & set(FASTER)
        shapes.append([(key, weight.shape) for key, weight in net.named_parameters()])
    assert kinds == {"AVX2": {LiveConv, WinogradConv}, "AVX512": {LiveConv}}
    assert shapes[0] == shapes[1]


@pytest.mark.usefixtures("instruction_set")
def test_without_speedups_none_is_replaced_and_weights_load_either_way():
    config = resolved({"data": "cifar10", "model": "resnet18"}).model
    fast, plain = (Net(config, 3, (32, 32), CPU, speedups=on) for on in (True, False))
    x = torch.randn(2, 3, 32, 32)
    for net in (fast, plain):
        net.head.grow(2, CPU)
    for source, target in ((fast, plain), (plain, fast)):
        source.reset()
        target.load_published_state(source.published_state())
        torch.testing.assert_close(target.features([x]), source.features([x]), rtol=1e-4, atol=1e-4)
    assert {type(module) for module in fast.modules()} >= set(FASTER)
    assert not any(isinstance(module, FASTER) for module in plain.modules())
    assert fast.cost() == plain.cost()


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_a_users_normed_and_hooked_layers_last_through_a_run_with_a_teacher(norm):
    @stabgap.register("normed")
    class Normed(stabgap.Backbone):
        def build(self, channels, size):
            normed = norm(nn.Conv2d(8, 8, 3, padding=1), n_power_iterations=30)
            hooked = nn.Conv2d(8, 8, 3, padding=1)
            hooked.register_forward_hook(lambda _, __, out: out.tanh() + 5)
            return [nn.Sequential(nn.Conv2d(channels, 8, 4, 4), normed, hooked)]

    run = Run("lwf", {"model.backbone": "normed", "model.width": None}).through(2)
    _, out = run.forward()
    kernel = run.net.extractor.stages[0][1].weight.detach().flatten(1)
    assert float(torch.linalg.matrix_norm(kernel, 2)) == pytest.approx(1, abs=0.1)
    assert out.features.min() >= 4 and out.teacher.features.min() >= 4
