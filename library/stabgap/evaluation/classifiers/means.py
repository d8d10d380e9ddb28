"""What the classifiers with one mean for each class have in common."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stabgap.any_device import sent
from stabgap.errors import StabgapError
from stabgap.measurement.classifier import Classifier
from stabgap.measurement.tensors import by_class, widened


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
    """A class, or a part of one, that has no features keeps its mean from the last task's end.

    With labels and parts on the host, nothing here waits for the device.
    """

    keeps_classes = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.means: Tensor
        self.parts: Parts | None = None
        """Of the features that come next. Pooled, a task's images would swamp the exemplars."""
        self._fitted: dict[str, Tensor] = {}

    def mean_of(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def finished(self, means: Tensor) -> Tensor:
        """The classes' means as `scores` takes them."""
        return means

    def moved(self, kept: Tensor) -> Tensor:
        """Where the kept means are thought to lie now."""
        return kept

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        if (parts := self.parts) is None:
            present, fresh = self._means_by(labels, features)
            self.means = self._over_kept("means", present, self.finished(fresh), classes)
            self._fitted = {"means": self.means}
            return
        own = self._over_kept(
            "parts", *self._means_by(parts.of_images, features), len(parts.shares)
        )
        weighted = own * sent(parts.shares, own.device).to(own)[:, None]
        sums = own.new_zeros(classes, own.shape[1])
        self.means = self.finished(sums.index_add(0, sent(parts.classes, own.device), weighted))
        self._fitted = {"means": self.means, "parts": own}

    def end_task(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.fit(features, labels, classes)
        self.state = self._fitted

    def _means_by(self, labels: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        present, groups = by_class(features, labels)
        return present, torch.stack([self.mean_of(group) for group in groups])

    def _over_kept(self, name: str, present: Tensor, fresh: Tensor, rows: int) -> Tensor:
        kept = self.moved(widened(self.state[name], fresh)) if self.state else fresh[:0]
        if (present >= len(kept)).sum() < rows - len(kept):
            raise StabgapError(
                f"the classifier {self.config.label} has no features of a class of this task, "
                "and no earlier mean for it; give it features of every new class."
            )
        padded = F.pad(kept, (0, 0, 0, rows - len(kept)))
        return padded.index_copy(0, sent(present, fresh.device), fresh)
