"""Evaluations of the same test images, held on the device until their rows are wanted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from stabgap import float64
from stabgap.any_device import sent
from stabgap.errors import StabgapError
from stabgap.measurement.counting import Marking
from stabgap.measurement.observation import Labels, Layout, Moment, Observation
from stabgap.metrics import Counts
from stabgap.rows import Cadence

_MOST_ANSWERS = 1 << 22
"""32 MiB on the device."""
_MOST_ROWS = 1 << 12
"""In one event."""


@dataclass(frozen=True)
class Outcomes:
    """A stretch, on the host."""

    classifiers: Sequence[str]
    cadence: Cadence
    moments: Sequence[Moment]
    marking: Marking
    counts: list[Counts]
    """For each classifier."""
    last: Labels
    """Classifiers × images: the last evaluation's predictions."""
    values: list[tuple[Moment, str, str, float]]
    """The metrics' values, each with its classifier and its name."""


class Stretch:
    """Only `take` waits for the device."""

    def __init__(
        self, classifiers: Sequence[str], layout: Layout, observation: Observation, most: int
    ) -> None:
        test = observation.test
        features = chain.from_iterable(own.values() for own in test.features.values())
        device = float64.device_for(next(chain(features, observation.logits.values())).device)
        self.layout, self.labels = layout, sent(test.labels, device)
        self.moments: list[Moment] = []
        """Of the evaluations that every classifier has scored."""
        self._classifiers, self._cadence = classifiers, observation.cadence
        self._marking = Marking(layout, test.labels, test.tasks)
        self._of_other_tasks = None
        if layout.homes is not None:
            homes = sent(layout.homes, device)
            self._of_other_tasks = homes != homes[self.labels, None]

        count, images = len(classifiers), len(test.labels)
        fitting = _MOST_ANSWERS // (2 * count * images), _MOST_ROWS // (count * (layout.tasks + 1))
        room = max(1, min(most, *fitting))
        self._answers = self.labels.new_empty(room, count, 2, images)
        """Each prediction, and the one among the classes of the image's own task."""
        self._highest = torch.empty(room, count, layout.classes, device=device)
        """Each class's highest score, which is NaN if any is."""
        self._values: list[tuple[int, int, Mapping[str, Tensor | float]]] = []

    @property
    def full(self) -> bool:
        return len(self.moments) == len(self._answers)

    def note(self, classifier: int, scores: Tensor) -> Tensor:
        """Hold the next evaluation's predictions, and return the scores that they came from."""
        scores, row = scores.to(self.labels.device), len(self.moments)
        self._highest[row, classifier] = scores.amax(0)
        answers, others = self._answers[row, classifier], self._of_other_tasks
        if others is None:
            answers[:] = scores.argmax(1)
            return scores
        aware = scores.masked_fill(others, -torch.inf)
        scores = aware if self.layout.task_given else scores
        answers[0], answers[1] = scores.argmax(1), aware.argmax(1)
        return scores

    def note_values(self, classifier: int, values: Mapping[str, Tensor | float]) -> None:
        self._values.append((len(self.moments), classifier, values))

    def take(self, first: int | None = None) -> Outcomes:
        """Empty it, and return its evaluations, or only the `first` so many."""
        moments, noted, names = self.moments[:first], self._values, self._classifiers
        self.moments, self._values = [], []
        if len(broken := self._highest[: len(moments)].isnan().nonzero()):
            _, classifier, position = broken[0].tolist()
            raise StabgapError(
                f"the classifier {names[classifier]} gave NaN scores, first for the class at "
                f"position {position}; check how it fits a class with one image or none, and "
                "features that never vary."
            )
        answers = self._answers[: len(moments)].cpu().numpy()
        counts = [self._marking.count(*own) for own in answers.transpose(1, 2, 0, 3)]
        values = [
            (moments[row], names[classifier], name, float(value))
            for row, classifier, named in noted
            if row < len(moments)
            for name, value in named.items()
        ]
        last = answers[-1, :, 0].copy()
        return Outcomes(names, self._cadence, moments, self._marking, counts, last, values)
