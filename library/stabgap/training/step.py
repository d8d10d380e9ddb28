"""One update, and the learner whose network, method, teacher and memory it changes.

`update` takes tensors and returns tensors. Its examples were drawn beforehand, by the phase's plan,
and `Learner.step` prepares the batch before it and updates the memory after it.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import cache, partial, reduce

import numpy as np
import torch
from torch import Tensor

from stabgap import registry, seeds
from stabgap.data.task_stream import TaskStream
from stabgap.evaluation.batch_size import fit_to_memory
from stabgap.methods.base import Method
from stabgap.methods.memory import Memory
from stabgap.methods.task import HEAD_WARMUP, Batch, Draw, Phase, Task
from stabgap.nets.adapters.lora import LowRank
from stabgap.nets.net import Features, Net, Output
from stabgap.nets.passes import keeping_statistics
from stabgap.runtime import precision_of, sent
from stabgap.spec.schema import RunSpec
from stabgap.state_dicts import FileHeader, Saved, Tensors, under, within
from stabgap.training.optimizers import PhaseOptimizer, train_only

SELECTED = "exemplars"
"""In a checkpoint: the next memory, where a method chose it before the task's end."""
# Each phase, teacher and DER branch is a variant, and torch gives up after eight by default.
_MOST_COMPILED_VARIANTS = 256
Forward = Callable[[Net, Tensor], Output]


def update(
    method: Method,
    teacher: Net | None,
    phase: Phase,
    optimizer: PhaseOptimizer,
    batch: Batch,
    forward: Forward,
) -> dict[str, Tensor]:
    """Update the weights once, and return the loss's terms. Nothing here waits for the device."""
    out = forward(method.net, batch.x)
    if teacher is not None and phase.loss is None:
        with torch.no_grad():
            out.teacher = forward(teacher, batch.x)
    terms = (phase.loss or method.loss)(batch, out)
    method.net.loss_scale.backward(reduce(torch.add, terms.values()), method.parameters())
    if optimizer.revises_gradients:
        _revise_gradients(method, phase, optimizer, batch, out.teacher)
    if phase.name == HEAD_WARMUP:
        optimizer.step()
    else:
        method.after_backward(batch, out)
        optimizer.step()
        with torch.no_grad():
            method.after_step(batch, out)
    return {name: term.detach() for name, term in terms.items()}


def _revise_gradients(
    method: Method, phase: Phase, optimizer: PhaseOptimizer, batch: Batch, teacher: Output | None
) -> None:
    """Let an optimiser such as SAM take the batch's gradient again, at weights of its choice."""
    # LoRA's factors reach the network through hooks, which run only once in a step.
    adapters = [m for m in method.modules() if isinstance(m, LowRank) and m.up.requires_grad]

    def backward_again() -> Tensor:
        method.zero_grad()
        for adapter in adapters:
            adapter.after_update()
        with torch.enable_grad(), keeping_statistics(method), method.logbook.ignoring():
            out = method.training_pass(method.net, batch.x)
            out.teacher = teacher
            loss = reduce(torch.add, (phase.loss or method.loss)(batch, out).values())
            method.net.loss_scale.backward(loss, method.parameters())
            for adapter in adapters:
                adapter.after_backward()
        return loss.detach()

    for adapter in adapters:
        adapter.after_backward()
    optimizer.rule.revise_gradients(optimizer.parameters, backward_again)
    for adapter in adapters:
        adapter.after_update()


class Learner:
    """What learns: the network, its method, the teacher and the memory."""

    def __init__(self, spec: RunSpec, data: TaskStream, device: torch.device) -> None:
        self._spec, self._data = spec, data
        precision = precision_of(spec, device)
        torch.manual_seed(seeds.key(spec.seed, "weights"))
        self.net = Net.for_inputs(
            spec.model,
            data.train.shape,
            device,
            precision=precision,
            speedups=spec.training.speedups,
        )
        kind = registry.find("method", spec.method.name).component
        self.method: Method = kind(spec.method, self.net)
        self.teacher: Net | None = None
        labels = data.train.labels
        ranks = seeds.generator(spec.seed, "memory", "ranks").permutation(len(labels))
        self.memory = Memory(
            spec.memory,
            np.zeros(0, np.int64),
            classes=sum(data.layout.sizes),
            labels=labels,
            ranks=ranks,
        )

    def enter(self, number: int) -> Task:
        """Keep the network so far as the teacher, and grow for task `number`."""
        if self.method.uses_teacher and number > 1:
            self.teacher = deepcopy(self.net).requires_grad_(False).eval()
        torch.manual_seed(seeds.key(self._spec.seed, number, "grow"))
        task = self.method.enter(self._spec, self._data.layout.sizes, number)
        fit_to_memory(self.net, self._data.train, self._data.test)
        task.images, task.memory = self._data.train, self.memory
        task.data, task.origins = self._data.train_of(number), self._data.train_tasks
        return task

    @torch.no_grad()
    def shrink_and_perturb(self, task: Task, phases: Iterable[Phase]) -> None:
        """Multiply what these phases train by `training.shrink`, and add Gaussian noise."""
        shrink, deviation = self._spec.training.shrink, self._spec.training.perturb
        if task.first or (shrink == 1 and deviation == 0):
            return
        rng = task.rng("perturb")
        for weight in dict.fromkeys(p for phase in phases for p in phase.parameters):
            noise = sent(rng.standard_normal(weight.numel(), np.float32), weight.device)
            weight.mul_(shrink).add_(noise.view(weight.shape), alpha=deviation)

    def step(
        self, phase: Phase, optimizer: PhaseOptimizer, batch: Batch, compiled_size: int | None
    ) -> dict[str, Tensor]:
        """Prepare the batch, update on it, and fill the reservoir. Return the loss's terms.

        A batch of `compiled_size` examples goes through the compiled backbone.
        """
        method = self.method
        if phase.name != HEAD_WARMUP:
            method.before_step(batch)
        forward: Forward = method.training_pass
        if len(batch.x) == compiled_size:
            # The last step's CUDA graph outputs may now be overwritten.
            torch.compiler.cudagraph_mark_step_begin()
            forward = partial(compiled_forward, maps=method.uses_maps)
        terms = update(method, self.teacher, phase, optimizer, batch, forward)
        if batch.offer is not None:
            self.memory.accept(batch.offer)
        return terms

    def end_task(self, task: Task) -> None:
        """Let the method make its last changes, with every parameter unfrozen."""
        train_only(self.method, list(self.method.parameters()))
        torch.manual_seed(seeds.key(self._spec.seed, task.number, "end"))
        self.method.end_task(task)

    def update_memory(self, task: Task) -> None:
        """Give the memory the task's examples, unless the method did so step by step."""
        if not self._spec.memory.streams:
            self.memory.indices = task.select_exemplars()
        elif not self.method.fills_memory:
            rng = task.rng("memory")
            self.memory.offer(rng.permutation(task.data), rng)

    def state_dict(self, *, task_ended: bool) -> Saved:
        method = self.method
        tensors = under("method", method.state_dict())
        tensors["memory"] = torch.from_numpy(self.memory.indices)
        if not task_ended and self.teacher is not None:
            tensors |= under("teacher", self.teacher.state_dict())
        if not task_ended and method.task.selected is not None:
            tensors[SELECTED] = torch.tensor(method.task.selected)
        header = {"offered": self.memory.offered, "logbook": method.logbook.state_dict()}
        return tensors, header | {"loss_scale": self.net.loss_scale.state_dict()}

    def load_state_dict(
        self, tensors: Tensors, header: FileHeader, *, task: int, task_ended: bool
    ) -> None:
        """Restore a new learner. Growing again also ties what the method keeps under two names."""
        method = self.method
        for number in range(1, task + 1):
            self.enter(number)
        method.load_state_dict(within("method", tensors))
        if not task_ended and self.teacher is not None:
            self.teacher.load_state_dict(within("teacher", tensors))
        if SELECTED in tensors:
            method.task.selected = tensors[SELECTED].numpy()
        self.memory.indices, self.memory.offered = tensors["memory"].numpy(), header["offered"]
        method.logbook.load_state_dict(header["logbook"])
        self.net.loss_scale.load_state_dict(header.get("loss_scale", {}))


def usual_size(draws: Sequence[Draw]) -> int:
    """Return the commonest batch size, the only one that `training.compile` is worth using on."""
    return Counter(len(draw.indices) for draw in draws).most_common(1)[0][0]


def compiled_forward(net: Net, x: Tensor, *, maps: bool) -> Output:
    """Run the backbone compiled, and the head, which grows with every task, eagerly.

    Without `maps` the stages' outputs are dropped, since each would be given a gradient of zeros.
    """
    with torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED_VARIANTS):
        features, stages = _compiled(x.is_cuda and may_record_graphs())(net, x, maps)
    return Output(net.head.training_logits(features), features, stages)


def may_record_graphs() -> bool:
    """Older torch's CUDA graphs fail in any thread but their first: PyTorch issue 123177."""
    return threading.current_thread() is _first_thread()


_first_thread = cache(threading.current_thread)


def _embed(net: Net, x: Tensor, maps: bool) -> Features:
    features, stages = net.embed(x)
    return features, stages if maps else []


@cache
def _compiled(graphs: bool) -> Callable[[Net, Tensor, bool], Features]:
    return torch.compile(_embed, dynamic=False, mode="reduce-overhead" if graphs else None)
