"""The interventions behind `evaluation.explain`, on any torch module.

An `Explainer` keeps the tensors that ended the last task. At an evaluation it puts some of them
back, or recomputes the normalisation statistics, scores the old tasks, and restores the network.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from stabgap import heartbeat
from stabgap.errors import SpecError
from stabgap.evaluation.classifiers.base import Classifier, Fitter
from stabgap.evaluation.drop_parts import ALL_CHANGES, Changes, Explanation, cause_parts
from stabgap.evaluation.entries import classifier_entries
from stabgap.evaluation.metrics import mean_accuracy
from stabgap.evaluation.predictions import Predictions
from stabgap.evaluation.scoring import (
    ByLayer,
    ClassLayout,
    Labels,
    Observation,
    Sample,
    among_first_classes,
)
from stabgap.nets.loss_scale import LossScale
from stabgap.runtime import fetched, float64_device, sent
from stabgap.state_dicts import Saved, Tensors, under, within

_GRADIENT_EXAMPLES = 256
"""Of the old tasks, and as many of the new one."""
_STATISTICS_EXAMPLES = 1024
"""More would hardly change a mean or a variance."""
_REPRODUCED_WITHIN = 0.01
"""Earlier tensors must give the earlier accuracy. Rounding can change a few answers."""
_BACKBONE = ("weights", "statistics")


@dataclass(frozen=True)
class Network:
    """A model in eval mode, divided into a backbone and a head.

    Args:
        module: The whole model.
        head: The module within it that takes the features.
        features: Runs the backbone on one batch, and returns the head's input as N × d.
        logits: Runs the head on features, and returns the scores of the first so many classes,
            in the order in which the run met them.
        outside: Parameters outside `module` that reach its features, as through a hook.
        loss_scale: Takes the gradients, which need a scale in fp16.
        for_inference: Returns a context in which `features` is faster, and no tensor may change.
    """

    module: nn.Module
    head: nn.Module
    features: Callable[[Any], Tensor]
    logits: Callable[[Tensor, int], Tensor]
    outside: Sequence[Tensor] = ()
    loss_scale: LossScale = field(default_factory=lambda: LossScale(needed=False))
    for_inference: Callable[[], AbstractContextManager[None]] = nullcontext

    @cached_property
    def norms(self) -> list[_NormBase]:
        """The backbone's layers that normalise by running statistics."""
        of_head = set(self.head.modules())
        layers = [layer for layer in self.module.modules() if layer not in of_head]
        return [n for n in layers if isinstance(n, _NormBase) and n.running_mean is not None]

    @cached_property
    def tensors(self) -> dict[str, Tensors]:
        """Every parameter and buffer by name, under `weights`, `statistics` or `old_rows`."""
        of_head = {*self.head.parameters(), *self.head.buffers()}
        of_norms = {buffer for norm in self.norms for buffer in norm.buffers()}
        found: dict[str, Tensors] = {"weights": {}, "statistics": {}, "old_rows": {}}
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if tensor in of_head:
                found["old_rows"][name] = tensor
            else:
                found["statistics" if tensor in of_norms else "weights"][name] = tensor
        found["weights"] |= {f"outside/{n}": tensor for n, tensor in enumerate(self.outside)}
        return found


@dataclass(frozen=True)
class ExamplesSoFar:
    """Examples of all tasks so far, which can be passed through a network again.

    Args:
        labels: Their classes, numbered in the order in which the run met them.
        tasks: Their tasks from 0, or None where a `Sample` needs none.
        batches: Given arrays of positions among these examples, yields the input for each array.
        batch_size: The most examples in one pass without gradients.
    """

    labels: Labels
    tasks: Labels | None
    batches: Callable[[Sequence[Labels]], Iterable[Any]]
    batch_size: int

    def sample(self, rows: Labels, features: Tensor | None = None) -> Sample:
        """Return the examples at these positions, with their final features if given."""
        by_layer: ByLayer = {} if features is None else {None: features}
        tasks = None if self.tasks is None else self.tasks[rows]
        return Sample({"live": by_layer}, self.labels[rows], tasks)

    def embed(self, network: Network, rows: Labels) -> Tensor:
        """Return the features of the examples at these positions."""
        parts = []
        with network.for_inference():
            for batch in self.batches(_in_batches(rows, self.batch_size)):
                parts.append(network.features(batch))
                heartbeat.beat()
        return torch.cat(parts)


def check_explainable(classifiers: Sequence[Classifier.Config], field: str) -> None:
    """Refuse to explain a run that does not score the head, whose fall is what is explained."""
    if classifier_entries(["head"])[0] not in classifiers:
        raise SpecError(field, "this explains the head's fall; add head to the classifiers.")


def passes_to_explain(module: nn.Module, old_test: int, old_train: int, new_train: int) -> int:
    """Estimate the work of explaining an evaluation of so many examples, in forward passes of one.

    A pass with gradients counts as three.
    """
    passes = 3 * (min(old_train, _GRADIENT_EXAMPLES) + min(new_train, _GRADIENT_EXAMPLES))
    if any(isinstance(layer, _NormBase) for layer in module.modules()):
        # Two mixtures of weights and statistics are scored, and so are fresh statistics.
        passes += 3 * old_test + old_train + min(old_train, _STATISTICS_EXAMPLES)
    return passes


class Explainer:
    """Finds the statistics' part of a fall, its causes, and the gradients on old and new examples.

    Call `explain` at evaluations, and hand its result to the scorer in `Observation.explanation`.
    At a task's end, call `end_task` after it. Both leave the network as it was. The old tasks'
    examples must be the same ones throughout.

    Args:
        classifiers: The run's classifiers. Statistics are recomputed only if it has the oracle.
        gradient_batch_size: The most examples in one backward pass.
    """

    def __init__(self, classifiers: Sequence[Classifier.Config], gradient_batch_size: int) -> None:
        (self._oracle,) = classifier_entries(["nmc_oracle"])
        self._has_oracle = self._oracle in classifiers
        self._gradient_batch_size = gradient_batch_size
        self.obstacle: str | None = None
        """Why the view `cause` is missing from the current task, as a clause."""
        self._ended: dict[str, Tensors] = {}
        """The network's tensors at the last task's end."""
        self._before = 0.0
        self._fresh_before: float | None = None
        self._ended_features: Tensor | None = None
        """Of the old tasks' test examples, made when first needed."""

    @torch.no_grad()
    def explain(
        self, network: Network, observation: Observation, test: ExamplesSoFar, train: ExamplesSoFar
    ) -> Explanation | None:
        """Explain the fall at one evaluation, or return None in the first task.

        Args:
            network: The model that made the observation.
            observation: It needs the head's logits. Final features in it save a pass.
            test: The observation's test examples, in the same order.
            train: Training examples of all tasks so far.
        """
        if not self._ended:
            return None
        old = _Tasks(observation, observation.layout.old, test, train)
        self.obstacle = self.obstacle or self._mismatch(network) or self._check(network, old)
        changed = set(_BACKBONE) if self.obstacle else self._changed(network)
        fresh_fall = None
        if self._fresh_before is not None and network.norms:
            fresh_fall = 0.0
            if "weights" in changed:
                fresh_fall = self._fresh_before - self._fresh_accuracy(network, old)
        cause = {} if self.obstacle else cause_parts(self._accuracies(network, old, changed))
        # No update follows a task's end, and what the next task will train is not known.
        gradients = {} if observation.at.task_end else self._gradients(network, old)
        return Explanation(fresh_fall, cause, gradients)

    @torch.no_grad()
    def end_task(
        self, network: Network, observation: Observation, test: ExamplesSoFar, train: ExamplesSoFar
    ) -> None:
        """Remember a task's end, which the next task's falls are measured from.

        The arguments are those of `explain`.
        """
        tasks = _Tasks(observation, observation.layout, test, train)
        recomputed = self._has_oracle and network.norms
        self._fresh_before = self._fresh_accuracy(network, tasks) if recomputed else None
        self._before = tasks.accuracy(observation.logits["live"])
        self._ended = {
            part: {name: tensor.detach().clone() for name, tensor in tensors.items()}
            for part, tensors in network.tensors.items()
        }
        self.obstacle = self._ended_features = None

    def state_dict(self) -> Saved:
        tensors: Tensors = {}
        for part, ended in self._ended.items():
            tensors |= under(part, ended)
        header = {"before": self._before, "fresh_before": self._fresh_before}
        return tensors, header | {"obstacle": self.obstacle, "parts": list(self._ended)}

    def load_state_dict(self, tensors: Tensors, header: Mapping[str, Any]) -> None:
        self._ended = {part: within(part, tensors) for part in header["parts"]}
        self._before, self._fresh_before = header["before"], header["fresh_before"]
        self.obstacle = header["obstacle"]

    # The statistics' part

    def _fresh_accuracy(self, network: Network, tasks: "_Tasks") -> float:
        """Score these tasks by their own oracle, with statistics from their training examples."""
        train, rows = tasks.train, tasks.train_rows
        with _fresh_statistics(network, train, rows):
            seen = train.sample(rows, train.embed(network, rows))
            features = tasks.test.embed(network, tasks.test_rows)
        oracle = Fitter(self._oracle)
        oracle.fit(replace(tasks.observation, layout=tasks.layout, seen=seen).fit_data(oracle))
        return tasks.accuracy(oracle.scores(features.to(float64_device(features.device))))

    # The view `cause`

    def _mismatch(self, network: Network) -> str | None:
        """Say why the earlier tensors do not fit the network, if they do not."""
        for part in _BACKBONE:
            now, then = network.tensors[part], self._ended[part]
            if now.keys() != then.keys() or any(now[n].shape != then[n].shape for n in now):
                return "the backbone has grown or changed its form"
        head = network.tensors["old_rows"]
        for name, then_rows in self._ended["old_rows"].items():
            if name not in head or head[name].shape[1:] != then_rows.shape[1:]:
                return "the head has changed its form"
        return None

    def _check(self, network: Network, old: "_Tasks") -> str | None:
        """Once a task, see that the earlier tensors bring the earlier network back."""
        if self._ended_features is not None:
            return None
        with self._as_it_was(network, self._ended):
            self._ended_features = old.test.embed(network, old.test_rows)
            accuracy = old.accuracy(network.logits(self._ended_features, old.layout.classes))
        if abs(accuracy - self._before) > _REPRODUCED_WITHIN:
            return "the earlier weights do not give the earlier accuracy, so more has changed"
        return None

    def _changed(self, network: Network) -> set[str]:
        """Return the parts of the backbone that differ from the last task's end."""
        return {part for part in _BACKBONE if any(self._differences(network, [part]))}

    def _differences(
        self, network: Network, parts: Iterable[str]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each tensor of these parts that has changed, with its earlier values."""
        for part in parts:
            for name, then in self._ended[part].items():
                now = network.tensors[part][name]
                if not torch.equal(now, then.to(now)):
                    yield now, then

    def _accuracies(
        self, network: Network, old: "_Tasks", backbone: set[str]
    ) -> dict[Changes, float]:
        """Score the old tasks with each set of causes as it is now, and the rest as it was.

        What has not changed is never swapped, so its part is exactly 0 however a pass rounds.
        """
        observation, classes = old.observation, old.observation.layout.classes
        rows, old_classes = sent(old.test_rows, observation.device), old.layout.classes
        changed = frozenset({*backbone, "old_rows"})
        if classes > old_classes:
            changed |= {"new_classes"}

        features = {frozenset[str](): self._ended_features}
        if (known := observation.test.features.get("live", {}).get(None)) is not None:
            features[frozenset(backbone)] = known[rows]
        accuracies = {
            frozenset[str](): self._before,
            changed: old.accuracy(observation.logits["live"][rows]),
        }
        for present in dict.fromkeys(changes & backbone for changes in ALL_CHANGES):
            if (h := features.get(present)) is None:
                with self._as_it_was(network, backbone - present):
                    h = old.test.embed(network, old.test_rows)
            now = network.logits(h, classes)
            with self._as_it_was(network, ["old_rows"]):
                then = network.logits(h, old_classes)
            for changes in ALL_CHANGES:
                if changes <= changed and changes & backbone == present:
                    logits = now[:, :old_classes] if "old_rows" in changes else then
                    if "new_classes" in changes:
                        logits = torch.cat([logits, now[:, old_classes:]], 1)
                    if changes not in accuracies:
                        accuracies[changes] = old.accuracy(logits)
        return {changes: accuracies[changes & changed] for changes in ALL_CHANGES}

    def _as_it_was(self, network: Network, parts: Iterable[str]) -> AbstractContextManager[None]:
        return _holding(list(self._differences(network, parts)))

    # The gradients

    def _gradients(self, network: Network, old: "_Tasks") -> dict[str, float]:
        """Compare the gradients of the cross-entropy on the old tasks and on the new one."""
        trained = [p for p in (*network.module.parameters(), *network.outside) if p.requires_grad]
        new_rows = np.setdiff1d(np.arange(len(old.train.labels)), old.train_rows)
        if not (trained and len(new_rows)):
            return {}
        on_old, on_new = (
            self._gradient(network, trained, old.observation.layout, old.train, rows)
            for rows in (old.train_rows, new_rows)
        )

        def dot(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
            products = [(a * b).sum() for a, b in zip(first, second, strict=True)]
            return math.fsum(map(float, fetched(products)))

        old_norm, new_norm = math.sqrt(dot(on_old, on_old)), math.sqrt(dot(on_new, on_new))
        lengths = old_norm * new_norm
        cosine = dot(on_old, on_new) / lengths if 0 < lengths < math.inf else math.nan
        return {"grad_norm_old": old_norm, "grad_norm_new": new_norm, "grad_cosine": cosine}

    def _gradient(
        self,
        network: Network,
        trained: Sequence[Tensor],
        layout: ClassLayout,
        train: ExamplesSoFar,
        rows: Labels,
    ) -> list[Tensor]:
        rows = _shuffled(rows)[:_GRADIENT_EXAMPLES]
        plan = _in_batches(rows, self._gradient_batch_size)
        totals = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in trained]
        for positions, batch in zip(plan, train.batches(plan), strict=True):
            labels = train.labels[positions]
            with torch.enable_grad():
                logits = network.logits(network.features(batch), layout.classes).float()
                if layout.task_given and layout.homes is not None:
                    of_other_tasks = layout.homes != layout.homes[labels, None]
                    logits = logits.masked_fill(sent(of_other_tasks, logits.device), -torch.inf)
                loss = F.cross_entropy(logits, sent(labels, logits.device), reduction="sum")
            if loss.requires_grad:
                gradients = network.loss_scale.grad(loss, trained)
                for total, gradient in zip(totals, gradients, strict=True):
                    total.add_(gradient, alpha=1 / len(rows))
        return totals


class _Tasks:
    """The examples of an observation's first tasks, which `layout` describes."""

    def __init__(
        self,
        observation: Observation,
        layout: ClassLayout,
        test: ExamplesSoFar,
        train: ExamplesSoFar,
    ) -> None:
        self.observation, self.layout, self.test, self.train = observation, layout, test, train
        whole = observation.layout
        tested, trained = whole.test_tasks(test.labels, test.tasks), train.tasks
        if trained is None:
            trained = whole.test_tasks(train.labels, None)
        assert trained is not None
        self.train_rows = np.flatnonzero(trained < layout.tasks)
        self.test_rows = np.arange(len(test.labels))
        if tested is not None:
            self.test_rows = np.flatnonzero(tested < layout.tasks)

    def accuracy(self, scores: Tensor) -> float:
        """Return the mean of the tasks' accuracies, from scores of their test examples."""
        observation = self.observation
        # A mixture of two networks can overflow, which must not end the run.
        scores = scores.masked_fill(scores.isnan(), -torch.inf)
        scores = among_first_classes(scores, observation.layout.classes)
        scored = replace(
            observation, test=self.test.sample(self.test_rows), logits={"live": scores}
        )
        predictions = Predictions(scored, ["head"], 1)
        predictions.add_scores(0, scores)
        predictions.end_evaluation(observation.at)
        predictions.fetch(1)
        return float(mean_accuracy(predictions.counts()[0], self.layout.tasks)[0])


@contextmanager
def _fresh_statistics(network: Network, train: ExamplesSoFar, rows: Labels) -> Iterator[None]:
    """Normalise by the mean of the statistics of shuffled batches of these examples."""
    # A batch of one class would hide the variance between classes, and one example has none.
    rows = _shuffled(rows)[:_STATISTICS_EXAMPLES]
    plan = _in_batches(np.resize(rows, max(len(rows), 2)), max(train.batch_size, 4))
    buffers = network.tensors["statistics"].values()
    with _holding([(buffer, torch.zeros_like(buffer)) for buffer in buffers]):
        with ExitStack() as restore:
            for norm in network.norms:
                restore.callback(setattr, norm, "momentum", norm.momentum)
                restore.callback(setattr, norm, "training", norm.training)
            for number, batch in enumerate(train.batches(plan), 1):
                for norm in network.norms:
                    norm.training, norm.momentum = True, 1 / number
                network.features(batch)
                heartbeat.beat()
        yield


@contextmanager
def _holding(values: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Give each tensor other values inside the block, and its own again afterwards."""
    # Autograd does not see a write through `data`, so a graph that awaits its backward stays valid.
    with ExitStack() as restore:
        restore.callback(torch.clear_autocast_cache)
        for tensor, value in values:
            if value.shape == tensor.shape:
                restore.callback(tensor.data.copy_, tensor.detach().clone())
                tensor.data.copy_(value)
            else:  # a head that has gained rows
                restore.callback(setattr, tensor, "data", tensor.data)
                tensor.data = value.to(tensor)
        torch.clear_autocast_cache()
        yield


def _shuffled(rows: Labels) -> Labels:
    """Mix the rows, in the same way at every evaluation."""
    return np.random.default_rng(0).permutation(rows)


def _in_batches(rows: Labels, most: int) -> list[Labels]:
    """Cut the rows into batches whose sizes differ by at most one."""
    return np.array_split(rows, math.ceil(len(rows) / most))
