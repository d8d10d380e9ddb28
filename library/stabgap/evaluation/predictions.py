"""Classifiers' answers, kept on the device until they are counted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stabgap.errors import StabgapError
from stabgap.evaluation.drop_parts import Explanation
from stabgap.evaluation.metrics import Array, Counts
from stabgap.runtime import float64_device, sent

if TYPE_CHECKING:
    from stabgap.evaluation.scoring import Labels, Moment, Observation

_MOST_ANSWERS = 1 << 22
"""Held on the device at once: 32 MiB."""
_MOST_ROWS = 1 << 12
"""In one event."""


class Predictions:
    """Each classifier's answers in one or more evaluations of the same test examples.

    They are added on the device, so that evaluating after every update does not make the host
    wait each time. `fetch` waits once, and then they can be counted.
    """

    def __init__(self, first: Observation, classifiers: Sequence[str], most: int) -> None:
        layout, test, device = first.layout, first.test, float64_device(first.device)
        self.cadence, self.labels = first.cadence, sent(test.labels, device)
        self.moments: list[Moment] = []
        """Of the evaluations that every classifier has answered."""
        self.explanations: list[Explanation | None] = []
        self._classifiers, self._layout, self._truth = classifiers, layout, test.labels
        self._tasks = layout.test_tasks(test.labels, test.tasks)
        self._competing_homes = None if layout.task_given else layout.homes
        """Each class's task, where an example can be given a class of another task."""
        self._task_classes = None
        """For each example, the classes of its true task."""
        if layout.homes is not None:
            by_task = sent(_classes_by_task(layout.homes), device)
            self._task_classes = by_task[sent(layout.homes[test.labels], device)]

        count, examples = len(classifiers), len(test.labels)
        limits = _MOST_ANSWERS // (2 * count * examples), _MOST_ROWS // (count * (layout.tasks + 1))
        room = max(1, min(most, *limits))
        self._answers = self.labels.new_empty(room, count, 2, examples)
        """Each prediction, and the one among the classes of the example's true task."""
        self._highest = torch.empty(room, count, layout.classes, device=device)
        """Each class's highest score, which is NaN if any of its scores is."""
        self._values: list[tuple[int, str, Mapping[str, Tensor | float]]] = []
        self._without_scores: set[int] = set()
        """The classifiers whose choice among the true task's classes is not known."""

    @property
    def full(self) -> bool:
        return len(self.moments) == len(self._answers)

    def add_scores(self, classifier: int, scores: Tensor) -> Tensor:
        """Keep a classifier's answers, and return the scores that they were chosen by."""
        scores, evaluation = scores.to(self.labels.device), len(self.moments)
        self._highest[evaluation, classifier] = scores.amax(0)
        answers = self._answers[evaluation, classifier]
        if (classes := self._task_classes) is None:
            answers[:] = scores.argmax(1)
            return scores
        within_task = scores.gather(1, classes)
        aware = classes.gather(1, within_task.argmax(1, keepdim=True))[:, 0]
        if self._layout.task_given:
            answers[:] = aware
            return torch.full_like(scores, -torch.inf).scatter_(1, classes, within_task)
        answers[0], answers[1] = scores.argmax(1), aware
        return scores

    def add_classes(self, classifier: int, predicted: Tensor) -> None:
        """Keep answers that came without scores. -1 is a class of no task so far."""
        self._highest[len(self.moments), classifier] = 0
        self._answers[len(self.moments), classifier] = predicted.to(self.labels.device)
        if self._competing_homes is not None:
            self._without_scores.add(classifier)

    def add_values(self, classifier: str, values: Mapping[str, Tensor | float]) -> None:
        self._values.append((len(self.moments), classifier, values))

    def end_evaluation(self, at: Moment, explanation: Explanation | None = None) -> None:
        if explanation:
            self.add_values("head", explanation.gradients)
        self.moments.append(at)
        self.explanations.append(explanation)

    def fetch(self, count: int) -> None:
        """Bring the first `count` evaluations to the host, and drop the rest."""
        del self.moments[count:]
        if len(broken := self._highest[: len(self.moments)].isnan().nonzero()):
            _, classifier, position = broken[0].tolist()
            raise StabgapError(
                f"the classifier {self._classifiers[classifier]} gave NaN scores, first for the "
                f"class at position {position}; check how it fits a class with one image or none, "
                "and features that never vary."
            )
        self._answers = self._answers[: len(self.moments)].cpu()

    def counts(self) -> list[Counts]:
        """Count each classifier's right answers, for each evaluation and task."""
        homes, latest = self._competing_homes, self._layout.tasks - 1
        examples = self._by_task(np.ones((1, len(self._truth)), bool))[0]
        found = []
        for n, (predicted, aware) in enumerate(self._answers.numpy().transpose(1, 2, 0, 3)):
            right, given_latest = self._by_task(predicted == self._truth), None
            right_aware: Array = self._by_task(aware == self._truth)
            if n in self._without_scores:
                right_aware = np.full(right.shape, np.nan)
            if homes is not None:
                given_latest = self._by_task((homes[predicted] == latest) & (predicted >= 0))
            found.append(Counts(right, right_aware, given_latest, examples))
        return found

    def values(self) -> Iterator[tuple[Moment, str, str, float]]:
        """Yield each value of `evaluation.metrics`, with its moment, classifier and name."""
        for evaluation, classifier, values in self._values:
            if evaluation < len(self.moments):
                for name, value in values.items():
                    yield self.moments[evaluation], classifier, name, float(value)

    def confusion(self, classifier: int) -> list[list[int]]:
        """Count each task's examples (rows) that were last given a class of each task (columns)."""
        if (homes := self._competing_homes) is None:
            return []
        rows, columns = self._layout.tasks, int(homes.max()) + 1
        predicted = self._answers[-1, classifier, 0].numpy()
        cells = (homes[self._truth] * columns + homes[predicted])[predicted >= 0]
        table = np.bincount(cells, minlength=rows * columns).reshape(rows, columns)
        return list(table.tolist())

    def class_accuracies(self, classifier: int) -> dict[int, float]:
        """Return the last evaluation's accuracy on each class that has test examples."""
        examples = np.bincount(self._truth)
        right = np.bincount(self._truth, self._answers[-1, classifier, 0].numpy() == self._truth)
        tested = np.flatnonzero(examples)
        return dict(zip(tested.tolist(), (right[tested] / examples[tested]).tolist(), strict=True))

    def _by_task(self, chosen: NDArray[np.bool_]) -> Labels:
        rows, columns = len(chosen), self._layout.tasks
        if self._tasks is None:
            return np.repeat(chosen.sum(1, keepdims=True), columns, 1)
        cells = (np.arange(rows)[:, None] * columns + self._tasks)[chosen]
        return np.bincount(cells, minlength=rows * columns).reshape(rows, columns)


def _classes_by_task(homes: Labels) -> Labels:
    """Return a row of each task's classes. A task that has fewer than the most repeats them."""
    of_tasks = [np.flatnonzero(homes == task) for task in range(homes.max() + 1)]
    most = max(map(len, of_tasks))
    return np.stack([np.resize(classes, most) for classes in of_tasks])
