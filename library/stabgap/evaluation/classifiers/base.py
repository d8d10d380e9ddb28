"""What a classifier is, what the built-in ones share, and how one is fitted through a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

import torch
import torch.nn.functional as F
from pydantic import Field, field_validator
from torch import Tensor

from stabgap import registry
from stabgap.errors import StabgapError, some
from stabgap.registry import Component
from stabgap.runtime import seeded, sent
from stabgap.spec.section import Section

T = TypeVar("T")
FitOn = Literal["available", "memory", "seen", "stored"]
Drift = tuple[Tensor, Tensor]
"""Features of the current task's training examples: before the task began, and now."""

MAX_LABEL = 100
_STORED = "stored/"
_COMPLETION_RIDGE = 0.01
"""As a share of a feature's mean variance."""
_BLOCK = 1 << 24
"""The most numbers in one intermediate result: 128 MiB of float64."""


class Classifier(Component):
    """Turns features into a score for each class. Write `fit` and `scores`, and register it.

    It is fitted anew at each evaluation. A checkpoint holds `state`, so keep there whatever
    outlives a task, and change it in `end_task` alone.
    """

    kind = "classifier"
    keeps_classes: ClassVar[bool] = False
    """It remembers earlier classes in `state`, so `fit` needs no features of them."""
    follows_drift: ClassVar[bool] = False
    """Have `drift` called, from the second task on."""
    pure: ClassVar[bool] = False
    """It changes no argument and draws no random numbers from torch, so it needs no copies."""

    class Config(Section):
        name: str = Field(description="The classifier. Its own options stand beside it.")
        label: str = Field("", description="What the `classifier` column holds; else the name.")
        fit_on: FitOn | None = Field("available", description="The training images behind it.")
        layer: int | None = Field(
            None, ge=1, description="A backbone stage, from 1; null for the final features."
        )
        weights: Literal["live", "ema"] = Field(
            "live", description="The weights as trained, or their moving average."
        )

        @field_validator("label")
        @classmethod
        def _fits_a_cell(cls, label: str) -> str:
            label = label.strip()
            if not (0 < len(label) <= MAX_LABEL and label.isprintable()):
                raise ValueError(f"give 1 to {MAX_LABEL} printable characters")
            return label

    def __init__(self, config: Any) -> None:
        self.config = config
        self.state: dict[str, Tensor] = {}

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        """Prepare to score.

        Args:
            features: N × d features of training examples.
            labels: Their N classes, numbered from 0 in the order in which the run met them.
            classes: How many classes there have been so far.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a `fit` method")

    def scores(self, features: Tensor) -> Tensor:
        """Return N × classes scores for N × d `features`. The highest wins."""
        raise NotImplementedError(f"{type(self).__name__} needs a `scores` method")

    def drift(self, before: Tensor, now: Tensor) -> None:
        """Learn how the features have moved. It is called before `fit` and `end_task`.

        Args:
            before: Features of the task's training examples, from before the task began.
            now: Their present features, row for row.
        """

    def end_task(self, features: Tensor, labels: Tensor, classes: int) -> None:
        """Update `state` after the task's last evaluation. The arguments are those of `fit`."""


@dataclass(frozen=True)
class Parts:
    """Where tasks share classes, a part is one task's images of one class.

    Parts are numbered task by task, so a part keeps its number as tasks are added.
    """

    of_images: Tensor
    """The part of each image fitted on."""
    classes: Tensor
    shares: Tensor
    """Each part's share of its class's training images so far, however few of them are kept."""


class ClassMeans(Classifier):
    """The base of classifiers with one mean for each class.

    A class, or a part of one, that has no features keeps its mean from the last task's end. Labels
    and parts are given on the host, so that nothing here waits for the device. With `parts`, each
    counts by its share; otherwise the current task's examples would swamp the exemplars.
    """

    keeps_classes = True
    pure = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.means: Tensor
        self._fitted: dict[str, Tensor] = {}

    def prepared(self, features: Tensor) -> Tensor:
        """Put each row of features in the form that is averaged."""
        raise NotImplementedError

    def finished(self, means: Tensor) -> Tensor:
        """Put the classes' means in the form that `scores` takes."""
        return means

    def moved(self, kept: Tensor) -> Tensor:
        """Estimate where the kept means lie now."""
        return kept

    def fit(
        self, features: Tensor, labels: Tensor, classes: int, parts: Parts | None = None
    ) -> None:
        if parts is None:
            present, fresh = self._means_by(labels, features)
            self.means = self._over_kept("means", present, self.finished(fresh), classes)
            self._fitted = {"means": self.means}
            return
        part_means = self._over_kept(
            "parts", *self._means_by(parts.of_images, features), len(parts.shares)
        )
        self._weigh(part_means, parts, classes)

    def keep_first_parts(self, parts: Parts, classes: int) -> None:
        """After `fit`, score as if it had been given only these parts, which are its first."""
        self._weigh(self._fitted["parts"][: len(parts.shares)], parts, classes)

    def _weigh(self, part_means: Tensor, parts: Parts, classes: int) -> None:
        weighted = part_means * sent(parts.shares, part_means.device).to(part_means)[:, None]
        sums = part_means.new_zeros(classes, part_means.shape[1])
        self.means = self.finished(
            sums.index_add(0, sent(parts.classes, part_means.device), weighted)
        )
        self._fitted = {"means": self.means, "parts": part_means}

    def end_task(
        self, features: Tensor, labels: Tensor, classes: int, parts: Parts | None = None
    ) -> None:
        self.fit(features, labels, classes, parts)
        self.state = self._fitted

    def _means_by(self, labels: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        present, groups = by_class(self.prepared(features), labels)
        return present, torch.stack([group.mean(0) for group in groups])

    def _over_kept(self, name: str, present: Tensor, fresh: Tensor, rows: int) -> Tensor:
        kept = self.moved(self._widened(self.state[name], fresh)) if self.state else fresh[:0]
        if (present >= len(kept)).sum() < rows - len(kept):
            raise StabgapError(
                f"the classifier {self.config.label} has no features of a class of this task, "
                "and no earlier mean for it; give it features of every new class."
            )
        padded = F.pad(kept, (0, 0, 0, rows - len(kept)))
        return padded.index_copy(0, sent(present, fresh.device), fresh)

    def _widened(self, kept: Tensor, fresh: Tensor) -> Tensor:
        """Return the kept means, with any features that the network has added since."""
        kept, width = kept.to(fresh), kept.shape[1]
        if self.follows_drift or width == fresh.shape[1]:
            return zero_padded(kept, fresh)  # the drift of such a feature is from zero
        # Where rows are scaled to length 1, the old features now have only a share of that.
        share = self.prepared(fresh)[:, :width].norm() / self.prepared(fresh[:, :width]).norm()
        return mean_padded(kept * share.nan_to_num(1), fresh)


@dataclass(frozen=True)
class FitData:
    """What a classifier is fitted on. `labels` are on the host, which spares it a wait."""

    features: Tensor
    labels: Tensor
    classes: int
    drift: Drift | None = None
    parts: Parts | None = None
    """Given only where tasks share classes."""


class Fitter:
    """Fits one entry of `evaluation.classifiers`, keeping the features for `fit_on: stored`."""

    def __init__(self, config: Classifier.Config) -> None:
        self.config = config
        self.classifier: Classifier = registry.find("classifier", config.name).component(config)
        self.source: Literal["available", "seen"] | None = (
            "available" if config.fit_on == "memory" or config.fit_on == "stored" else config.fit_on
        )
        """The training examples whose features it needs. With none, it scores the head's logits."""
        self._stored: dict[str, Tensor] = {}
        """How many classes or parts have ended, and their features unless it keeps classes."""

    def fit(self, given: FitData) -> None:
        data = self._with_stored(given)
        if not self.classifier.keeps_classes:
            self._require_every_class(data)
        self._call(self.classifier.fit, data)

    def scores(self, features: Tensor) -> Tensor:
        return isolated(self.classifier.scores, features, pure=self.classifier.pure)

    def end_task(self, given: FitData) -> None:
        data = self._with_stored(given)
        self._call(self.classifier.end_task, data)
        if self.config.fit_on == "stored":
            ended = len(data.parts.classes) if data.parts else data.classes
            self._stored = {"classes": torch.tensor(ended)}
            if not self.classifier.keeps_classes:
                self._stored |= {"features": data.features, "labels": data.labels}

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

    def _with_stored(self, data: FitData) -> FitData:
        """Under `fit_on: stored`, replace the features of earlier tasks by the stored ones."""
        if self.config.fit_on != "stored":
            return data
        # A task's classes, and its parts, are numbered after all earlier ones.
        parts = data.parts
        new = (parts.of_images if parts else data.labels) >= self._stored.get("classes", 0)
        features = data.features[sent(new.nonzero()[:, 0], data.features.device)]
        labels, parts = data.labels[new], parts and replace(parts, of_images=parts.of_images[new])
        if "features" in self._stored:
            features = torch.cat([_completed(self._stored["features"], features), features])
            labels = torch.cat([self._stored["labels"], labels])
        return replace(data, features=features, labels=labels, parts=parts)

    def _require_every_class(self, data: FitData) -> None:
        if missing := sorted({*range(data.classes)} - {*data.labels.unique().tolist()}):
            raise StabgapError(
                f"the classifier {self.config.label} has no features of {len(missing)} of the "
                f"{data.classes} classes (positions {some(map(str, missing))} in the class order); "
                "keep exemplars of every class, or set its fit_on to stored or seen."
            )

    def _call(self, hook: Callable[..., None], data: FitData) -> None:
        classifier, pure = self.classifier, self.classifier.pure
        if classifier.follows_drift and data.drift is not None:
            before, now = data.drift
            isolated(classifier.drift, zero_padded(before, now), now, pure=pure)
        if isinstance(classifier, ClassMeans):
            isolated(hook, data.features, data.labels, data.classes, data.parts, pure=pure)
        else:
            labels = sent(data.labels, data.features.device)
            isolated(hook, data.features, labels, data.classes, pure=pure)


def isolated(hook: Callable[..., T], *arguments: Any, pure: bool) -> T:
    """Call a hook on copies of its tensors and with torch seeded, unless it is declared pure."""
    if pure:
        return hook(*arguments)
    copies = [given.clone() if isinstance(given, Tensor) else given for given in arguments]
    with seeded(0, arguments[0].device):
        return hook(*copies)


def unit(features: Tensor) -> Tensor:
    """Scale each row to length 1, in float64."""
    return F.normalize(features.double(), dim=1)


def by_class(values: Tensor, labels: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    """Return the labels present, in rising order, and the rows of each, in the order given.

    With the labels on the host, it does not wait for the values' device.
    """
    present, sizes = labels.unique(return_counts=True)
    order = sent(labels.argsort(stable=True), values.device)
    return present, values.index_select(0, order).split(sizes.tolist())


def zero_padded(kept: Tensor, like: Tensor) -> Tensor:
    """Give kept rows a zero for each feature that a growing network has added since."""
    return F.pad(kept.to(like), (0, like.shape[1] - kept.shape[1]))


def mean_padded(kept: Tensor, fresh: Tensor) -> Tensor:
    """Give kept rows the fresh rows' mean of each feature that a network has added since.

    With zeros there, an old class would lose even its own images, since those have the features.
    """
    added = fresh[:, kept.shape[1] :].mean(0)
    return torch.cat([kept.to(fresh), added.expand(len(kept), -1)], 1)


def _completed(kept: Tensor, fresh: Tensor) -> Tensor:
    """Predict kept rows' added features by a ridge regression, which is fitted on the fresh rows.

    Their mean alone would mislead a classifier that reads how the features vary together.
    """
    kept, width = kept.to(fresh), kept.shape[1]
    if width == fresh.shape[1]:
        return kept
    mean = fresh.mean(0)
    old, added = (fresh - mean).tensor_split([width], 1)
    gram = old.T @ old
    gram.diagonal().add_(_COMPLETION_RIDGE * gram.diagonal().mean().clamp(min=1e-12))
    slopes = torch.linalg.solve_ex(gram, old.T @ added).result  # a check would wait for the device
    return torch.cat([kept, mean[width:] + (kept - mean[:width]) @ slopes], 1)


def in_blocks(score: Callable[[Tensor], Tensor], features: Tensor, width: int) -> Tensor:
    """Score a few rows at a time, where each row needs `width` numbers on the way."""
    return torch.cat([score(block) for block in features.split(max(1, _BLOCK // width))])
