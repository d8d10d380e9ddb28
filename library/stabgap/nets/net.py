"""A feature extractor under a growing head."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stabgap import registry
from stabgap.errors import SpecError
from stabgap.nets.backbone import Backbone
from stabgap.nets.extractors import Chain, Extractor, Features
from stabgap.nets.heads import HEADS, Head
from stabgap.nets.live_taps import LiveConv
from stabgap.nets.speedups import speed_up
from stabgap.spec.sections import ModelConfig


@dataclass
class Output:
    """One forward pass."""

    logits: Tensor
    """The head's scores for every class seen so far."""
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
        bf16: bool = False,
        speedups: bool = True,
    ) -> None:
        """`speedups` replaces plain convolutions by faster forms, which store the same weights."""
        super().__init__()
        self.backbone: Backbone = registry.find("backbone", config.backbone).component(config)
        if min(size) < self.backbone.least_size:
            least = self.backbone.least_size
            raise SpecError("data.size", f"{config.backbone} needs {least} pixels or more; set it.")
        self.channels, self.size = self.backbone.channels or channels, size
        self.device, self.bf16, self.speedups = device, bf16, speedups
        self.frozen = False
        """Set by a method's `grow`: the extractor does not change in this task."""
        self._fixed: set[str] = set()
        self.extractor: Extractor
        self.extractor, dim = self._new_chain()
        self.head: Head = HEADS[config.head](config, dim)
        self.to(device)

    def embed(self, x: Tensor, plain: Tensor | None = None) -> Features:
        """`plain` spares a pass, where the caller has the features of `extractor.plain()`."""
        if x.shape[1] != self.channels:
            x = x.expand(-1, self.channels, -1, -1).contiguous(memory_format=torch.channels_last)
        with torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext():
            features: Features = self.extractor(x) if plain is None else self.extractor(x, plain)
        return features

    def forward(self, x: Tensor) -> Output:
        features, maps = self.embed(x)
        return Output(self.head(features), features, maps)

    def features(self, batches: Iterable[Tensor]) -> Tensor:
        """Embed in eval mode, changing nothing."""
        with evaluating(self), torch.no_grad():
            return torch.cat([self.embed(x)[0] for x in batches])

    def fix(self, weights: Iterable[Tensor]) -> None:
        """Note that no task changes these parameters or buffers, though others do change."""
        given = set(weights)
        self._fixed |= {
            name for name, own in self.state_dict(keep_vars=True).items() if own in given
        }

    def frozen_weights(self) -> list[Tensor]:
        """What no later task changes, so that a run need store it only once."""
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
        """Parameters, and GMACs of convolutions and linear layers for one image, as published."""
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
        """The weights under torchvision's names, with the head as one `fc`."""
        state = {published_name(k): v for k, v in self.extractor.state_dict().items()}
        head = self.head.state_dict()
        for own, name in (("weights.", "fc.weight"), ("biases.", "fc.bias")):
            if parts := [head.pop(key) for key in list(head) if key.startswith(own)]:
                state[name] = torch.cat(parts)
        return state | {f"fc.{key}": value for key, value in head.items()}

    def load_published_state(self, state: dict[str, Tensor]) -> None:
        own = self.extractor.state_dict()
        self.extractor.load_state_dict({key: state[published_name(key)] for key in own})
        head = {k[3:]: v for k, v in state.items() if k[3:] in self.head.state_dict()}
        for name, stored in (("weights", "fc.weight"), ("biases", "fc.bias")):
            if sizes := [len(part) for part in getattr(self.head, name)]:
                head |= {f"{name}.{i}": part for i, part in enumerate(state[stored].split(sizes))}
        self.head.load_state_dict(head)

    def _new_chain(self) -> tuple[Chain, int]:
        backbone = self.backbone
        relu = backbone.ends_before_relu and backbone.config.head == "linear"
        chain = Chain(_named_apart(backbone.build(self.channels, self.size)), final_relu=relu)
        example = torch.zeros(2, self.channels, *self.size)
        with evaluating(chain), torch.no_grad():
            if self.speedups:
                speed_up(chain, example)
            dim = chain(example)[0].shape[1]
        return chain.to(memory_format=torch.channels_last), dim


def _named_apart(stages: Sequence[nn.Module]) -> Sequence[nn.Module]:
    """Stored weights drop our stage numbers, so stages whose names would clash keep theirs."""
    names = [name for stage in stages for name in stage.state_dict()]
    if len(set(names)) == len(names) and not any(name.startswith("fc.") for name in names):
        return stages
    return [nn.Sequential(OrderedDict({f"stage{n}": s})) for n, s in enumerate(stages, 1)]


def published_name(name: str) -> str:
    """A name within the extractor, less our own division into stages."""
    name = re.sub(r"^(stages|trunk)\.\d+\.", "", name)
    return re.sub(r"^(branches\.\d+|stable|plastic)\.\d+\.", r"\1.", name)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, then every submodule back as it was, frozen ones included."""
    training = [m for m in module.modules() if m.training]
    module.eval()
    try:
        yield
    finally:
        for submodule in training:
            submodule.training = True
