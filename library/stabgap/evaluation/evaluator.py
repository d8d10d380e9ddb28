"""Evaluating a snapshot of a run: which examples are embedded, and through which weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stabgap import seeds
from stabgap.data.inputs import Indices
from stabgap.data.source import first_of_each_class
from stabgap.data.task_stream import TaskStream
from stabgap.errors import DivergedError, StabgapError
from stabgap.evaluation import step_schedule
from stabgap.evaluation.classifiers.base import Fitter
from stabgap.evaluation.entries import build_metrics, classifier_entries
from stabgap.evaluation.explainer import ExamplesSoFar, Explainer, Network
from stabgap.evaluation.features import Embedder
from stabgap.evaluation.scoring import (
    ByLayer,
    ClassLayout,
    Moment,
    Observation,
    Role,
    Sample,
    Scorer,
)
from stabgap.nets.inference import for_inference
from stabgap.nets.net import Net, evaluating
from stabgap.runs.events import Event, log, typed
from stabgap.runtime import all_equal, float64_device, sent, separate_randomness
from stabgap.spec.schema import FIRST_CLASSIFIERS, RunSpec
from stabgap.state_dicts import FileHeader, Saved, Tensors, under, within

Examples = dict[Role, Indices]
"""Sorted indices, for each role that is needed."""

_TRAINING_ROLES: tuple[Role, ...] = ("available", "seen", "drift")
_EXPLAINER = "explainer"
"""In a checkpoint. No series has this name, since each has a slash in its own."""
_MOST_QUEUED = 256
"""Evaluations of the step series that are made before the host waits for the device."""


@dataclass(frozen=True)
class Snapshot:
    """All that an evaluation reads of a run.

    It refers to the trainer's tensors, since a copy after every update would be slow. To keep one
    while training goes on, take a `copy.deepcopy` of it.
    """

    at: Moment
    nets: Mapping[str, Net]
    """The weights as trained, `live`, and their moving average, `ema`, if a classifier reads it."""
    exemplars: Indices
    """The memory's training examples of earlier tasks."""
    method_parameters: Sequence[Tensor] = ()
    """Those outside the network. They can reach its features through a hook, as prompts do."""
    next_exemplars: Indices | None = None
    """At a task's end, the memory that it leaves, for an evaluator that `reads_memory`."""

    def feature_tensors(self, weights: str) -> list[Tensor]:
        """Return every tensor that the features of one network depend on."""
        extractor = self.nets[weights].extractor
        return [*extractor.parameters(), *extractor.buffers(), *self.method_parameters]

    def network(self) -> Network:
        """Return the live network, in the form that an `Explainer` takes."""
        net = self.nets["live"]
        hooked = any(m._forward_hooks or m._forward_pre_hooks for m in net.extractor.modules())
        return Network(
            net,
            net.head,
            features=lambda x: net.embed(x)[0],
            logits=lambda features, classes: net.head(features)[:, :classes],
            outside=self.method_parameters if hooked else (),
            loss_scale=net.loss_scale,
            for_inference=lambda: for_inference(net),
        )

    @cached_property
    def features_train(self) -> bool:
        """Whether the next update will change the features."""
        return any(tensor.requires_grad for tensor in self.feature_tensors("live"))


class Evaluator:
    """Turns snapshots into events of rows. It changes nothing in them, and keeps no network.

    Args:
        spec: The run's spec.
        data: Its examples.
        keeps_means: Whether to compute the class means that exported weights carry.
    """

    def __init__(self, spec: RunSpec, data: TaskStream, *, keeps_means: bool) -> None:
        self._seed, self._config, self._data = spec.seed, spec.evaluation, data
        config = spec.evaluation
        entries, (plain_nmc,) = classifier_entries(config.classifiers), classifier_entries(["nmc"])
        entries.sort(key=lambda entry: (*FIRST_CLASSIFIERS, entry.label).index(entry.label))
        self._online, self._has_steps = spec.training.online, step_schedule.has_step_series(config)
        self._default_schedule = config.first_steps == "auto"
        # The default schedule runs through each task, however unevenly, so it has no hole.
        stride = math.inf if self._default_schedule else max(config.every_steps, 1)
        metrics = build_metrics(config.metrics)
        scorer = self._scorer = Scorer(entries, metrics, config.from_task, stride)
        self.keeps_means = keeps_means or plain_nmc in entries
        self._exported = Fitter(plain_nmc)
        self.reads_memory = any(entry.fit_on == "memory" for entry in entries)

        self.weights = ["live", "ema"] if any(e.weights == "ema" for e in entries) else ["live"]
        """The networks that a snapshot must have."""
        self._needs: dict[Role, list[str]] = {"test": self.weights}
        """For each role that some classifier needs, the networks that embed its examples."""
        for role in _TRAINING_ROLES:
            if needing := [weights for weights in self.weights if scorer.layers(role, weights)]:
                self._needs[role] = needing
        self._embedders = {
            weights: {
                split: Embedder(inputs, [*{None, *scorer.layers("test", weights)}])
                for split, inputs in (("train", data.train), ("test", data.test))
            }
            for weights in self.weights
        }
        self._embedded_by: dict[str, tuple[bool, list[Tensor]]] = {}
        """For embedders that hold features: whether their network was frozen, and its tensors."""
        self._before: dict[str, ByLayer] = {}
        """The task's training examples, as embedded by the weights that ended the last task."""
        self._step_examples: tuple[Examples, Indices] | None = None
        """The step series' examples in this task, and the exemplars that they were chosen among."""
        self._unchecked: list[tuple[Moment, Tensor]] = []
        """Each queued evaluation, and on the device whether the network's output was finite."""
        self._layouts = [ClassLayout.after(data.layout, t + 1) for t in range(data.layout.tasks)]
        self._per_class = step_schedule.examples_per_class_of(config, data)
        self._last_task = spec.scenario.stop_after_task or data.layout.tasks
        self._explainer = None
        if config.explain:
            training = spec.training
            self._explainer = Explainer(entries, training.micro_batch_size or training.batch_size)
        self._notes: list[Event] = []

    @property
    def means(self) -> Tensor:
        """Plain NMC's class means at the last task's end, which exported weights carry."""
        return self._exported.state_dict().get("means", torch.zeros(0, 0))

    # The epoch series

    def evaluate(self, snapshot: Snapshot) -> Event:
        """Score all test examples so far, and the step series' examples where it has a point.

        That is at a task's end, and under the default schedule wherever it has not just had one.
        """
        at, needs = snapshot.at, self._needs
        unscored = self._default_schedule and self._scorer.last_step("step") < at.step
        with_steps = at.task_end or unscored
        if at.task_end:
            self.look_ahead(snapshot, min(at.task + 1, self._data.layout.tasks))
        if at.task_end and self.keeps_means:
            needs = needs | {"available": [*{"live", *needs.get("available", ())}]}
        with self._reading(snapshot):
            examples = {role: self._examples(snapshot, role) for role in needs}
            observations = self._observations(snapshot, examples, needs, with_steps=with_steps)
            if with_steps or not self._has_steps:
                observations[-1] = self._explained(snapshot, observations[-1])
            tables = self._scorer.score(observations, self._data.class_names)
            if at.task_end and self.keeps_means:
                self._exported.end_task(observations[0].fit_data(self._exported))
        if at.task_end:
            self._before, self._step_examples = {}, None
        return typed("evaluation", tables)

    def notes(self) -> list[Event]:
        """Return what the log should say of the evaluations since the last call."""
        notes, self._notes = self._notes, []
        return notes

    def look_ahead(self, snapshot: Snapshot, last_task: int) -> None:
        """Score the later tasks up to `last_task` for forward transfer, if they add no classes."""
        data, later = self._data, range(snapshot.at.task + 1, last_task + 1)
        if not later or data.layout.homes is not None or any(data.layout.sizes[1:]):
            return
        examples = {role: self._examples(snapshot, role) for role in self._needs}
        examples["test"] = np.unique(np.concatenate([data.test_of(task) for task in later]))
        with self._reading(snapshot):
            for observation in self._observations(snapshot, examples, self._needs, with_steps=True):
                self._scorer.look_ahead(observation, last_task)

    def before_next_task(self, ended: Snapshot) -> None:
        """Embed the next task's training examples, for the classifiers that follow their drift."""
        if "drift" not in self._needs:
            return
        indices = self._data.train_of(ended.at.task + 1)
        with self._reading(ended):
            for weights in self._needs["drift"]:
                features = self._embedders[weights]["train"].features(ended.nets[weights], indices)
                layers = self._scorer.layers("drift", weights)
                self._before[weights] = {layer: features[layer] for layer in layers}

    def before_epoch(self, snapshot: Snapshot) -> None:
        """Free the features that the epoch's updates will put out of date."""
        if snapshot.features_train:
            for weights in self.weights:
                self._forget(weights)

    # The step series

    def is_step_due(self, task: int, steps_in_task: int) -> bool:
        """Return whether the step series scores the weights after this update."""
        scored = self._scorer.has_scored_task("epoch")
        return step_schedule.is_step_due(
            self._config, task, steps_in_task, online=self._online, epoch_scored=scored
        )

    def evaluate_step(self, snapshot: Snapshot) -> Iterator[Event]:
        """Queue an evaluation of the step series, and yield the rows once the queue is full."""
        # With `first_steps` alone there are few, and each is an event of its own.
        most = _MOST_QUEUED if self._config.every_steps else 1
        try:
            with self._reading(snapshot):
                examples, fresh = self._examples_for_step(snapshot), snapshot.features_train
                observation, finite = self._observe(snapshot, examples, self._needs, fresh=fresh)
                self._unchecked.append((snapshot.at, finite))
                observation = self._explained(snapshot, replace(observation, cadence="step"))
                full = self._scorer.queue(observation, most)
        except StabgapError:
            yield from self.flush()  # a classifier may have failed because training diverged
            raise
        if full:
            yield from self.flush()

    def flush(self) -> Iterator[Event]:
        """Wait for the device, and yield the queued rows up to any divergence."""
        if not self._unchecked:
            return
        (moments, finite), self._unchecked = zip(*self._unchecked, strict=True), []
        sound = [*torch.stack(finite).tolist(), False].index(False)
        if tables := self._scorer.flush(sound):
            yield typed("evaluation", tables)
        if sound < len(moments):
            raise DivergedError("the network's output", moments[sound].task, moments[sound].step)

    # Explaining a fall

    def _explained(self, snapshot: Snapshot, observation: Observation) -> Observation:
        """Add what `evaluation.explain` finds, on the examples of the observation's series."""
        if (explainer := self._explainer) is None:
            return observation
        at, splits = snapshot.at, []
        roles: tuple[Role, ...] = ("test", "seen")
        for role in roles:
            indices = self._examples(snapshot, role)
            if observation.cadence == "step":
                indices = self._step_subset(role, indices)
            splits.append(self._split(role, indices))
        network, (test, train) = snapshot.network(), splits
        with evaluating(network.module):
            explanation = explainer.explain(network, observation, test, train)
            if at.task_end and (why := explainer.obstacle):
                self._notes.append(log(f"Task {at.task} has no view `cause`, because {why}."))
            if at.task_end and at.task < self._last_task:
                explainer.end_task(network, observation, test, train)
        return replace(observation, explanation=explanation)

    def _split(self, role: Role, indices: Indices) -> ExamplesSoFar:
        inputs = self._data.test if role == "test" else self._data.train
        sample = self._sample(role, indices, {})
        return ExamplesSoFar(
            sample.labels,
            sample.tasks,
            batches=lambda plan: inputs.batches(indices[rows] for rows in plan),
            batch_size=inputs.inference_batch_size,
        )

    # Choosing examples

    def _examples(self, snapshot: Snapshot, role: Role) -> Indices:
        data, task = self._data, snapshot.at.task
        match role:
            case "test":
                return data.test_through(task)
            case "available":
                return np.union1d(data.train_of(task), snapshot.exemplars)
            case "seen":
                return data.train_through(task)
            case "drift":
                return data.train_of(task)

    def _step_subset(self, role: Role, indices: Indices) -> Indices:
        """Keep the first few examples of each class in each task."""
        data = self._data
        inputs, tasks, most = data.train, data.train_tasks, self._per_class["train"]
        if role == "test":
            inputs, tasks, most = data.test, data.test_tasks, self._per_class["test"]
        groups = inputs.labels[indices] * (data.layout.tasks + 1) + tasks[indices]
        return indices[first_of_each_class(groups, most)]

    def _examples_for_step(self, snapshot: Snapshot) -> Examples:
        """Choose the step series' examples once a task, and again as a reservoir changes."""
        examples, exemplars = self._step_examples or ({}, snapshot.exemplars)
        if not np.array_equal(exemplars, snapshot.exemplars):
            examples.pop("available", None)
        for role in self._needs.keys() - examples.keys():
            examples[role] = self._step_subset(role, self._examples(snapshot, role))
        self._step_examples = examples, snapshot.exemplars
        return examples

    # Embedding them

    def _observations(
        self,
        snapshot: Snapshot,
        examples: Examples,
        needs: Mapping[Role, list[str]],
        *,
        with_steps: bool,
    ) -> list[Observation]:
        """Observe these examples, and then the step series' subset of them if there is one."""
        whole, finite = self._observe(snapshot, examples, needs)
        if not finite:
            raise DivergedError("the network's output", snapshot.at.task, snapshot.at.step)
        if not (with_steps and self._has_steps):
            return [whole]
        kept = {
            role: np.isin(indices, self._step_subset(role, indices))
            for role, indices in examples.items()
        }
        rows = sent(np.flatnonzero(kept["test"]), whole.device)
        drift = whole.drift
        subset = replace(
            whole,
            test=whole.test.where(kept["test"]),
            logits={weights: logits[rows] for weights, logits in whole.logits.items()},
            available=whole.available and whole.available.where(kept["available"]),
            seen=whole.seen and whole.seen.where(kept["seen"]),
            drift=drift and (drift[0].where(kept["drift"]), drift[1].where(kept["drift"])),
            cadence="step",
        )
        return [whole, subset]

    def _observe(
        self,
        snapshot: Snapshot,
        examples: Examples,
        needs: Mapping[Role, list[str]],
        *,
        fresh: bool = False,
    ) -> tuple[Observation, Tensor]:
        """Pass each network once over each split. Also returns whether all outputs are finite."""
        embed = Embedder.fresh_features if fresh else Embedder.features
        features: dict[Role, dict[str, ByLayer]] = {role: {} for role in needs}
        logits, outputs = {}, []
        for weights, embedders in self._embedders.items():
            net = snapshot.nets[weights]
            test = features["test"][weights] = embed(embedders["test"], net, examples["test"])
            with evaluating(net.head):
                logits[weights] = net.head(test[None])
            outputs += [logits[weights], *test.values()]
            if roles := [role for role in _TRAINING_ROLES if weights in needs.get(role, ())]:
                union = np.unique(np.concatenate([examples[role] for role in roles]))
                train = embed(embedders["train"], net, union)
                outputs += train.values()
                for role in roles:
                    features[role][weights] = _rows(train, union, examples[role])
        samples = {role: self._sample(role, examples[role], features[role]) for role in needs}

        drift = None
        if self._before:
            now, whole = samples["drift"], self._examples(snapshot, "drift")
            before = {w: _rows(h, whole, examples["drift"]) for w, h in self._before.items()}
            drift = replace(now, features=before), now
        at, available, seen = snapshot.at, samples.get("available"), samples.get("seen")
        layout = self._layouts[at.task - 1]
        # A tensor's extremes are NaN if any of its values is.
        finite = torch.stack([end for h in outputs for end in h.aminmax()]).isfinite().all()
        observation = Observation(at, layout, samples["test"], logits, available, seen, drift)
        if available and snapshot.next_exemplars is not None:
            # The step series keeps all of these too: few of them are among its first examples.
            kept, labels = np.isin(examples["available"], snapshot.next_exemplars), available.labels
            memory = available.where(kept | ~np.isin(labels, labels[kept]))
            observation = replace(observation, memory=memory)
        if self._scorer.reads_weights:
            parameters = {w: list(snapshot.nets[w].parameters()) for w in self.weights}
            observation = replace(observation, parameters=parameters)
        return observation, finite

    def _sample(self, role: Role, indices: Indices, features: Mapping[str, ByLayer]) -> Sample:
        data = self._data
        if role != "test":
            return Sample(features, data.train.labels[indices], data.train_tasks[indices] - 1)
        tasks = None if data.layout.shared_test else data.test_tasks[indices] - 1
        return Sample(features, data.test.labels[indices], tasks)

    @contextmanager
    def _reading(self, snapshot: Snapshot) -> Iterator[None]:
        """Evaluate without gradients, on a separate random stream, and never on stale features."""
        at, device = snapshot.at, snapshot.nets["live"].device
        for weights in self.weights:
            if not self._is_current(snapshot, weights):
                self._forget(weights)
        seed = seeds.key(self._seed, at.task, at.step, "evaluate")
        with torch.no_grad(), separate_randomness(seed, device):
            yield
        for weights in self.weights:
            # At a task's end nothing is frozen, and what the next task will train is not known.
            if snapshot.features_train and not at.task_end:
                self._forget(weights)
            elif weights not in self._embedded_by:
                self._remember(snapshot, weights)

    def _is_current(self, snapshot: Snapshot, weights: str) -> bool:
        """Return whether the embedders' features came from a network equal to the snapshot's."""
        if weights not in self._embedded_by:
            return False
        (frozen, then), now = self._embedded_by[weights], snapshot.feature_tensors(weights)
        # A frozen network embeds in other batches, and a resume could not repeat a mixture.
        return frozen == snapshot.nets[weights].frozen and all_equal(now, then)

    def _remember(self, snapshot: Snapshot, weights: str) -> None:
        tensors = [tensor.detach().clone() for tensor in snapshot.feature_tensors(weights)]
        self._embedded_by[weights] = snapshot.nets[weights].frozen, tensors

    def _forget(self, weights: str) -> None:
        self._embedded_by.pop(weights, None)
        for embedder in self._embedders[weights].values():
            embedder.forget()

    # Checkpoints

    def state_dict(self, snapshot: Snapshot) -> Saved:
        """Return what a checkpoint of this snapshot needs. Call `flush` first."""
        classifiers, series = self._scorer.state_dict()
        tensors = under("classifiers", classifiers) | under("exported", self._exported.state_dict())
        for weights, embedders in self._embedders.items():
            if self._is_current(snapshot, weights):
                passes = {split: torch.tensor(e.passes) for split, e in embedders.items()}
                tensors |= under(f"passes/{weights}", passes)
        for weights, by_layer in self._before.items():
            tensors |= {f"before/{weights}/{layer}": h for layer, h in by_layer.items()}
        if self._explainer:
            ended, series[_EXPLAINER] = self._explainer.state_dict()
            tensors |= under(_EXPLAINER, ended)
        return tensors, series

    def load_state_dict(self, tensors: Tensors, series: FileHeader, snapshot: Snapshot) -> None:
        """Restore what `state_dict` returned, given a snapshot of the restored run."""
        device = snapshot.nets["live"].device
        classifiers, exported = (
            {name: t.to(float64_device(device)) for name, t in within(part, tensors).items()}
            for part in ("classifiers", "exported")
        )
        series = dict(series)
        if self._explainer:
            self._explainer.load_state_dict(within(_EXPLAINER, tensors), series.pop(_EXPLAINER))
        self._scorer.load_state_dict(classifiers, series)
        self._exported.load_state_dict(exported)
        for weights, embedders in self._embedders.items():
            for split, passes in within(f"passes/{weights}", tensors).items():
                embedders[split].forget(passes)
                self._remember(snapshot, weights)
            if before := within(f"before/{weights}", tensors):
                layers = self._scorer.layers("drift", weights)
                self._before[weights] = {layer: before[str(layer)].to(device) for layer in layers}


def _rows(features: ByLayer, among: Indices, indices: Indices) -> ByLayer:
    """From the features of the sorted examples `among`, pick those of `indices`."""
    if len(indices) == len(among):
        return features
    rows = np.searchsorted(among, indices)
    return {layer: h.index_select(0, sent(rows, h.device)) for layer, h in features.items()}
