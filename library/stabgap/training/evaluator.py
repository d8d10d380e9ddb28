"""Our loop as a caller of `measurement`: which images it embeds, and through which weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stabgap import float64, seeds
from stabgap.data.prepare import RunData
from stabgap.errors import StabgapError
from stabgap.events import Event, typed
from stabgap.learning.features import embed
from stabgap.learning.method import Method
from stabgap.learning.task import Task
from stabgap.measurement.entries import build_metrics, classifier_entries
from stabgap.measurement.fitter import Fitter
from stabgap.measurement.measurer import Measurer, parts_of
from stabgap.measurement.observation import Layout, Moment
from stabgap.measurement.untouched import own_randomness
from stabgap.nets.net import Net
from stabgap.spec.sections import FIRST_CLASSIFIERS, Evaluation
from stabgap.training.ema import Ema
from stabgap.training.embedding import Embedder
from stabgap.training.evaluated import Chosen, all_finite, images_of, layout_of, sample_of
from stabgap.training.files import Tensors, under, within
from stabgap.training.observer import Observer
from stabgap.training.step_series import StepSeries


class Evaluator:
    def __init__(
        self, config: Evaluation, data: RunData, method: Method, *, keeps_means: bool
    ) -> None:
        self._config, self._data, self._net = config, data, method.net
        entries, (plain,) = classifier_entries(config.classifiers), classifier_entries(["nmc"])
        entries.sort(key=lambda entry: (*FIRST_CLASSIFIERS, entry.label).index(entry.label))
        metrics, stride = build_metrics(config.metrics), max(config.every_steps, 1)
        self._measurer = Measurer(entries, metrics, config.from_task, stride)
        self.keeps_means = keeps_means or plain in entries
        self._exported = Fitter(plain)

        nets, self._ema = {"live": self._net}, None
        if any(entry.weights == "ema" for entry in entries):
            self._ema = Ema(self._net, config.ema_decay)
            nets["ema"] = self._ema.net
        self._embedders = {
            weights: Embedder(net, method, data, [*{None, *self._measurer.layers("test", weights)}])
            for weights, net in nets.items()
        }
        self._ended: dict[str, Net] = {}
        """Between tasks, copies of the weights whose drift a classifier follows."""
        self._observer = Observer(config, data, self._measurer, self._embedders)
        self._layout_of = lru_cache(1)(partial(layout_of, data))
        self._steps: StepSeries | None = None
        self._task, self._task_ended = 0, False

    @property
    def means(self) -> Tensor:
        """Plain NMC's prototypes at the last task's end, which exported weights carry."""
        return self._exported.state_dict().get("means", torch.zeros(0, 0))

    def begin_task(self, task: Task) -> None:
        """Follows the method's own `begin_task`, which may have grown or reset the network."""
        with own_randomness(seeds.key(task.spec.seed, task.number, "drift"), self._net.device):
            for weights, ended in self._ended.items():
                embedder, layers = self._embedders[weights], self._measurer.layers("drift", weights)
                if embedder.is_current():
                    features = embedder.features("train", task.data)
                else:
                    features = embed(ended, self._data.train, task.data, layers)
                self._observer.before[weights] = {layer: features[layer] for layer in layers}
        self._enter(task.number)
        if task.first:
            self._look_ahead(task, Moment(1, "none", 0, 0), len(self._data.sizes))

    def after_step(self) -> None:
        """Follows every update. Nothing here makes the host wait for the device."""
        if self._ema:
            self._ema.update()
        for embedder in self._embedders.values():
            embedder.after_step()

    def is_due(self, task: int, steps_in_task: int) -> bool:
        """Whether the step series scores the weights after this update."""
        config = self._config
        regular = config.every_steps > 0 and steps_in_task % config.every_steps == 0
        return task >= config.from_task and (regular or steps_in_task <= config.first_steps)

    def evaluate_step(self, task: Task, at: Moment) -> Iterator[Event]:
        """Add to the step series. It waits for the device, and gives rows, once a stretch."""
        if (steps := self._steps) is None:
            layout, whole = self._layout_of(task.number), self._observer.images(task)
            steps = self._steps = StepSeries(self._data, task, self._measurer, layout, whole)
        try:
            with self._apart(task, at):
                images = steps.images()
                embedded = self._observer.embed(images, steps.features)
                observation = self._observer.observation(task, images, embedded, "step")
                steps.add(at, observation, all_finite(embedded))
        except StabgapError:
            yield from steps.flush()  # a classifier may have failed because training diverged
            raise
        if steps.full:
            yield from steps.flush()

    def flush(self) -> Iterator[Event]:
        """The step series' rows so far. It must precede a checkpoint, and a task's end."""
        if self._steps:
            yield from self._steps.flush()

    def evaluate(self, task: Task, at: Moment) -> Event:
        """A task's end also gives the step series its baseline, from the same features."""
        if at.task_end:
            self._look_ahead(task, at, min(task.number + 1, len(self._data.sizes)))
        with self._apart(task, at):
            images = self._observer.images(task)
            if means := at.task_end and self.keeps_means:
                images["available"] = images_of(self._data, task, "available")
            observations = self._observer.observations(
                task, at, images, with_steps=at.task_end, means=means
            )
            layout = self._layout_of(task.number)
            tables = self._measurer.measure(at, layout, self._data.class_names, observations)
            if at.task_end:
                self._end_task(images, layout)
        return typed("evaluation", tables)

    def state_dict(self) -> tuple[Tensors, dict[str, Any]]:
        assert not (self._steps and self._steps.pending), "flush before a checkpoint"
        kept, series = self._measurer.state_dict()
        own, exported = under("classifiers", kept), self._exported.state_dict()
        own |= under("exported", {name: exported[name] for name in exported.keys() - {"means"}})
        own |= under("ema", self._ema.net.state_dict() if self._ema else {})
        for weights, embedder in self._embedders.items():
            own |= under(f"passes/{weights}", embedder.state_dict())
        for weights, by_layer in self._observer.before.items():
            own |= {f"before/{weights}/{layer}": features for layer, features in by_layer.items()}
        place = {"task": self._task, "ended": self._task_ended}
        return under("evaluator", own) | {"means": self.means}, {
            "series": series,
            "evaluator": place,
        }

    def load_state_dict(self, tensors: Tensors, header: dict[str, Any]) -> None:
        """From a whole checkpoint, once the network has its structure and weights from it."""
        own, device = within("evaluator", tensors), self._net.device
        means = {"means": tensors["means"].to(device)} if len(tensors["means"]) else {}
        parts = {name: tensor.to(device) for name, tensor in within("exported", own).items()}
        self._exported.load_state_dict(means | parts)
        fitted_on = float64.device_for(device)
        kept = {name: tensor.to(fitted_on) for name, tensor in within("classifiers", own).items()}
        self._measurer.load_state_dict(kept, header["series"])
        if "evaluator" not in header:  # the first release had nothing else to keep
            for fitter in self._measurer.fitters:
                if fitter.config == self._exported.config:
                    fitter.load_state_dict(means)
            return
        self._enter(header["evaluator"]["task"])
        if self._ema:
            self._ema.net.load_state_dict(within("ema", own))
        for weights, embedder in self._embedders.items():
            embedder.load_state_dict(within(f"passes/{weights}", own))
            if before := within(f"before/{weights}", own):
                layers = self._measurer.layers("drift", weights)
                self._observer.before[weights] = {
                    layer: before[str(layer)].to(device) for layer in layers
                }
        if header["evaluator"]["ended"]:
            self._hold_ended_weights()

    def _enter(self, number: int) -> None:
        self._task, self._task_ended, self._ended = number, False, {}
        if self._ema:
            self._ema.begin_task(number)
            self._embedders["ema"].net = self._ema.net

    @contextmanager
    def _apart(self, task: Task, at: Moment) -> Iterator[None]:
        """From training's gradients and random streams, and from features that have gone stale."""
        for embedder in self._embedders.values():
            if not embedder.is_current():
                embedder.forget()
        seed = seeds.key(task.spec.seed, at.task, at.step, "evaluate")
        with torch.no_grad(), own_randomness(seed, self._net.device):
            yield
        for embedder in self._embedders.values():
            # At a task's end nothing is frozen, and whether the next will train is not known.
            if at.task_end or not embedder.is_training():
                embedder.keep()
            else:
                embedder.forget()

    def _look_ahead(self, task: Task, at: Moment, last: int) -> None:
        """Score the tasks after this one, up to `last`, if they bring no classes."""
        data, later = self._data, range(task.number + 1, last + 1)
        if not later or data.homes is not None or any(data.sizes[1:]):
            return
        images = self._observer.images(task)
        images["test"] = np.unique(np.concatenate([data.test_of(own) for own in later]))
        with self._apart(task, at):
            for own in self._observer.observations(task, at, images, with_steps=True):
                self._measurer.look_ahead(at, self._layout_of(task.number), own, len(later))

    def _end_task(self, images: Chosen, layout: Layout) -> None:
        if self.keeps_means:
            features = self._embedders["live"].features("train", images["available"])[None]
            sample = sample_of(self._data, "available", images["available"], {})
            labels, parts = torch.as_tensor(sample.labels), parts_of(sample, layout)
            self._exported.end_task(features, labels, layout.classes, parts=parts)
        self._hold_ended_weights()

    def _hold_ended_weights(self) -> None:
        self._task_ended, self._observer.before, self._steps = True, {}, None
        self._ended = {
            weights: deepcopy(embedder.net)
            for weights, embedder in self._embedders.items()
            if self._measurer.layers("drift", weights)
        }
