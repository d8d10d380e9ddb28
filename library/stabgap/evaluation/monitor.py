"""`Monitor`: stabgap's measurements for anyone's training loop."""

import platform
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self, get_args

import torch
from torch import nn

from stabgap import __version__, registry, seeds
from stabgap.errors import SpecError, suggest
from stabgap.evaluation.entries import StatedEntries, as_stored, build_metrics, classifier_entries
from stabgap.evaluation.model_reader import ModelReader, ModuleOrName, generators_of
from stabgap.evaluation.monitor_checks import (
    Classes,
    ScenarioName,
    Timeline,
    Widths,
    observation_of,
    require,
    widths_of,
)
from stabgap.evaluation.scoring import Scorer
from stabgap.runs.events import MetricsRow, StartedData, typed
from stabgap.runs.folder import RunFolder
from stabgap.runtime import separate_randomness
from stabgap.spec.schema import FIRST_CLASSIFIERS

Given = tuple[Any, Any] | tuple[Any, Any, Any]
"""Features and labels, as tensors or arrays; where tasks share classes, each image's task too."""
_UNKNOWN_COSTS = ("parameters", "gmacs", "memory_images", "train_seconds", "eval_seconds")


class Monitor:
    """Scores a loop of your own, and writes a run folder that `stabgap import` takes.

    Call `begin_task` for each task, then `observe` or `observe_model` as often as you like, the
    last time with `task_end=True`. With None for the folder nothing is written. A call that is
    refused changes nothing, and can be made again.

    Args:
        folder: Where the run is written, or None. It must not hold a run already.
        name: Runs of one name are imported as one experiment.
        variant: Reports average over the seeds of a variant.
        seed: Tells a variant's runs apart. It does not seed your training.
        classifiers: The classifiers to score, listed as in a spec.
        metrics: Further metrics of each classifier's scores, listed as in a spec.
        scenario: In "task", a prediction chooses among the classes of the image's task. In "domain"
            and "homogeneous", tasks share classes, and images come with their tasks, from 1; but
            "homogeneous" has one test set for all tasks.
    """

    def __init__(
        self,
        folder: str | Path | None,
        *,
        name: str = "monitor",
        variant: str = "default",
        seed: int = 0,
        classifiers: StatedEntries = FIRST_CLASSIFIERS,
        metrics: StatedEntries = (),
        scenario: ScenarioName = "class",
    ) -> None:
        if scenario not in (known := get_args(ScenarioName)):
            raise SpecError(
                "scenario",
                f"a Monitor has no scenario {scenario!r}; {suggest(str(scenario), known)}",
            )
        entries, built = classifier_entries(classifiers), build_metrics(metrics)
        if averaged := [entry.label for entry in entries if entry.weights == "ema"]:
            raise SpecError(
                "classifiers",
                f"{averaged[0]} has weights: ema, but a Monitor sees no updates to average; "
                "keep the average yourself, and give it a Monitor of its own.",
            )
        self._scorer = Scorer(entries, built)
        self._classes, self._timeline = Classes(scenario), Timeline()
        self._seed = seeds.key(seed, "monitor")
        self._ended_widths: Widths = {}
        self._ended_model: ModelReader | None = None
        self._folder = None
        if folder is not None:
            evaluation = {
                "classifiers": [as_stored(entry) for entry in entries],
                "metrics": [as_stored(metric.config) for metric in built],
            }
            used = [("classifier", entry.name) for entry in entries]
            used += [("metric", metric.config.name) for metric in built]
            spec: dict[str, Any] = {"evaluation": evaluation}
            if scenario != "class":
                spec["scenario"] = {"name": scenario}
            self._folder = RunFolder.create(
                folder, name=name, variant=variant, seed=seed, spec=spec
            )
            self._folder.append(typed("started", _started(used)))

    def begin_task(self, classes: Iterable[int]) -> None:
        """Begin the next task, which trains on the labels `classes`: any whole numbers."""
        timeline = self._timeline.in_next_task()
        following = self._classes.and_task(classes)
        if self._folder:
            self._folder.add_classes(timeline.task, following.names[len(self._classes.labels) :])
        self._timeline, self._classes = timeline, following

    def observe(
        self,
        *,
        step: int,
        test: Given,
        task_end: bool = False,
        epoch: int | None = None,
        logits: Any = None,
        available: Given | None = None,
        seen: Given | None = None,
        before: Any = None,
    ) -> list[MetricsRow]:
        """Score one set of weights, and return a `metrics` row for each classifier.

        Give only what the classifiers use. Features and labels may be tensors or arrays.

        Args:
            step: Updates since the run began.
            test: Features and labels of the test images of every task so far.
            task_end: Whether this is the task's last evaluation.
            epoch: The epoch within the task. By default, the count of calls in this task.
            logits: The model's output on `test`. Column c scores label c.
            available: Features and labels of the task's training images and the memory.
            seen: Features and labels of all training images so far.
            before: The features of `available` under the weights that ended the last task.
        """
        timeline = self._timeline.at(step, epoch, task_end)
        given = {"logits": logits, "available": available, "seen": seen, "before": before}
        observation, classes = observation_of(
            self._scorer, timeline.moment, self._classes, self._ended_widths, test, **given
        )
        device = observation.device
        with separate_randomness(self._seed, device), torch.autocast(device.type, enabled=False):
            tables = self._scorer.score([observation], classes.names)
        self._timeline, self._classes = timeline, classes
        if timeline.ended:
            self._ended_widths, self._ended_model = widths_of(observation.test), None
        if self._folder:
            self._folder.append(typed("evaluation", tables))
            if timeline.ended:
                stage: Any = {"task": timeline.task} | dict.fromkeys(_UNKNOWN_COSTS)
                self._folder.append(typed("stage", {"stages": [stage]}))
        return tables["metrics"]

    def observe_model(
        self,
        model: nn.Module,
        *,
        step: int,
        test: Iterable[Any],
        task_end: bool = False,
        epoch: int | None = None,
        available: Iterable[Any] | None = None,
        seen: Iterable[Any] | None = None,
        head: ModuleOrName | None = None,
        layers: Sequence[ModuleOrName] = (),
    ) -> list[MetricsRow]:
        """Score a model, leaving its modes, statistics and the random state as they were.

        Args:
            model: Takes a batch of images and returns logits.
            step: As in `observe`, as are `task_end` and `epoch`.
            test: As in `observe`, but a loader of (images, labels) or (images, labels, tasks).
                So are `available` and `seen`.
            head: The module whose input is the features. By default, the last linear layer.
            layers: The modules whose outputs are layers 1, 2 and so on.
        """
        scorer, has_tasks, earlier = self._scorer, self._classes.has_tasks, self._ended_model
        self._timeline.at(step, epoch, task_end)
        require(scorer, self._classes, available=available, seen=seen)
        reader = ModelReader.of(model, head, layers, scorer.layers("test"))
        held = all_seen = None
        with separate_randomness(self._seed, reader.device, generators_of([test, available, seen])):
            tested = reader.read("test", test, has_tasks("test"), logits=scorer.reads_logits)
            if scorer.layers("available") or earlier:
                held = reader.read("available", available, has_tasks("available"), earlier=earlier)
            if scorer.layers("seen"):
                reused = held if seen is available else None
                all_seen = reused or reader.read("seen", seen, has_tasks("seen"))
        ended = reader.copy() if task_end and scorer.layers("drift") else earlier
        rows = self.observe(
            step=step,
            task_end=task_end,
            epoch=epoch,
            test=tested.sample,
            logits=tested.logits,
            available=held.sample if held else None,
            seen=all_seen.sample if all_seen else None,
            before=(held and held.before) or None,
        )
        self._ended_model = ended
        return rows

    def close(self) -> None:
        """Mark the run as finished, if its last task has ended. A `with` block does this."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        timeline, folder = self._timeline, self._folder
        self._timeline, self._folder = replace(timeline, closed=True), None
        if folder is None:
            return
        complete = timeline.ended and timeline.task > 0
        with folder:
            if error is None and complete:
                folder.append(typed("finished", {}))
            elif isinstance(error, Exception):  # an interrupted run is unfinished, not failed
                folder.fail(error)
        if error is None and not timeline.ended:
            warnings.warn(
                f"task {timeline.task} never had task_end=True, so the run is left unfinished.",
                stacklevel=2,
            )


def _started(used: Iterable[tuple[str, str]]) -> StartedData:
    digests = {f"{kind} {name}": registry.find(kind, name).digest for kind, name in used}
    return {
        "checkpoint": None,
        "classes": [],
        "node": platform.node(),
        "device": "unknown",
        "threads": torch.get_num_threads(),
        "versions": {
            "stabgap": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        },
        "plugins": {name: digest for name, digest in digests.items() if digest},
    }
