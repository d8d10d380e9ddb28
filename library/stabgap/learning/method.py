"""The hooks through which a method shapes the one training loop."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from stabgap.errors import StabgapError, suggest
from stabgap.learning.logbook import Logbook
from stabgap.learning.phase import Batch, Phase
from stabgap.learning.task import Task
from stabgap.nets.net import Net, Output
from stabgap.registry import Component
from stabgap.spec.sections import MethodConfig, RunSpec, Training

Setting = Literal["task_labels", "shared_classes", "online"]


@dataclass(frozen=True)
class FirstTask:
    """What a method does in the first task. Runs that agree on it train that task once."""

    trains: str = "cross-entropy"
    """In a few words, which are compared, never read."""
    options: Sequence[str] = ()
    """The method's options that change it. Its other options and `memory` must not."""

    def key(self, config: MethodConfig) -> Any:
        values = config.model_dump(mode="json", exclude_defaults=True)
        changed = {name: values[name] for name in self.options if name in values}
        return [self.trains, changed] if changed else self.trains


class Method(nn.Module, Component):
    """Subclass, override what differs from fine-tuning, and decorate with `stabgap.register`.

    A checkpoint holds `state_dict()`, so keep whatever outlives a step in a buffer or submodule.
    """

    kind = "method"
    uses_teacher: ClassVar[bool] = False
    """Have the loop fill `Output.teacher` from the second task on."""
    needs_memory: ClassVar[bool] = False
    fills_memory: ClassVar[bool] = False
    """It updates a reservoir step by step, so the loop leaves the memory alone."""
    heads: ClassVar[Sequence[str]] = ("linear", "cosine", "lsc")
    least_stages: ClassVar[int] = 1
    first_task: ClassVar[FirstTask]
    """Lets runs share their first task. Never inherited: a subclass may have changed that task."""
    supports: ClassVar[Collection[Setting]]
    """Where it works besides offline tasks of new classes. Never inherited either."""
    _reads_maps: ClassVar[bool] = False
    """A compiled step leaves `Output.maps` empty for a built-in method that does not say so."""

    class Config(MethodConfig):
        pass

    task: Task
    """The task at hand, set before `grow`."""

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
        """Raise `SpecError` for a spec that cannot work. `sizes` may be unknown at submission."""

    @classmethod
    def first_task_depends_on(cls, spec: RunSpec) -> Any:
        """What of `method` and `memory` shapes the first task, as JSON; None shares nothing.

        Runs that agree on this, and on everything else, train their first task once. Override it
        only for what `first_task` cannot say.
        """
        declared = vars(cls).get("first_task")
        return declared.key(spec.method) if isinstance(declared, FirstTask) else None

    def grow(self, task: Task) -> None:
        """Change structure only. Replayed, without data, to rebuild a stored network."""
        if task.new:
            self.net.head.grow(len(task.new), self.net.device)

    def begin_task(self, task: Task) -> None:
        """One-off changes to values before training, such as imprinting or a reset."""

    def trainable(self, task: Task) -> list[nn.Parameter]:
        return list(self.parameters())

    def phases(self, task: Task) -> Iterable[Phase]:
        """What to train. Changes nothing, since a resume asks again. May be empty."""
        yield task.phase(self.trainable(task))

    def before_step(self, batch: Batch) -> None:
        """May change the batch before the network sees it."""

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        """Named terms, which the loop sums and logs."""
        return {"ce": self.task.cross_entropy(out.logits, batch.y)}

    def after_backward(self, batch: Batch, out: Output) -> None:
        """May read or change the parameters' gradients. Clipping and the update follow."""

    def after_step(self, batch: Batch, out: Output) -> None:
        """Runs after the update, without gradient."""

    def end_task(self, task: Task) -> None:
        """Consolidate. The task's last evaluation follows, then the memory is updated."""

    def log(self, name: str, value: Tensor | float) -> None:
        """Record one number, from any hook. An epoch's mean goes to the `scalars` table."""
        self.logbook.add(name, value)

    def all_but(self, frozen: Iterable[Tensor]) -> list[nn.Parameter]:
        left_out = set(frozen)
        return [parameter for parameter in self.parameters() if parameter not in left_out]

    def enter(self, spec: RunSpec, sizes: Sequence[int], number: int) -> Task:
        """Make task `number` the one at hand, and grow for it."""
        self.task = Task(spec, sizes, number, self.net)
        self.grow(self.task)
        self.to(self.net.device)
        return self.task

    def _images_drawn(self, training: Training, fresh: int, held: int) -> int:
        """For time estimates: about how many a pass draws, given new images and exemplars."""
        return fresh + held


def supports(method: type[Method], settings: Iterable[Setting]) -> bool:
    return all(setting in vars(method).get("supports", ()) for setting in settings)
