"""The one training loop: a task's epochs, steps and evaluations, told as events."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from stabgap import seeds
from stabgap.data.prepare import RunData
from stabgap.errors import DivergedError, StabgapError
from stabgap.events import Event, log, typed
from stabgap.learning.phase import Batch, Phase
from stabgap.learning.task import Task
from stabgap.measurement.observation import Moment
from stabgap.rows import Cadence, LossesData, ScalarRow, StageRow
from stabgap.spec.sections import RunSpec
from stabgap.training.compiled import usual_size
from stabgap.training.evaluator import Evaluator
from stabgap.training.files import Header, Saved, Tensors, under, within
from stabgap.training.learner import Learner
from stabgap.training.optimiser import Optimiser, Optimisers, train_only
from stabgap.training.progress import Place, Progress, task_costs
from stabgap.training.schedule import Epoch, schedule


class Pause:
    """The loop stands between two epochs, where `state_dict()` is enough to go on from."""


class Loop:
    def __init__(self, spec: RunSpec, data: RunData, device: torch.device) -> None:
        self.spec = spec
        self.tasks = spec.scenario.stop_after_task or len(data.sizes)
        self.learner = Learner(spec, data, device)
        keeps_means = spec.keep_weights != "none"
        self.evaluator = Evaluator(
            spec.evaluation, data, self.learner.method, keeps_means=keeps_means
        )
        self.progress = Progress(task_costs(spec, data, self.learner.method, self.tasks))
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
        with method.logbook.ignoring() if resumed else nullcontext():
            epochs = schedule(method, task)
        counted = [epoch.phase.name for epoch in epochs if epoch.phase.counted]
        for epoch in epochs[self.place.epochs_run :]:
            yield from self._epoch(task, epoch, len(counted))
            # The last epoch is evaluated below, after whatever ends the task.
            if self.place.epoch < len(counted):
                due = self.place.epoch % self.spec.evaluation.every_epochs == 0
                if epoch.phase.counted and due and self._watched(task):
                    yield self._evaluate(task, epoch.phase.name)
                yield Pause()

        self._optimisers = Optimisers()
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
        return tensors, learner | evaluator | {"place": self.progress.state_dict()}

    def load_state_dict(self, tensors: Tensors, header: Header) -> None:
        self.progress.load_state_dict(header["place"])
        place = self.place
        self.learner.load_state_dict(tensors, header, task=place.task, task_ended=place.ended)
        self.evaluator.load_state_dict(tensors, header)
        self._optimisers.load_state_dict(within("optimiser", tensors))

    def _epoch(self, task: Task, epoch: Epoch, epochs: int) -> Iterator[Event]:
        """`epochs` is how many counted ones the task has."""
        phase, progress, method = epoch.phase, self.progress, self.learner.method
        with progress.timing("train"):
            torch.manual_seed(seeds.key(self.spec.seed, task.number, *epoch.purpose))
            if phase.begin and epoch.number == 0:
                phase.begin()
            optimiser = self._optimisers.get(epoch.optimiser, method, phase)
            optimiser.begin_epoch(epoch.number)
            draws = phase.plan(task.rng(*epoch.purpose, "order"))
            if not draws:
                raise StabgapError(
                    f"the phase {phase.name!r} of {self.spec.method.name} has no images in task "
                    f"{task.number}; give it some, or leave the phase out."
                )
            self._compiled_size = usual_size(draws) if self.spec.training.compile else None
            train_only(method, optimiser.parameters)
            progress.begin_epoch(counted=phase.counted)
            before, last, losses = self.place.step, self.place.epoch == epochs, []
            for done, batch in enumerate(task.batches(draws, *epoch.purpose), 1):
                losses.append(self.step(phase, optimiser, batch))
                final = last and done == len(draws)
                if phase.counted:
                    progress.count_step()
                    early = self.place.steps_in_task <= self.spec.evaluation.first_steps
                    if early and self._watched(task) and not final:
                        yield self._evaluate(task, phase.name, cadence="step")
                if final or progress.due:
                    ahead = phase.counted * (1 - done / len(draws))
                    yield progress.report(phase.name, self.place.epoch - ahead, epochs)
            means = _mean_losses(losses, task.number, before, phase.counted)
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

    def _evaluate(
        self, task: Task, phase: str, *, task_end: bool = False, cadence: Cadence = "epoch"
    ) -> Event:
        moment = Moment(task.number, phase, self.place.epoch, self.place.step, task_end)
        with self.progress.timing("eval"):
            return self.evaluator.evaluate(task, moment, cadence)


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


def _mean_losses(
    losses: list[dict[str, Tensor]], task: int, before: int, counted: bool
) -> dict[str, float]:
    """The epoch's one wait for the device. It also finds the step at which a loss broke."""
    values = iter(torch.stack([term for terms in losses for term in terms.values()]).tolist())
    by_term = defaultdict(list)
    for step, terms in enumerate(losses, 1):
        for name in terms:
            by_term[name].append(value := next(values))
            if not np.isfinite(value):
                raise DivergedError(f"the loss term {name!r}", task, before + step * counted)
    return {name: float(np.mean(own)) for name, own in by_term.items()}
