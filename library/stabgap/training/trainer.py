"""The one training loop: batch, step, evaluate, checkpoint.

`Trainer.train` runs a task's epochs and yields events. It knows nothing of files: where a
checkpoint could be made it yields a `Pause`, and its caller decides.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from stabgap import seeds
from stabgap.data.task_stream import TaskStream
from stabgap.errors import DivergedError, StabgapError
from stabgap.evaluation.evaluator import Evaluator, Snapshot
from stabgap.evaluation.scoring import Moment
from stabgap.methods.base import Method
from stabgap.methods.losses import cross_entropy_within
from stabgap.methods.memory import Memory
from stabgap.methods.task import HEAD_WARMUP, UNNAMED, Batch, Draw, Phase, RawBatch, Task
from stabgap.runs.events import Event, LossesData, LossRow, ScalarRow, StageRow, typed
from stabgap.runtime import random_state, set_random_state
from stabgap.spec.schema import RunSpec
from stabgap.state_dicts import FileHeader, Saved, Tensors, under, within
from stabgap.training.ema import Ema
from stabgap.training.graph import MadeStep, Replayer
from stabgap.training.optimizers import Optimizers, PhaseOptimizer, train_only
from stabgap.training.progress import Place, Progress, task_costs
from stabgap.training.step import Learner, Terms, update


class Pause:
    """The trainer stands where its `state_dict()` is enough to resume from."""


@dataclass(frozen=True)
class Epoch:
    """One entry of a task's schedule."""

    phase: Phase
    optimiser: str
    """The name of its optimiser, which a phase yielded again goes on with."""
    number: int
    """From 0, among that optimiser's epochs."""
    purpose: tuple[str, int]
    """What keys its randomness: a name for its series of epochs, and its number there."""


class Trainer:
    """Drives the learner and the evaluator through a run's tasks.

    Args:
        spec: The run's spec.
        data: Its examples.
        device: Where it trains.
        stored: Whether its weights go to files, which also carry the class means.
        wants_pause: Asked after each update. Between epochs the trainer pauses without asking.
    """

    def __init__(
        self,
        spec: RunSpec,
        data: TaskStream,
        device: torch.device,
        *,
        stored: bool = True,
        wants_pause: Callable[[], bool] = lambda: False,
    ) -> None:
        self.spec, self.data, self.wants_pause = spec, data, wants_pause
        self.tasks = spec.scenario.stop_after_task or data.layout.tasks
        self.learner = Learner(spec, data, device)
        keeps_means = stored and (spec.keep_weights != "none" or bool(spec.analysis))
        self.evaluator = Evaluator(spec, data, keeps_means=keeps_means)
        self.ema: Ema | None = None
        if "ema" in self.evaluator.weights:
            self.ema = Ema(self.learner.net, spec.evaluation.ema_decay)
        self.progress = Progress(task_costs(spec, data, self.learner.method, self.tasks), data)
        self.epoch_state: EpochState | None = None
        """None between epochs."""
        self._optimizers = Optimizers(self.learner.method, spec.training)
        self.replays = spec.training.compile
        self._replayers: dict[str, Replayer] = {}
        """If it `replays`, one for each of the task's optimisers."""

    @property
    def place(self) -> Place:
        return self.progress.place

    def train(self, number: int) -> Iterator[Event | Pause]:
        """Train a task, or the rest of it, up to and including its last evaluation."""
        method, evaluation = self.learner.method, self.spec.evaluation
        resumed = self.place.task == number and self.place.epochs_run > 0
        task = method.task if resumed else self.begin_task(number)
        with self._replaying(resumed):
            epochs = schedule(method, task)
        if not resumed:
            self.learner.shrink_and_perturb(task, [e.phase for e in epochs if e.phase.counted])
        counted = [epoch.phase.name for epoch in epochs if epoch.phase.counted]
        finished = self.place.epochs_run - 1 if self.epoch_state else self.place.epochs_run

        try:
            for epoch in epochs[finished:]:
                with self.progress.timing("train"):
                    yield from self._train_epoch(task, epoch, len(counted))
                # The last epoch is evaluated below, after the method's last changes.
                if self.place.epoch < len(counted):
                    due = epoch.phase.counted and self.place.epoch % evaluation.every_epochs == 0
                    if due and number >= evaluation.from_task:
                        yield self._evaluate(epoch.phase.name)
                    yield Pause()
        finally:
            self._replayers = {}  # a graph's memory cannot wait for the garbage collector

        self._optimizers.end_task({epoch.optimiser: epoch.phase for epoch in epochs})
        with self.progress.timing("train"):
            self.learner.end_task(task)
        if scalars := self._logged_scalars():
            yield typed("losses", {"losses": [], "scalars": scalars})
        yield self._evaluate(counted[-1] if counted else "none", task_end=True)
        yield from self.evaluator.notes()

    def _train_epoch(self, task: Task, epoch: Epoch, epochs: int) -> Iterator[Event | Pause]:
        """Train an epoch, or the rest of it. `epochs` is how many counted ones the task has."""
        phase, progress, evaluator = epoch.phase, self.progress, self.evaluator
        optimizer, draws, state = self._begin_epoch(task, epoch)
        last_epoch = self.place.epoch == epochs
        views = self.learner.method.batch_views
        batches = task.raw_batches(draws, *epoch.purpose, start=state.done, views=views)
        batches = map(state.restore_randomness, batches)

        for batch, terms in self._steps(phase, optimizer, draws[state.done :], batches):
            state.add(terms)
            if batch.draw.offer is not None:
                task.memory.accept(batch.draw.offer)
            left = len(draws) - state.done
            last_step = last_epoch and not left
            if phase.counted:
                progress.count_step()
                task.step = self.place.steps_in_task
                if not last_step and evaluator.is_step_due(task.number, self.place.steps_in_task):
                    with progress.timing("eval"):
                        yield from evaluator.evaluate_step(self.snapshot(phase.name))
            if last_step or progress.due:
                ahead = left / len(draws) if phase.counted else 0
                yield progress.report(phase.name, self.place.epoch - ahead, epochs)
            if left and phase.counted and self.wants_pause():
                yield from self._wait_for_device(state, phase)
                state.save_randomness(batch)
                yield Pause()

        yield from self._wait_for_device(state, phase)
        self.epoch_state = None
        if optimizer.name in self._replayers:
            yield from self._replayers[optimizer.name].notes(phase)
        if phase.counted:
            yield self._losses(state, last_epoch=last_epoch)

    def _steps(
        self,
        phase: Phase,
        optimizer: PhaseOptimizer,
        draws: Sequence[Draw],
        batches: Iterator[RawBatch],
    ) -> Iterator[MadeStep]:
        """Make the step of each batch, when it is asked for."""
        if not self.replays:
            return ((batch, self.step(phase, optimizer, batch.augmented())) for batch in batches)
        replayer = self._replayers.setdefault(optimizer.name, Replayer(self.learner, optimizer))
        for other in self._replayers.values():
            if other is not replayer:
                other.free_graph()
        return replayer.steps(self.step, phase, draws, batches)

    def step(self, phase: Phase, optimizer: PhaseOptimizer, batch: Batch) -> Terms:
        """Make one update, and return the loss's terms. Only fp16 waits for the device."""
        terms = update(self.learner.method, self.learner.teacher, phase, optimizer, batch)
        if self.ema:
            self.ema.update()
        return terms

    def snapshot(self, phase: str = "none", *, task_end: bool = False) -> Snapshot:
        """Return the run as it stands, for the evaluator to read."""
        place, method = self.place, self.learner.method
        at = Moment(place.task, phase, place.epoch, place.step, task_end)
        nets = {"live": method.net} | ({"ema": self.ema.net} if self.ema else {})
        return Snapshot(at, nets, method.task.replay, method.all_but(method.net.parameters()))

    def begin_task(self, number: int) -> Task:
        """Grow the network for a task, and let the method prepare it."""
        ended = self.snapshot(task_end=True) if number > 1 else None
        self.progress.begin_task(number)
        if ended:  # before the method grows or resets the network
            with self.progress.timing("eval"):
                self.evaluator.before_next_task(ended)
        task = self.learner.enter(number)
        self.learner.method.begin_task(task)
        with self.progress.timing("eval"):
            if self.ema:
                self.ema.begin_task(number)
            if task.first:
                self.evaluator.look_ahead(self.snapshot(), self.data.layout.tasks)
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

    def state_dict(self) -> Saved:
        tensors, header = self.learner.state_dict(task_ended=self.place.ended)
        evaluator, header["series"] = self.evaluator.state_dict(self.snapshot())
        header["place"] = self.progress.state_dict()
        tensors |= under("evaluator", evaluator) | under("optimiser", self._optimizers.state_dict())
        if self.ema:
            tensors |= under("ema", self.ema.net.state_dict())
        if self.epoch_state:
            epoch, header["underway"] = self.epoch_state.state_dict()
            tensors |= under("underway", epoch)
        return tensors, header

    def load_state_dict(self, tensors: Tensors, header: FileHeader) -> None:
        """Restore a trainer that has not trained yet."""
        self.progress.load_state_dict(header["place"])
        place, learner = self.place, self.learner
        learner.load_state_dict(tensors, header, task=place.task, task_ended=place.ended)
        if self.ema:
            self.ema.begin_task(place.task)
            self.ema.net.load_state_dict(within("ema", tensors))
        evaluator = within("evaluator", tensors)
        self.evaluator.load_state_dict(evaluator, header["series"], self.snapshot())
        self._optimizers.load_state_dict(within("optimiser", tensors))
        if "underway" in header:
            epoch = within("underway", tensors)
            self.epoch_state = EpochState.load(epoch, header["underway"], learner.memory)

    def _begin_epoch(
        self, task: Task, epoch: Epoch
    ) -> tuple[PhaseOptimizer, Sequence[Draw], "EpochState"]:
        phase, method, resumed = epoch.phase, self.learner.method, self.epoch_state is not None
        torch.manual_seed(seeds.key(self.spec.seed, task.number, *epoch.purpose))
        # The epoch's `plan` must read the same counts when a resume calls it again.
        done = self.epoch_state.done if self.epoch_state and phase.counted else 0
        task.epoch = self.place.epoch + (phase.counted and not resumed)
        task.step, task.optimizer, task.lr = self.place.steps_in_task - done, None, 0.0
        if phase.begin and epoch.number == 0 and not resumed:
            phase.begin()
        optimizer = self._optimizers.get(epoch.optimiser, phase)
        optimizer.begin_epoch(epoch.number)
        task.optimizer, task.lr = optimizer.inner, optimizer.lr
        if self.epoch_state is None:
            self.epoch_state = EpochState(replace(task.memory, indices=task.memory.indices.copy()))
        with self._replaying(resumed):
            draws = phase.plan(task.rng(*epoch.purpose, "order"))
        task.step = self.place.steps_in_task
        if not draws:
            raise StabgapError(
                f"the phase {phase.name!r} of {self.spec.method.name} has no {self.data.noun} "
                f"in task {task.number}; give it some, or leave the phase out."
            )
        train_only(method, optimizer.parameters)
        self.evaluator.before_epoch(self.snapshot())
        if not resumed:
            self.progress.begin_epoch(counted=phase.counted)
        return optimizer, draws, self.epoch_state

    @contextmanager
    def _replaying(self, resumed: bool) -> Iterator[None]:
        """Make hooks that a resume calls again log nothing, and see the memory that they saw."""
        with ExitStack() as stack:
            if resumed:
                stack.enter_context(self.learner.method.logbook.apart())
            if resumed and self.epoch_state:
                stack.enter_context(self.learner.memory.as_it_was(self.epoch_state.memory))
            yield

    def _evaluate(self, phase: str, *, task_end: bool = False) -> Event:
        with self.progress.timing("eval"):
            snapshot = self.snapshot(phase, task_end=task_end)
            if task_end and self.evaluator.reads_memory:
                task = self.learner.method.task
                kept = task.memory.indices if self.spec.memory.streams else task.exemplars
                snapshot = replace(snapshot, next_exemplars=kept)
            return self.evaluator.evaluate(snapshot)

    def _wait_for_device(self, state: "EpochState", phase: Phase) -> Iterator[Event]:
        """Fetch the step series' rows and the losses, and fail if training has diverged."""
        with self.progress.timing("eval"):
            yield from self.evaluator.flush()
        state.fetch_losses(self.place.task, self.place.step, counted=phase.counted)

    def _losses(self, state: "EpochState", *, last_epoch: bool) -> Event:
        at = self.place
        rows = [
            LossRow(task=at.task, epoch=at.epoch, term=term, value=float(np.mean(values)))
            for term, values in state.losses.items()
        ]
        data = LossesData(losses=rows)
        # The last epoch's scalars wait for what `end_task` logs, since a name has one row an epoch.
        if not last_epoch and (scalars := self._logged_scalars()):
            data["scalars"] = scalars
        return typed("losses", data)

    def _logged_scalars(self) -> list[ScalarRow]:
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


@dataclass
class EpochState:
    """An epoch that has begun, with all that a resume inside it needs."""

    memory: Memory
    """As it was when the epoch was planned, so that planning again gives the same draws."""
    done: int = 0
    """How many updates have been made."""
    losses: dict[str, list[float]] = field(default_factory=dict)
    """Each term's values, as far as they have been fetched from the device."""
    _unfetched: list[Terms] = field(default_factory=list)
    _method_rng: dict[str, Any] = field(default_factory=dict)
    _torch_rngs: Tensors = field(default_factory=dict)
    _just_loaded: bool = False

    def add(self, terms: Terms) -> None:
        self.done += 1
        self._unfetched.append(terms)

    def fetch_losses(self, task: int, step: int, *, counted: bool) -> None:
        """Wait for the device. `step` is the latest, from which a divergence is dated."""
        updates, self._unfetched = self._unfetched, []
        flat = [term for terms in updates for term in terms.values()]
        values = iter(torch.stack(flat).tolist() if flat else ())
        for ago, terms in zip(reversed(range(len(updates))), updates, strict=True):
            for name in terms:
                self.losses.setdefault(name, []).append(value := next(values))
                if not np.isfinite(value):
                    at_step = step - ago if counted else step
                    raise DivergedError(f"the loss term {name!r}", task, at_step)

    def save_randomness(self, batch: RawBatch) -> None:
        """Note the streams that run on through an epoch: dropout's and the method's."""
        self._method_rng = dict(batch.rng.bit_generator.state)
        self._torch_rngs = random_state(batch.y.device)

    def restore_randomness(self, batch: RawBatch) -> RawBatch:
        """Put those streams back, if this is the first batch after a resume. Return the batch."""
        if self._just_loaded:
            batch.rng.bit_generator.state = self._method_rng
            set_random_state(self._torch_rngs, batch.y.device)
            self._just_loaded = False
        return batch

    def state_dict(self) -> Saved:
        assert not self._unfetched
        tensors = {
            f"losses/{n}": torch.tensor(values, dtype=torch.float64)
            for n, values in enumerate(self.losses.values())
        }
        tensors |= under("random", self._torch_rngs)
        tensors["memory"] = torch.from_numpy(self.memory.indices)
        return tensors, {
            "done": self.done,
            "offered": self.memory.offered,
            "terms": list(self.losses),
            "method_rng": self._method_rng,
        }

    @classmethod
    def load(cls, tensors: Tensors, header: FileHeader, memory: Memory) -> Self:
        return cls(
            replace(memory, indices=tensors["memory"].numpy(), offered=header["offered"]),
            header["done"],
            {name: tensors[f"losses/{n}"].tolist() for n, name in enumerate(header["terms"])},
            _method_rng=header["method_rng"],
            _torch_rngs=within("random", tensors),
            _just_loaded=True,
        )


def schedule(method: Method, task: Task) -> list[Epoch]:
    """List a task's epochs in order: the head's warm-up, then the method's phases."""
    optimisers: dict[Hashable, str] = {}
    by_optimiser: Counter[str] = Counter()
    by_series: Counter[str] = Counter()
    epochs: list[Epoch] = []
    for phase in (*_head_warmup(method, task), *method.phases(task)):
        for _ in range(phase.span or phase.training.epochs):
            if (identity := _identity(phase)) not in optimisers:
                taken = phase.name in by_optimiser
                optimisers[identity] = f"{phase.name}#{len(epochs)}" if taken else phase.name
            optimiser, series = optimisers[identity], _series(phase, task)
            purpose = (series, by_series[series])
            epochs.append(Epoch(phase, optimiser, by_optimiser[optimiser], purpose))
            by_optimiser[optimiser] += 1
            by_series[series] += 1
    return epochs


def _series(phase: Phase, task: Task) -> str:
    """Name the epochs among which a phase's are numbered, to seed their order and augmentation."""
    if task.spec.training.seed_by == "phase" or phase.name == HEAD_WARMUP:
        return phase.name
    return UNNAMED if phase.counted else "uncounted"


def _identity(phase: Phase) -> Hashable:
    """Return what two phases agree on if they are one phase, yielded again."""
    # Only a name says that other settings are meant to go on with the earlier ones.
    settings = phase.training.model_dump_json(exclude={"epochs", "batch_size"}, warnings=False)
    return phase.name, frozenset(phase.parameters), settings if phase.name == UNNAMED else None


def _head_warmup(method: Method, task: Task) -> Iterator[Phase]:
    training = task.spec.training
    if task.first or len(task.new) == 1:
        return
    recipe: dict[str, Any] = {"optimizer": "sgd", "momentum": 0, "weight_decay": 0}
    recipe |= {"epochs": training.head_warmup_epochs, "lr": training.head_warmup_lr}
    recipe |= {"schedule": "cosine", "warmup_epochs": 0}
    yield replace(
        task.phase(method.net.head.newest(), task.data, HEAD_WARMUP, **recipe),
        loss=lambda batch, out: {"ce": cross_entropy_within(out.logits, batch.y, task.new)},
        counted=False,
    )
