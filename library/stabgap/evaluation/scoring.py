"""From features and logits to rows of results. The trainer and a `Monitor` both score here.

Either hands the `Scorer` an `Observation`. The scorer fits each classifier, keeps its answers in
`Predictions`, and has a `Series` turn the counts of right answers into columns.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stabgap import heartbeat
from stabgap.errors import StabgapError
from stabgap.evaluation.classifiers.base import Classifier, ClassMeans, FitData, Fitter, Parts
from stabgap.evaluation.drop_parts import Explanation, repair_parts
from stabgap.evaluation.entries import classifier_entries
from stabgap.evaluation.metrics import Array, Columns, Counts, Series, mean_accuracy
from stabgap.evaluation.predictions import Predictions
from stabgap.evaluation.score_metrics import Metric, measure_all
from stabgap.gpu_faults import gpu_error
from stabgap.runs.events import Cadence, ConfusionRow, DropPartRow, EvaluationData, EvaluationKey
from stabgap.runtime import float64_device, sent
from stabgap.state_dicts import Saved, Tensors, under, within
from stabgap.task_layout import TaskLayout

Labels = NDArray[np.int64]
Layer = int | None
"""A backbone stage from 1, or None for the final features."""
ByLayer = dict[Layer, Tensor]
Role = Literal["test", "available", "seen", "drift"]
"""What examples are for: to be scored, to fit a classifier on, or to show how features moved."""

_DENSE_CONFUSION_TASKS = 10
"""After this task `confusion` leaves out its zeros, or it would grow with the cube of the tasks."""


@dataclass(frozen=True)
class Moment:
    """When in a run an evaluation is made."""

    task: int
    phase: str
    epoch: int
    step: int
    task_end: bool = False


@dataclass(frozen=True, eq=False)
class ClassLayout:
    """How the tasks so far divide the classes. Both count from 0 here."""

    tasks: int
    classes: int
    homes: Labels | None
    """The task that each class belongs to, or None if classes belong to none."""
    train_counts: Labels | None = None
    """Training examples, as tasks × classes. None where no class is in two tasks."""
    task_given: bool = False
    """A prediction is told the example's task, and chooses among that task's classes."""
    old_classes: int = 0
    """How many classes the tasks before the last have."""

    @classmethod
    def after(cls, run: TaskLayout, task: int) -> Self:
        """Cut a whole run's layout down to its first tasks, up to and including `task`."""
        classes, counts = run.classes_through(task), run.train_counts
        shared = np.count_nonzero(counts) > counts.shape[1]
        homes = None if run.homes is None else run.homes[:classes] - 1
        so_far = counts[:task, :classes] if shared else None
        return cls(task, classes, homes, so_far, run.gives_task, run.classes_through(task - 1))

    @property
    def old(self) -> "ClassLayout":
        """The layout of the tasks before the last."""
        classes, counts = self.old_classes, self.train_counts
        homes = None if self.homes is None else self.homes[:classes]
        so_far = None if counts is None else counts[: self.tasks - 1, :classes]
        return ClassLayout(self.tasks - 1, classes, homes, so_far, self.task_given)

    def test_tasks(self, labels: Labels, tasks: Labels | None) -> Labels | None:
        """Return each test example's task, or None where every example counts for every task."""
        return tasks if self.homes is None else self.homes[labels]

    def parts(self, labels: Labels, tasks: Labels | None) -> Parts | None:
        """Group training examples by task and class, where tasks share classes."""
        if (counts := self.train_counts) is None:
            return None
        assert tasks is not None
        part_tasks, part_classes = counts.nonzero()
        numbers = (counts > 0).cumsum().reshape(counts.shape) - 1
        shares = counts[part_tasks, part_classes] / counts.sum(0)[part_classes]
        return Parts(*map(torch.tensor, (numbers[tasks, labels], part_classes, shares)))


@dataclass(frozen=True)
class Sample:
    """The features of some examples. Classes are numbered in the order in which they were met."""

    features: Mapping[str, ByLayer]
    """By the weights that gave them, `live` or `ema`."""
    labels: Labels
    tasks: Labels | None = None
    """Each example's task, from 0. It may be None where labels imply it, or all tasks share it."""

    def where(self, chosen: NDArray[np.bool_]) -> "Sample":
        rows = np.flatnonzero(chosen)
        features = {
            weights: {layer: h[sent(rows, h.device)] for layer, h in by_layer.items()}
            for weights, by_layer in self.features.items()
        }
        return Sample(features, self.labels[rows], None if self.tasks is None else self.tasks[rows])


@dataclass(frozen=True)
class Observation:
    """What a network made of the examples at one moment. It holds what `Scorer.layers` asks for."""

    at: Moment
    layout: ClassLayout
    test: Sample
    logits: Mapping[str, Tensor]
    """Of `test`, by weights."""
    available: Sample | None = None
    """The task's training examples and the memory's."""
    seen: Sample | None = None
    """All training examples so far."""
    drift: tuple[Sample, Sample] | None = None
    """The task's training examples under the weights that ended the last task, and now."""
    cadence: Cadence = "epoch"
    memory: Sample | None = None
    """At a task's end, the exemplars that it leaves, and all examples of a class that has none."""
    explanation: Explanation | None = None
    """From an `Explainer`, to be stored with this observation's rows."""
    parameters: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)
    """The network's, by weights, where `Scorer.reads_weights`."""
    predictions: Tensor | None = None
    """In place of logits, the head's class for each of `test`, or -1 for one not yet begun."""

    @property
    def device(self) -> torch.device:
        features = [h for by_layer in self.test.features.values() for h in by_layer.values()]
        tensors = [*features, *self.logits.values()]
        return tensors[0].device if tensors else torch.device("cpu")

    def fit_data(self, fitter: Fitter) -> FitData:
        """Pick out what one classifier is fitted on."""
        sample = self.seen if fitter.source == "seen" else self.available
        assert sample is not None
        if fitter.config.fit_on == "memory" and self.memory:
            sample = self.memory
        weights, layer = fitter.config.weights, fitter.config.layer
        device, drift = float64_device(self.device), None
        if fitter.classifier.follows_drift and self.drift:
            before, now = (side.features[weights][layer].to(device) for side in self.drift)
            drift = before, now
        features, labels = sample.features[weights][layer].to(device), sample.labels
        parts = self.layout.parts(labels, sample.tasks)
        return FitData(features, torch.as_tensor(labels), self.layout.classes, drift, parts)


class Scorer:
    """Owns the classifiers, with what they keep, and each one's history of accuracies."""

    def __init__(
        self,
        classifiers: Sequence[Classifier.Config],
        metrics: Sequence[Metric],
        from_task: int = 1,
        stride: float = 1,
    ) -> None:
        """Step evaluations that are more than `stride` updates apart have a hole between them."""
        self.fitters = [Fitter(config) for config in classifiers]
        self._labels = [config.label for config in classifiers]
        self._metrics, self._stride = metrics, stride
        self._series = {
            f"{label}/{cadence}": Series(from_task)
            for label in self._labels
            for cadence in ("epoch", "step")
        }
        self._queued: Predictions | None = None
        self._head, self._oracle = classifier_entries(["head", "nmc_oracle"])

    def only(self, labels: Sequence[str]) -> Self:
        """Return a view that scores just these classifiers, and shares all that they remember."""
        view = copy(self)
        view.fitters = [fitter for fitter in self.fitters if fitter.config.label in labels]
        view._labels = [fitter.config.label for fitter in view.fitters]
        return view

    def layers(self, role: Role, weights: str = "live") -> list[Layer]:
        """Return the layers whose features an observation must hold for examples in this role."""
        fitters = [fitter for fitter in self.fitters if fitter.config.weights == weights]
        if role == "drift":
            fitters = [fitter for fitter in fitters if fitter.classifier.follows_drift]
        elif role != "test":
            fitters = [fitter for fitter in fitters if fitter.source == role]
        elif not any(metric.reads_features for metric in self._metrics):
            fitters = [fitter for fitter in fitters if fitter.source]
        return list(dict.fromkeys(fitter.config.layer for fitter in fitters))

    @property
    def reads_logits(self) -> bool:
        return any(fitter.source is None for fitter in self.fitters)

    @property
    def reads_weights(self) -> bool:
        return any(metric.reads_weights for metric in self._metrics)

    def score(
        self, observations: Sequence[Observation], class_names: Sequence[str]
    ) -> EvaluationData:
        """Return one evaluation's rows. At a task's end, classifiers keep the first observation."""
        # Everything is scored before anything is remembered, so a failure leaves no trace.
        scored = [self._predictions(observation) for observation in observations]
        if observations[0].at.task_end:
            self._end_task(observations[0])
        tables: EvaluationData = {"metrics": [], "task_metrics": [], "confusion": []}
        # The first observation has all the examples, so a reader of the last rows gets its figures.
        for predictions in reversed(scored):
            self._add_rows(tables, predictions)
        if observations[0].at.task_end:
            self._add_class_rows(tables, scored[0], class_names)
        return tables

    def score_tasks(
        self, at: Moment, cadences: Sequence[Cadence], scores: Sequence[float]
    ) -> EvaluationData:
        """Return the rows of one score for each task, taken as every classifier's accuracies."""
        given = np.array([scores], float)
        counts = [Counts(given, given * np.nan, None, np.ones(len(scores)))] * len(self._labels)
        tables: EvaluationData = {"metrics": [], "task_metrics": [], "confusion": []}
        for cadence in cadences:
            self._extend_series(tables, [at], cadence, counts)
        return tables

    def queue(self, observation: Observation, most: int) -> bool:
        """Score an observation without waiting for the device, and keep its rows for `flush`.

        Queued observations share their test examples. Returns whether the queue is full, which
        it is after `most` of them, or sooner if they are large.
        """
        if self._queued is None:
            self._queued = self._new_predictions(observation, most)
        self._predict(observation, self._queued)
        return self._queued.full

    def flush(self, count: int) -> EvaluationData | None:
        """Empty the queue, and return the rows of its first `count` observations, if it has any."""
        predictions, self._queued = self._queued, None
        if not (predictions and predictions.moments and count):
            return None
        predictions.fetch(count)
        tables: EvaluationData = {"metrics": [], "task_metrics": [], "confusion": []}
        self._add_rows(tables, predictions)
        return tables

    def look_ahead(self, observation: Observation, last_task: int) -> None:
        """Score tasks that are still to come, up to `last_task`, for forward transfer."""
        at, layout = observation.at, replace(observation.layout, tasks=last_task, old_classes=0)
        predictions = self._predictions(replace(observation, layout=layout))
        for series, counts in zip(self._series_of(predictions), predictions.counts(), strict=True):
            accuracies = counts.correct[0, at.task :] / counts.images[at.task :]
            series.add_later_tasks(accuracies.tolist(), trained=at.task_end)

    def state_dict(self) -> Saved:
        """Return the classifiers' tensors, and the series as JSON."""
        assert self._queued is None, "flush before a checkpoint"
        tensors: Tensors = {}
        for n, fitter in enumerate(self.fitters):
            tensors |= under(str(n), fitter.state_dict())
        return tensors, {name: vars(series).copy() for name, series in self._series.items()}

    def load_state_dict(self, tensors: Tensors, series: Mapping[str, Any]) -> None:
        for n, fitter in enumerate(self.fitters):
            fitter.load_state_dict(within(str(n), tensors))
        self._series.update({name: Series(**fields) for name, fields in series.items()})

    def _splits_falls(self, layout: ClassLayout) -> bool:
        """Return whether there are old tasks, and the classifiers that the view `repair` needs."""
        configs = [fitter.config for fitter in self.fitters]
        return layout.old_classes > 0 and self._head in configs and self._oracle in configs

    def _new_predictions(self, observation: Observation, most: int) -> Predictions:
        """Make room for each classifier's answers, and then for those of the old tasks' oracle."""
        old_oracle = [self._oracle.label] if self._splits_falls(observation.layout) else []
        return Predictions(observation, [*self._labels, *old_oracle], most)

    def _predictions(self, observation: Observation) -> Predictions:
        predictions = self._new_predictions(observation, 1)
        self._predict(observation, predictions)
        predictions.fetch(1)
        return predictions

    @torch.no_grad()
    def _predict(self, observation: Observation, predictions: Predictions) -> None:
        """Fit each classifier and add its answers. This waits for the device only if one does."""
        at, test = observation.at, observation.test
        for n, fitter in enumerate(self.fitters):
            config, who = fitter.config, f"the classifier {fitter.config.label}"
            features = test.features[config.weights].get(config.layer)
            if fitter.source is None and observation.predictions is not None:
                predictions.add_classes(n, observation.predictions)
                continue
            if fitter.source is None:
                scores = observation.logits[config.weights]
            else:
                assert features is not None
                with _blaming(who, at):
                    fitter.fit(observation.fit_data(fitter))
                    given = fitter.scores(features.to(float64_device(features.device)))
                    scores = _checked(who, given, (len(features), observation.layout.classes))
            if config == self._oracle and self._splits_falls(observation.layout):
                old_scores = _old_oracle_scores(observation, fitter, scores)
                predictions.add_scores(len(self.fitters), old_scores)
            scores = predictions.add_scores(n, scores)
            if self._metrics:
                features = scores[:, :0] if features is None else features.to(scores.device)
                with _blaming(f"a metric of {who}", at):
                    labels, weights = predictions.labels, observation.parameters.get(config.weights)
                    values = measure_all(self._metrics, scores, labels, features, weights)
                predictions.add_values(config.label, values)
            heartbeat.beat()
        predictions.end_evaluation(at, observation.explanation)

    @torch.no_grad()
    def _end_task(self, observation: Observation) -> None:
        """End the task for all classifiers or none, since ending twice would move means twice."""
        with ExitStack() as undo:
            for fitter in self.fitters:
                if fitter.source:
                    undo.callback(fitter.load_state_dict, fitter.state_dict())
                    with _blaming(f"the classifier {fitter.config.label}", observation.at):
                        fitter.end_task(observation.fit_data(fitter))
            undo.pop_all()

    def has_scored_task(self, cadence: Cadence) -> bool:
        """Return whether a series has evaluated the current task yet."""
        return self._series[f"{self._labels[0]}/{cadence}"].in_task

    def last_step(self, cadence: Cadence) -> int:
        """Return the update after which a series was last evaluated."""
        return self._series[f"{self._labels[0]}/{cadence}"].step

    def _series_of(self, predictions: Predictions) -> list[Series]:
        return [self._series[f"{label}/{predictions.cadence}"] for label in self._labels]

    def _add_rows(self, tables: EvaluationData, predictions: Predictions) -> None:
        cadence, all_counts = predictions.cadence, predictions.counts()
        self._add_drop_parts(tables, predictions, all_counts)
        self._extend_series(tables, predictions.moments, cadence, all_counts)
        for at, label, name, value in predictions.values():
            where = EvaluationKey(
                classifier=label, cadence=cadence, task=at.task, epoch=at.epoch, step=at.step
            )
            number = value if math.isfinite(value) else None
            tables.setdefault("scalars", []).append({**where, "name": name, "value": number})

    def _extend_series(
        self,
        tables: EvaluationData,
        moments: Sequence[Moment],
        cadence: Cadence,
        all_counts: Sequence[Counts],
    ) -> None:
        """Extend each classifier's series, and add rows by step, then classifier, then task."""
        steps, task_end = [at.step for at in moments], moments[-1].task_end
        overall, by_task = [], []
        for label, counts in zip(self._labels, all_counts, strict=False):
            series = self._series[f"{label}/{cadence}"]
            if switch := series.follow_switch((label, cadence), counts, steps, task_end=task_end):
                tables.setdefault("switches", []).append(switch)
            hole = cadence == "step" and steps[0] > series.step + self._stride
            columns, task_columns = series.extend(counts, steps, task_end=task_end, hole=hole)
            overall.append(columns)
            by_task.append(task_columns)

        # Every column is broadcast to evaluations × classifiers × tasks.
        def of_moments(*names: str) -> Columns:
            return {n: np.array([getattr(at, n) for at in moments])[:, None, None] for n in names}

        key = {"classifier": np.array(self._labels, object)[:, None], "cadence": np.array(cadence)}
        key |= of_moments("task", "epoch", "step")
        tables["metrics"] += rows_of(key | of_moments("phase", "task_end") | _stacked(overall))
        eval_tasks = {"eval_task": np.arange(moments[0].task) + 1}
        tables["task_metrics"] += rows_of(key | eval_tasks | _stacked(by_task))

    def _add_drop_parts(
        self, tables: EvaluationData, predictions: Predictions, counts: Sequence[Counts]
    ) -> None:
        """Split each evaluation's fall. This comes before the series take the evaluations in."""
        cadence, old_tasks = predictions.cadence, predictions.moments[0].task - 1
        falls = []
        if len(counts) > len(self._labels):
            head, oracle = self._head.label, self._oracle.label
            now = [counts[self._labels.index(head)], counts[self._labels.index(oracle)], counts[-1]]
            # At the last task's end, the oracle knew the old tasks alone.
            for label, counted in zip((head, oracle, oracle), now, strict=True):
                before = self._series[f"{label}/{cadence}"].before
                falls.append((before - mean_accuracy(counted, old_tasks)).tolist())
        for n, at in enumerate(predictions.moments):
            explanation = predictions.explanations[n]
            views: dict[Literal["repair", "cause"], Mapping[str, float]] = {}
            if falls:
                views["repair"] = repair_parts(falls[0][n], falls[1][n], falls[2][n], explanation)
            if explanation:
                views["cause"] = explanation.cause
            for view, parts in views.items():
                for part, value in parts.items():
                    row = DropPartRow(
                        cadence=cadence,
                        task=at.task,
                        epoch=at.epoch,
                        step=at.step,
                        view=view,
                        part=part,
                        value=value,
                    )
                    tables.setdefault("drop_parts", []).append(row)

    def _add_class_rows(
        self, tables: EvaluationData, predictions: Predictions, class_names: Sequence[str]
    ) -> None:
        task = predictions.moments[-1].task
        for n, label in enumerate(self._labels):
            tables["confusion"] += [
                ConfusionRow(classifier=label, task=task, true_task=i, predicted_task=j, images=k)
                for i, row in enumerate(predictions.confusion(n), 1)
                for j, k in enumerate(row, 1)
                if k or task <= _DENSE_CONFUSION_TASKS
            ]
            tables.setdefault("class_metrics", []).extend(
                {"classifier": label, "task": task, "class_name": class_names[c], "acc": acc}
                for c, acc in predictions.class_accuracies(n).items()
            )


def among_first_classes(scores: Tensor, classes: int) -> Tensor:
    """Widen scores of the first classes to so many, where no further class can win."""
    return F.pad(scores, (0, classes - scores.shape[1]), value=-torch.inf)


def _old_oracle_scores(observation: Observation, oracle: Fitter, scores: Tensor) -> Tensor:
    """Score by an oracle that is fitted on the old tasks alone, given the whole oracle's scores."""
    layout, no_examples = observation.layout, np.zeros(0, np.int64)
    # Unless tasks share classes, the new task's examples move no old class's mean.
    if old_parts := layout.old.parts(no_examples, no_examples):
        assert isinstance(oracle.classifier, ClassMeans)
        oracle.classifier.keep_first_parts(old_parts, layout.old_classes)
        scores = oracle.scores(observation.test.features["live"][None].to(scores.device))
    return among_first_classes(scores[:, : layout.old_classes], layout.classes)


def rows_of(columns: Mapping[str, Array]) -> list[Any]:
    """Make a row for each cell of the columns, which are broadcast together. NaN becomes None."""
    cells = []
    for column in map(np.ravel, np.broadcast_arrays(*columns.values())):
        if column.dtype.kind == "f":
            column = np.where(np.isnan(column), np.array(None), column)
        cells.append(column.tolist())
    # With `map`, no Python code runs for each of a flush's thousands of rows.
    return list(map(dict, map(zip, repeat(tuple(columns)), zip(*cells, strict=True))))


def _stacked(classifiers: Sequence[Columns]) -> Columns:
    """Join the classifiers' columns, each as evaluations × classifiers × tasks, or × 1."""
    return {
        name: np.atleast_3d(np.stack([columns[name] for columns in classifiers], 1))
        for name in classifiers[0]
    }


def _checked(who: str, scores: object, shape: tuple[int, int]) -> Tensor:
    if not isinstance(scores, Tensor | np.ndarray):
        raise StabgapError(f"{who} gave a {type(scores).__name__} as scores; return a tensor.")
    if tuple(scores.shape) != shape:
        raise StabgapError(
            f"{who} gave scores of the shape {tuple(scores.shape)}; "
            f"return one for each image and class, {shape}."
        )
    checked = torch.as_tensor(scores)
    return checked if checked.is_floating_point() else checked.double()


@contextmanager
def _blaming(who: str, at: Moment) -> Iterator[None]:
    """Say which classifier or metric raised an error, and when."""
    try:
        yield
    except (StabgapError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a plug-in can raise anything
        if gpu_error(error):
            raise
        raise StabgapError(
            f"{who} failed in task {at.task} at step {at.step}: {type(error).__name__}: {error}"
        ) from error
