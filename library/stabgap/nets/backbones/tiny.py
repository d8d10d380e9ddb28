"""Networks for tiny images, quick on one CPU core."""

import math
from collections.abc import Sequence

from pydantic import Field
from torch import nn

from stabgap.nets.net import Backbone
from stabgap.registry import register


@register("small")
class Small(Backbone):
    """Four stages of one 3×3 convolution with BatchNorm; the default for tiny images."""

    stages, ends_before_relu, cpus = 4, True, 1

    class Config(Backbone.Config):
        width: int = Field(16, ge=1, le=1024, description="Channels of the first stage.")

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        stages = []
        for number, (factor, stride) in enumerate([(1, 1), (2, 2), (4, 2), (4, 1)], 1):
            width = factor * self.config.width
            stage = nn.Sequential()
            if number > 1:
                stage.add_module("relu", nn.ReLU())
            stage.add_module(f"conv{number}", nn.Conv2d(channels, width, 3, stride, 1, bias=False))
            stage.add_module(f"bn{number}", nn.BatchNorm2d(width))
            stages.append(stage)
            channels = width
        return stages


@register("lenet")
class LeNet(Backbone):
    """LeNet: two 5×5 convolutions with pooling, then 120 and 84 units."""

    ends_before_relu, cpus, least_size = True, 1, 16
    # With no BatchNorm, the general rate lets a new task undo most of its features.
    defaults = {"training.lr": 0.005}

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        height, width = (((side - 4) // 2 - 4) // 2 for side in size)
        first = (nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2))
        second = (nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        dense = (nn.Linear(16 * height * width, 120), nn.ReLU(), nn.Linear(120, 84))
        return [nn.Sequential(*first, *second, *dense)]


@register("mlp")
class Mlp(Backbone):
    """Fully connected layers with ReLU; 784-400-400 on MNIST."""

    inputs = ("images", "vectors")
    ends_before_relu, cpus = True, 1
    defaults = {"training.lr": 0.01}

    class Config(Backbone.Config):
        hidden: int = Field(400, ge=1, le=8192, description="Units in each hidden layer.")
        depth: int = Field(2, ge=1, le=16, description="Number of hidden layers.")
        staged: bool = Field(False, description="Make each hidden layer a stage, as on vectors.")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.stages = config.depth if config.staged else 1

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        hidden = self.config.hidden
        stages = [nn.Sequential(nn.Flatten(), nn.Linear(channels * math.prod(size), hidden))]
        for _ in range(self.config.depth - 1):
            stages.append(nn.Sequential(nn.ReLU(), nn.Linear(hidden, hidden)))
        if self.config.staged:
            return stages
        return [nn.Sequential(*(layer for stage in stages for layer in stage))]
