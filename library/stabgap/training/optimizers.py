"""A phase's optimiser: what it trains, at which rate, and its state for a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stabgap import registry
from stabgap.errors import StabgapError
from stabgap.methods.base import Method
from stabgap.methods.task import Phase
from stabgap.optimizers import Optimizer, optimizer_config
from stabgap.schedules import lr_factor
from stabgap.spec.schema import Training
from stabgap.state_dicts import Tensors, under

_CARRIED = "#carried"
_GROUP = "group"
_NUMBERS = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}
"""A checkpoint holds a Python number as a tensor, with its type after a colon in its name."""
_States = dict[nn.Parameter, Tensors]


class PhaseOptimizer:
    """The optimiser that a phase names, with the phase's schedule and clipping."""

    def __init__(self, name: str, method: Method, phase: Phase) -> None:
        self.name = name
        self.training, self.parameters = phase.training, list(phase.parameters)
        training, backbone = self.training, set(method.net.extractor.parameters())
        in_backbone = [p for p in self.parameters if p in backbone]
        others = [p for p in self.parameters if p not in backbone]
        peaks = [(in_backbone, training.lr * training.backbone_lr_factor), (others, training.lr)]
        config = optimizer_config(training.optimizer)
        self.rule: Optimizer = registry.find("optimizer", config.name).component(config, training)
        self.inner = self.rule.build([{"params": ps, "lr": peak} for ps, peak in peaks if ps])
        if not isinstance(self.inner, torch.optim.Optimizer):
            raise StabgapError(
                f"the optimizer {config.name} built a {type(self.inner).__name__}; its `build` "
                "must return a torch.optim.Optimizer."
            )
        self._as_built = [dict(group) for group in self.inner.param_groups]
        self._rates = [_rate_on_device(group, training) for group in self._as_built]
        self.lr = training.lr
        """The present rate, before `backbone_lr_factor`."""

    @property
    def revises_gradients(self) -> bool:
        return type(self.rule).revise_gradients is not Optimizer.revise_gradients

    def begin_epoch(self, epoch: int) -> None:
        factor = lr_factor(self.training, epoch)
        self.lr = self.training.lr * factor
        groups = zip(self.inner.param_groups, self._as_built, self._rates, strict=True)
        for group, built, on_device in groups:
            rate = built["lr"] * factor
            group["lr"] = rate if on_device is None else on_device.fill_(rate)

    def step(self) -> None:
        if self.training.clip_value:
            nn.utils.clip_grad_value_(self.parameters, self.training.clip_value)
        if self.training.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.training.clip_norm)
        for group in self.inner.param_groups:
            if group.get("fused"):
                _match_layouts(group["params"])
        self.inner.step()
        self.inner.zero_grad()

    def states(self) -> _States:
        """Return what the optimiser has gathered about each parameter."""
        return {p: self._as_tensors(self.inner.state.get(p, {})) for p in self.parameters}

    def load_states(self, states: _States) -> None:
        for group in self.inner.param_groups:
            for parameter in group["params"]:
                if state := states.get(parameter):
                    self.inner.state[parameter].update(_restored(state, parameter, group))

    def state_dict(self) -> Tensors:
        states = {str(n): state for n, state in enumerate(self.states().values())}
        # Some optimisers count their steps, or estimate a rate, in their groups.
        for n, built in enumerate(self._as_built):
            changed = {
                name: value
                for name, value in self.inner.param_groups[n].items()
                if name != "lr" and (value is not built.get(name) or isinstance(value, Tensor))
            }
            states[f"{_GROUP}{n}"] = self._as_tensors(changed)
        return _joined(states)

    def load_state_dict(self, tensors: Tensors) -> None:
        states = {}
        for owner, state in _split(tensors).items():
            if owner.startswith(_GROUP):
                group = self.inner.param_groups[int(owner.removeprefix(_GROUP))]
                group.update(_restored(state, group["params"][0], group))
            else:
                states[self.parameters[int(owner)]] = state
        self.load_states(states)

    def _as_tensors(self, state: Mapping[str, Any]) -> Tensors:
        tensors = {}
        for name, value in state.items():
            kind = type(value).__name__
            if isinstance(value, Tensor):
                tensors[name] = value
            elif kind in _NUMBERS:
                tensors[f"{name}:{kind}"] = torch.tensor(value, dtype=_NUMBERS[kind])
            elif value is not None:
                raise StabgapError(
                    f"the optimizer {self.rule.config.name} keeps a {kind} as {name!r}, which a "
                    "checkpoint cannot hold; keep each tensor or number under a name of its own."
                )
        return tensors


def _rate_on_device(group: Mapping[str, Any], training: Training) -> Tensor | None:
    """Return a tensor for a group's rate, if that lets one CUDA graph serve every epoch."""
    weight: Tensor = group["params"][0]
    wanted = training.compile and weight.is_cuda and group.get("fused")
    return torch.zeros((), device=weight.device) if wanted else None


def _match_layouts(parameters: list[nn.Parameter]) -> None:
    """Give each gradient its weight's order in memory, which torch's fused optimisers assume."""
    for weight in parameters:
        if weight.grad is not None and weight.grad.stride() != weight.stride():
            weight.grad = torch.empty_like(weight).copy_(weight.grad)


class Optimizers:
    """The optimisers of one task, by name. Each is made when its phase first runs.

    With `training.optimizer_state: keep`, a parameter starts a task with the state that it last had
    under the same kind of optimiser. Uncounted phases neither take state nor leave any.
    """

    def __init__(self, method: Method, training: Training) -> None:
        self._method, self._training = method, training
        self._made: dict[str, PhaseOptimizer] = {}
        self._loaded: dict[str, Tensors] = {}
        """States from a checkpoint, until their optimisers are made again."""
        self._carried: dict[str, _States] = {}
        """States from earlier tasks, for each kind of optimiser, until a phase takes them."""

    def get(self, name: str, phase: Phase) -> PhaseOptimizer:
        """Return the optimiser of that name, with any state that was loaded or carried over."""
        if name not in self._made:
            optimizer = self._made[name] = PhaseOptimizer(name, self._method, phase)
            if phase.counted:
                carried = self._carried.get(self._kind(optimizer), {})
                optimizer.load_states({p: carried.pop(p, {}) for p in phase.parameters})
            optimizer.load_state_dict(self._loaded.pop(name, {}))
        return self._made[name]

    def end_task(self, phases: Mapping[str, Phase]) -> None:
        """Drop the optimisers, and carry their state over if the spec keeps it.

        `phases` has the phase of each optimiser's name, in order. Those that ended before a resume
        have not been made again yet.
        """
        if self._training.optimizer_state == "keep":
            counted = [self.get(name, phase) for name, phase in phases.items() if phase.counted]
            for optimizer in counted:
                self._carried.setdefault(self._kind(optimizer), {}).update(optimizer.states())
        self._made, self._loaded = {}, {}

    def state_dict(self) -> Tensors:
        states = self._loaded | {name: made.state_dict() for name, made in self._made.items()}
        names = {parameter: name for name, parameter in self._method.named_parameters()}
        for kind, carried in self._carried.items():
            states[kind] = _joined({names[p]: state for p, state in carried.items() if p in names})
        return {key: t for name, state in states.items() for key, t in under(name, state).items()}

    def load_state_dict(self, tensors: Tensors) -> None:
        """Restore the states, once the method has grown to what it was when they were saved."""
        for key, tensor in tensors.items():
            name, _, entry = key.rpartition("/")
            self._loaded.setdefault(name, {})[entry] = tensor
        parameters = dict(self._method.named_parameters())
        for kind in [name for name in self._loaded if name.startswith(_CARRIED)]:
            states = _split(self._loaded.pop(kind))
            self._carried[kind] = {parameters[n]: states[n] for n in states if n in parameters}

    def _kind(self, optimizer: PhaseOptimizer) -> str:
        """Return the name in a checkpoint of the carried states that this optimiser can use."""
        usual = optimizer.training.optimizer == self._training.optimizer
        return _CARRIED if usual else f"{_CARRIED} by {optimizer.rule.config.name}"


def _joined(states: Mapping[str, Tensors]) -> Tensors:
    return {f"{owner}.{name}": t for owner, state in states.items() for name, t in state.items()}


def _split(tensors: Tensors) -> dict[str, Tensors]:
    states: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        owner, _, name = key.rpartition(".")
        states.setdefault(owner, {})[name] = tensor
    return states


def _restored(state: Tensors, parameter: Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored state in the form that torch's optimisers keep it in, beside a parameter."""
    restored: dict[str, Any] = {}
    for key, tensor in state.items():
        name, _, number_type = key.partition(":")
        if number_type:
            restored[name] = tensor.item()
        elif name == "step":  # torch counts on the CPU, except in these two forms
            on_device = group.get("fused") or group.get("capturable")
            restored[name] = tensor.to(parameter.device if on_device else "cpu", copy=True)
        elif tensor.shape == parameter.shape:
            # The parameter's own strides: other layouts take kernels that round otherwise.
            restored[name] = torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
        else:
            restored[name] = tensor.to(parameter.device, copy=True)
    return restored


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
