"""A phase's optimiser: what it trains, at which rate, and its state for a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from stabgap.methods.base import Method
from stabgap.methods.task import Phase
from stabgap.schedules import lr_factor
from stabgap.state_dicts import Tensors, under

_KINDS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_CARRIED = "#carried"


class PhaseOptimizer:
    """One of torch's optimisers with a phase's schedule and clipping."""

    def __init__(self, name: str, method: Method, phase: Phase) -> None:
        self.name = name
        self.training, self.parameters = phase.training, list(phase.parameters)
        training, backbone = self.training, set(method.net.extractor.parameters())
        in_backbone = [p for p in self.parameters if p in backbone]
        others = [p for p in self.parameters if p not in backbone]
        peaks = [(in_backbone, training.lr * training.backbone_lr_factor), (others, training.lr)]
        groups = [{"params": group, "peak": peak} for group, peak in peaks if group]
        options: dict[str, Any] = {"weight_decay": training.weight_decay, "foreach": True}
        if training.optimizer == "sgd":
            options["momentum"] = training.momentum
        self.inner = _KINDS[training.optimizer](groups, **options)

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


class Optimizers:
    """The optimisers of one task, by name. Each is made when its phase first runs."""

    def __init__(self) -> None:
        self._made: dict[str, PhaseOptimizer] = {}
        self._loaded: dict[str, Tensors] = {}
        """States from a checkpoint, until their optimisers are made again."""

    def get(self, name: str, method: Method, phase: Phase) -> PhaseOptimizer:
        """Return the optimiser of that name, with any state that was loaded or carried over."""
        if name not in self._made:
            self._made[name] = PhaseOptimizer(name, method, phase)
            carried, names = self._loaded.pop(_CARRIED, {}), _names(method)
            numbers = {names.get(p): n for n, p in enumerate(phase.parameters)}
            self._made[name].load_state_dict(self._loaded.pop(name, _renamed(carried, numbers)))
        return self._made[name]

    def end_task(self, method: Method, *, carry: bool) -> None:
        """Drop the optimisers. With `carry`, the next task's first keeps the last one's state."""
        made, self._made, self._loaded = self._made, {}, {}
        if carry and made:
            last, names = list(made.values())[-1], _names(method)
            # By name, since the parameters' order changes as the head grows.
            keys = {str(n): names.get(p) for n, p in enumerate(last.parameters)}
            self._loaded[_CARRIED] = _renamed(last.state_dict(), keys)

    def state_dict(self) -> Tensors:
        states = self._loaded | {name: made.state_dict() for name, made in self._made.items()}
        return {key: t for name, state in states.items() for key, t in under(name, state).items()}

    def load_state_dict(self, tensors: Tensors) -> None:
        for key, tensor in tensors.items():
            name, _, entry = key.rpartition("/")
            self._loaded.setdefault(name, {})[entry] = tensor


def _names(method: Method) -> dict[nn.Parameter, str]:
    return {parameter: name for name, parameter in method.named_parameters()}


def _renamed(state: Tensors, new_keys: Mapping[Any, object]) -> Tensors:
    """Return the state of the parameters that have a new key, under that key."""
    renamed = {}
    for key, tensor in state.items():
        parameter, _, entry = key.rpartition(".")
        if new_keys.get(parameter) is not None:
            renamed[f"{new_keys[parameter]}.{entry}"] = tensor
    return renamed


def train_only(method: nn.Module, parameters: list[nn.Parameter]) -> None:
    """Freeze all but `parameters`. A module whose parameters are all frozen goes to eval mode."""
    trained = set(parameters)
    for parameter in method.parameters():
        parameter.requires_grad_(parameter in trained)
    method.train()
    for module in method.modules():
        held = list(module.parameters()) if module.training else []
        if held and trained.isdisjoint(held):
            module.eval()
