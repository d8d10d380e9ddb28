"""A phase's optimiser: what it trains, at which rate, and its state for a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from stabgap.learning.method import Method
from stabgap.learning.phase import Phase
from stabgap.learning.schedules import lr_factor
from stabgap.training.files import Tensors, under

_CARRIED = "#carried"


class Optimiser:
    def __init__(self, name: str, method: Method, phase: Phase) -> None:
        self.name = name
        self.training, self.parameters = phase.training, list(phase.parameters)
        training, backbone = self.training, set(method.net.extractor.parameters())
        groups = [
            {"params": own, "peak": training.lr * factor}
            for inside, factor in ((True, training.backbone_lr_factor), (False, 1.0))
            if (own := [p for p in self.parameters if (p in backbone) == inside])
        ]
        self.inner: torch.optim.Optimizer
        if training.optimizer != "sgd":
            kind = torch.optim.AdamW if training.optimizer == "adamw" else torch.optim.Adam
            self.inner = kind(groups, weight_decay=training.weight_decay, foreach=True)
        else:
            decay, momentum = training.weight_decay, training.momentum
            self.inner = torch.optim.SGD(
                groups, momentum=momentum, weight_decay=decay, foreach=True
            )

    def begin_epoch(self, epoch: int) -> None:
        for group in self.inner.param_groups:
            group["lr"] = group["peak"] * lr_factor(self.training, epoch)

    def step(self) -> None:
        if self.training.clip_value:
            nn.utils.clip_grad_value_(self.parameters, self.training.clip_value)
        if self.training.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.training.clip_norm)
        self.inner.step()
        self.inner.zero_grad()

    def state_dict(self) -> Tensors:
        return {
            f"{n}.{name}": value
            for n, parameter in enumerate(self.parameters)
            for name, value in self.inner.state.get(parameter, {}).items()
            if value is not None
        }

    def load_state_dict(self, state: Tensors) -> None:
        for key, value in state.items():
            number, name = key.split(".")
            parameter = self.parameters[int(number)]
            # The parameter's own strides: other layouts take kernels that round otherwise.
            restored = value if name == "step" else torch.empty_like(parameter).copy_(value)
            self.inner.state[parameter][name] = restored


class Optimisers:
    """Those of one task, by name. Each is made when its phase first runs."""

    def __init__(self) -> None:
        self._made: dict[str, Optimiser] = {}
        self._loaded: dict[str, Tensors] = {}
        """States from a checkpoint, until their optimisers are made again."""

    def get(self, name: str, method: Method, phase: Phase) -> Optimiser:
        if name not in self._made:
            self._made[name] = Optimiser(name, method, phase)
            carried, names = self._loaded.pop(_CARRIED, {}), _names(method)
            numbers = {names.get(own): n for n, own in enumerate(phase.parameters)}
            self._made[name].load_state_dict(self._loaded.pop(name, _renamed(carried, numbers)))
        return self._made[name]

    def end_task(self, method: Method, *, carry: bool) -> None:
        """With `carry`, the next task's first optimiser goes on with the momentum of this one's."""
        made, self._made, self._loaded = self._made, {}, {}
        if carry and made:
            last, names = list(made.values())[-1], _names(method)
            # By name, since the parameters' order changes as the head grows.
            keys = {str(n): names.get(own) for n, own in enumerate(last.parameters)}
            self._loaded[_CARRIED] = _renamed(last.state_dict(), keys)

    def state_dict(self) -> Tensors:
        states = self._loaded | {name: own.state_dict() for name, own in self._made.items()}
        return {key: t for name, state in states.items() for key, t in under(name, state).items()}

    def load_state_dict(self, tensors: Tensors) -> None:
        for key, tensor in tensors.items():
            name, _, own = key.rpartition("/")
            self._loaded.setdefault(name, {})[own] = tensor


def _names(method: Method) -> dict[nn.Parameter, str]:
    return {parameter: name for name, parameter in method.named_parameters()}


def _renamed(state: Tensors, owners: Mapping[Any, object]) -> Tensors:
    """The state of the parameters in `owners`, under their other keys."""
    keys = ((*key.rpartition("."), tensor) for key, tensor in state.items())
    return {f"{owners[own]}.{part}": t for own, _, part, t in keys if owners.get(own) is not None}


def train_only(method: nn.Module, parameters: list[nn.Parameter]) -> None:
    """Freeze all else. A module with parameters, none of them trained, goes to eval mode."""
    trained = set(parameters)
    for parameter in method.parameters():
        parameter.requires_grad_(parameter in trained)
    method.train()
    for module in method.modules():
        own = list(module.parameters()) if module.training else []
        if own and trained.isdisjoint(own):
            module.eval()
