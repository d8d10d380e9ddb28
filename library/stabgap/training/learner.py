"""What learns: the network, its method, the teacher and the memory."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from stabgap import registry, seeds
from stabgap.data.prepare import RunData
from stabgap.learning.memory import Memory
from stabgap.learning.method import Method
from stabgap.learning.phase import Batch, Phase
from stabgap.learning.task import Task
from stabgap.nets.net import Net, Output
from stabgap.spec.sections import RunSpec
from stabgap.training.compiled import compiled_forward
from stabgap.training.devices import precision_on
from stabgap.training.files import Header, Saved, Tensors, under, within
from stabgap.training.optimiser import Optimiser, train_only
from stabgap.training.schedule import HEAD_WARMUP

SELECTED = "exemplars"
"""In a checkpoint: the next memory, where a method chose it before the task's end."""


class Learner:
    def __init__(self, spec: RunSpec, data: RunData, device: torch.device) -> None:
        self._spec, self._data = spec, data
        self.precision = precision_on(device, spec.training.precision)
        pipeline, bf16 = data.train.pipeline, self.precision == "bf16"
        torch.manual_seed(seeds.key(spec.seed, "weights"))
        self.net = Net(
            spec.model,
            pipeline.channels,
            pipeline.size,
            device,
            bf16=bf16,
            speedups=spec.training.speedups,
        )
        kind = registry.find("method", spec.method.name).component
        self.method: Method = kind(spec.method, self.net)
        self.teacher: Net | None = None
        labels = data.train.labels
        ranks = seeds.generator(spec.seed, "memory", "ranks").permutation(len(labels))
        self.memory = Memory(spec.memory, np.zeros(0, np.int64), labels=labels, ranks=ranks)

    def enter(self, number: int) -> Task:
        """Keep the network so far as the teacher, and grow for task `number`."""
        if self.method.uses_teacher and number > 1:
            self.teacher = deepcopy(self.net).requires_grad_(False).eval()
        torch.manual_seed(seeds.key(self._spec.seed, number, "grow"))
        task = self.method.enter(self._spec, self._data.sizes, number)
        task.images, task.memory = self._data.train, self.memory
        task.data, task.origins = self._data.train_of(number), self._data.train_tasks
        return task

    def step(
        self, phase: Phase, optimiser: Optimiser, batch: Batch, compiled_size: int | None = None
    ) -> dict[str, Tensor]:
        """One update. Nothing here may make the host wait for the device."""
        method, own = self.method, phase.name != HEAD_WARMUP
        if own:
            method.before_step(batch)
        forward: Callable[[Net, Tensor], Output] = Net.__call__
        if len(batch.x) == compiled_size:
            # The last step's CUDA graph outputs may now be overwritten.
            torch.compiler.cudagraph_mark_step_begin()
            maps = method._reads_maps or not registry.is_built_in(type(method))
            forward = partial(compiled_forward, maps=maps)
        out = forward(method.net, batch.x)
        if self.teacher is not None and phase.loss is None:
            with torch.no_grad():
                out.teacher = forward(self.teacher, batch.x)
        terms = (phase.loss or method.loss)(batch, out)
        reduce(torch.add, terms.values()).backward()
        if own:
            method.after_backward(batch, out)
        optimiser.step()
        if own:
            with torch.no_grad():
                method.after_step(batch, out)
        return {name: term.detach() for name, term in terms.items()}

    def end_task(self, task: Task) -> None:
        train_only(self.method, list(self.method.parameters()))
        torch.manual_seed(seeds.key(self._spec.seed, task.number, "end"))
        self.method.end_task(task)

    def update_memory(self, task: Task) -> None:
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
        return tensors, {"offered": self.memory.offered, "logbook": method.logbook.state_dict()}

    def load_state_dict(
        self, tensors: Tensors, header: Header, *, task: int, task_ended: bool
    ) -> None:
        """Into a new learner. Growing again also ties what the method keeps under two names."""
        method = self.method
        for number in range(1, task + 1):
            self.enter(number)
        method.load_state_dict(within("method", tensors))
        if not task_ended and self.teacher is not None:
            self.teacher.load_state_dict(within("teacher", tensors))
        if SELECTED in tensors:
            method.task.selected = tensors[SELECTED].numpy()
        self.memory.indices, self.memory.offered = tensors["memory"].numpy(), header["offered"]
        method.logbook.load_state_dict(header.get("logbook", {}))
