"""A network: a backbone's stages, which extract features, under a head that grows."""

import re
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from stabgap import registry
from stabgap.errors import SpecError
from stabgap.nets import cpu_kernels
from stabgap.nets.cpu_kernels.convolutions import LiveConv, speed_up
from stabgap.nets.heads import HEADS, Head
from stabgap.nets.loss_scale import LossScale
from stabgap.registry import Component
from stabgap.runs.events import Precision
from stabgap.runtime import HALF_TYPES
from stabgap.spec.schema import ModelConfig

_WIDEST_REGISTER = 16
"""How many float32 numbers a register of AVX-512 holds."""


class Backbone(Component):
    """What a spec's `model.backbone` names. Subclass it, write `build`, and register it."""

    kind = "backbone"
    inputs: ClassVar[Collection[str]] = ("images",)
    """Which of images, vectors and text it takes."""
    stages: int = 1
    """How many modules `build` returns. Methods that work on stages need two or more."""
    ends_before_relu: ClassVar[bool] = False
    """The last stage leaves its ReLU out, so that a cosine head can do without it."""
    channels: ClassVar[int | None] = None
    """Input channels, if fixed; grey images are then repeated."""
    cpus: ClassVar[int] = 4
    """The most threads that `resources.cpus: auto` gives it."""
    gains_from_bf16: bool = False
    """It is large enough for bf16 to repay the casts on a CPU, so `precision: auto` takes that."""
    least_size: ClassVar[int] = 1
    can_be_pretrained: ClassVar[bool] = False
    notes: Sequence[str] = ()
    """Set by `build`, for the run's log: which weights it loaded."""

    class Config(ModelConfig):
        pass

    def __init__(self, config: Any) -> None:
        self.config = config

    @classmethod
    def first_defaults(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the defaults that come before the method's, which may depend on them."""
        return {}

    @property
    def layers(self) -> int:
        """How many outputs a classifier's `layer` chooses among: usually one for each stage."""
        return self.stages

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        """Return new stages, run in order. The last gives vectors, or maps that are then averaged.

        Args:
            channels: The number of channels of an input image, or the length of another input.
            size: An image's height and width. It is empty for other inputs.
        """
        raise NotImplementedError


# From stages to features: one chain, or the branched forms that methods grow from it.

Features = tuple[Tensor, list[Tensor]]
"""The pooled features, and each stage's output."""


class Extractor(nn.Module):
    def __init__(self, *, final_relu: bool) -> None:
        super().__init__()
        self.final_relu = final_relu

    def plain(self) -> "Extractor | None":
        """Return any unchanging network that this one also runs; `forward` takes its features."""
        return None

    def pool(self, x: Tensor) -> Tensor:
        x = x.relu() if self.final_relu else x
        return x.mean((2, 3), dtype=torch.float32) if x.ndim == 4 else x.float()


class Chain(Extractor):
    def __init__(self, stages: Iterable[nn.Module], *, final_relu: bool) -> None:
        super().__init__(final_relu=final_relu)
        self.stages = nn.ModuleList(stages)

    def forward(self, x: Tensor) -> Features:
        maps = _through(self.stages, x)
        return self.pool(maps[-1]), maps


class Expanding(Extractor):
    """A shared trunk, then a branch for each task; their features are concatenated."""

    def __init__(self, chain: Chain, shared_stages: int) -> None:
        super().__init__(final_relu=chain.final_relu)
        self.trunk = nn.ModuleList(list(chain.stages)[:shared_stages])
        self.branches = nn.ModuleList([nn.ModuleList(list(chain.stages)[shared_stages:])])

    def add_branch(self) -> None:
        self.branches.append(deepcopy(self.branches[-1]))

    def forward(self, x: Tensor) -> Features:
        shared = _through(self.trunk, x)
        x = shared[-1] if shared else x
        branches = [_through(branch, x) for branch in self.branches]
        return torch.cat([self.pool(maps[-1]) for maps in branches], 1), shared + branches[-1]


class Fused(Extractor):
    """AANet's pair: each stage mixes a plastic copy with one whose kernels are only rescaled."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(final_relu=chain.final_relu)
        self.stable, self.plastic = chain.stages, deepcopy(chain.stages)
        self.scales = nn.ModuleList(
            nn.ParameterList(w.new_ones(*w.shape[:2], 1, 1) for w in kernels(stage).values())
            for stage in self.stable
        )
        self.alpha = nn.Parameter(next(chain.parameters()).new_full((len(self.stable),), 0.5))
        # Modules without parameters of their own, so that an analysis can observe each mixture.
        self.mixed = nn.ModuleList(nn.Identity() for _ in self.stable)

    def forward(self, x: Tensor) -> Features:
        maps = []
        for k, stable in enumerate(self.stable):
            pairs = zip(kernels(stable).items(), self.scales[k].parameters(), strict=True)
            kept = functional_call(stable, {name: w * scale for (name, w), scale in pairs}, (x,))
            x = self.mixed[k](self.alpha[k] * kept + (1 - self.alpha[k]) * self.plastic[k](x))
            maps.append(x)
        return self.pool(x), maps


def kernels(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.ndim == 4}


def _through(stages: nn.Module, x: Tensor) -> list[Tensor]:
    maps = []
    for stage in stages.children():
        output = stage(x)  # a stage that cannot be taken apart lists its layers' outputs
        maps += output if isinstance(output, list) else [output]
        x = maps[-1]
    return maps


# The whole network


@dataclass
class Output:
    """One forward pass."""

    logits: Tensor
    """The head's scores for every class seen so far, then any that `model.head_classes` adds."""
    features: Tensor
    maps: list[Tensor]
    """Each stage's output, before its last ReLU."""
    teacher: "Output | None" = None
    """The same batch through the previous task's network, for methods with `uses_teacher`."""


class Net(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        channels: int,
        size: tuple[int, int],
        device: torch.device,
        *,
        precision: Precision = "fp32",
        speedups: bool = True,
    ) -> None:
        """Build the backbone, with its pretrained weights if it has any, and an empty head.

        Args:
            config: The spec's `model` section.
            channels: The number of channels of an input image.
            size: Its height and width.
            device: Where the network is placed.
            precision: What the backbone computes in. Weights, features and the head are float32.
            speedups: Replace plain convolutions by faster forms, which store the same weights.
        """
        super().__init__()
        self.backbone: Backbone = registry.find("backbone", config.backbone).component(config)
        if any(side < self.backbone.least_size for side in size):
            least = self.backbone.least_size
            raise SpecError("data.size", f"{config.backbone} needs {least} pixels or more; set it.")
        self.channels, self.size = self.backbone.channels or channels, size
        self.device, self.precision, self.speedups = device, precision, speedups
        self.loss_scale = LossScale(needed=precision == "fp16")
        self.frozen = False
        """Set by a method's `grow`: the extractor does not change in this task."""
        self._fixed: set[str] = set()
        self.extractor: Extractor
        self.extractor, dim = self._new_chain()
        self.head: Head = HEADS[config.head](config, dim)
        self.to(device)

    @classmethod
    def for_inputs(
        cls, config: ModelConfig, shape: Sequence[int], device: torch.device, **options: Any
    ) -> "Net":
        """Build the network for examples of this shape. The options are the constructor's."""
        size: Any = tuple(shape[1:])
        return cls(config, shape[0], size, device, **options)

    def embed(self, x: Tensor, plain: Tensor | None = None) -> Features:
        """Return a batch's features and maps. Known features of `extractor.plain()` save a pass."""
        if x.ndim == 4 and x.shape[1] != self.channels:
            x = x.expand(-1, self.channels, -1, -1).contiguous(memory_format=torch.channels_last)
        half = HALF_TYPES.get(self.precision)
        with torch.autocast(self.device.type, half) if half else nullcontext():
            features: Features = self.extractor(x) if plain is None else self.extractor(x, plain)
        return features

    def forward(self, x: Tensor) -> Output:
        features, maps = self.embed(x)
        return Output(self.head.training_logits(features), features, maps)

    def features(self, batches: Iterable[Tensor]) -> Tensor:
        """Embed in eval mode, changing nothing."""
        with evaluating(self), torch.no_grad():
            return torch.cat([self.embed(x)[0] for x in batches])

    def fix(self, weights: Iterable[Tensor]) -> None:
        """Note that no task changes these parameters or buffers, though others do change."""
        given = set(weights)
        state = self.state_dict(keep_vars=True)
        self._fixed |= {name for name, weight in state.items() if weight in given}

    def frozen_weights(self) -> list[Tensor]:
        """Return the weights that no later task changes, which a run stores only once."""
        whole = self.extractor if self.frozen else self.extractor.plain()
        names = self._fixed | {
            f"extractor.{name}" for name in (whole.state_dict() if whole else ())
        }
        return [weight for name, weight in self.state_dict().items() if name in names]

    def reset(self) -> None:
        """Start again, from random or pretrained weights."""
        self.extractor.load_state_dict(self._new_chain()[0].state_dict())
        self.head.reset()
        if isinstance(scale := getattr(self.head, "scale", None), nn.Parameter):
            nn.init.ones_(scale)

    def example(self) -> Tensor:
        return torch.zeros(1, self.channels, *self.size, device=self.device)

    def cost(self) -> tuple[int, float]:
        """Count the parameters, and the GMACs of convolutions and linear layers for one image."""
        macs = 0

        def count(layer: nn.Module, _: object, output: Tensor) -> None:
            nonlocal macs
            weight = layer.get_buffer("whole") if isinstance(layer, LiveConv) else layer.weight
            macs += output.numel() * weight[0].numel()  # type: ignore[index]

        layers = [m for m in self.modules() if isinstance(m, nn.Conv2d | nn.Linear | LiveConv)]
        hooks = [layer.register_forward_hook(count) for layer in layers]
        self.features([self.example()])
        for hook in hooks:
            hook.remove()
        dead = sum(m.whole.numel() - m.weight.numel() for m in layers if isinstance(m, LiveConv))
        return sum(p.numel() for p in self.parameters()) + dead, macs / 1e9

    def published_state(self) -> dict[str, Tensor]:
        """Return the weights under torchvision's names, with the head as one `fc`."""
        state = {published_name(k): v for k, v in self.extractor.state_dict().items()}
        head = self.head.state_dict()
        for prefix, name in (("weights.", "fc.weight"), ("biases.", "fc.bias")):
            if parts := [head.pop(key) for key in list(head) if key.startswith(prefix)]:
                state[name] = torch.cat(parts)
        return state | {f"fc.{key}": value for key, value in head.items()}

    def load_published_state(self, state: dict[str, Tensor]) -> None:
        keys = self.extractor.state_dict()
        self.extractor.load_state_dict({key: state[published_name(key)] for key in keys})
        head = {k[3:]: v for k, v in state.items() if k[3:] in self.head.state_dict()}
        for name, stored in (("weights", "fc.weight"), ("biases", "fc.bias")):
            if sizes := [len(part) for part in getattr(self.head, name)]:
                head |= {f"{name}.{i}": part for i, part in enumerate(state[stored].split(sizes))}
        self.head.load_state_dict(head)

    def _new_chain(self) -> tuple[Chain, int]:
        backbone = self.backbone
        relu = backbone.ends_before_relu and backbone.config.head == "linear"
        chain = Chain(_named_apart(backbone.build(self.channels, self.size)), final_relu=relu)
        _initialise(chain, backbone.config.init)
        example = torch.zeros(2, self.channels, *self.size)
        with evaluating(chain), torch.no_grad():
            if self.speedups:
                speed_up(chain, example, winograd=cpu_kernels.win_on(self.device))
            dim = chain(example)[0].shape[1]
        _lay_out(chain, self.device)
        return chain, dim


def _lay_out(chain: Chain, device: torch.device) -> None:
    """Put the layers in channels-last, apart from those that a CPU cannot train so.

    For a strided 1×1 convolution with fewer channels than a vector register holds, oneDNN's
    backward pass on several threads corrupts memory. RepVGG and MobileOne begin with one.
    """
    chain.to(memory_format=torch.channels_last)
    for layer in chain.modules() if device.type == "cpu" else ():
        if not isinstance(layer, nn.Conv2d) or layer.kernel_size != (1, 1):
            continue
        if max(layer.stride) > 1 and layer.in_channels < _WIDEST_REGISTER:
            layer.to(memory_format=torch.contiguous_format)
            layer.register_forward_pre_hook(_channels_first)


def _channels_first(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.contiguous() for x in inputs)


def _initialise(chain: Chain, rule: str) -> None:
    """Draw the convolutions' and linear layers' weights again, as `model.init` asks."""
    for layer in chain.modules():
        if rule == "usual" or not isinstance(layer, nn.Conv2d | nn.Linear):
            continue
        if rule == "torch":
            layer.reset_parameters()
            continue
        nn.init.xavier_uniform_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def _named_apart(stages: Sequence[nn.Module]) -> Sequence[nn.Module]:
    """Number the stages if their names would clash, since stored weights drop our numbers."""
    names = [name for stage in stages for name in stage.state_dict()]
    if len(set(names)) == len(names) and not any(name.startswith("fc.") for name in names):
        return stages
    return [nn.Sequential(OrderedDict({f"stage{n}": s})) for n, s in enumerate(stages, 1)]


def published_name(name: str) -> str:
    """Return a name within the extractor, without our division into stages."""
    name = re.sub(r"^(stages|trunk)\.\d+\.", "", name)
    return re.sub(r"^(branches\.\d+|stable|plastic)\.\d+\.", r"\1.", name)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch to eval mode, and afterwards put every submodule back in the mode that it had."""
    training = [m for m in module.modules() if m.training]
    module.eval()
    try:
        yield
    finally:
        for submodule in training:
            submodule.training = True
