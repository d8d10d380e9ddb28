"""`Optimizer`, which a spec's `training.optimizer` names, and the built-in ones."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from stabgap import registry
from stabgap.errors import SpecError
from stabgap.registry import Component, register
from stabgap.spec.keys import tidy_keys
from stabgap.spec.schema import NameOrOptions, Positive, Training
from stabgap.spec.section import Section, build

ParameterGroups = list[dict[str, Any]]
_Decay = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Component):
    """Subclass, write `build`, and decorate with `stabgap.register`.

    The loop applies the schedule and the clipping, and checkpoints the state of what `build`
    returns. So keep whatever outlives a step there, as tensors or numbers.

    Args:
        config: The spec's `training.optimizer`, as an instance of the class's `Config`.
        training: The phase's `training` section, which has `momentum` and `weight_decay`.
    """

    kind = "optimizer"

    class Config(Section):
        name: str

    def __init__(self, config: Any, training: Training) -> None:
        self.config, self.training = config, training

    def build(self, groups: ParameterGroups) -> torch.optim.Optimizer:
        """Return a new torch optimiser. The schedule scales the `lr` of each of its groups.

        Args:
            groups: torch's parameter groups, each with its `params` and peak `lr`. The backbone's
                parameters are one group, and all others another.
        """
        raise NotImplementedError

    def revise_gradients(
        self, parameters: Sequence[nn.Parameter], backward_again: Callable[[], Tensor]
    ) -> None:
        """Change the gradients before the method sees them. Leave the weights as they were.

        Args:
            parameters: What the phase trains. Each has the loss's gradient in `grad`, or None.
            backward_again: Replaces those gradients by the same batch's at the present weights,
                and returns the loss. It changes no buffer, such as BatchNorm's statistics.
        """


@register("sgd")
class SGD(Optimizer):
    """Stochastic gradient descent, with `training.momentum`."""

    looks_ahead = False

    def build(self, groups: ParameterGroups) -> torch.optim.Optimizer:
        momentum, decay = self.training.momentum, self.training.weight_decay
        nesterov = self.looks_ahead and momentum > 0  # without momentum the two are the same
        weights = [weight for group in groups for weight in group["params"]]
        # The fused form can read its rate on the device, so a graph outlasts a change of rate.
        fused = self.training.compile and weights[0].is_cuda
        form: dict[str, Any] = {"fused": fused, "foreach": not fused}
        sgd = torch.optim.SGD(
            groups, momentum=momentum, weight_decay=decay, nesterov=nesterov, **form
        )
        # It fails if only some weights have a momentum, as when a new head joins a kept state.
        for weight in weights if fused and momentum else ():
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd


@register("nesterov")
class Nesterov(SGD):
    """Stochastic gradient descent, with Nesterov's form of `training.momentum`."""

    looks_ahead = True


@register("adam")
class Adam(Optimizer):
    """Adam, with the weight decay added to the gradient."""

    torch_class: type[torch.optim.Adam] = torch.optim.Adam

    class Config(Optimizer.Config):
        beta1: _Decay = Field(0.9, description="Share of the mean gradient kept at each update.")
        beta2: _Decay = Field(0.999, description="The same for the mean squared gradient.")
        eps: Positive = Field(1e-8, description="Added to the root of the mean squared gradient.")

    def build(self, groups: ParameterGroups) -> torch.optim.Optimizer:
        config, decay = self.config, self.training.weight_decay
        betas = (config.beta1, config.beta2)
        # The usual form reads its count of steps on the host, so it could not be replayed.
        fused = self.training.compile
        return self.torch_class(
            groups, betas=betas, eps=config.eps, weight_decay=decay, foreach=not fused, fused=fused
        )


@register("adamw")
class AdamW(Adam):
    """Adam, with the weight decay applied to the weights directly."""

    torch_class = torch.optim.AdamW


_PLAIN: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "nesterov": Nesterov,
    "adam": Adam,
    "adamw": AdamW,
}


@register("sam")
class SAM(Optimizer):
    """Sharpness-Aware Minimisation (Foret et al., 2021): steps by the gradient a little uphill."""

    class Config(Optimizer.Config):
        rho: Positive = Field(0.05, description="How far uphill the second gradient is taken.")
        base: Literal["sgd", "nesterov", "adam", "adamw"] = Field(
            "sgd", description="What makes the update; by default the method's usual optimiser."
        )

    def build(self, groups: ParameterGroups) -> torch.optim.Optimizer:
        base = _PLAIN[self.config.base]
        return base(base.Config(name=self.config.base), self.training).build(groups)

    @torch.no_grad()
    def revise_gradients(
        self, parameters: Sequence[nn.Parameter], backward_again: Callable[[], Tensor]
    ) -> None:
        reached = {p: p.grad for p in parameters if p.grad is not None}
        weights: list[Tensor] = list(reached)
        gradients = list(reached.values())
        length = nn.utils.get_total_norm(gradients).clamp(min=1e-12)
        # Copied, since taking the same move off again would not round back to the same weights.
        start = [weight.clone() for weight in weights]
        torch._foreach_add_(weights, torch._foreach_mul(gradients, self.config.rho / length))
        backward_again()
        torch._foreach_copy_(weights, start)


def optimizer_config(
    stated: NameOrOptions, field: str = "training.optimizer", usual: Any = None
) -> Optimizer.Config:
    """Look an optimiser up, and validate its options.

    Args:
        stated: Its name, or a mapping of its name and options.
        field: Where it was stated, for messages.
        usual: The optimiser that the method has by default, which SAM then builds on.
    """
    options = tidy_keys(stated, field) if isinstance(stated, Mapping) else {"name": stated}
    if not isinstance(name := options.get("name"), str):
        raise SpecError(
            field,
            f"{reprlib.repr(stated)} names no optimizer; write a name, or {{name: ..., ...}}.",
        )
    try:
        found = registry.find("optimizer", name)
    except SpecError as error:
        raise SpecError(field, error.problems[0][1]) from None
    if issubclass(found.component, SAM) and isinstance(usual, str) and usual in _PLAIN:
        options.setdefault("base", usual)
    config: Optimizer.Config = build(found.component.Config, options | {"name": found.name}, field)
    return config


def resolved_optimizer(config: Optimizer.Config) -> NameOrOptions:
    """Return an optimiser as a resolved spec holds it: a bare name only if that says everything."""
    values = config.model_dump(mode="json")
    plain = _PLAIN.get(config.name)
    if len(values) == 1 or (plain and config == plain.Config(name=config.name)):
        return config.name
    return values
