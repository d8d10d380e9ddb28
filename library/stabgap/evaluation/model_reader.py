"""Runs a user's model over a user's loaders, for `Monitor.observe_model`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from stabgap.errors import DataError, suggest
from stabgap.evaluation.features import pooled
from stabgap.evaluation.monitor_checks import labels_of
from stabgap.evaluation.scoring import ByLayer, Labels, Layer

ModuleOrName = nn.Module | str
"""A module of the model, or its dotted name."""


@dataclass(frozen=True)
class ModelOutputs:
    """What a model made of one loader's images."""

    features: ByLayer
    labels: Labels
    logits: Tensor | None
    before: ByLayer
    """The same images through an earlier model, if one was given."""
    tasks: Labels | None

    @property
    def sample(self) -> tuple[ByLayer, Labels] | tuple[ByLayer, Labels, Labels]:
        pair = self.features, self.labels
        return pair if self.tasks is None else (*pair, self.tasks)


@dataclass(frozen=True)
class ModelReader:
    """A user's model, and the modules at which its features are taken."""

    model: nn.Module
    taps: dict[Layer, str]
    """The module that gives each layer's features; for None, the module that takes them."""
    guessed: bool
    """The user did not name the head."""

    @classmethod
    def of(
        cls,
        model: nn.Module,
        head: ModuleOrName | None,
        layers: Sequence[ModuleOrName],
        wanted: Iterable[Layer],
    ) -> Self:
        if not isinstance(model, nn.Module):
            raise DataError(f"model is a {type(model).__name__}; give a torch.nn.Module.")
        taps: dict[Layer, str] = {}
        for layer in wanted:
            if layer is None:
                taps[layer] = _name_of("head", _last_linear(model) if head is None else head, model)
            elif layer <= len(layers):
                taps[layer] = _name_of("layers", layers[layer - 1], model)
            else:
                raise DataError(
                    f"a classifier reads layer {layer}, but layers lists {len(layers)}; "
                    "list the modules whose outputs are layers 1, 2 and so on."
                )
        return cls(model, taps, head is None)

    @property
    def device(self) -> torch.device:
        tensors = chain(self.model.parameters(), self.model.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    def copy(self) -> Self:
        return replace(self, model=deepcopy(self.model))

    @torch.no_grad()
    def read(
        self,
        name: str,
        batches: Any,
        has_tasks: bool,
        *,
        logits: bool = False,
        earlier: Self | None = None,
    ) -> ModelOutputs:
        form = "(images, labels, tasks)" if has_tasks else "(images, labels)"
        if isinstance(batches, Tensor) or not isinstance(batches, Iterable):
            raise DataError(f"{name} must be a loader: it yields batches of {form}.")
        now, before, labels, tasks, outputs, device = [], [], [], [], [], self.device
        for batch in batches:
            whole = isinstance(batch, tuple | list) and len(batch) >= 2 + has_tasks
            if not (whole and isinstance(batch[0], Tensor)):
                raise DataError(f"{name}'s batches must each begin with {form}.")
            x = batch[0].to(device)
            labels.append(labels_of(f"{name}'s labels", batch[1]))
            if has_tasks:
                tasks.append(labels_of(f"{name}'s tasks", batch[2]))
            if earlier:  # a copy, since a model may change its input in place
                before.append(earlier._forward(x.clone())[0])
            features, output = self._forward(x)
            now.append(features)
            if logits:
                outputs.append(_tensor("the model's output", output))
        if not labels:
            raise DataError(f"{name} gave no batches; give a loader that can be read many times.")
        joined = torch.cat(outputs) if logits else None
        all_tasks = np.concatenate(tasks) if has_tasks else None
        return ModelOutputs(
            _joined(now), np.concatenate(labels), joined, _joined(before), all_tasks
        )

    def _forward(self, x: Tensor) -> tuple[ByLayer, Any]:
        caught: dict[Layer, list[Tensor]] = defaultdict(list)
        heads = []

        def catch(layer: Layer, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            if layer is None:
                heads.append(output)
                output = _tensor("the head's input", inputs[0] if inputs else None).flatten(1)
            # A copy, since the next module may work in place.
            caught[layer].append(pooled(_tensor(f"layer {layer}'s output", output)).clone())

        with _in_eval_mode(self.model), ExitStack() as hooks:
            for layer, name in self.taps.items():
                module = self.model.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(partial(catch, layer)))
            output = self.model(x)
        for layer, name in self.taps.items():
            if len(caught[layer]) != 1:
                raise DataError(
                    f"the module {name!r} ran {len(caught[layer])} times in one forward pass; "
                    f"name one that runs once in {'head=' if layer is None else 'layers='}."
                )
        if self.guessed and heads and heads[0] is not output:
            raise DataError(
                f"the model's output is not that of its last linear layer, {self.taps[None]!r}; "
                "pass head=, the module whose input is the features."
            )
        return {layer: outputs[0] for layer, outputs in caught.items()}, output


def generators_of(loaders: Iterable[Any]) -> list[torch.Generator]:
    """Find the generators that reading the loaders draws from, which training may share."""
    owners = list(loaders)
    owners += [getattr(owner, "batch_sampler", None) for owner in owners]
    owners += [getattr(owner, "sampler", None) for owner in owners]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Set the flags directly, since a model's own `train` may do more, such as merging adapters."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def _last_linear(model: nn.Module) -> nn.Module:
    if linear := [module for module in model.modules() if isinstance(module, nn.Linear)]:
        return linear[-1]
    raise DataError(
        "the model has no linear layer; pass head=, the module that takes the features."
    )


def _name_of(argument: str, part: ModuleOrName, model: nn.Module) -> str:
    modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if part is module or part == name:
            return name
    if isinstance(part, str):
        raise DataError(f"{argument}: the model has no module {part!r}; {suggest(part, modules)}")
    raise DataError(f"{argument}: this {type(part).__name__} is not one of the model's modules.")


def _tensor(what: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise DataError(f"{what} is a {type(value).__name__}, not a tensor; use Monitor.observe.")
    return value


def _joined(batches: list[ByLayer]) -> ByLayer:
    return {layer: torch.cat([batch[layer] for batch in batches]) for layer in (batches or [{}])[0]}
