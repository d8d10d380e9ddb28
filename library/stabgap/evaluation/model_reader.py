"""Runs a user's model over batches, and finds its logits and features, whatever form they have."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

from stabgap.errors import DataError, suggest
from stabgap.evaluation.features import pooled
from stabgap.evaluation.monitor_batches import Batch, Inputs, argument_names, described, picked
from stabgap.evaluation.monitor_isolation import device_of, uncompiled
from stabgap.evaluation.scoring import ByLayer, Layer
from stabgap.state_dicts import Tensors

T = TypeVar("T")
ModuleOrName = nn.Module | str
"""A module of the model, or its dotted name."""
OutputPart = str | int | Callable[[Any], Tensor]
"""A key, attribute or position in the model's output, or a function of that output."""
Channels = Literal["first", "last"]

_CHANNELS_FIRST = (_ConvNd, _NormBase, nn.GroupNorm)
_NAME_THE_HEAD = (
    "pass head=, the module whose input is the features, or features=, their place in the output."
)


@dataclass(frozen=True)
class ModelForm:
    """What the user said of a model. `Monitor.observe_model` describes each field."""

    head: ModuleOrName | None = None
    layers: Sequence[ModuleOrName] = ()
    logits: OutputPart | None = None
    features: OutputPart | None = None
    channels: Channels | None = None


@dataclass(frozen=True)
class ModelOutputs:
    """What a model made of one loader's examples."""

    features: ByLayer
    labels: NDArray[Any]
    logits: Tensor | None
    before: ByLayer
    """The same examples through an earlier model, if one was given."""
    tasks: NDArray[Any] | None

    @property
    def sample(self) -> tuple[Any, ...]:
        pair = self.features, self.labels
        return pair if self.tasks is None else (*pair, self.tasks)


@dataclass(frozen=True)
class _HeadCall:
    """A call of a module that may be the head."""

    name: str
    given: Tensor
    features: Tensor
    """A copy of `given`, since a later module may work in place."""
    output: Any


@dataclass
class _Pass:
    """What the hooks saw in one forward pass."""

    inputs: Inputs
    rows: int
    heads: list[_HeadCall] = field(default_factory=list)
    layers: dict[int, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    last_weighted: nn.Module | None = None
    """The latest module whose weights say how many channels there are."""


@dataclass(frozen=True)
class ModelReader:
    """A user's model, and the places at which its features are taken. It must be in eval mode."""

    model: nn.Module
    form: ModelForm
    head: str | None
    """The head's name, if the user gave it."""
    layers: Mapping[int, str]
    reads_final: bool
    """Whether the final features are wanted."""

    @classmethod
    def of(cls, given: nn.Module, form: ModelForm, wanted: Iterable[Layer]) -> Self:
        model, wanted = unwrapped(given), list(wanted)
        if form.channels not in (None, "first", "last"):
            raise DataError(f'channels is {form.channels!r}; give "first" or "last".')
        numbers = [layer for layer in wanted if layer is not None]
        if max(numbers, default=0) > len(form.layers):
            raise DataError(
                f"a classifier reads layer {max(numbers)}, but layers lists {len(form.layers)}; "
                "list the modules whose outputs are layers 1, 2 and so on."
            )
        needs_hooks = numbers or (None in wanted and form.features is None)
        if needs_hooks and isinstance(model, torch.jit.ScriptModule):
            raise DataError(
                "a TorchScript model cannot show its modules' inputs; give the model from before "
                "it was scripted, or have it return its features and pass features=."
            )
        head = None
        if form.head is not None and not isinstance(model, torch.jit.ScriptModule):
            head = _name_of("head", form.head, given, model)
        layers = {n: _name_of("layers", form.layers[n - 1], given, model) for n in numbers}
        return cls(model, form, head, layers, None in wanted)

    def copy(self) -> Self:
        return replace(self, model=deepcopy(self.model))

    def tensors(self) -> Tensors:
        return dict(chain(self.model.named_parameters(), self.model.named_buffers()))

    def with_tensors(self, tensors: Tensors) -> Self:
        """Return a copy that has an earlier model's tensors, of whatever shapes."""
        copied = self.copy()
        if (present := copied.tensors()).keys() != tensors.keys():
            raise DataError(
                "the model has gained or lost modules since the last task's end, so a resumed "
                "Monitor cannot rebuild that model; leave sdc and ldc out, or use observe."
            )
        for name, tensor in present.items():
            tensor.data = tensors[name].to(tensor.device, copy=True)
        return copied

    def find_head(self, batch: Batch) -> tuple[str, torch.Size]:
        """Return the head's name, and the shape of one example's input to it."""
        with replace(self, layers={}, reads_final=True)._passing() as passed:
            call = self._head_call(*passed(batch))
        if call is None:
            raise DataError("explain needs the model's head; pass head=, or leave explain off.")
        return call.name, call.given.shape[1:]

    def read(
        self, batches: Iterable[Batch], *, logits: bool = False, earlier: Self | None = None
    ) -> ModelOutputs:
        now, before, outputs, labels, tasks = [], [], [], [], []
        with self.running() as run, ExitStack() as stack:
            run_earlier = earlier and stack.enter_context(earlier.running())
            for batch in batches:
                labels.append(batch.labels)
                if batch.tasks is not None:
                    tasks.append(batch.tasks)
                if run_earlier:
                    before.append(run_earlier(batch, False)[0])
                features, output = run(batch, logits)
                now.append(features)
                if output is not None:
                    outputs.append(output)
        return ModelOutputs(
            _joined_layers(now),
            np.concatenate(labels),
            _joined("logits", outputs) if logits else None,
            _joined_layers(before),
            np.concatenate(tasks) if tasks else None,
        )

    @contextmanager
    def running(self) -> Iterator[Callable[[Batch, bool], tuple[ByLayer, Tensor | None]]]:
        """Hook the model, and give a function from a batch to its features and its logits."""
        with self._passing() as passed:

            def run(batch: Batch, wants_logits: bool) -> tuple[ByLayer, Tensor | None]:
                output, seen = passed(batch)
                features: ByLayer = {
                    layer: _only(seen.layers[layer], name, "layers")
                    for layer, name in self.layers.items()
                }
                if self.reads_final:
                    features[None] = self._features(output, seen)
                return features, self._logits(output, seen) if wants_logits else None

            yield run

    @contextmanager
    def _passing(self) -> Iterator[Callable[[Batch], tuple[Any, _Pass]]]:
        seen: _Pass | None = None

        def passed(batch: Batch) -> tuple[Any, _Pass]:
            nonlocal seen
            seen = _Pass(moved_to(self.model, batch).inputs, len(batch.labels))
            try:
                return called(self.model, seen.inputs), seen
            finally:
                seen = None

        def hook(
            note: Callable[..., None], module: nn.Module, args: Any, named: Any, output: Any
        ) -> None:
            if seen:
                note(seen, module, next(iter([*args, *named.values()]), None), output)

        with uncompiled(), ExitStack() as hooks:
            for module, note in self._notes():
                handle = module.register_forward_hook(partial(hook, note), with_kwargs=True)
                hooks.enter_context(handle)
            yield passed

    def _notes(self) -> Iterator[tuple[nn.Module, Callable[..., None]]]:
        """Yield each module to hook, with what to note of its calls."""
        for name, module in self.model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            if self.layers and _channels_of(module):
                yield module, _note_weighted
            if not (self.head and self.reads_final) and (
                widths := _possible_widths(module, self.model)
            ):
                yield module, partial(_note_possible_head, name, widths)
        if self.head is not None and self.reads_final:
            yield self._hookable("head", self.head), partial(_note_head, self.head)
        for layer, name in self.layers.items():
            yield self._hookable("layers", name), partial(_note_layer, layer, self.form.channels)

    def _hookable(self, argument: str, name: str) -> nn.Module:
        if isinstance(module := self.model.get_submodule(name), torch.jit.ScriptModule):
            raise DataError(f"{argument}: {name!r} is TorchScript; give it unscripted.")
        return module

    def _logits(self, output: Any, seen: _Pass) -> Tensor:
        logits = logits_in(output, self.form.logits, [call.given for call in seen.heads])
        if logits.ndim != 2:
            raise DataError(
                f"the model's logits have the shape {tuple(logits.shape)}, and not a row for each "
                "example; pass logits=, a function that makes one, or use observe_scores."
            )
        return logits

    def _head_call(self, output: Any, seen: _Pass) -> _HeadCall | None:
        if self.head is not None:
            return _only(seen.heads, self.head, "head")
        logits = self._logits(output, seen)
        # Modules end before those that hold them, so the first that fits is the innermost.
        for fits in (_same, _equal):
            for call in seen.heads:
                if any(fits(tensor, logits) for tensor in _tensors_in(call.output)):
                    return call
        return None

    def _features(self, output: Any, seen: _Pass) -> Tensor:
        if self.form.features is not None:
            features = picked("features", self.form.features, output, "the model's output")
            return _tensor("features: that part of the output", features).flatten(1).float()
        if call := self._head_call(output, seen):
            return call.features
        if isinstance(output, Mapping) and isinstance(output.get("features"), Tensor):
            return _tensor("features", output["features"]).flatten(1).float()
        raise DataError(
            "the model's output is not that of its last linear layer, or of another module that "
            f"looks like a head; {_NAME_THE_HEAD}"
        )


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside torch's wrappers for compiling and for several GPUs."""
    if not isinstance(model, nn.Module):
        raise DataError(f"model is a {type(model).__name__}; give a torch.nn.Module.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if "_orig_mod" in model._modules:
        return unwrapped(model.get_submodule("_orig_mod"))
    return model


def moved_to(model: nn.Module, batch: Batch) -> Batch:
    """Copy a batch to a model's device and half precision. The model may change it in place."""
    device = device_of(model)
    dtype = next((parameter.dtype for parameter in model.parameters()), None)
    halved = dtype if dtype in (torch.float16, torch.bfloat16) else None
    return batch.changed(
        lambda tensor: tensor.to(device, halved if tensor.is_floating_point() else None, copy=True)
    )


def called(model: nn.Module, inputs: Inputs) -> Any:
    """Call a model. Named inputs are keywords, unless it takes one argument of another name."""
    if isinstance(inputs, Tensor):
        return model(inputs)
    names = argument_names(model)
    return model(inputs) if len(names) == 1 and names[0] not in inputs else model(**inputs)


def logits_in(output: Any, part: OutputPart | None, features: Sequence[Tensor] = ()) -> Tensor:
    """Find the logits in a model's output: by name, or as its only matrix apart from `features`."""
    if part is not None:
        logits = picked("logits", part, output, "the model's output")
    elif isinstance(output, Mapping) and "logits" in output:
        logits = output["logits"]
    elif isinstance(output, Tensor) or hasattr(output, "logits"):
        logits = getattr(output, "logits", output)
    else:
        matrices = [tensor for tensor in _tensors_in(output) if tensor.ndim == 2]
        others = [m for m in matrices if not any(_same(m, given) for given in features)]
        logits = others[0] if len(others) == 1 else output
    if not isinstance(logits, Tensor):
        raise DataError(
            f"the model's output is {described(logits)}, and it is unclear which part is the "
            "logits; pass logits=, their key or position, or a function of the output."
        )
    return logits


# Finding the head


def _possible_widths(module: nn.Module, model: nn.Module) -> set[int]:
    """Return how wide a module's input could be, if it is a head: a side of each of its weights."""
    if module is model and any(module.children()):
        return set()
    weights = [t for t in (*module.parameters(), *module.buffers()) if not is_lazy(t)]
    shapes = [set(weight.shape) for weight in weights if weight.ndim > 1]
    # One with a single side above 1 may be a scale for each class, and says nothing.
    matrices = [set(w.shape) for w in weights if sum(side > 1 for side in w.shape) > 1]
    return set.intersection(*matrices) if matrices else set().union(*shapes)


def _note_possible_head(
    name: str, widths: set[int], seen: _Pass, module: nn.Module, given: Any, output: Any
) -> None:
    if not isinstance(given, Tensor) or given.ndim < 2 or len(given) != seen.rows:
        return
    width = given.shape[1:].numel()
    is_whole_network = any(module.children()) and any(
        _same(given, tensor) for tensor in _tensors_in(seen.inputs)
    )
    if width in widths and width in given.shape and not is_whole_network:
        _note_head(name, seen, module, given, output)


def _note_head(name: str, seen: _Pass, module: nn.Module, given: Any, output: Any) -> None:
    features = _tensor("the head's input", given).flatten(1).to(torch.float32, copy=True)
    seen.heads.append(_HeadCall(name, given, features, output))


def _same(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() and first.numel() == second.numel()


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.to(second), second)


# Averaging a layer over positions


def _channels_of(module: nn.Module) -> int | None:
    """Return how many channels one of torch's layers puts out."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return module.normalized_shape[0] if len(module.normalized_shape) == 1 else None
    if isinstance(module, (*_CHANNELS_FIRST, nn.Linear, nn.Embedding)):
        names = ("out_channels", "num_features", "num_channels", "out_features", "embedding_dim")
        return next(int(getattr(module, name)) for name in names if hasattr(module, name))
    return None


def _note_weighted(seen: _Pass, module: nn.Module, given: Any, output: Any) -> None:
    seen.last_weighted = module


def _note_layer(
    layer: int, channels: Channels | None, seen: _Pass, module: nn.Module, given: Any, output: Any
) -> None:
    if isinstance(output, tuple | list | Mapping):  # transformers' blocks put their states first
        output = next(iter(_tensors_in(output)), output)
    output = _tensor(f"layer {layer}'s output", output)
    if output.ndim < 2 or len(output) != seen.rows:
        raise DataError(
            f"layer {layer}'s output has the shape {tuple(output.shape)} for {seen.rows} examples; "
            "name a module in layers= whose output has the examples first."
        )
    if output.ndim > 2:
        if (channels or _channel_side(layer, output.shape, seen.last_weighted)) == "first":
            output = output.movedim(1, -1) if output.ndim == 3 else output
        elif output.ndim > 3:
            output = output.movedim(-1, 1)
    mask = seen.inputs.get("attention_mask") if isinstance(seen.inputs, Mapping) else None
    if output.ndim == 3 and mask is not None and mask.shape == output.shape[:2]:
        kept = output.float().masked_fill(mask[..., None] == 0, 0)
        output = kept.sum(1) / mask.sum(1, keepdim=True)
    # A copy, since the next module may work in place.
    seen.layers[layer].append(pooled(output).clone())


def _channel_side(layer: int, shape: torch.Size, source: nn.Module | None) -> Channels:
    """Tell which axis has the channels, by the layer that made them, and by a square map."""
    count = source and _channels_of(source)
    first, last = shape[1] == count, shape[-1] == count
    if len(shape) == 4 and shape[1] != shape[2] == shape[3]:
        first, last = first or not last, False
    if first != last:
        return "first" if first else "last"
    # Three axes after a convolution over images are tokens, which may lie either way.
    if isinstance(source, _CHANNELS_FIRST if len(shape) > 3 else (nn.Conv1d, nn.BatchNorm1d)):
        return "first"
    raise DataError(
        f"layer {layer}'s output has the shape {tuple(shape)}, and it is unclear which axis has "
        'the channels; pass channels="first" or channels="last".'
    )


def _name_of(argument: str, part: ModuleOrName, given: nn.Module, model: nn.Module) -> str:
    """Return a module's name in the unwrapped model. It may be named as in the wrapped one."""
    modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    if isinstance(part, str) and part not in modules:
        part = dict(given.named_modules(remove_duplicate=False)).get(part, part)
    for name, module in modules.items():
        if part is module or part == name:
            return name
    if isinstance(part, str):
        raise DataError(f"{argument}: the model has no module {part!r}; {suggest(part, modules)}")
    raise DataError(f"{argument}: this {type(part).__name__} is not one of the model's modules.")


def _only(calls: Sequence[T], name: str, argument: str) -> T:
    if len(calls) != 1:
        raise DataError(
            f"the module {name!r} ran {len(calls)} times in one forward pass; "
            f"name one that runs once in {argument}=."
        )
    return calls[0]


def _tensors_in(value: Any) -> list[Tensor]:
    parts = value.values() if isinstance(value, Mapping) else value
    if not isinstance(value, Mapping | tuple | list):
        parts = [value]
    return [part for part in parts if isinstance(part, Tensor)]


def _tensor(what: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise DataError(f"{what} is {described(value)}, not a tensor; use Monitor.observe.")
    return value


def _joined(what: str, batches: Sequence[Tensor]) -> Tensor:
    if len(widths := {batch.shape[1] for batch in batches}) > 1:
        raise DataError(
            f"the {what} are {min(widths)} wide in one batch and {max(widths)} in another; "
            "take them after the model has pooled its positions."
        )
    return torch.cat(list(batches))


def _joined_layers(batches: Sequence[ByLayer]) -> ByLayer:
    layers = batches[0] if batches else ()
    return {layer: _joined("features", [batch[layer] for batch in batches]) for layer in layers}
