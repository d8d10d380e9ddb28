"""`Method`: the hooks and declarations through which a method shapes the one training loop."""

import math
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor, nn

from stabgap.errors import StabgapError, suggest
from stabgap.methods.task import Batch, Phase, Task
from stabgap.nets.net import Net, Output
from stabgap.nets.passes import keeping_statistics, training_pass
from stabgap.registry import Component
from stabgap.runtime import float64_device
from stabgap.spec.schema import MethodConfig, RunSpec, Training

Support = Literal["task_labels", "shared_classes", "online"]
Sums = dict[str, tuple[Tensor | float, int]]
"""The total and the count of each logged name."""
MOST_NAMES = 1000
LONGEST_NAME = 100


@dataclass(frozen=True)
class FirstTask:
    """What a method does in the first task. Runs that agree on it train that task once.

    Args:
        trains: A few words on what it does there. They are only ever compared.
        options: The method's options that act there. Its other options and `memory` must not.
    """

    trains: str = "cross-entropy"
    options: Sequence[str] = ()

    def key(self, config: MethodConfig) -> Any:
        values = config.model_dump(mode="json", exclude_defaults=True)
        changed = {name: values[name] for name in self.options if name in values}
        return [self.trains, changed] if changed else self.trains


class Method(nn.Module, Component):
    """Subclass, override what differs from fine-tuning, and decorate with `stabgap.register`.

    A checkpoint holds `state_dict()`, so keep whatever outlives a step in a buffer or submodule.

    Args:
        config: The spec's `method` section, as an instance of the class's `Config`.
        net: The network to train.
    """

    kind = "method"
    uses_teacher: ClassVar[bool] = False
    """Have the loop fill `Output.teacher` from the second task on."""
    uses_maps: ClassVar[bool] = True
    """False lets a step that saves memory leave `Output.maps` empty."""
    batch_views: int = 1
    """How many separately augmented copies of each batch the loop puts in `Batch.views`."""
    needs_memory: ClassVar[bool] = False
    """Refuse a spec without exemplars."""
    fills_memory: ClassVar[bool] = False
    """The method fills a reservoir step by step, so the loop adds nothing at a task's end."""
    heads: ClassVar[Sequence[str]] = ("linear", "cosine", "lsc")
    """The values of `model.head` that the method works with."""
    least_stages: ClassVar[int] = 1
    """The fewest stages that its backbone may have."""
    needs_images: ClassVar[bool] = False
    """Refuse vectors and text."""
    image_options: ClassVar[Mapping[str, Any]] = {}
    """Its options that are about images, each with the value that it has on vectors and text."""
    ignores_softmax: ClassVar[str | None] = None
    """Why `training.softmax: new` would change nothing, as in "trains on NCA". It is refused."""
    first_task: ClassVar[FirstTask]
    """Lets runs share their first task. Never inherited: a subclass may have changed that task."""
    supports: ClassVar[Collection[Support]]
    """Where it works besides offline tasks of new classes. Never inherited either."""

    class Config(MethodConfig):
        pass

    task: Task
    """The current task, set before `grow`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A misspelt option would let runs that differ in the real one share a first task.
        declared = vars(cls).get("first_task")
        for name in declared.options if isinstance(declared, FirstTask) else ():
            if name not in (known := cls.Config.model_fields):
                raise StabgapError(
                    f"{cls.__name__}.first_task lists {name!r}, which is not one of its options; "
                    f"{suggest(name, known)}"
                )

    def __init__(self, config: Any, net: Net) -> None:
        super().__init__()
        self.config, self.net = config, net
        self.logbook = Logbook()

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        """Raise `SpecError` for a spec that cannot work.

        Args:
            spec: The resolved run.
            sizes: Each task's number of new classes, or None until the data has been read.
        """

    @classmethod
    def first_task_depends_on(cls, spec: RunSpec) -> Any:
        """Return, as JSON, what of the spec's `method` and `memory` shapes the first task.

        Runs that agree on this, and on everything else, train their first task once. None shares
        nothing. Override it only for what `first_task` cannot say.
        """
        declared = vars(cls).get("first_task")
        return declared.key(spec.method) if isinstance(declared, FirstTask) else None

    def grow(self, task: Task) -> None:
        """Change the structure for `task`. This is replayed without data to load a network."""
        if task.new:
            later = task.total_classes - len(task.seen)
            # Where the task is given, no loss would reach the rows of later classes.
            self.net.head.grow(len(task.new), self.net.device, later, ahead=not task.gives_task)

    def begin_task(self, task: Task) -> None:
        """Make one-off changes to values before `task` trains, such as imprinting or a reset."""

    def trainable(self, task: Task) -> list[nn.Parameter]:
        """Return the parameters that the default phase of `task` trains: all but idle rows."""
        return self.all_but(task.idle_rows)

    def phases(self, task: Task) -> Iterable[Phase]:
        """Yield what `task` trains, if anything. Change nothing, since a resume asks again."""
        yield task.phase(self.trainable(task))

    def before_step(self, batch: Batch) -> None:
        """Prepare `batch` for the network: change its inputs, or make tensors of its note."""

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        """Return named terms to sum and log, from `batch` and the network's output `out`."""
        return {"ce": self.task.cross_entropy(out.logits, batch.y)}

    def after_backward(self, batch: Batch, out: Output) -> None:
        """Read or change the parameters' gradients. Clipping and the update follow."""

    def after_step(self, batch: Batch, out: Output) -> None:
        """Act on the updated weights, without gradient."""

    def end_task(self, task: Task) -> None:
        """Make the last changes of `task`. Its last evaluation follows, then the memory update."""

    def second_pass(self, x: Tensor) -> Output:
        """Run the inputs `x` through the network as the step does, but change no statistics."""
        with keeping_statistics(self.net):
            return self.training_pass(self.net, x)

    def training_pass(self, net: Net, x: Tensor) -> Output:
        """Run the inputs `x` through `net`, saving memory as the spec asks."""
        return training_pass(net, x, training=self.task.spec.training, maps=self.uses_maps)

    def log(self, name: str, value: Tensor | float) -> None:
        """Record the number `value` under `name`. An epoch's mean goes to the `scalars` table."""
        self.logbook.add(name, value)

    def all_but(self, frozen: Iterable[Tensor]) -> list[nn.Parameter]:
        """Return the method's parameters, without those in `frozen`."""
        left_out = set(frozen)
        return [parameter for parameter in self.parameters() if parameter not in left_out]

    def enter(self, spec: RunSpec, sizes: Sequence[int], number: int) -> Task:
        """Make task `number` the current one, and grow for it."""
        self.task = Task(spec, sizes, number, self.net)
        self.grow(self.task)
        self.to(self.net.device)
        return self.task

    def images_drawn(self, training: Training, fresh: int, held: int) -> int:
        """Estimate the images in an epoch, for a task of `fresh` images and `held` exemplars."""
        return fresh + held


def supports(method: type[Method], settings: Iterable[Support]) -> bool:
    """Tell whether the class itself, and not a base, declares all these settings."""
    return all(setting in vars(method).get("supports", ()) for setting in settings)


class Logbook:
    """What a method logs, summed on the device until the loop asks for the means."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._sums: Sums = {}
        """What has been logged since the means were last taken."""

    def add(self, name: str, value: object) -> None:
        if not isinstance(name, str) or name not in self._names:
            self._admit(name)
        self.merge({name: (_number(name, value), 1)})

    def merge(self, sums: Sums) -> None:
        for name, (more, added) in sums.items():
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = (total + more, count + added)

    def take_means(self) -> dict[str, float | None]:
        """Wait for the device, and return each name's mean, or None if that is not finite."""
        means = {name: float(total) / count for name, (total, count) in self._sums.items()}
        self._sums = {}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}

    @contextmanager
    def apart(self) -> Iterator[Sums]:
        """Gather what is logged meanwhile by itself. It counts only if it is then merged."""
        before, self._sums = self._sums, {}
        yield self._sums
        self._sums = before

    def state_dict(self) -> dict[str, Any]:
        sums = {name: [float(total), count] for name, (total, count) in self._sums.items()}
        return {"names": sorted(self._names), "sums": sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._names = set(state["names"])
        self._sums = {name: (total, n) for name, (total, n) in state["sums"].items()}

    def _admit(self, name: object) -> None:
        if not (
            isinstance(name, str)
            and name.strip()
            and name.isprintable()
            and len(name) <= LONGEST_NAME
        ):
            raise StabgapError(
                f"self.log cannot use the name {reprlib.repr(name)}; give 1 to {LONGEST_NAME} "
                "printable characters, as in self.log('drift', value)."
            )
        if len(self._names) == MOST_NAMES:
            raise StabgapError(
                f"self.log cannot add {name!r}: a run logs at most {MOST_NAMES:,} names. "
                "Leave the task, epoch and step out of a name; they are stored beside it."
            )
        self._names.add(name)


def _number(name: str, value: object) -> Tensor | float:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        # It stays on its device, since a copy to the CPU would wait for it.
        number = value.detach().reshape(())
        return number.double() if float64_device(number.device) == number.device else number.float()
    if isinstance(value, Real):
        return float(value)
    given = reprlib.repr(value)
    if isinstance(value, Tensor | np.ndarray):
        given = f"{value.dtype} of shape {tuple(value.shape)}"
    raise StabgapError(
        f"self.log({name!r}, …) was given {given}; give one real number, such as a tensor's mean()."
    )
