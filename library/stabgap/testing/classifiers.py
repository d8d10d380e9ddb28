"""`check_classifier`: the checks that every built-in classifier passes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stabgap import registry
from stabgap.evaluation.classifiers.base import Classifier, FitData, Fitter
from stabgap.evaluation.entries import classifier_entries
from stabgap.resolve.catalog import require_plugins

_TASKS = (range(4), range(4, 7), range(7, 10))
_WIDTH, _IMAGES, _EXEMPLARS = 16, 40, 8
_KEEP = "keep whatever outlives an evaluation in `self.state`, and change it in `end_task` alone"


@torch.no_grad()  # as in a run
def check_classifier(
    classifier: str | type[Classifier], settings: Mapping[str, Any] | None = None
) -> None:
    """Run a registered classifier through three made-up tasks; raise AssertionError at a fault.

    It must give a score for every image and class, tell well-separated classes apart, score each
    image whatever else is in its batch, be unchanged by earlier evaluations, and resume from its
    `state`.

    Args:
        classifier: Its registered name, or its class.
        settings: The other keys of its entry, such as its options or `fit_on`.
    """
    require_plugins()
    name = classifier if isinstance(classifier, str) else registry.name_of("classifier", classifier)
    (config,) = classifier_entries([{"name": name, **(settings or {})}])
    steady, busy = Fitter(config), Fitter(config)
    for number, task in enumerate(_made_up(steady), 1):
        resumed = Fitter(config)
        resumed.load_state_dict({key: kept.clone() for key, kept in steady.state_dict().items()})
        scores = _scores(steady, task)
        _check_learning(scores, task, number)
        one_by_one = [_checked(steady, row, task) for row in task.test.split(1)]
        if not _close(scores, torch.cat(one_by_one)):
            raise AssertionError("an image's scores depend on the others in its batch.")
        flipped = replace(task.train, features=task.train.features.flip(1))
        _scores(busy, replace(task, train=flipped))
        if not _close(scores, _scores(busy, task)):
            raise AssertionError(f"an earlier evaluation changes its scores; {_KEEP}.")
        try:
            again = _scores(resumed, task)
        except Exception as error:  # a classifier can raise anything
            raise AssertionError(
                f"a resume in task {number} fails ({error!r}); {_KEEP}."
            ) from error
        if not _close(scores, again):
            raise AssertionError(f"a resume in task {number} changes its scores; {_KEEP}.")
        for fitter in (steady, busy):
            fitter.end_task(task.train)


@dataclass(frozen=True)
class _MadeUpTask:
    train: FitData
    test: Tensor
    test_labels: Tensor


def _made_up(fitter: Fitter) -> list[_MadeUpTask]:
    """Each class has a feature of its own, over noise. None is negative, and all drift a little."""
    generator = torch.Generator().manual_seed(0)

    def draw(sizes: list[int]) -> tuple[Tensor, Tensor]:
        labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        labels = labels[torch.randperm(len(labels), generator=generator)]
        noise = torch.rand(len(labels), _WIDTH, generator=generator)
        return 3 * torch.eye(_WIDTH)[labels] + noise, labels

    # One that claims to keep classes is held to it, by having no exemplars.
    old = 0 if fitter.classifier.keeps_classes else _EXEMPLARS
    old = _IMAGES if fitter.source == "seen" else old
    tasks = []
    for new in _TASKS:
        features, labels = draw([old] * new.start + [_IMAGES] * len(new))
        now = features[labels >= new.start]
        drift = (0.95 * now, now) if new.start else None
        test, test_labels = draw([10] * new.stop)
        test = test if fitter.source else test[:, : new.stop]  # these serve as logits
        tasks.append(_MadeUpTask(FitData(features, labels, new.stop, drift), test, test_labels))
    return tasks


def _scores(fitter: Fitter, task: _MadeUpTask) -> Tensor:
    fitter.fit(task.train)
    return _checked(fitter, task.test, task)


def _checked(fitter: Fitter, features: Tensor, task: _MadeUpTask) -> Tensor:
    given: Any = fitter.scores(features)
    wanted = (len(features), task.train.classes)
    if not isinstance(given, Tensor | np.ndarray) or given.shape != wanted:
        what = f"shape {tuple(given.shape)}" if hasattr(given, "shape") else type(given)
        raise AssertionError(f"`scores` gives {what}; it must give a tensor of shape {wanted}.")
    scores = torch.as_tensor(given).to(torch.float64, copy=True)
    if scores.isnan().any():
        raise AssertionError("`scores` must give no NaN.")
    return scores


def _check_learning(scores: Tensor, task: _MadeUpTask, number: int) -> None:
    right = (scores.argmax(1) == task.test_labels).float()
    for label in range(task.train.classes):
        if (share := float(right[task.test_labels == label].mean())) < 1 / 2:
            raise AssertionError(
                f"it does not learn: in task {number} it gets {share:.0%} of class {label} right, "
                "though the classes are well separated. The highest score must win."
            )


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-3)
