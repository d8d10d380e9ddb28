"""Observations to rows. Our loop and `Monitor` both measure through this class."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from stabgap import float64, pulse, registry
from stabgap.errors import StabgapError
from stabgap.measurement.classifier import Classifier
from stabgap.measurement.classifiers.means import Parts
from stabgap.measurement.fitter import Drift, Fitter
from stabgap.measurement.metric import Metric, measure_all
from stabgap.measurement.observation import Layer, Layout, Moment, Observation, Sample
from stabgap.measurement.recording import record
from stabgap.measurement.stretch import Outcomes, Stretch
from stabgap.metrics import Series
from stabgap.rows import Cadence, EvaluationData

Role = Literal["test", "available", "seen", "drift"]


class Measurer:
    """Owns the classifiers, with what they keep, and each one's history of accuracies."""

    def __init__(
        self,
        classifiers: Sequence[Classifier.Config],
        metrics: Sequence[Metric],
        from_task: int = 1,
        stride: int = 1,
    ) -> None:
        """Step evaluations more than `stride` updates apart have a hole between them."""
        self.fitters = [Fitter(config) for config in classifiers]
        self._metrics, self._stride = metrics, stride
        self._series = {
            f"{config.label}/{cadence}": Series(from_task)
            for config in classifiers
            for cadence in ("epoch", "step")
        }

    def layers(self, role: Role, weights: str = "live") -> list[Layer]:
        """Those of which an observation must hold features in this role."""

        def reads(fitter: Fitter) -> bool:
            if role == "test":  # the built-in metrics read the scores alone
                plugged = not all(registry.is_built_in(type(own)) for own in self._metrics)
                return fitter.source is not None or plugged
            return fitter.follows_drift if role == "drift" else fitter.source == role

        own = (f.config for f in self.fitters if f.config.weights == weights and reads(f))
        return list(dict.fromkeys(config.layer for config in own))

    @property
    def reads_logits(self) -> bool:
        return any(fitter.source is None for fitter in self.fitters)

    @torch.no_grad()
    def measure(
        self,
        at: Moment,
        layout: Layout,
        class_names: Sequence[str],
        observations: Sequence[Observation],
    ) -> EvaluationData:
        """One evaluation, as rows. The first observation is the fullest, and ends a task."""
        # All is scored before anything is remembered, so a refusal leaves no trace.
        scored = [self._outcomes(at, layout, observation) for observation in observations]
        if at.task_end:
            self._end_task(observations[0], at, layout)
        tables: EvaluationData = {"metrics": [], "task_metrics": [], "confusion": []}
        for outcomes in scored:
            record(tables, outcomes, self._series_of(outcomes.cadence), self._stride, class_names)
        return tables

    def stretch(self, layout: Layout, observation: Observation, most: int) -> Stretch:
        """Room for up to `most` evaluations of this observation's test images."""
        return Stretch([fitter.config.label for fitter in self.fitters], layout, observation, most)

    @torch.no_grad()
    def score(self, stretch: Stretch, at: Moment, observation: Observation) -> None:
        """Add an evaluation. It waits for the device only where a classifier or metric does."""
        for n, fitter in enumerate(self.fitters):
            self._score(fitter, n, stretch, at, observation)
            pulse.beat()
        stretch.moments.append(at)

    def rows(self, outcomes: Outcomes) -> EvaluationData:
        """Of a stretch within a task."""
        tables: EvaluationData = {"metrics": [], "task_metrics": [], "confusion": []}
        record(tables, outcomes, self._series_of(outcomes.cadence), self._stride, ())
        return tables

    def look_ahead(self, at: Moment, layout: Layout, observation: Observation, tasks: int) -> None:
        """Score the next `tasks`, for `fwt`: all before any training, and one at a task's end."""
        outcomes = self._outcomes(at, replace(layout, tasks=at.task + tasks), observation)
        for series, counts in zip(self._series_of(outcomes.cadence), outcomes.counts, strict=True):
            kept = series.early if at.task_end else series.untrained
            kept += (counts.correct[0, at.task :] / counts.images[at.task :]).tolist()

    def state_dict(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The classifiers' tensors, and the series as JSON."""
        tensors = {
            f"{n}/{name}": tensor
            for n, fitter in enumerate(self.fitters)
            for name, tensor in fitter.state_dict().items()
        }
        return tensors, {name: asdict(series) for name, series in self._series.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor], series: Mapping[str, Any]) -> None:
        for n, fitter in enumerate(self.fitters):
            mine = [name for name in tensors if name.startswith(f"{n}/")]
            fitter.load_state_dict({name.partition("/")[2]: tensors[name] for name in mine})
        self._series = {name: Series.restored(own) for name, own in series.items()}

    def _series_of(self, cadence: Cadence) -> list[Series]:
        return [self._series[f"{fitter.config.label}/{cadence}"] for fitter in self.fitters]

    def _outcomes(self, at: Moment, layout: Layout, observation: Observation) -> Outcomes:
        stretch = self.stretch(layout, observation, 1)
        self.score(stretch, at, observation)
        return stretch.take()

    def _score(
        self, fitter: Fitter, n: int, stretch: Stretch, at: Moment, observation: Observation
    ) -> None:
        config, layout, who = fitter.config, stretch.layout, f"the classifier {fitter.config.label}"
        features = observation.test.features[config.weights].get(config.layer)
        if fitter.source is None:
            scores = observation.logits[config.weights]
        else:
            assert features is not None
            features = float64.able(features)
            with _blaming(who, at):
                fitter.fit(*_fitted_on(fitter, observation, layout))
                scores = _checked(who, fitter.scores(features), (len(features), layout.classes))
        scores = stretch.note(n, scores)
        if self._metrics:
            features = scores[:, :0] if features is None else features.to(scores.device)
            with _blaming(f"a metric of {who}", at):
                stretch.note_values(n, measure_all(self._metrics, scores, stretch.labels, features))

    def _end_task(self, observation: Observation, at: Moment, layout: Layout) -> None:
        """For every classifier or for none, since ending a task twice would move means twice."""
        with ExitStack() as undo:
            for fitter in self.fitters:
                if fitter.source:
                    undo.callback(fitter.load_state_dict, fitter.state_dict())
                    with _blaming(f"the classifier {fitter.config.label}", at):
                        fitter.end_task(*_fitted_on(fitter, observation, layout))
            undo.pop_all()


def parts_of(sample: Sample, layout: Layout) -> Parts | None:
    if (trained := layout.trained) is None:
        return None
    assert sample.tasks is not None
    tasks, classes = trained.nonzero()
    numbers = (trained > 0).cumsum().reshape(trained.shape) - 1
    shares = trained[tasks, classes] / trained.sum(0)[classes]
    return Parts(*map(torch.tensor, (numbers[sample.tasks, sample.labels], classes, shares)))


def _fitted_on(
    fitter: Fitter, observation: Observation, layout: Layout
) -> tuple[Tensor, Tensor, int, Drift | None, Parts | None]:
    weights, layer = fitter.config.weights, fitter.config.layer
    device = float64.device_for(observation.test.features[weights][layer].device)
    sample = observation.seen if fitter.source == "seen" else observation.available
    assert sample is not None
    features, drift = sample.features[weights][layer].to(device), None
    if fitter.follows_drift and observation.drift:
        before, now = (own.features[weights][layer].to(device) for own in observation.drift)
        drift = before, now
    return features, torch.as_tensor(sample.labels), layout.classes, drift, parts_of(sample, layout)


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
    try:
        yield
    except (StabgapError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a plug-in can raise anything
        raise StabgapError(
            f"{who} failed in task {at.task} at step {at.step}: {type(error).__name__}: {error}"
        ) from error
