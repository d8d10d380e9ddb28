"""One entry of `evaluation.classifiers` through a run: what it is fitted on, and what it keeps."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from stabgap import registry
from stabgap.any_device import sent
from stabgap.errors import StabgapError, some
from stabgap.measurement.classifier import Classifier
from stabgap.measurement.classifiers.means import ClassMeans, Parts
from stabgap.measurement.isolation import isolated
from stabgap.measurement.tensors import widened

Drift = tuple[Tensor, Tensor]
"""Features of the same training images of the task at hand: before it began, and now."""

_STORED = "stored/"


class Fitter:
    """Labels are positions in the class order. Where tasks share classes, `parts` are given too."""

    def __init__(self, config: Classifier.Config) -> None:
        self.config = config
        self.classifier: Classifier = registry.find("classifier", config.name).component(config)
        self.follows_drift = self.classifier.follows_drift
        self.source: Literal["available", "seen"] | None = (
            "available" if config.fit_on == "stored" else config.fit_on
        )
        """The training features to give it. With none, it scores the head's logits."""
        self._stored: dict[str, Tensor] = {}
        """How many classes or parts have ended, and their features unless it keeps classes."""

    def fit(
        self,
        features: Tensor,
        labels: Tensor,
        classes: int,
        drift: Drift | None = None,
        parts: Parts | None = None,
    ) -> None:
        """Labels on the host spare it a wait for the device."""
        features, labels = self._fitted_on(features, labels.cpu(), parts)
        self._require_every_class(labels, classes)
        self._call(self.classifier.fit, features, labels, classes, drift)

    def scores(self, features: Tensor) -> Tensor:
        return isolated(self.classifier.scores, features)

    def end_task(
        self,
        features: Tensor,
        labels: Tensor,
        classes: int,
        drift: Drift | None = None,
        parts: Parts | None = None,
    ) -> None:
        features, labels = self._fitted_on(features, labels.cpu(), parts)
        self._call(self.classifier.end_task, features, labels, classes, drift)
        if self.config.fit_on == "stored":
            self._stored = {"classes": torch.tensor(len(parts.classes) if parts else classes)}
            if not self.classifier.keeps_classes:
                self._stored |= {"features": features, "labels": labels}

    def state_dict(self) -> dict[str, Tensor]:
        state = self.classifier.state
        if odd := [key for key, value in state.items() if not isinstance(value, Tensor)]:
            raise StabgapError(
                f"the classifier {self.config.label} keeps {odd[0]!r} in `state`, which a "
                "checkpoint cannot hold; keep tensors only."
            )
        return state | {_STORED + key: value for key, value in self._stored.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.classifier.state = {k: v for k, v in state.items() if not k.startswith(_STORED)}
        self._stored = {
            key.removeprefix(_STORED): value if key.endswith("features") else value.cpu()
            for key, value in state.items()
            if key.startswith(_STORED)
        }

    def _fitted_on(
        self, features: Tensor, labels: Tensor, parts: Parts | None
    ) -> tuple[Tensor, Tensor]:
        if self.config.fit_on == "stored":
            # A task's classes, and its parts, are numbered after all earlier ones.
            new = (parts.of_images if parts else labels) >= self._stored.get("classes", 0)
            features, labels = features[sent(new.nonzero()[:, 0], features.device)], labels[new]
            parts = parts and replace(parts, of_images=parts.of_images[new])
        if "features" in self._stored:
            features = torch.cat([widened(self._stored["features"], features), features])
            labels = torch.cat([self._stored["labels"], labels])
        if isinstance(self.classifier, ClassMeans):
            self.classifier.parts = parts
        return features, labels

    def _require_every_class(self, labels: Tensor, classes: int) -> None:
        if self.classifier.keeps_classes:
            return
        if missing := sorted({*range(classes)} - {*labels.unique().tolist()}):
            raise StabgapError(
                f"the classifier {self.config.label} has no features of {len(missing)} of the "
                f"{classes} classes (positions {some(map(str, missing))} in the class order); "
                "keep exemplars of every class, or set its fit_on to stored or seen."
            )

    def _call(
        self,
        hook: Callable[[Tensor, Tensor, int], None],
        features: Tensor,
        labels: Tensor,
        classes: int,
        drift: Drift | None,
    ) -> None:
        if self.follows_drift and drift is not None:
            before, now = drift
            isolated(self.classifier.drift, widened(before, now), now)
        if not isinstance(self.classifier, ClassMeans):
            labels = sent(labels, features.device)
        isolated(hook, features, labels, classes)
