"""Every backbone, and the fast path against the plain torchvision model."""

from copy import deepcopy

import pytest
import timm
import torch
from torch import nn
from torchvision import models

import stabgap
from stabgap import SpecError
from stabgap.nets.cpu_kernels.convolutions import LiveConv
from stabgap.nets.net import Net, published_name
from support.inputs import CPU, last, resolved, trained
from support.threads import one_thread  # noqa: F401

slow = pytest.mark.slow


def network(model, side=32, channels=3):
    config = resolved({"data": "cifar10", "model": model}).model
    return Net(config, channels, side if isinstance(side, tuple) else (side, side), CPU)


def weights(net):
    return {published_name(key): value for key, value in net.extractor.state_dict().items()}


def plain_resnet(name, stem):
    model = models.get_model(name)
    model.fc = nn.Identity()
    if stem == "cifar":
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    return model


def gradients(net):
    """By torchvision's names, with zeros for the taps that the fast path leaves out."""
    found = {}
    for name, parameter in net.extractor.named_parameters():
        owner, gradient = net.extractor.get_submodule(name.rpartition(".")[0]), parameter.grad
        if isinstance(owner, LiveConv) and name.endswith("weight"):
            gradient = torch.zeros_like(owner.whole)
            gradient[owner.live] = parameter.grad
        found[published_name(name)] = gradient
    return found


@pytest.mark.parametrize(
    ("name", "stem", "size", "fast"),
    [
        ("resnet18", "imagenet", (32, 32), True),
        ("resnet18", "imagenet", (8, 8), True),
        ("resnet18", "imagenet", (28, 50), True),
        ("resnet18", "imagenet", (64, 64), True),
        ("resnet18", "cifar", (8, 8), True),
        ("resnet18", "cifar", (16, 16), True),
        pytest.param("resnet18", "cifar", (32, 32), False, marks=slow),
        pytest.param("resnet18", "imagenet", (224, 224), False, marks=slow),
        pytest.param("resnet34", "imagenet", (32, 32), True, marks=slow),
        pytest.param("resnet50", "imagenet", (32, 32), True, marks=slow),
        pytest.param("resnet50", "cifar", (16, 16), True, marks=slow),
    ],
    ids=str,
)
def test_the_fast_path_equals_torchvision_in_outputs_and_gradients(name, stem, size, fast):
    """In double precision, where rounding cannot flip a ReLU and hide a real difference."""
    torch.manual_seed(0)
    net, plain = network({"backbone": name, "stem": stem}, size), plain_resnet(name, stem)
    assert any(isinstance(module, LiveConv) for module in net.modules()) == fast
    plain.load_state_dict(weights(net))
    x = torch.randn(4, 3, *size)
    with torch.no_grad():
        torch.testing.assert_close(net.features([x]), plain.eval()(x), rtol=1e-4, atol=1e-3)

    net.double().train(), plain.double().train()
    x = x.double()
    _, maps = net.extractor(x.contiguous(memory_format=torch.channels_last))
    ours, theirs = maps[-1].relu().mean((2, 3)), plain(x)
    torch.testing.assert_close(ours, theirs)
    pull = torch.randn_like(ours)
    ours.backward(pull)
    theirs.backward(pull)
    expected = {key: parameter.grad for key, parameter in plain.named_parameters()}
    torch.testing.assert_close(gradients(net), expected, rtol=1e-6, atol=1e-5)
    torch.testing.assert_close(weights(net), dict(plain.state_dict()))


@pytest.mark.parametrize(
    "name", ["mobilenet_v2", *(pytest.param(n, marks=slow) for n in ("vgg11", "efficientnet_b4"))]
)
def test_the_other_torchvision_models_are_unchanged_but_for_their_classifier(name):
    net, plain, x = network(name), models.get_model(name), torch.randn(8, 3, 32, 32)
    plain.classifier[-1] = nn.Identity()
    plain.load_state_dict(weights(net))
    # Train mode, since untrained BatchNorm statistics shrink the features to nearly nothing.
    for module in (*net.modules(), *plain.modules()):
        module.training = isinstance(module, nn.BatchNorm2d)
    with torch.no_grad():
        ours, theirs = net.double().embed(x.double())[0], plain.double()(x.double())
    assert theirs.std() > 1e-3
    torch.testing.assert_close(ours, theirs.float())


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
def test_a_timm_model_is_unchanged_but_for_its_classifier(name):
    net, x = network(f"timm/{name}"), torch.randn(4, 3, 32, 32)
    plain = timm.create_model(name, num_classes=0, **{"img_size": 32} if "vit" in name else {})
    plain.load_state_dict({k.removeprefix("stage1."): v for k, v in weights(net).items()})
    with torch.no_grad():
        torch.testing.assert_close(net.embed(x)[0], plain(x), rtol=1e-3, atol=1e-4)


FEATURES = {
    "small": 64,
    "lenet": 84,
    "mlp": 400,
    "resnet18": 512,
    "resnet18_slim": 160,
    "resnet32": 64,
    "mobilenet_v2": 1280,
    "timm/test_vit": 64,
}
HEAVY = {
    "resnet34": 512,
    "resnet50": 2048,
    "vgg11": 4096,
    "efficientnet_b4": 1792,
    "timm/vit_tiny_patch16_224": 192,
    "timm/swin_tiny_patch4_window7_224": 768,
    "timm/convnext_atto": 320,
    "timm/resnet18.a1_in1k": 512,
}


@pytest.mark.parametrize("name", [*FEATURES, *(pytest.param(n, marks=slow) for n in HEAVY)])
def test_every_backbone_trains_on_grey_images_and_is_scored(name):
    assert network(name).head.dim == (FEATURES | HEAVY)[name]
    data = {"name": "digits", "size": 32, "train_per_class": 3, "test_per_class": 2}
    training = {"epochs": 1, "lr": 0.001}
    rows = trained({"data": data, "model": name, "scenario.classes": 4, "training": training})
    assert [row["task"] for row in rows["losses"]] == [1, 2]
    assert all(last(rows, kind)["task"] == 2 for kind in ("head", "nmc", "nmc_oracle"))


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("resnet18", (3, 32), 11_689_512 - 513_000),
        ("resnet32", (3, 32), 463_504 + 16 * 32 + 64 + 32 * 64 + 128),
        ("lenet", (1, 28), 156 + 2416 + 30_840 + 10_164),
        ("mlp", (1, 28), 785 * 400 + 401 * 400),
        ({"backbone": "mlp", "hidden": 5, "depth": 3}, (3, 8), 193 * 5 + 2 * 6 * 5),
        ("resnet18_slim", (3, 32), 1_109_240 - 16_100),
    ],
)
def test_parameter_counts_are_the_known_ones(name, shape, parameters):
    assert network(name, shape[1], shape[0]).cost()[0] == parameters


@pytest.mark.parametrize("name", ["small", "lenet", "mlp", "resnet18", "resnet32", "resnet18_slim"])
def test_a_cosine_head_sees_features_before_the_last_relu(name):
    x = torch.randn(4, 3, 32, 32)
    linear, cosine = (network({"backbone": name, "head": h}) for h in ("linear", "cosine"))
    assert linear.features([x]).min() >= 0 > cosine.features([x]).min()
    assert len(linear.embed(x)[1]) == linear.backbone.stages


def test_images_too_small_for_a_transformer_are_refused_with_its_own_size():
    with pytest.raises(SpecError, match=r"data\.size: timm/test_vit cannot take 8×8.*own is 160"):
        network("timm/test_vit", 8)


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize(("narrow", "stride"), [(3, 2), (12, (1, 2))])
def test_a_narrow_strided_shortcut_trains_on_several_threads(narrow, stride):
    @stabgap.register("shortcut")
    class Shortcut(stabgap.Backbone):
        def build(self, channels, size):
            return [nn.Conv2d(channels, narrow, 3, padding=1), nn.Conv2d(narrow, 48, 1, stride)]

    torch.set_num_threads(2)
    net = deepcopy(network("shortcut", 64))  # as a teacher or a new branch is made
    net.reset()
    exact = deepcopy(net.extractor).double()
    x = torch.randn(8, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    features, (wide, shortcut) = net.embed(x)
    # In channels-last the backward pass corrupts memory, which need not show at once.
    assert shortcut.is_contiguous() and not wide.is_contiguous()
    features.square().sum().backward()
    exact(x.double())[0].square().sum().backward()
    for ours, theirs in zip(net.extractor.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()
