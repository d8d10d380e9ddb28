"""What a method works with: the current task, its phases of training, and their batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from stabgap import registry, seeds
from stabgap.data.inputs import Indices, Inputs, RawInput
from stabgap.errors import SpecError, StabgapError
from stabgap.evaluation.features import embed
from stabgap.methods.losses import cross_entropy_new
from stabgap.methods.memory import Memory, Offer
from stabgap.nets.net import Net, Output
from stabgap.optimizers import optimizer_config, resolved_optimizer
from stabgap.runtime import sent
from stabgap.schedules import shuffled_batches
from stabgap.spec.schema import Count, RunSpec, Training, Whole
from stabgap.spec.section import build

UNNAMED = "train"
"""The name of a phase that was given none."""
HEAD_WARMUP = "head_warmup"
"""The name of the phase that the loop adds for `training.head_warmup_epochs`. It calls no hooks."""
_FIXED_FOR_A_RUN = (
    *("first_task_epochs", "head_warmup_epochs", "head_warmup_lr", "softmax", "precision"),
    *("deterministic", "compile", "speedups", "checkpoint_seconds", "optimizer_state", "seed_by"),
    *("shrink", "perturb", "micro_batch_size", "activation_checkpointing"),
    *("first_task_milestones", "first_task_weight_decay", "freeze_old_rows"),
)


@dataclass(frozen=True)
class Draw:
    """The training images of one step, chosen before the step.

    Args:
        indices: The images.
        note: Anything. It reaches the method as `Batch.note`.
        parts: The name and length of each stretch of `indices`, as `Draw.of` makes them.
        offer: What enters a reservoir once the step is done.
        arrays: NumPy arrays by name. They reach the method on the device, as `Batch.arrays`.
    """

    indices: Indices
    note: Any = None
    parts: Mapping[str, int] = field(default_factory=dict)
    offer: Offer | None = None
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Mapping[str, Indices], note: Any = None, offer: Offer | None = None) -> Self:
        """Join named groups of images, as in `Draw.of({"stream": new, "replay": exemplars})`."""
        lengths = {name: len(indices) for name, indices in parts.items()}
        return cls(np.concatenate(list(parts.values())), note, lengths, offer)


@dataclass
class Batch:
    """The augmented inputs `x` and the labels `y` of a `Draw`, on the device."""

    x: Tensor
    y: Tensor
    note: Any
    rng: np.random.Generator
    """For the method's own random choices; keyed by the epoch, so a resume repeats them."""
    parts: Mapping[str, int] = field(default_factory=dict)
    offer: Offer | None = None
    views: Sequence[Tensor] = ()
    """The same examples under each of `Method.batch_views` augmentations. The first is `x`."""
    arrays: Mapping[str, Tensor] = field(default_factory=dict)

    def split(self, rows: Tensor) -> dict[str, Tensor]:
        """Cut `rows`, which has a row for each image, into the batch's named parts.

        A batch that was drawn without parts is all "stream".
        """
        if not self.parts:
            return {"stream": rows}
        return dict(zip(self.parts, rows.split(list(self.parts.values())), strict=True))


@dataclass(frozen=True)
class RawBatch:
    """All that a step takes from the host, on the device, before it is augmented."""

    draw: Draw
    views: Sequence[RawInput]
    y: Tensor
    arrays: Mapping[str, Tensor]
    rng: np.random.Generator

    def augmented(self) -> Batch:
        draw, views = self.draw, tuple(view.prepared() for view in self.views)
        return Batch(
            views[0], self.y, draw.note, self.rng, draw.parts, draw.offer, views, dict(self.arrays)
        )

    def cloned(self) -> "RawBatch":
        views = [replace(view, tensors=[t.clone() for t in view.tensors]) for view in self.views]
        arrays = {name: array.clone() for name, array in self.arrays.items()}
        return replace(self, views=views, y=self.y.clone(), arrays=arrays)

    def copy_from(self, other: "RawBatch") -> None:
        """Overwrite the tensors with those of a batch of the same shapes."""
        for target, source in zip(self._tensors(), other._tensors(), strict=True):
            target.copy_(source)

    def _tensors(self) -> list[Tensor]:
        return [*(t for view in self.views for t in view.tensors), self.y, *self.arrays.values()]


Loss = Callable[[Batch, Output], dict[str, Tensor]]


@dataclass(frozen=True)
class Phase:
    """What to train, on what, and how. Get one from `Task.phase` and `dataclasses.replace` it."""

    name: str
    """Yielded again with its name and parameters, a phase keeps its optimiser and schedule."""
    plan: Callable[[np.random.Generator], Sequence[Draw]]
    """Returns one epoch's steps. A resume inside the epoch calls it again, for the same ones."""
    parameters: Sequence[nn.Parameter]
    """All else is frozen: a module with none of these is also kept in eval mode."""
    training: Training
    """Epochs, optimiser and schedule."""
    loss: Loss | None = None
    """In place of the method's own. The teacher is not run for it."""
    begin: Callable[[], None] | None = None
    """A one-off change, skipped when a run resumes inside the phase."""
    span: int | None = None
    """Epochs to run this time, for phases that alternate; all of them by default."""
    counted: bool = True
    """An uncounted phase advances neither `epoch` nor `step`, and is not evaluated."""

    def __post_init__(self) -> None:
        # An iterator could be read only once, and a tied parameter would be updated twice.
        given: Any = self.parameters
        listed = list(given) if isinstance(given, Iterable) else [given]
        if isinstance(given, Tensor) or not all(isinstance(item, Tensor) for item in listed):
            raise StabgapError(
                f"the phase {self.name!r} was given a {type(given).__name__} to train; "
                "give a list of parameters, such as list(module.parameters())."
            )
        object.__setattr__(self, "parameters", list(dict.fromkeys(listed)))


class Task:
    """The task that a method is learning, and the images that it may read.

    `number` counts from 1. Classes are numbered in the order in which the run meets them. `new`
    has those that no earlier task had, so it may be empty where tasks share classes.
    """

    # Absent while a stored network is rebuilt: `Method.grow` may use structure alone.
    images: Inputs
    memory: Memory
    data: Indices
    """This task's training images."""
    origins: Indices
    """For each training image, the first task that has it."""

    def __init__(self, spec: RunSpec, sizes: Sequence[int], number: int, net: Net) -> None:
        self.spec, self.number, self._net = spec, number, net
        *self.earlier, self.new = (
            range(sum(sizes[:t]), sum(sizes[: t + 1])) for t in range(number)
        )
        self.old, self.seen = range(self.new.start), range(self.new.stop)
        self.first, self.tasks = number == 1, len(sizes)
        self.total_classes = sum(sizes)
        """How many classes the whole run has."""
        self.gives_task = registry.find("scenario", spec.scenario.name).component.gives_task
        self.selected: Indices | None = None
        """The memory that this task will leave, once it is chosen."""
        self.optimizer: torch.optim.Optimizer | None = None
        """The present phase's optimiser; in `end_task`, the last phase's. None before a phase."""
        self.lr = 0.0
        """The present learning rate, before `training.backbone_lr_factor`."""
        self.epoch = 0
        """The present epoch of this task, from 1, as the run's rows count it."""
        self.step = 0
        """How many updates this task has finished, not counting those of uncounted phases."""

    @property
    def replay(self) -> Indices:
        """The exemplars of earlier tasks."""
        held = self.memory.indices
        return held[self.origins[held] < self.number]

    @property
    def with_replay(self) -> Indices:
        """This task's training images, then the exemplars of earlier tasks."""
        return np.concatenate([self.data, self.replay])

    @property
    def idle_rows(self) -> list[nn.Parameter]:
        """The head's rows that no label reaches, and which weight decay would only shrink."""
        training = self.spec.training
        idle = training.softmax == "new" and training.freeze_old_rows and self.spec.memory.empty
        return self._net.head.older() if idle else []

    def select_exemplars(self) -> Indices:
        """Choose the memory that this task will leave, once. Herding uses the present weights."""
        if self.selected is None:
            labels, rng = self.images.labels, self.rng("memory")
            fresh = self.data[self.origins[self.data] == self.number]
            self.selected = self.memory.select(
                labels, self.new, rng, self.features, fresh, self.origins
            )
        return self.selected

    @property
    def exemplars(self) -> Indices:
        """The memory that this task will leave, which is chosen now if it has not been."""
        return self.select_exemplars()

    def rng(self, *purpose: int | str) -> np.random.Generator:
        """Return a generator that is seeded by the run, the task and `purpose`."""
        return seeds.generator(self.spec.seed, self.number, *purpose)

    def phase(
        self,
        parameters: Sequence[nn.Parameter],
        indices: Indices | None = None,
        name: str = UNNAMED,
        **training: Any,
    ) -> Phase:
        """Make a phase of shuffled passes over some images.

        Args:
            parameters: What it trains.
            indices: Its images; by default the task's own and the exemplars.
            name: Its name in the run's rows.
            training: Overrides of the spec's `training` section, which are validated as it is.
        """
        base = self.spec.training
        settings = _phase_training(
            base, (_first_task_options(base) if self.first else {}) | training
        )
        chosen = self.memory.mixed_with(self.data, self.replay) if indices is None else indices

        def plan(rng: np.random.Generator) -> list[Draw]:
            draws = shuffled(chosen, settings.batch_size, rng)
            return [draw for draw in draws for _ in range(settings.updates_per_batch)]

        return Phase(name, plan, parameters, settings)

    def batches(
        self, draws: Sequence[Draw], *purpose: int | str, start: int = 0, views: int = 1
    ) -> Iterator[Batch]:
        """Yield the augmented batch of each draw.

        Args:
            draws: The steps' images.
            purpose: Seeds the augmentation and `Batch.rng`.
            start: How many draws to skip.
            views: How many times each batch is augmented. The first view is the same for any.
        """
        return map(RawBatch.augmented, self.raw_batches(draws, *purpose, start=start, views=views))

    def raw_batches(
        self, draws: Sequence[Draw], *purpose: int | str, start: int, views: int
    ) -> Iterator[RawBatch]:
        """Yield what `batches` does, with the augmentation still to be done on the device."""
        method_rng, device = self.rng(*purpose, "method"), self.images.device
        rngs = [self.rng(*purpose, "augment")]
        rngs += [self.rng(*purpose, "augment", view) for view in range(1, views)]
        streams = [self.images.raw_batches((d.indices for d in draws), rng, start) for rng in rngs]
        for draw, inputs in zip(draws[start:], zip(*streams, strict=True), strict=True):
            y = sent(self.images.labels[draw.indices], device)
            arrays = {name: sent(array, device) for name, array in draw.arrays.items()}
            yield RawBatch(draw, inputs, y, arrays, method_rng)

    def cross_entropy(self, logits: Tensor, y: Tensor) -> Tensor:
        """Score `logits` against labels `y`, as the scenario and `training.softmax` ask."""
        if self.spec.training.softmax == "new" and not self.first:
            return cross_entropy_new(logits, y, self.new)
        return F.cross_entropy(self.own_logits(logits, y), y)

    def own_logits(self, logits: Tensor, y: Tensor) -> Tensor:
        """Set the `logits` of tasks other than `y`'s to −∞, if the scenario gives the task."""
        if not self.gives_task:
            return logits
        return logits.masked_fill(self._task_of_class != self._task_of_class[y, None], -torch.inf)

    @cached_property
    def _task_of_class(self) -> Tensor:
        sizes = [len(classes) for classes in (*self.earlier, self.new)]
        return sent(np.repeat(np.arange(self.number), sizes), self._net.device)

    def features(self, indices: Indices) -> Tensor:
        """Embed the images at `indices` in eval mode, without augmentation or gradient."""
        return embed(self._net, self.images, indices, [None])[None]

    def class_features(self) -> list[Tensor]:
        """Return the features of each new class's images in this task."""
        labels = self.images.labels[self.data]
        return [self.features(self.data[labels == c]) for c in self.new]

    def class_directions(self) -> Tensor:
        """Return each new class's mean of normalised features."""
        return torch.stack([F.normalize(h, dim=1).mean(0) for h in self.class_features()])

    def balanced(
        self, indices: Indices, rng: np.random.Generator, most: int | None = None
    ) -> Indices:
        """Sample `most` of each class among `indices`; by default as many as the rarest has."""
        labels = self.images.labels[indices]
        classes, counts = np.unique(labels, return_counts=True)
        most = most or int(counts.min())
        return np.concatenate([rng.permutation(indices[labels == c])[:most] for c in classes])


class _PhaseOptions(Training):
    """The `training` section, with the values that make sense only for a single phase."""

    epochs: Whole = 1
    batch_size: Count = 1
    lr: float = Field(0, ge=0)
    backbone_lr_factor: float = Field(1, ge=0)
    milestones: list[NonNegativeFloat] | None = None  # type: ignore[assignment]


def _first_task_options(training: Training) -> dict[str, Any]:
    """Return the options that the spec's `training` section states apart for the first task."""
    names = ("epochs", "milestones", "weight_decay")
    stated = {name: getattr(training, f"first_task_{name}") for name in names}
    return {name: value for name, value in stated.items() if value is not None}


def _phase_training(base: Training, options: Mapping[str, Any]) -> Training:
    """Return the spec's `training` section with a phase's own options, once validated."""
    valid = build(_PhaseOptions, options, "task.phase")
    changes = {name: getattr(valid, name) for name in valid.model_fields_set}
    if "optimizer" in changes:
        config = optimizer_config(valid.optimizer, "task.phase.optimizer")
        changes["optimizer"] = resolved_optimizer(config)
    for name in _FIXED_FOR_A_RUN:
        if changes.get(name, getattr(base, name)) != getattr(base, name):
            raise SpecError(
                f"task.phase.{name}", f"one phase cannot change this; set training.{name}."
            )
    return base.model_copy(update=changes)


def shuffled(indices: Indices, batch_size: int, rng: np.random.Generator) -> list[Draw]:
    """Plan one shuffled pass over these images."""
    return [Draw(batch) for batch in shuffled_batches(indices, batch_size, rng)]
