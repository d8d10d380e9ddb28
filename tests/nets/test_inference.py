"""A network made for inference computes what the plain one does, whatever was done to it."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torchvision.models.resnet import BasicBlock, Bottleneck

from stabgap.nets.inference import for_inference, freeze
from stabgap.nets.net import Chain, Expanding, Fused, Net
from support.inputs import CPU, resolved
from support.tiny_runs import METHODS, Run, changed, rows, weights

X = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class Calls(TorchFunctionMode):
    """Counts BatchNorm's calls, and notes the types of the weights that the layers are given."""

    def __init__(self):
        super().__init__()
        self.norms, self.types = 0, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.norms += func is F.batch_norm
        if func in (F.conv2d, F.linear):
            self.types.add(args[1].dtype)
        return func(*args, **(kwargs or {}))


def network(model="small", stages=None, precision="fp32"):
    """With norms that are far from the identity, as trained ones are."""
    torch.manual_seed(0)
    config = resolved({"data": {"name": "cifar10", "size": 16}, "model": model}).model
    net = Net(config, 3, (16, 16), CPU, precision=precision)
    if stages:
        net.extractor = Chain(stages, final_relu=False)
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
    return net


def compare(net, x=X, error=1e-5):
    """Hold the features and maps to the plain ones, and return the faster pass's calls."""
    with torch.no_grad():
        features, maps = net.eval().embed(x.clone())
    before = weights(net)
    with for_inference(net), Calls() as calls:
        found, found_maps = net.embed(x.clone())
    for ours, plain in zip([found, *found_maps], [features, *maps], strict=True):
        assert ours.dtype == plain.dtype
        assert (ours - plain).float().norm() <= error * plain.float().norm()
    assert not changed(before, weights(net))
    assert net.features([x.clone()]).equal(features)
    return calls


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    "model",
    [
        *("small", "resnet18", "resnet32", "resnet18_slim", "mobilenet_v2", "timm/test_resnet"),
        {"backbone": "resnet32", "shortcut": "zeros", "head": "cosine"},
        pytest.param("resnet50", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_batch_norm_is_folded_away(model):
    # timm's test network has a norm after its stem of several convolutions.
    assert compare(network(model)).norms == (model == "timm/test_resnet")


@pytest.mark.slow
def test_the_blocks_of_torchvision_and_transformers_are_folded():
    from transformers.models.resnet.modeling_resnet import ResNetBottleNeckLayer

    stages = [nn.Conv2d(3, 8, 1), BasicBlock(8, 8), Bottleneck(8, 2), ResNetBottleNeckLayer(8, 16)]
    assert compare(network(stages=stages)).norms == 0


def test_branches_are_folded_but_not_kernels_that_are_rescaled():
    net = network()
    chain = net.extractor
    net.extractor = Expanding(chain, 2)
    net.extractor.add_branch()
    assert compare(net).norms == 0
    net.extractor = Fused(chain)
    for scale in net.extractor.scales.parameters():
        scale.data.uniform_(0.5, 1.5)
    assert compare(net).norms == 4


@pytest.mark.parametrize(
    ("model", "error"), [("mlp", 0), ("timm/test_vit", 0), ("resnet18_slim", 2**-5)]
)
def test_in_bf16_the_weights_are_cast_beforehand_and_features_are_float32(model, error):
    net = network(model, precision="bf16")
    assert compare(net, error=error).types == {torch.bfloat16}
    assert net.features([X]).dtype == torch.float32
    with for_inference(net), Calls() as calls:
        net.extractor(X)  # without autocast
    assert calls.types == {torch.float32}


def test_maps_in_bf16_are_pooled_in_float32():
    maps = torch.randn(2, 4, 8, 8).bfloat16()
    pooled = Chain([], final_relu=False).pool(maps)
    torch.testing.assert_close(pooled, maps.float().mean((2, 3)))


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


class Masked(nn.Module):
    """Runs its layers under two masks, which it writes into the kernel."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        kernel = self.layers[0].weight.data
        whole, outputs = kernel.clone(), []
        for mask in (whole > 0, whole < 0):
            kernel.copy_(whole * mask)
            outputs.append(self.layers(x).relu())
        kernel.copy_(whole)
        return sum(outputs)


def doubled_for_each_pass(layers):
    def scale(factor):
        layers[0].weight.data.mul_(factor)

    layers.register_forward_pre_hook(lambda *_: scale(2))
    layers.register_forward_hook(lambda *_: scale(0.5))


def own_forward(layers):
    usual = layers[0].forward
    layers[0].forward = lambda x: usual(x).tanh()


EDITS = {
    "hook on the convolution": lambda s: s[0].register_forward_hook(lambda *call: call[2].tanh()),
    "hook on the norm": lambda s: s[1].register_forward_hook(lambda *call: call[2] + call[1][0]),
    "hook before the norm": lambda s: s[1].register_forward_pre_hook(lambda _, x: x[0].tanh()),
    "hook that edits weights": doubled_for_each_pass,
    "own forward": own_forward,
    "subclass": lambda s: s.__setitem__(0, Standardised(3, 3, 3)),
    "parametrization": lambda s: parametrizations.weight_norm(s[0]),
    "pruned": lambda s: prune.l1_unstructured(s[0], "weight", 0.5),
    "no statistics": lambda s: s.__setitem__(1, nn.BatchNorm2d(3, track_running_stats=False)),
    "layer between": lambda s: s.insert(1, nn.Tanh()),
    "unknown block": Masked,
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("edit", EDITS)
def test_what_a_plug_in_has_changed_is_left_as_it_is(edit, precision):
    layers = nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3))
    edited = EDITS[edit](layers)
    net = network(stages=[edited if edit == "unknown block" else layers], precision=precision)
    assert compare(net, error=0).norms > 0


def test_a_layer_that_is_used_twice_is_folded_for_each_use():
    conv, norm = nn.Conv2d(3, 3, 3, groups=3), nn.BatchNorm2d(3, affine=False)
    stages = [nn.Sequential(conv, norm, conv, nn.BatchNorm2d(3), conv), norm]
    assert compare(network(stages=stages)).norms == 1


def test_the_network_trains_as_before_after_an_error_inside():
    net = network()
    with pytest.raises(KeyError), for_inference(net):
        raise KeyError
    with Calls() as calls:
        net.embed(X)[0].sum().backward()
    assert calls.norms == 4 and net.training
    assert all(weight.grad is not None for weight in net.extractor.parameters())


def test_a_frozen_network_and_its_copy_follow_the_weights_that_they_load():
    net, other = network(), network()
    other.reset()
    frozen = freeze(deepcopy(net))
    assert not changed(weights(net), weights(frozen))
    twin = deepcopy(frozen)
    twin.load_state_dict(other.state_dict())
    for ours, plain in ((frozen, net), (twin, other)):
        with Calls() as calls:
            found = ours.embed(X)[0]
        assert calls.norms == 0
        torch.testing.assert_close(found, plain.features([X]))


@pytest.mark.parametrize("method", METHODS)
def test_every_methods_network_gives_the_same_features_and_maps(method):
    run = Run(method)
    for task in (1, 2, 3):
        run.learner.enter(task)
    for weight in run.method.parameters():  # so that adapters and scales are no identity
        weight.data.add_(torch.randn_like(weight), alpha=0.05)
    compare(run.net, next(run.data.test.in_order(run.data.test.of_classes(range(1)))))


def test_the_teacher_and_the_evaluations_are_folded_but_not_a_few_examples_after_an_update():
    run = Run("lwf").begin(2)
    with Calls() as calls:
        run.teacher(run.net.example())
    assert calls.norms == 0

    run = Run("finetune", {"evaluation.first_steps": 1}).begin(1)
    with Calls() as after_epoch:
        assert rows([run.evaluator.evaluate(run.snapshot())], "metrics")
    with Calls() as after_update:
        list(run.evaluator.evaluate_step(run.snapshot()))
    assert after_epoch.norms == 0 < after_update.norms


def test_in_half_precision_the_step_series_is_folded_like_a_tasks_end():
    run = Run("finetune", {"evaluation.first_steps": 1, "training.precision": "bf16"}).begin(1)
    with Calls() as after_update:
        list(run.evaluator.evaluate_step(run.snapshot()))
    assert after_update.norms == 0 and torch.bfloat16 in after_update.types
