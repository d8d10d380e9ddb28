"""torchvision's ResNets, cut into stages that end before their last ReLU."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from stabgap.nets.backbones.zoo import Torchvision, torchvision_model
from stabgap.nets.cpu_kernels.narrow_norm import NarrowNorm
from stabgap.nets.net import Backbone
from stabgap.registry import register


class Residual(nn.Module):
    """A torchvision block, with its own layers and names, whose last ReLU can be left out."""

    def __init__(self, block: nn.Module, *, activate: bool) -> None:
        super().__init__()
        layers = {name: layer for name, layer in block.named_children() if name != "relu"}
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.depth, self.projects = 3 if "conv3" in layers else 2, "downsample" in layers
        self.activate = activate

    def forward(self, x: Tensor) -> Tensor:
        out = x
        for n in range(1, self.depth + 1):
            out = getattr(self, f"bn{n}")(getattr(self, f"conv{n}")(out if n == 1 else out.relu_()))
        out += self.get_submodule("downsample")(x) if self.projects else x
        return F.relu(out, inplace=True) if self.activate else out


def _staged(stem: dict[str, nn.Module], layers: Sequence[Sequence[nn.Module]]) -> list[nn.Module]:
    stages: list[nn.Module] = []
    for number, layer in enumerate(layers, 1):
        blocks = [Residual(block, activate=block is not layer[-1]) for block in layer]
        lead = stem if number == 1 else {"relu": nn.ReLU()}
        stages.append(nn.Sequential(OrderedDict(lead | {f"layer{number}": nn.Sequential(*blocks)})))
    return stages


def _he_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class _ResNet(Torchvision):
    stages, ends_before_relu, gains_from_bf16 = 4, True, True

    class Config(Backbone.Config):
        stem: Literal["imagenet", "cifar"] = Field(
            "imagenet",
            description="The first layers: `imagenet` (7×7, stride 2, max-pool) or `cifar` (3×3).",
        )

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        model = torchvision_model(self)
        stem = {"conv1": model.conv1, "bn1": model.bn1}
        if self.config.stem == "cifar":
            stem |= {"conv1": _he_conv(3, 64, 3), "relu": model.relu}
        else:
            # Pooling and ReLU commute, and in this order the ReLU has a quarter of the work.
            stem |= {"maxpool": model.maxpool, "relu": nn.ReLU()}
        return _staged(stem, [model.layer1, model.layer2, model.layer3, model.layer4])


@register("resnet18")
class ResNet18(_ResNet):
    """ResNet-18 as torchvision builds it; both papers' network."""


@register("resnet34")
class ResNet34(_ResNet):
    """ResNet-34 as torchvision builds it."""


@register("resnet50")
class ResNet50(_ResNet):
    """ResNet-50 as torchvision builds it."""


class PaddedShortcut(nn.Module):
    """Halves the maps by taking every other pixel, and doubles the channels with zeros."""

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))


@register("resnet32")
class ResNet32(Backbone):
    """The CIFAR ResNet-32: three stages of five blocks."""

    stages, ends_before_relu, channels = 3, True, 3
    gains_from_bf16 = True

    class Config(Backbone.Config):
        shortcut: Literal["projection", "zeros"] = Field(
            "projection",
            description="Where a stage widens: a 1×1 `projection`, or padding with `zeros`, as in "
            "PyCIL.",
        )

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        layers = []
        for inputs, width in ((16, 16), (16, 32), (32, 64)):
            stride = width // inputs
            shortcut: nn.Module = PaddedShortcut()
            if self.config.shortcut == "projection":
                shortcut = nn.Sequential(_he_conv(inputs, width, 1, stride), nn.BatchNorm2d(width))
            blocks = [BasicBlock(inputs, width, stride, shortcut if stride > 1 else None)]
            blocks += [BasicBlock(width, width) for _ in range(4)]
            for block in blocks:
                for conv in (block.conv1, block.conv2):
                    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
            layers.append(blocks)
        stem = {"conv1": _he_conv(3, 16, 3), "bn1": nn.BatchNorm2d(16), "relu": nn.ReLU(True)}
        return _staged(stem, layers)


@register("resnet18_slim")
class ResNet18Slim(Backbone):
    """GEM's reduced ResNet-18, for 32 pixels: a 3×3 stem and widths of 20 to 160."""

    stages, ends_before_relu, channels = 4, True, 3
    gains_from_bf16 = True

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        # torch's default initialisation, as in the papers that use it.
        conv = nn.Conv2d(3, 20, 3, padding=1, bias=False)
        layers = []
        for inputs, width in ((20, 20), (20, 40), (40, 80), (80, 160)):
            stride, norm = width // inputs, NarrowNorm if width == 20 else nn.BatchNorm2d
            projection = nn.Conv2d(inputs, width, 1, stride, bias=False)
            shortcut = nn.Sequential(projection, norm(width)) if stride > 1 else None
            first = BasicBlock(inputs, width, stride, shortcut, norm_layer=norm)
            layers.append([first, BasicBlock(width, width, norm_layer=norm)])
        return _staged({"conv1": conv, "bn1": NarrowNorm(20), "relu": nn.ReLU(True)}, layers)
