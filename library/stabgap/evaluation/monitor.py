"""`Monitor`: stabgap's measurements for anyone's training loop."""

import json
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from types import TracebackType
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import nn

from stabgap import seeds
from stabgap.errors import DataError, SpecError, StabgapError, suggest
from stabgap.evaluation.entries import StatedEntries, as_stored, build_metrics, classifier_entries
from stabgap.evaluation.explainer import Explainer, check_explainable
from stabgap.evaluation.model_reader import (
    Channels,
    ModelForm,
    ModelReader,
    ModuleOrName,
    OutputPart,
)
from stabgap.evaluation.monitor_batches import Batch, Batches, BatchForm
from stabgap.evaluation.monitor_checks import (
    Classes,
    ScenarioName,
    Timeline,
    Widths,
    names_of,
    observation_of,
    require,
    scores_of,
    whole_number,
    widths_of,
)
from stabgap.evaluation.monitor_explain import network_of, split_of
from stabgap.evaluation.monitor_folder import Recorder, Tables
from stabgap.evaluation.monitor_isolation import undisturbed
from stabgap.evaluation.monitor_steps import StepExamples, StepSeries
from stabgap.evaluation.scoring import Observation, Scorer
from stabgap.evaluation.step_schedule import is_step_due
from stabgap.runs.events import Cadence, EvaluationData, EvaluationKey, Event, MetricsRow, log
from stabgap.runtime import float64_device, separate_randomness
from stabgap.spec.schema import FIRST_CLASSIFIERS
from stabgap.state_dicts import Tensors, under, within

Given = tuple[Any, ...]
"""Features and labels, as tensors or arrays; where tasks share classes, each image's task too."""
_STATE_FORMAT = 1
_GRADIENT_BATCH_SIZE = 32


class Monitor(Tables):
    """Scores a loop of your own, and writes a run folder that `stabgap import` takes.

    Call `begin_task` for each task, then `observe_model`, `observe` or `observe_scores` as often
    as you like, the last time with `task_end=True`. A call that is refused changes nothing, and
    can be made again.

    Args:
        folder: Where the run is written, or None. Without `resume` it must not hold a run already.
        name: Runs of one name are imported as one experiment.
        variant: Reports average over the seeds of a variant.
        seed: Tells a variant's runs apart. It does not seed your training.
        classifiers: The classifiers to score, listed as in a spec.
        metrics: Further metrics of each classifier's scores, listed as in a spec.
        scenario: In "task", a prediction chooses among the classes of the image's task. In "domain"
            and "homogeneous", tasks share classes, and images come with their tasks, from 1; but
            "homogeneous" has one test set for all tasks.
        class_names: Each label's name, as a list or a mapping. Labels may then be given by name.
        columns_per_class: With k, column k × c of the logits scores label c.
        step_series: True for a second series, which `is_due` schedules just after each switch, or
            a mapping of the `evaluation` keys that describe one, as in a spec.
        explain: Also find the statistics' part of a fall, its causes, and the gradients on old and
            new images. It needs `observe_model`, and turns the step series on.
        resume: What `state_dict` returned, to go on from there. Later rows are deleted.
        on_event: Is called with each event of rows, and at each task's end.
    """

    spec: dict[str, Any]
    """As much of the run's spec as a Monitor knows."""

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
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        columns_per_class: int | None = None,
        step_series: StepSeries = False,
        explain: bool = False,
        resume: Mapping[str, Any] | None = None,
        on_event: Callable[[Event], object] | None = None,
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
        if of_memory := [entry.label for entry in entries if entry.fit_on == "memory"]:
            raise SpecError(
                "classifiers",
                f"{of_memory[0]} has fit_on: memory, but a Monitor cannot tell exemplars from "
                "other images; leave that out, and give the exemplars alone as available.",
            )
        if columns_per_class is not None:
            columns_per_class = whole_number("columns_per_class", columns_per_class, least=1)
        named = names_of(class_names)
        self._classes = Classes(scenario, named=named, columns_per_class=columns_per_class)
        self._steps = steps = StepExamples(step_series or bool(explain), len(named))
        self._scorer = Scorer(entries, built, steps.config.from_task, steps.stride)
        self._scored = [entry.label for entry in entries]
        """The classifiers that every task's end has had."""
        self._explainer = None
        if explain:
            check_explainable(entries, "explain")
            if not steps.on:
                raise SpecError("explain", "this explains the step series; give it some steps.")
            self._explainer = Explainer(entries, _GRADIENT_BATCH_SIZE)
        self._timeline, self._seed = Timeline(), seeds.key(seed, "monitor")
        self._ended_widths: Widths = {}
        self._ended_model: ModelReader | Tensors | None = None
        """For the classifiers that follow drift. After a resume it is only the tensors."""
        self._before_step: Any = None
        """The series as they were before the latest step evaluation."""
        self._resumed = resume is not None
        """The classifiers' tensors may be on another device than the features."""

        evaluation = {
            "classifiers": [as_stored(entry) for entry in entries],
            "metrics": [as_stored(metric.config) for metric in built],
            **steps.settings,
        }
        self.spec = {"evaluation": evaluation | ({"explain": True} if explain else {})}
        if scenario != "class":
            self.spec["scenario"] = {"name": scenario}
        self._header = {"name": name, "variant": variant, "seed": seed, "spec": self.spec}
        plugins = [("classifier", entry.name) for entry in entries]
        plugins += [("metric", metric.config.name) for metric in built]
        recorded = None if resume is None else self._load(resume)
        self._recorder = Recorder(folder, self._header, plugins, on_event, recorded)

    def begin_task(self, classes: Iterable[int] | Iterable[str] | None = None) -> None:
        """Begin the next task.

        Args:
            classes: The labels that it trains on: any whole numbers, or text. A run that uses
                `observe_scores` has none.
        """
        timeline, following = self._timeline.in_next_task(), self._classes
        if timeline.task > 1 and (classes is None) != (following.tasks == 0):
            raise DataError("give begin_task the labels of every task, or of none.")
        if classes is not None:
            following = following.and_task(classes)
            self._recorder.add_classes(timeline.task, following.names[len(self._classes.labels) :])
        self._timeline, self._classes = timeline, following
        self._steps.begin_task()

    @property
    def task(self) -> int:
        """How many tasks have begun. A resumed loop can tell by it whether to begin one."""
        return self._timeline.task

    @property
    def has_step_series(self) -> bool:
        """Whether there is a step series, which `is_due` needs."""
        return self._steps.on

    def is_due(self, step: int) -> bool:
        """Return whether the step series should score the weights now, by its schedule.

        Args:
            step: Updates since the run began, the latest included.
        """
        self._require_steps()
        timeline = self._timeline
        timeline.require_task()
        step = timeline.checked_step(step)
        if timeline.cadence is not None and step == timeline.step:
            return False
        updates, config = step - timeline.switch, self._steps.config
        return updates > 0 and is_step_due(
            config, timeline.task, updates, epoch_scored=timeline.calls > 0
        )

    def evaluating(self, *things: Any) -> AbstractContextManager[None]:
        """Give a `with` block in which your own evaluation cannot disturb training.

        Inside it, models are in eval mode and there is no gradient. Afterwards their modes,
        weights, statistics and gradients, and all random state, are as they were.

        Args:
            things: Your models, and any loaders or generators that training shares.
        """
        models = [thing for thing in things if isinstance(thing, nn.Module)]
        return undisturbed(self._seed, models, things, any_code=True)

    def observe(
        self,
        *,
        step: int,
        test: Given,
        task_end: bool = False,
        epoch: int | None = None,
        cadence: Cadence = "epoch",
        logits: Any = None,
        predictions: Any = None,
        available: Given | None = None,
        seen: Given | None = None,
        before: Any = None,
        only: Collection[str] | None = None,
    ) -> list[MetricsRow]:
        """Score one set of weights, and return a `metrics` row for each classifier.

        Give only what the classifiers use. Features and labels may be tensors or arrays.

        Args:
            step: Updates since the run began.
            test: Features and labels of the test images of every task so far.
            task_end: Whether this is the task's last evaluation.
            epoch: The epoch within the task. By default, one more than have been evaluated.
            cadence: "step" for an evaluation of the step series alone.
            logits: The model's output on `test`. Column c scores label c.
            predictions: In place of `logits`, the label that the model gives each test image.
            available: Features and labels of the task's training images and the memory.
            seen: Features and labels of all training images so far.
            before: The features of `available` under the weights that ended the last task.
            only: The classifiers to score this time. One that a task's end leaves out is never
                scored again.
        """
        timeline, scorer = self._at(step, epoch, task_end, cadence), self._scoring(only)
        self._require_no_explain()
        given = {"logits": logits, "predictions": predictions, "before": before}
        given |= {"available": available, "seen": seen}
        whole, classes = observation_of(
            scorer, timeline.moment, self._classes, self._ended_widths, test, **given
        )
        return self._score(timeline, scorer, classes, whole, self._series_of(timeline, whole))

    def observe_model(
        self,
        model: nn.Module,
        *,
        step: int,
        test: Iterable[Any],
        task_end: bool = False,
        epoch: int | None = None,
        cadence: Cadence = "epoch",
        available: Iterable[Any] | None = None,
        seen: Iterable[Any] | None = None,
        head: ModuleOrName | None = None,
        layers: Sequence[ModuleOrName] = (),
        logits: OutputPart | None = None,
        features: OutputPart | None = None,
        channels: Channels | None = None,
        batch: BatchForm | None = None,
    ) -> list[MetricsRow]:
        """Score a model, leaving its modes, statistics and the random state as they were.

        The arguments from `head` on are needed only where a form is ambiguous, and a refusal then
        names the one to give.

        Args:
            model: Takes a batch of images, and returns logits or something that holds them.
            step: As in `observe`, as are `task_end`, `epoch` and `cadence`.
            test: As in `observe`, but a loader of (images, labels) or (images, labels, tasks).
                So are `available` and `seen`.
            head: The module whose input is the features. By default, the one that gives the logits.
            layers: The modules whose outputs are layers 1, 2 and so on.
            logits: Their key or position in the model's output, or a function of that output.
            features: The same for the features, where no module takes them as its input.
            channels: Whether the layers' outputs have their channels "first" or "last".
            batch: The keys or positions of a batch's images, labels and perhaps tasks, or a
                function from a batch to those.
        """
        timeline, scorer = self._at(step, epoch, task_end, cadence), self._scoring(None)
        require(scorer, self._classes, available=available, seen=seen)
        if self._explainer and seen is None:
            raise DataError("explain needs seen=; give it, or leave explain off.")
        form = ModelForm(head, layers, logits, features, channels)
        reader = ModelReader.of(model, form, scorer.layers("test"))
        earlier = self._ended_model
        if isinstance(earlier, dict):
            earlier = reader.with_tensors(earlier)
        loaders = {
            name: Batches(name, loader, reader.model, batch, self._classes.has_tasks(name))
            for name, loader in (("test", test), ("available", available), ("seen", seen))
        }

        def batches(name: str) -> Iterable[Batch]:
            if timeline.cadence == "epoch":
                return loaders[name]
            return self._steps.batches(loaders[name], hold=self._explainer is not None)

        ended = reader.copy() if timeline.ended and scorer.layers("drift") else earlier
        models = [reader.model, earlier.model] if earlier else [reader.model]
        with undisturbed(self._seed, models, [test, available, seen]):
            tested = reader.read(batches("test"), logits=scorer.reads_logits)
            given = dict.fromkeys(("available", "seen", "before", "predictions"))
            if scorer.layers("available") or earlier:
                held = reader.read(batches("available"), earlier=earlier)
                given |= {"available": held.sample, "before": held.before or None}
            if scorer.layers("seen"):
                reused = given["available"] if seen is available else None
                given["seen"] = reused or reader.read(batches("seen")).sample
            given["logits"] = tested.logits
            whole, classes = observation_of(
                scorer, timeline.moment, self._classes, self._ended_widths, tested.sample, **given
            )
            if scorer.reads_weights:
                whole = replace(whole, parameters={"live": [*reader.model.parameters()]})
            observations = self._series_of(timeline, whole)
            with self._explaining(reader, loaders, classes, observations[-1]) as explained:
                observations[-1] = explained
                rows = self._score(timeline, scorer, classes, whole, observations)
        self._ended_model = ended
        return rows

    def observe_scores(
        self,
        *,
        step: int,
        scores: Iterable[float],
        task_end: bool = False,
        epoch: int | None = None,
        cadence: Cadence = "epoch",
        losses: Iterable[float] | None = None,
    ) -> list[MetricsRow]:
        """Take scores of any kind as the accuracies of `head`, and return its `metrics` row.

        Args:
            step: As in `observe`, as are `task_end`, `epoch` and `cadence`.
            scores: For each task so far, a score from 0 to 1, where higher is better.
            losses: For each task so far, a loss, which is stored in `scalars`.
        """
        timeline = self._at(step, epoch, task_end, cadence, labelled=False)
        self._require_no_explain()
        scorer, at = self._scoring(["head"]), timeline.moment
        accuracies = scores_of("scores", scores, at.task)
        if odd := [score for score in accuracies if not 0 <= score <= 1]:
            raise DataError(f"scores hold {odd[0]}; give each from 0 to 1, and not in percent.")
        named = {}
        if losses is not None:
            by_task = scores_of("losses", losses, at.task)
            named = {f"loss_task_{task}": loss for task, loss in enumerate(by_task, 1)}
            named["loss"] = sum(by_task) / at.task

        def tables() -> EvaluationData:
            series: list[Cadence] = ["step"] if self._steps.on else []
            if timeline.cadence == "epoch":
                series.append("epoch")
            found = scorer.score_tasks(at, series, accuracies)
            for each, (name, loss) in product(series, named.items()):
                key = EvaluationKey(
                    classifier="head", cadence=each, task=at.task, epoch=at.epoch, step=at.step
                )
                value = loss if math.isfinite(loss) else None
                found.setdefault("scalars", []).append({**key, "name": name, "value": value})
            return found

        return self._record(timeline, scorer, tables)

    def state_dict(self) -> dict[str, Any]:
        """Return what to keep in your checkpoint, and to give a new Monitor as `resume`.

        It holds only tensors and text, so `torch.load` reads it with `weights_only`.
        """
        self._timeline.require_open()
        classifiers, series = self._scorer.state_dict()
        tensors, ended = under("classifiers", classifiers), self._ended_model
        tensors |= under(
            "model", ended.tensors() if isinstance(ended, ModelReader) else ended or {}
        )
        tensors["tested"] = torch.tensor(self._steps.tested)
        facts = {
            "header": self._header,
            "timeline": asdict(self._timeline),
            "classes": self._classes.state_dict(),
            "series": series,
            "before_step": self._before_step,
            "scored": self._scored,
            "ended_widths": list(self._ended_widths.items()),
            "was_cut": self._steps.was_cut,
            "recorder": self._recorder.state_dict(),
        }
        if self._explainer:
            explained, facts["explainer"] = self._explainer.state_dict()
            tensors |= under("explainer", explained)
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        return {"format": _STATE_FORMAT, "facts": json.dumps(facts, default=int), "tensors": copies}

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
        if (timeline := self._timeline).closed:
            return
        self._timeline = replace(timeline, closed=True)
        self._recorder.close(error, complete=timeline.ended and timeline.task > 0)
        if error is None and not timeline.ended and self._recorder.has_folder:
            warnings.warn(
                f"task {timeline.task} never had task_end=True, so the run is left unfinished.",
                stacklevel=2,
            )

    def _rows(self, table: str) -> list[Any]:
        return self._recorder.rows(table)

    # Checking a call

    def _at(
        self, step: Any, epoch: Any, task_end: Any, cadence: Any, *, labelled: bool = True
    ) -> Timeline:
        timeline = self._timeline.at(step, epoch, task_end, cadence)
        if timeline.cadence == "step":
            self._require_steps()
        if labelled and not self._classes.tasks:
            raise DataError("begin_task was given no labels; give them, or use observe_scores.")
        return timeline

    def _require_steps(self) -> None:
        if not self._steps.on:
            raise StabgapError("this Monitor has no step series; give it step_series=True.")

    def _require_no_explain(self) -> None:
        if self._explainer:
            raise StabgapError(
                "explain passes images through the model itself; use observe_model, or leave "
                "explain off."
            )

    def _scoring(self, only: Collection[str] | None) -> Scorer:
        """Return the scorer for the classifiers that this evaluation has."""
        labels = self._scored if only is None else [only] if isinstance(only, str) else only
        listed = [fitter.config.label for fitter in self._scorer.fitters]
        if unknown := [label for label in labels if label not in listed]:
            hint = suggest(str(unknown[0]), listed)
            raise DataError(f"this Monitor has no classifier {unknown[0]!r}; {hint}")
        if not (left := [label for label in self._scored if label in labels]):
            raise DataError(f"only must name some of {', '.join(self._scored)}.")
        return self._scorer.only(left)

    # Scoring it

    def _series_of(self, timeline: Timeline, whole: Observation) -> list[Observation]:
        """Return an observation for each series that an evaluation belongs to, steps last."""
        of_steps = [self._steps.subset(whole)] if self._steps.on else []
        return of_steps if timeline.cadence == "step" else [whole, *of_steps]

    @contextmanager
    def _explaining(
        self,
        reader: ModelReader,
        loaders: Mapping[str, Batches],
        classes: Classes,
        observation: Observation,
    ) -> Iterator[Observation]:
        """Explain an observation of the step series, which the block then scores."""
        explainer, at = self._explainer, observation.at
        if explainer is None or (at.task == 1 and not at.task_end):
            yield observation
            return
        tested, seen = ([*self._steps.batches(loaders[n], hold=True)] for n in ("test", "seen"))
        test, train = split_of("test", tested, classes), split_of("seen", seen, classes)
        if not np.array_equal(test.labels, observation.test.labels):
            raise DataError("explain reads test twice, and found two orders; give it unshuffled.")
        with network_of(reader, tested[0], classes) as network:
            found = explainer.explain(network, observation, test, train)
            yield replace(observation, explanation=found)
            if at.task_end and (why := explainer.obstacle):
                self._recorder.add(log(f"Task {at.task} has no view `cause`, because {why}."))
            if at.task_end:
                explainer.end_task(network, observation, test, train)

    def _score(
        self,
        timeline: Timeline,
        scorer: Scorer,
        classes: Classes,
        whole: Observation,
        observations: Sequence[Observation],
    ) -> list[MetricsRow]:
        device = whole.device
        if self._resumed:
            tensors, series = self._scorer.state_dict()
            placed = {name: t.to(float64_device(device)) for name, t in tensors.items()}
            self._scorer.load_state_dict(placed, series)
            self._resumed = False

        def tables() -> EvaluationData:
            with (
                separate_randomness(self._seed, device),
                torch.autocast(device.type, enabled=False),
            ):
                return scorer.score(observations, classes.names)

        rows = self._record(timeline, scorer, tables)
        self._classes = classes
        if self._steps.on:
            self._steps.remember(whole)
        if timeline.ended:
            self._ended_widths, self._ended_model = widths_of(whole.test), None
        return rows

    def _record(
        self, timeline: Timeline, scorer: Scorer, score: Callable[[], EvaluationData]
    ) -> list[MetricsRow]:
        """Score an evaluation and write its rows.

        A loop seldom knows that an update is its epoch's last. So an epoch's evaluation takes the
        place of a step evaluation of the same update, as if that had not been made.
        """
        replaces = (self._timeline.cadence, self._timeline.step) == ("step", timeline.step)
        if not (replaces or timeline.cadence == "step"):
            tables = score()
        else:
            tensors, series = self._scorer.state_dict()
            try:
                if replaces:
                    self._scorer.load_state_dict(tensors, self._before_step)
                tables = score()
            except BaseException:
                self._scorer.load_state_dict(tensors, series)
                raise
        self._timeline = timeline
        if timeline.cadence == "step":
            self._before_step = series
            self._recorder.add_step(tables)
        else:
            self._before_step = None
            self._recorder.add_epoch(tables, replaces_step=replaces)
        if timeline.ended:
            self._scored = [fitter.config.label for fitter in scorer.fitters]
            self._recorder.end_task(timeline.task)
        return [row for row in tables["metrics"] if row["cadence"] == timeline.cadence]

    def _load(self, state: Mapping[str, Any]) -> Any:
        """Take up what `state_dict` returned, and return the recorder's part."""
        if not isinstance(state, Mapping) or set(state) != {"format", "facts", "tensors"}:
            raise DataError("resume is not a Monitor's state; give what state_dict() returned.")
        if state["format"] > _STATE_FORMAT:
            raise DataError("resume was written by a newer stabgap; upgrade to read it.")
        facts, tensors = json.loads(state["facts"]), state["tensors"]
        for key, value in self._header.items():
            if (was := facts["header"][key]) != value:
                raise DataError(
                    f"resume is of a run whose {key} is {was!r}, and not {value!r}; "
                    "make the Monitor with the same arguments as before."
                )
        self._timeline = Timeline(**facts["timeline"])
        self._classes = self._classes.loaded(facts["classes"])
        self._scorer.load_state_dict(within("classifiers", tensors), facts["series"])
        self._before_step, self._scored = facts["before_step"], facts["scored"]
        self._ended_widths = dict(facts["ended_widths"])
        self._ended_model = within("model", tensors) or None
        self._steps.tested, self._steps.was_cut = tensors["tested"].cpu().numpy(), facts["was_cut"]
        if self._explainer:
            self._explainer.load_state_dict(within("explainer", tensors), facts["explainer"])
        return facts["recorder"]
