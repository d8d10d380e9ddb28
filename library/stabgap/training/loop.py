"""The one training loop: a task's epochs, steps and evaluations, told as events."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from stabgap import registry, seeds
from stabgap.data.prepare import RunData
from stabgap.errors import StabgapError
from stabgap.events import Event, log, typed
from stabgap.learning.method import supports
from stabgap.learning.phase import Batch, Draw, Phase
from stabgap.learning.task import Task
from stabgap.measurement.observation import Moment
from stabgap.rows import LossesData, ScalarRow, StageRow
from stabgap.spec.sections import RunSpec
from stabgap.training.compiled import usual_size
from stabgap.training.evaluator import Evaluator
from stabgap.training.files import Header, Saved, Tensors, under, within
from stabgap.training.learner import Learner
from stabgap.training.optimiser import Optimiser, Optimisers, train_only
from stabgap.training.progress import Place, Progress, task_costs
from stabgap.training.schedule import Epoch, schedule
from stabgap.training.underway import Underway
from stabgap.training.waiting import waited_seconds


class Pause:
    """The loop stands where `state_dict()` is enough to go on from."""


class Loop:
    def __init__(
        self, spec: RunSpec, data: RunData, device: torch.device, *, stored: bool = True
    ) -> None:
        """`stored` is whether its weights go to files, which also carry the class means."""
        self.spec = spec
        self.tasks = spec.scenario.stop_after_task or len(data.sizes)
        self.learner = Learner(spec, data, device)
        keeps_means = stored and (spec.keep_weights != "none" or bool(spec.analysis))
        self.evaluator = Evaluator(
            spec.evaluation, data, self.learner.method, keeps_means=keeps_means
        )
        self.progress = Progress(
            task_costs(spec, data, self.learner.method, self.tasks),
            waited=lambda: waited_seconds(data),
        )
        self.wants_pause: Callable[[], bool] = lambda: False
        """Asked after each update, for a pause inside the epoch. One between epochs is free."""
        self.underway: Underway | None = None
        # A resume plans the epoch again, and a released plug-in's plan may read the weights.
        kind = type(self.learner.method)
        self._plans_alike = registry.is_built_in(kind) or supports(kind, ["online"])
        self._optimisers = Optimisers()
        self._compiled_size: int | None = None

    @property
    def place(self) -> Place:
        return self.progress.place

    def train(self, number: int) -> Iterator[Event | Pause]:
        """Train a task, or the rest of it, up to and including its last evaluation."""
        method = self.learner.method
        resumed = self.place.task == number and self.place.epochs_run > 0
        task = method.task if resumed else self.begin_task(number)
        yield from _one_class_notes(task)
        with self._again(resumed):
            epochs = schedule(method, task)
        counted = [epoch.phase.name for epoch in epochs if epoch.phase.counted]
        for epoch in epochs[self.place.epochs_run - (self.underway is not None) :]:
            yield from self._epoch(task, epoch, len(counted))
            # The last epoch is evaluated below, after whatever ends the task.
            if self.place.epoch < len(counted):
                due = self.place.epoch % self.spec.evaluation.every_epochs == 0
                if epoch.phase.counted and due and self._watched(task):
                    yield self._evaluate(task, epoch.phase.name)
                yield Pause()

        self._optimisers.end_task(method, carry=self.spec.training.online)
        with self.progress.timing("train"):
            self.learner.end_task(task)
        if scalars := self._scalars():
            yield typed("losses", {"losses": [], "scalars": scalars})
        yield self._evaluate(task, counted[-1] if counted else "none", task_end=True)

    def begin_task(self, number: int) -> Task:
        self.progress.begin_task(number)
        task = self.learner.enter(number)
        self.learner.method.begin_task(task)
        with self.progress.timing("eval"):
            self.evaluator.begin_task(task)
        return task

    def close(self) -> Event:
        """Update the memory, which ends the task, and say what the task cost."""
        learner, progress = self.learner, self.progress
        with progress.timing("train"):
            learner.update_memory(learner.method.task)
            parameters, gmacs = learner.net.cost()
        progress.end_task()
        row = StageRow(
            task=self.place.task,
            parameters=parameters,
            gmacs=gmacs,
            memory_images=len(learner.memory.indices),
            train_seconds=progress.seconds["train"],
            eval_seconds=progress.seconds["eval"],
            data_seconds=progress.seconds["data"],
        )
        return typed("stage", {"stages": [row]})

    def step(self, phase: Phase, optimiser: Optimiser, batch: Batch) -> dict[str, Tensor]:
        terms = self.learner.step(phase, optimiser, batch, self._compiled_size)
        self.evaluator.after_step()
        return terms

    def state_dict(self) -> Saved:
        learned, learner = self.learner.state_dict(task_ended=self.place.ended)
        measured, evaluator = self.evaluator.state_dict()
        tensors = learned | measured | under("optimiser", self._optimisers.state_dict())
        header = learner | evaluator | {"place": self.progress.state_dict()}
        if self.underway:
            own, header["underway"] = self.underway.state_dict()
            tensors |= under("underway", own)
        return tensors, header

    def load_state_dict(self, tensors: Tensors, header: Header) -> None:
        self.progress.load_state_dict(header["place"])
        place = self.place
        self.learner.load_state_dict(tensors, header, task=place.task, task_ended=place.ended)
        self.evaluator.load_state_dict(tensors, header)
        self._optimisers.load_state_dict(within("optimiser", tensors))
        if "underway" in header:
            own = within("underway", tensors)
            self.underway = Underway.load(own, header["underway"], self.learner.memory)

    def _epoch(self, task: Task, epoch: Epoch, epochs: int) -> Iterator[Event | Pause]:
        """Or the rest of it. `epochs` is how many counted ones the task has."""
        phase, progress, device = epoch.phase, self.progress, self.learner.net.device
        with progress.timing("train"):
            optimiser, draws, underway = self._begin_epoch(task, epoch)
            last, start = self.place.epoch == epochs, underway.done
            for batch in task.batches(draws, *epoch.purpose, start=start):
                if start and underway.done == start:
                    underway.restore_randomness(batch.rng, device)
                underway.add(self.step(phase, optimiser, batch))
                ahead = len(draws) - underway.done
                final = last and not ahead
                if phase.counted:
                    progress.count_step()
                    if not final and self.evaluator.is_due(task.number, self.place.steps_in_task):
                        at = Moment(task.number, phase.name, self.place.epoch, self.place.step)
                        yield from self._timed(self.evaluator.evaluate_step(task, at))
                if final or progress.due:
                    done = self.place.epoch - phase.counted * ahead / len(draws)
                    yield progress.report(phase.name, done, epochs)
                if ahead and phase.counted and self._plans_alike and self.wants_pause():
                    yield from self._timed(self.evaluator.flush())
                    underway.mean_losses(task.number, self.place.step, counted=True)
                    underway.hold_randomness(batch.rng, device)
                    yield Pause()
            yield from self._timed(self.evaluator.flush())
            means = underway.mean_losses(task.number, self.place.step, counted=phase.counted)
        self.underway = None
        if phase.counted:
            data = LossesData(
                losses=[
                    {"task": task.number, "epoch": self.place.epoch, "term": term, "value": value}
                    for term, value in means.items()
                ]
            )
            # The last epoch's row waits for what `end_task` logs: a name has one row an epoch.
            if not last and (scalars := self._scalars()):
                data["scalars"] = scalars
            yield typed("losses", data)

    def _begin_epoch(self, task: Task, epoch: Epoch) -> tuple[Optimiser, Sequence[Draw], Underway]:
        phase, method, resumed = epoch.phase, self.learner.method, self.underway
        torch.manual_seed(seeds.key(self.spec.seed, task.number, *epoch.purpose))
        if phase.begin and epoch.number == 0 and not resumed:
            phase.begin()
        optimiser = self._optimisers.get(epoch.optimiser, method, phase)
        optimiser.begin_epoch(epoch.number)
        self.underway = resumed or Underway.begin(task.memory)
        with self._again(resumed is not None):
            draws = phase.plan(task.rng(*epoch.purpose, "order"))
        if not draws:
            raise StabgapError(
                f"the phase {phase.name!r} of {self.spec.method.name} has no images in task "
                f"{task.number}; give it some, or leave the phase out."
            )
        self._compiled_size = usual_size(draws) if self.spec.training.compile else None
        train_only(method, optimiser.parameters)
        if not resumed:
            self.progress.begin_epoch(counted=phase.counted)
        return optimiser, draws, self.underway

    @contextmanager
    def _again(self, resumed: bool) -> Iterator[None]:
        """Hooks that a resume calls again log nothing more, and see the memory that they saw."""
        with ExitStack() as stack:
            if resumed:
                stack.enter_context(self.learner.method.logbook.ignoring())
            if resumed and self.underway:
                stack.enter_context(self.learner.memory.as_it_was(self.underway.memory))
            yield

    def _scalars(self) -> list[ScalarRow]:
        at = self.place
        return [
            ScalarRow(
                classifier=None,
                cadence="epoch",
                task=at.task,
                epoch=at.epoch,
                step=at.step,
                name=name,
                value=mean,
            )
            for name, mean in self.learner.method.logbook.take_means().items()
        ]

    def _watched(self, task: Task) -> bool:
        return task.number >= self.spec.evaluation.from_task

    def _timed(self, evaluating: Iterator[Event]) -> Iterator[Event]:
        with self.progress.timing("eval"):
            yield from evaluating

    def _evaluate(self, task: Task, phase: str, *, task_end: bool = False) -> Event:
        moment = Moment(task.number, phase, self.place.epoch, self.place.step, task_end)
        with self.progress.timing("eval"):
            return self.evaluator.evaluate(task, moment)


def _one_class_notes(task: Task) -> Iterator[Event]:
    """A softmax over one logit has no loss."""
    training, start = task.spec.training, f"Task {task.number} has one class, so"
    if len(task.new) == 1 and training.head_warmup_epochs:
        yield log(f"{start} its head warm-up has no loss and is skipped.")
    if len(task.new) == 1 and training.softmax == "new" and not task.first:
        yield log(
            f"{start} under `training.softmax: new` its images have no cross-entropy; use `seen`.",
            "warning",
        )
