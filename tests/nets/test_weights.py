"""Weights are used as they were trained, or are refused."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision import models

import stabgap
from stabgap.nets.net import Net
from support.inputs import CPU, refusal, resolved


def network(side, **model):
    return Net(resolved({"data": "cifar10", "model": model}).model, 3, (side, side), CPU)


def assert_same_features(net, plain, side):
    x = torch.randn(2, 3, side, side)
    with torch.no_grad():
        torch.testing.assert_close(net.features([x]), plain.eval()(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("backbone", "pretrained", "interpolation"),
    [
        ("timm/vit_small_patch16_224", True, "bicubic"),
        ("resnet18", "timm/resnet18.a1_in1k", "bicubic"),
        ("resnet18", "timm/resnet18.tv_in1k", "bilinear"),
        ("efficientnet_b4", True, "bicubic"),
        ("resnet18", True, "bilinear"),
        ("timm/vit_small_patch16_224", False, "bilinear"),
    ],
)
def test_weights_bring_their_interpolation(backbone, pretrained, interpolation):
    spec = {"data": "cifar10", "model": {"backbone": backbone, "pretrained": pretrained}}
    assert resolved(spec).data.interpolation == interpolation
    assert resolved(spec | {"data.interpolation": "bilinear"}).data.interpolation == "bilinear"


@pytest.mark.parametrize(
    "model",
    [
        {"backbone": "timm/vit_base_patch32_clip_224.openai", "pretrained": True},
        {"backbone": "timm/vit_base_patch32_clip_224.openai", "pretrained": "clip.safetensors"},
        {
            "backbone": "timm/vit_base_patch32_clip_224",
            "pretrained": "timm/vit_base_patch32_clip_224.openai",
        },
    ],
)
def test_clip_weights_are_refused_on_a_backbone_without_their_quickgelu(model):
    right = model["backbone"].replace("clip", "clip_quickgelu")
    assert f"set model.backbone to {right}," in refusal({"data": "cifar10", "model": model})[1]
    for change in ({"backbone": right}, {"strict": False}, {"pretrained": False}):
        assert resolved({"data": "cifar10", "model": model | change})


@pytest.fixture(scope="module")
def registers(tmp_path_factory):
    """DINOv2's weights as Meta stores them, whose class token has a position."""
    weights = timm.create_model("vit_small_patch14_dinov2", img_size=28).state_dict()
    weights = {name: t + 0.05 * torch.randn_like(t) for name, t in weights.items()}
    weights |= {"mask_token": torch.zeros(1, 384), "register_tokens": torch.randn(1, 4, 384)}
    torch.save(weights, file := tmp_path_factory.mktemp("weights") / "reg4.pth")
    return str(file)


def test_register_tokens_load_as_in_timms_loader(registers):
    name, source = "vit_small_patch14_reg4_dinov2", {"file": registers}
    plain = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, img_size=28)
    assert_same_features(network(28, backbone=f"timm/{name}", pretrained=registers), plain, 28)


def test_register_tokens_are_refused_by_a_backbone_that_has_none(registers):
    model = {"backbone": "timm/vit_small_patch14_dinov2", "pretrained": registers}
    with pytest.raises(stabgap.DataError, match="they differ in register_tokens"):
        network(28, **model)
    assert "register_tokens" in network(28, **model, strict=False).backbone.notes[0]


@pytest.fixture(scope="module")
def resnet():
    model = models.resnet18()
    model.fc = torch.nn.Identity()
    return model


def test_a_downloaded_models_folder_loads(resnet, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file(resnet.state_dict(), tmp_path / "model.safetensors")
    assert_same_features(network(32, pretrained=str(tmp_path)), resnet, 32)


def test_layers_that_were_wrapped_in_data_parallel_load(resnet, tmp_path):
    wrapped = {name.replace(".", ".module.", 1): t for name, t in resnet.state_dict().items()}
    assert "layer1.module.0.conv1.weight" in wrapped
    torch.save({"state_dict": wrapped}, tmp_path / "w.pth")
    assert_same_features(network(32, pretrained=str(tmp_path / "w.pth")), resnet, 32)
