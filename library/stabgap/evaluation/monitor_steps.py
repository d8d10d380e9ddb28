"""A Monitor's step series: its settings, and the fixed examples that it reads of those given."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stabgap.data.source import first_of_each_class
from stabgap.errors import DataError, SpecError, suggest
from stabgap.evaluation.monitor_batches import Batch, Batches, TaskLoader, first_in_each_class
from stabgap.evaluation.scoring import Labels, Observation, Sample
from stabgap.evaluation.step_schedule import examples_per_class, has_step_series
from stabgap.spec.schema import Evaluation
from stabgap.spec.section import build

StepSeries = bool | Mapping[str, Any]
"""Whether there is a step series, or the keys of a spec's `evaluation` that describe it."""

_KEYS = ("first_steps", "every_steps", "from_task", "step_test_per_class", "step_train_per_class")
_USUAL_CLASSES = 100
"""Stands for the number of classes in a whole run, where only later tasks will tell it."""
_MOST_HELD_BYTES = 256 << 20


class StepExamples:
    """Chooses the first examples of each class, and sees that they stay the same ones.

    Args:
        stated: The Monitor's `step_series`.
        classes: How many classes the whole run has, or 0 if that is not known.
    """

    def __init__(self, stated: StepSeries, classes: int) -> None:
        if not isinstance(stated, bool | Mapping):
            raise SpecError("step_series", "give True, False, or a mapping of its settings.")
        options = {"first_steps": 0} if stated is False else {} if stated is True else stated
        if unknown := [key for key in options if key not in _KEYS]:
            raise SpecError(
                f"step_series.{unknown[0]}", f"unknown key; {suggest(unknown[0], _KEYS)}"
            )
        self.config = config = build(Evaluation, options, "step_series")
        self.on = has_step_series(config)
        self.stride = math.inf if config.first_steps == "auto" else max(config.every_steps, 1)
        self._most_tested = examples_per_class(config, "test", classes or _USUAL_CLASSES, 1)
        self._most_trained = examples_per_class(config, "train", classes or _USUAL_CLASSES, 1)
        self.settings = config.model_dump(include=set(_KEYS)) if self.on else {}
        """For the run's spec."""
        if self.on and not classes:  # `auto` would claim as many examples as in stabgap's own loop
            self.settings["step_test_per_class"] = self._most_tested
            self.settings["step_train_per_class"] = self._most_trained
        self.tested: Labels = np.zeros(0, np.int64)
        """The class and task of each test example at the latest evaluation, as one number."""
        self.was_cut = False
        """Whether that evaluation was given more test examples than those."""
        self._held: dict[str, tuple[Any, list[Batch]]] = {}

    def subset(self, whole: Observation) -> Observation:
        """Return the step series' part of an observation."""
        kept = _first(whole.test, self._most_tested)
        self._require_same(_groups(whole.test)[kept], cut=not kept.all())
        rows = torch.from_numpy(np.flatnonzero(kept))
        most, drift = self._most_trained, whole.drift
        if drift:
            moved = _first(drift[1], most)
            drift = drift[0].where(moved), drift[1].where(moved)
        layout = whole.layout
        if layout.train_counts is not None and most is not None:
            # A step evaluation may be given these alone, and then cannot know the tasks' sizes.
            layout = replace(layout, train_counts=np.minimum(layout.train_counts, most))
        return replace(
            whole,
            layout=layout,
            test=whole.test.where(kept),
            logits={weights: logits[rows] for weights, logits in whole.logits.items()},
            predictions=None if whole.predictions is None else whole.predictions[rows],
            available=whole.available and whole.available.where(_first(whole.available, most)),
            seen=whole.seen and whole.seen.where(_first(whole.seen, most)),
            drift=drift,
            cadence="step",
        )

    def remember(self, whole: Observation) -> None:
        """Note the test examples of an evaluation that has been scored."""
        kept = _first(whole.test, self._most_tested)
        self.tested, self.was_cut = _groups(whole.test)[kept], not kept.all()

    def batches(self, given: Batches, *, hold: bool = False) -> Iterator[Batch]:
        """Yield the step series' examples of a loader.

        Those of `test` and `seen` are kept while the loader stays the same, if they are few or if
        `hold`. The memory in `available` can change at any update, unless it is a `TaskLoader`.
        """
        loader, held = self._held.get(given.name, (None, []))
        if held and loader is given.loader:
            yield from held
            return
        most = self._most_tested if given.name == "test" else self._most_trained
        fixed = given.name != "available" or isinstance(given.loader, TaskLoader)
        held, size = [], 0
        for batch in first_in_each_class(given, most):
            size += batch.bytes
            if fits := fixed and (hold or size <= _MOST_HELD_BYTES):
                held.append(batch.changed(torch.clone))
            yield batch
        if fits:
            self._held[given.name] = given.loader, held

    def begin_task(self) -> None:
        self._held = {}

    def _require_same(self, tested: Labels, *, cut: bool) -> None:
        """Refuse other test examples than last time, as far as their labels show it."""
        old = tested[np.isin(tested, self.tested)]
        if cut or self.was_cut:  # the order then decides which are scored
            same = np.array_equal(old, self.tested)
        else:
            same = np.array_equal(np.sort(old), np.sort(self.tested))
        if not same:
            first = "" if self._most_tested is None else f"the first {self._most_tested} of "
            raise DataError(
                "test has other examples than last time, or has them in another order, and the "
                f"step series scores {first}each class's; give the same ones each time, unshuffled."
            )


def _groups(sample: Sample) -> Labels:
    return sample.labels if sample.tasks is None else (sample.tasks << 32) + sample.labels


def _first(sample: Sample, most: int | None) -> NDArray[np.bool_]:
    kept = np.zeros(len(sample.labels), bool)
    kept[first_of_each_class(_groups(sample), most)] = True
    return kept
