"""`check_method`: the checks that every built-in method passes, for use on your own."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from numbers import Number
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves

from stabgap import registry
from stabgap.data.inputs import Indices, Inputs, InputsView
from stabgap.data.task_stream import TaskStream, prepare
from stabgap.errors import some
from stabgap.methods.base import Method
from stabgap.methods.memory import Memory
from stabgap.methods.task import Batch, Phase
from stabgap.resolve.catalog import require_plugins
from stabgap.resolve.runs import resolve_one
from stabgap.runs.events import Event
from stabgap.runtime import run_settings
from stabgap.spec.keys import nest
from stabgap.spec.schema import Evaluation, RunSpec
from stabgap.training.checkpoint import pack, rebuild, task_weights, unpack
from stabgap.training.optimizers import PhaseOptimizer, train_only
from stabgap.training.step import Learner, update
from stabgap.training.trainer import Pause, Trainer, schedule

_CPU, _META = torch.device("cpu"), torch.device("meta")
_TINY = {
    "data.name": "digits",
    "data.train_per_class": 40,
    "data.test_per_class": 20,
    "training.epochs": 4,
    "training.batch_size": 32,
    "evaluation.first_steps": 1,
}
_ONLINE = {"data.train_per_class": 120, "training.epochs": 1, "training.batch_size": 10}
_PAUSE_EVERY = 7
"""Updates between pauses. It divides no usual epoch, so most of them fall inside one."""
_REPLAYED_BATCH = 8
_PhaseKey = tuple[int, str]
"""A task's number and the name of a phase's optimiser."""


def check_method(method: str | type[Method], settings: Mapping[str, Any] | None = None) -> None:
    """Train a registered method on three tasks of digits; raise AssertionError at its first fault.

    It must learn, make no host synchronisation and mix no devices within a step, be undisturbed by
    evaluation, read no old image outside its memory, resume exactly from the middle of every phase,
    and be rebuilt from its stored weights. With `training.compile` among the settings, its steps
    must also be replayed, to the weights that eager ones give.

    Args:
        method: Its registered name, or its class.
        settings: Dotted spec keys, such as its options, or a scenario or `training.online`, to
            check what it lists in `supports`.
    """
    require_plugins()
    name = method if isinstance(method, str) else registry.name_of("method", method)
    asked = _spec({"method.name": name, **(settings or {})})
    spec = _with_training(asked, compile=False)
    data = prepare(spec, Path(), _CPU)
    with torch.random.fork_rng([]), run_settings(threads=1, strict=False):
        whole = _Run(spec, data).finish()
        _check_learning(whole)
        _check_evaluation_and_reading(whole)
        # Before the steps, which also lack whatever a checkpoint lacks, but would not say so.
        _check_resuming(whole)
        _check_steps(whole)
        _check_rebuilding(whole)
        if asked.training.compile:
            _check_replaying(asked, data)


def _spec(settings: Mapping[str, Any]) -> RunSpec:
    usual: dict[str, Any] = _TINY | (_ONLINE if settings.get("training.online") else {})
    reads = registry.find("scenario", settings.get("scenario.name", "class")).component.reads
    if "scenario.shares" not in settings:
        if "scenario.sizes" in reads:
            usual["scenario.sizes"] = [4, 3, 3]
        elif "scenario.tasks" in reads:
            usual["scenario.tasks"] = 3
    return resolve_one(nest({**usual, **settings}))


def _with_training(spec: RunSpec, **changes: Any) -> RunSpec:
    return spec.model_copy(update={"training": spec.training.model_copy(update=changes)})


@dataclass(frozen=True)
class _Kept:
    checkpoint: bytes
    events_before: int
    inside_epoch: bool


class _Run(Trainer):
    """The loop, keeping a checkpoint of every pause and every phase's last batch."""

    def __init__(self, spec: RunSpec, data: TaskStream, checkpoint: bytes | None = None) -> None:
        super().__init__(spec, data, _CPU, wants_pause=self._is_time_to_pause)
        self.method = self.learner.method
        self.events: list[Event] = []
        self.checkpoints: dict[_PhaseKey, list[_Kept]] = {}
        self.batches: dict[_PhaseKey, tuple[Batch, Memory, int, int]] = {}
        """Each with the memory, the epoch and the step that it met."""
        self.memories = [self.learner.memory.indices]
        self._phase_key: _PhaseKey
        self._resumed = checkpoint is not None
        if checkpoint is not None:
            self.load_state_dict(*unpack(checkpoint, "the checkpoint"))

    def finish(self) -> "_Run":
        for number in range(self.place.task, self.tasks + 1):
            self.finish_task(number)
        return self

    def finish_task(self, number: int) -> None:
        for item in self.train(number):
            if isinstance(item, Pause) and not self._resumed:
                kept = _Kept(pack(*self.state_dict()), len(self.events), bool(self.epoch_state))
                self.checkpoints.setdefault(self._phase_key, []).append(kept)
            elif isinstance(item, Event) and item.kind in ("evaluation", "losses"):
                self.events.append(item)
        self.close()
        self.memories.append(self.learner.memory.indices)

    def step(self, phase: Phase, optimiser: PhaseOptimizer, batch: Batch) -> dict[str, Tensor]:
        self._phase_key = (self.place.task, optimiser.name)
        task, memory = self.method.task, replace(self.learner.memory)
        self.batches[self._phase_key] = (replace(batch), memory, task.epoch, task.step)
        return super().step(phase, optimiser, batch)

    def _is_time_to_pause(self) -> bool:
        return self.place.steps_in_task % _PAUSE_EVERY == 0


def _check_learning(run: _Run) -> None:
    rows = [row for event in run.events for row in event.data.get("task_metrics", [])]
    newest = {
        row["task"]: row["acc_task_aware"]
        for row in rows
        if (row["classifier"], row["cadence"], row["eval_task"]) == ("head", "epoch", row["task"])
    }
    # 0 is chance and 1 is perfect. Less is asked of later tasks, which frozen features fit poorly.
    sizes = {t: len(np.unique(run.data.test.labels[run.data.test_of(t)])) for t in newest}
    first, *later = (
        (acc * sizes[t] - 1) / (sizes[t] - 1) for t, acc in newest.items() if sizes[t] > 1
    )
    if first < 1 / 2 or (later and fmean(later) < 1 / 3):
        shares = ", ".join(f"{acc:.0%}" for acc in newest.values())
        raise AssertionError(
            f"it does not learn: at their ends, the head tells each task's classes apart {shares} "
            "of the time. It must get half way from chance to perfect on the first task, and a "
            "third of the way on the others."
        )


class _OneDevice(TorchDispatchMode):
    """The meta device has no values to wait for, but takes CPU operands; this refuses those."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors) or kwargs.get("device") == _META
        on_host = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        if on_device and on_host and not kwargs.get("non_blocking"):
            raise RuntimeError(f"{func} was given a tensor on the CPU")
        return func(*args, **kwargs)


def _check_steps(run: _Run) -> None:
    """Repeat a step of every phase on the meta device, which stands in for a GPU."""
    learner = Learner(run.spec, run.data, _META)
    for number in range(1, run.tasks + 1):
        task = learner.enter(number)
        task.selected = run.memories[number]  # herding needs values
        for (batch_task, name), (batch, memory, epoch, step) in run.batches.items():
            if batch_task != number:
                continue
            task.memory = learner.memory = deepcopy(memory)
            phase = next(e.phase for e in schedule(learner.method, task) if e.optimiser == name)
            optimiser = PhaseOptimizer(name, learner.method, phase)
            optimiser.begin_epoch(0)
            train_only(learner.method, optimiser.parameters)
            task.optimizer, task.lr = optimiser.inner, optimiser.lr
            task.epoch, task.step = epoch, step
            x, y, views = batch.x.to(_META), batch.y.to(_META), [v.to(_META) for v in batch.views]
            arrays = {name: array.to(_META) for name, array in batch.arrays.items()}
            batch = replace(batch, x=x, y=y, views=views, arrays=arrays, rng=task.rng("check"))
            try:
                with _OneDevice():  # type: ignore[no-untyped-call]
                    update(learner.method, learner.teacher, phase, optimiser, batch)
            except AttributeError as error:
                raise AssertionError(
                    f"a step of phase {name!r} in task {number} fails in a method that was only "
                    f"made and grown ({error}); {_advice_on_state(run)}"
                ) from error
            except (RuntimeError, TypeError) as error:
                raise AssertionError(
                    f"a step of phase {name!r} in task {number} would wait for a GPU, or mix "
                    f"devices: {error}"
                ) from error


class _Watched(InputsView):
    """Training inputs that record which of them are read."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.read: set[int] = set()

    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator[Tensor]:
        groups = list(plan)
        self.read.update(index for group in groups for index in group.tolist())
        return self.inputs.batches(groups, rng, start)


def _check_evaluation_and_reading(whole: _Run) -> None:
    """Run again with the least evaluation, which reads no training image of its own."""
    least = Evaluation.model_validate(
        {"classifiers": ["head"], "every_epochs": 100_000, "first_steps": 0}
    )
    spec = whole.spec.model_copy(update={"evaluation": least, "keep_weights": "none"})
    data, images = whole.data, _Watched(whole.data.train)
    run = _Run(spec, replace(data, train=images))
    for number in range(1, run.tasks + 1):
        allowed = {*data.train_of(number), *run.memories[-1]}
        images.read.clear()
        run.finish_task(number)
        if stray := images.read - allowed:
            raise AssertionError(
                f"task {number} reads {len(stray)} training images that are neither its own nor in "
                "the memory; use task.data and task.replay."
            )
    if name := _difference(whole.method, run.method):
        raise AssertionError(
            f"{name} differs between two runs that differ only in evaluation. Either evaluating "
            "changes a weight or buffer, or some randomness is not from task.rng or batch.rng."
        )


def _check_resuming(whole: _Run) -> None:
    for (number, phase), pauses in whole.checkpoints.items():
        # Inside an epoch a resume also plans that epoch again, so it tests more.
        candidates = [saved for saved in pauses if saved.inside_epoch] or pauses
        saved = candidates[(len(candidates) - 1) // 2]
        where = f"a resume from phase {phase!r} of task {number}"
        try:
            run = _Run(whole.spec, whole.data, saved.checkpoint).finish()
        except Exception as error:  # a method can raise anything
            raise AssertionError(f"{where} fails ({error!r}); {_advice_on_state(whole)}") from error
        name = _difference(whole.method, run.method)
        if name or run.events != whole.events[saved.events_before :]:
            raise AssertionError(f"{where} changes {name or 'the rows'}; {_advice_on_state(whole)}")


def _advice_on_state(whole: _Run) -> str:
    """Name the attributes that training set or changed, and that no checkpoint holds."""
    learner = Learner(whole.spec, whole.data, _CPU)
    for number in range(1, whole.tasks + 1):
        learner.enter(number)
    grown = _plain_attributes(learner.method)
    unsaved = [
        f"self.{name}"
        for name, value in _plain_attributes(whole.method).items()
        if name not in grown or not _same(value, grown[name])
    ]
    rule = "whatever outlives a step in a buffer or submodule, made in __init__ or grow"
    if not unsaved:
        return f"keep {rule}, and let no plan read the weights that its phase trains."
    return (
        f"training sets {some(unsaved)}, which no checkpoint holds, since a plain attribute is not "
        f"in state_dict(). Keep {rule}, as in {unsaved[0]} = torch.nn.Buffer(torch.zeros(...))."
    )


def _plain_attributes(method: Method) -> dict[str, Any]:
    """Return by name what the method and its submodules hold outside `state_dict()`."""
    of_the_loop = {*vars(torch.nn.Module()), "task", "logbook"}
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in method.named_modules()
        for name, value in vars(module).items()
        if name not in of_the_loop
    }


def _same(first: Any, second: Any) -> bool:
    """Compare numbers, arrays and their containers. Other objects count as the same."""
    (ones, shape), (others, other_shape) = tree_flatten(first), tree_flatten(second)
    if shape != other_shape:
        return False
    for one, other in zip(ones, others, strict=True):
        if type(one) is not type(other):
            return False
        if isinstance(one, Tensor) and not torch.equal(one, other):
            return False
        if isinstance(one, np.ndarray) and not np.array_equal(one, other):
            return False
        if isinstance(one, Number | str | set) and one != other:
            return False
    return True


def _check_rebuilding(run: _Run) -> None:
    trained, posted = run.learner.net, run.spec.model_dump(mode="json")
    means = run.evaluator.means
    content = pack(*task_weights(run.spec, run.data, run.tasks, trained, means, posted=posted))
    stored = unpack(content, "the stored weights")
    advice = "analyses and stabgap.load replay `grow`, which must change structure only"
    try:
        _, net = rebuild(*stored, _CPU)
    except Exception as error:
        raise AssertionError(f"its network cannot be rebuilt ({error!r}); {advice}.") from error
    if name := _difference(trained, net):
        raise AssertionError(f"{name} differs in the rebuilt network; {advice}.")


def _check_replaying(spec: RunSpec, data: TaskStream) -> None:
    """Train with small batches, so that an epoch has enough of them to be replayed."""
    spec = _with_training(spec, batch_size=_REPLAYED_BATCH, epochs=min(spec.training.epochs, 2))
    replayed, eager = Trainer(spec, data, _CPU), Trainer(spec, data, _CPU)
    eager.replays = False
    for number in range(1, replayed.tasks + 1):
        events = [item for item in replayed.train(number) if isinstance(item, Event)]
        notes = [e.data for e in events if e.data.get("message", "").startswith("training.compile")]
        # A short phase may stay eager, beside one that is replayed.
        faults = [note for note in notes if note["level"] == "warning"]
        if faults or (notes and all("runs eagerly" in note["message"] for note in notes)):
            raise AssertionError((faults or notes)[0]["message"])
        list(eager.train(number))
        if name := _difference(replayed.learner.method, eager.learner.method):
            raise AssertionError(
                f"replaying its steps changes {name} in task {number}, so do not train it with "
                "training.compile. A step depends on something other than its batch and tensors."
            )
        replayed.close()
        eager.close()


def _difference(first: torch.nn.Module, second: torch.nn.Module) -> str | None:
    """Return the name of a weight or buffer that is not bit for bit the same in both."""
    one, other = first.state_dict(), second.state_dict()
    for name in one | other:
        if name not in one or name not in other or not torch.equal(one[name], other[name]):
            return name
    return None
