"""One update, and the learner whose network, method, teacher and memory it changes.

`update` takes tensors and returns tensors. Its examples were drawn beforehand, by the phase's plan,
and the trainer fills a reservoir after it.
"""

from collections.abc import Iterable
from copy import deepcopy
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from stabgap import registry, seeds
from stabgap.data.task_stream import TaskStream
from stabgap.evaluation.batch_size import fit_to_memory
from stabgap.methods.base import Method
from stabgap.methods.memory import Memory
from stabgap.methods.task import HEAD_WARMUP, Batch, Phase, Task
from stabgap.nets.adapters.lora import LowRank
from stabgap.nets.inference import freeze
from stabgap.nets.net import Net, Output
from stabgap.nets.passes import keeping_statistics
from stabgap.runtime import precision_of, sent
from stabgap.spec.schema import RunSpec
from stabgap.state_dicts import FileHeader, Saved, Tensors, under, within
from stabgap.training.optimizers import PhaseOptimizer, train_only

SELECTED = "exemplars"
"""In a checkpoint: the next memory, where a method chose it before the task's end."""
Terms = dict[str, Tensor]
"""The named parts of a step's loss."""


def update(
    method: Method, teacher: Net | None, phase: Phase, optimizer: PhaseOptimizer, batch: Batch
) -> Terms:
    """Update the weights once, and return the loss's terms. Only fp16 waits for the device."""
    if phase.name != HEAD_WARMUP:
        method.before_step(batch)
    out = method.training_pass(method.net, batch.x)
    if teacher is not None and phase.loss is None:
        with torch.no_grad():
            out.teacher = method.training_pass(teacher, batch.x)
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
        with torch.enable_grad(), keeping_statistics(method), method.logbook.apart():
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
            self.teacher = freeze(deepcopy(self.net))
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
