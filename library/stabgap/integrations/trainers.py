"""What the callbacks for trainers share: each run of a trainer is a task, measured by a Monitor."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from torch import nn
from torch.utils.data import DataLoader

from stabgap.errors import DataError, StabgapError
from stabgap.evaluation.entries import StatedEntries, classifier_entries
from stabgap.evaluation.model_reader import Channels, ModuleOrName, OutputPart, unwrapped
from stabgap.evaluation.monitor import Monitor
from stabgap.evaluation.monitor_batches import Batches, BatchForm, TaskLoader, whole
from stabgap.evaluation.monitor_checks import ScenarioName, whole_number
from stabgap.evaluation.monitor_folder import Tables
from stabgap.evaluation.monitor_isolation import undisturbed
from stabgap.evaluation.monitor_steps import StepSeries
from stabgap.integrations.tokens import holds_tokens, token_scores
from stabgap.runs.events import Cadence, MetricsRow
from stabgap.spec.schema import FIRST_CLASSIFIERS

LoaderOf = Callable[[Any], Iterable[Any]]
"""Makes a loader of a data set, as the trainer would."""


@dataclass
class _Progress:
    """Where the trainer stands. A checkpoint holds it."""

    task: int = 0
    ended: bool = True
    epoch: int = 0
    """The task's epochs that have been evaluated."""
    epoch_step: int = 0
    """The step of the latest of those, or of the task's start."""
    first_step: int = 0
    step: int = 0
    offset: int = 0
    """The updates of the run that the trainer's own count leaves out."""
    trained: bool = False
    """The checkpoint was taken after the task's last update, but before its end was evaluated."""


class TrainerMonitor(Tables):
    """Measures a model each time that a trainer trains it. Each such time is a task.

    Args:
        folder: Where the run is written, or None.
        tests: Each task's held-out data, in the order of training: data sets or DataLoaders. The
            run finishes when the last has been trained.
        already_trained: How many of the first tasks the model has learnt already, as in its
            pretraining. They are scored before the first update.
        score: Takes the model and one of `tests`, and returns a score from 0 to 1. By default it
            is next-token accuracy for a language model, and accuracy for a classifier.
        train: For a classifier: each task's training data, without augmentation. With it `nmc`
            and `nmc_oracle` are scored beside the head.
        memory: With `train`: returns the replay examples as a task begins, or None.
        scenario: As for `Monitor`. By default "domain" if tasks share labels, and else "class".
        name: As for `Monitor`, as are `variant`, `seed`, `classifiers`, `metrics`, `class_names`,
            `columns_per_class`, `step_series` and `explain`.
        head: As for `Monitor.observe_model`, as are `layers`, `logits`, `features`, `channels`
            and `batch`.
    """

    rows: list[MetricsRow]
    """The `metrics` rows of the epoch series, since this object was made."""

    def __init__(
        self,
        folder: str | Path | None,
        tests: Sequence[Any],
        *,
        already_trained: int = 0,
        score: Callable[[Any, Any], float] | None = None,
        train: Sequence[Any] | None = None,
        memory: Callable[[], Any] | None = None,
        scenario: ScenarioName | None = None,
        name: str = "monitor",
        variant: str = "default",
        seed: int = 0,
        classifiers: StatedEntries | None = None,
        metrics: StatedEntries = (),
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        columns_per_class: int | None = None,
        step_series: StepSeries = True,
        explain: bool = False,
        head: ModuleOrName | None = None,
        layers: Sequence[ModuleOrName] = (),
        logits: OutputPart | None = None,
        features: OutputPart | None = None,
        channels: Channels | None = None,
        batch: BatchForm | None = None,
    ) -> None:
        if not isinstance(tests, list | tuple) or not tests:
            raise DataError("tests must be a list, with each task's held-out data in their order.")
        if train is not None and not (isinstance(train, list | tuple) and len(train) == len(tests)):
            raise DataError(f"train must be a list of {len(tests)}, with each task's data.")
        if whole_number("already_trained", already_trained) >= len(tests):
            raise DataError(
                f"already_trained is {already_trained}, but tests has {len(tests)} tasks; "
                "list those that will be trained too."
            )
        if classifiers is None:
            classifiers = ["head"] if train is None else FIRST_CLASSIFIERS
        if train is None and (explain or any(e.fit_on for e in classifier_entries(classifiers))):
            raise DataError(
                "explain, and every classifier but head, need each task's training data; "
                "give train=, or leave them out."
            )
        self.rows = []
        self._folder, self._tests, self._train = folder, tests, train
        self._already_trained, self._score, self._memory = already_trained, score, memory
        self._scenario, self._batch = scenario, batch
        self._options: dict[str, Any] = {
            "name": name,
            "variant": variant,
            "seed": seed,
            "classifiers": classifiers,
            "metrics": metrics,
            "class_names": class_names,
            "columns_per_class": columns_per_class,
            "step_series": step_series,
            "explain": explain,
        }
        Monitor(None, scenario=scenario or "class", **self._options)  # refuses bad options at once
        self._form: dict[str, Any] = {"head": head, "layers": layers, "logits": logits}
        self._form |= {"features": features, "channels": channels}
        self._progress = _Progress()
        self._monitor: Monitor | None = None
        self._classes: list[list[Any]] | None = None
        """Each task's labels, if the model is scored as a classifier."""
        self._loaders: dict[str, TaskLoader] = {}
        self._closed = False

    def close(self) -> None:
        """Mark the run as finished before its last task. Leaving a `with` block does this."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._closed = True
        if self._monitor:
            self._monitor.__exit__(kind, error, traceback)

    def _rows(self, table: str) -> list[Any]:
        return self._monitor._rows(table) if self._monitor else []

    # What a callback calls

    def _start(
        self,
        model: nn.Module,
        loader_of: LoaderOf,
        *,
        updates: int,
        processes: int,
        saved: Mapping[str, Any] | None,
    ) -> None:
        """Begin the next task, or go on with that of a checkpoint's `saved` state.

        `updates` is the trainer's own count, here and below.
        """
        if processes > 1:
            raise StabgapError("distributed training cannot be measured; train in one process.")
        self._model, self._loader_of = unwrapped(model), loader_of
        if saved is not None:
            self._open(saved)
        elif self._closed:
            raise StabgapError(
                f"this callback is closed, after {self._progress.task} of the {len(self._tests)} "
                "tasks in tests; make a new one for a new run."
            )
        elif not self._progress.ended and self._progress.step == self._progress.first_step:
            self._progress.offset = self._progress.step - updates  # the last try made no update
        elif not self._progress.ended:
            raise StabgapError(
                f"the training of task {self._progress.task} was interrupted; resume it from a "
                "checkpoint, or start again with a new callback and folder."
            )
        elif self._monitor is None:
            self._open(None)
            for _ in range(self._already_trained):
                self._begin_task(updates)
                self._end()
        if self._progress.ended:
            self._begin_task(updates)

    def _before_update(self, updates: int) -> None:
        if self._progress.trained:  # so to train on from that checkpoint is the next task
            self._end()
            self._begin_task(updates)

    def _after_update(self, updates: int) -> None:
        assert self._monitor is not None
        self._progress.step = step = self._progress.offset + updates
        if self._monitor.has_step_series and self._monitor.is_due(step):
            self._observe("step")

    def _after_epoch(self) -> None:
        """Evaluate an epoch that is not the last. That one waits for the task's end."""
        progress = self._progress
        if progress.step > progress.epoch_step and not progress.trained:
            self.rows += self._observe("epoch")
            progress.epoch, progress.epoch_step = progress.epoch + 1, progress.step

    def _end(self) -> None:
        self.rows += self._observe("epoch", task_end=True)
        self._progress.ended, self._progress.trained = True, False
        if self._progress.task == len(self._tests):
            self.close()

    def _saved(self, *, trained: bool) -> dict[str, Any] | None:
        """Return the state for a checkpoint. `trained` says that the task has no update left."""
        if self._monitor is None or self._closed:
            return None
        progress = asdict(self._progress) | {"trained": trained and not self._progress.ended}
        return {"monitor": self._monitor.state_dict(), "progress": progress}

    # Making the Monitor's calls

    def _open(self, saved: Mapping[str, Any] | None) -> None:
        self.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)  # an earlier try, if any
        self._classes = None
        with undisturbed(0, [], [*self._tests, *(self._train or ())]):
            if self._score is None and not holds_tokens(self._loader("tests", self._tests[0])):
                self._classes = [self._labels(data) for data in self._train or self._tests]
        if self._train is not None and self._classes is None:
            raise DataError(
                "train is for a classifier, and this model is scored on tokens or by score=; "
                "leave train out."
            )
        labels = [*chain.from_iterable(self._classes or ())]
        scenario = self._scenario or ("class" if len(labels) == len(set(labels)) else "domain")
        self._has_tasks = scenario in ("domain", "homogeneous")
        self._shared_test = scenario == "homogeneous"
        resume = saved and saved["monitor"]
        self._monitor = Monitor(self._folder, scenario=scenario, resume=resume, **self._options)
        self._progress = _Progress(**saved["progress"]) if saved else _Progress()
        self._loaders, self._closed = {}, False

    def _begin_task(self, updates: int) -> None:
        task, step = self._progress.task + 1, self._progress.step
        assert self._monitor is not None
        if task > len(self._tests):
            raise StabgapError(f"tests has no held-out data for task {task}; list every task's.")
        self._monitor.begin_task(self._classes[task - 1] if self._classes else None)
        self._progress = _Progress(
            task, False, epoch_step=step, first_step=step, step=step, offset=step - updates
        )
        self._loaders = self._task_loaders() if self._classes else {}

    def _observe(self, cadence: Cadence, *, task_end: bool = False) -> list[MetricsRow]:
        monitor, model, progress = self._monitor, self._model, self._progress
        assert monitor is not None
        when: dict[str, Any] = {"step": progress.step, "epoch": progress.epoch + 1}
        when |= {"cadence": cadence, "task_end": task_end}
        tests = self._tests[: progress.task]
        if self._classes:
            self._loaders = self._loaders or self._task_loaders()
            with undisturbed(0, [], [*tests, *(self._train or ())]):
                given = {**when, **self._loaders, **self._form}
                return monitor.observe_model(model, batch=lambda parts: parts, **given)
        if self._score:
            with monitor.evaluating(model, *tests):
                scores = [self._score(model, test) for test in tests]
            return monitor.observe_scores(scores=scores, **when)
        with undisturbed(0, [model], tests):
            loaders = [self._loader("tests", test) for test in tests]
            found = [token_scores(model, loader, self._form["logits"]) for loader in loaders]
        accuracies, losses = zip(*found, strict=True)
        return monitor.observe_scores(scores=accuracies, losses=losses, **when)

    def _task_loaders(self) -> dict[str, TaskLoader]:
        task = self._progress.task
        tests = [(n, self._batches("tests", data)) for n, data in enumerate(self._tests[:task], 1)]
        loaders = {"test": _joined(tests[-1:] if self._shared_test else tests)}
        if self._train is not None:
            seen = [(n, self._batches("train", d)) for n, d in enumerate(self._train[:task], 1)]
            available = seen[-1:]
            if task > 1 and self._memory and (memory := self._memory()) is not None:
                available.append((0, self._batches("memory", memory, self._has_tasks)))
            loaders |= {"seen": _joined(seen), "available": _joined(available)}
        return loaders

    def _labels(self, data: Any) -> list[Any]:
        batches = self._batches("tests" if self._train is None else "train", data)
        return [*np.unique(np.concatenate([batch.labels for batch in batches])).tolist()]

    def _batches(self, name: str, data: Any, has_tasks: bool = False) -> Batches:
        return Batches(name, self._loader(name, data), self._model, self._batch, has_tasks)

    def _loader(self, name: str, data: Any) -> Any:
        return whole(name, data if isinstance(data, DataLoader) else self._loader_of(data))


def _joined(parts: Sequence[tuple[int, Batches]]) -> TaskLoader:
    """Make one loader of (inputs, labels, tasks) of several tasks' batches."""

    def read() -> Iterator[tuple[Any, Any, Any]]:
        for task, batches in parts:
            for batch in batches:
                tasks = np.full(len(batch.labels), task) if batch.tasks is None else batch.tasks
                yield batch.inputs, batch.labels, tasks

    return TaskLoader(read)
