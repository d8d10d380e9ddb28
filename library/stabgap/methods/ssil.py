"""SS-IL: Separated Softmax for Incremental Learning (Ahn et al., 2021).

The memory is cycled so that an epoch covers the new task, as in the official code.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field
from torch import Tensor

from stabgap.errors import SpecError
from stabgap.methods.base import FirstTask, Method
from stabgap.methods.losses import cross_entropy_within
from stabgap.methods.lwf import DistillationConfig, distil_tasks
from stabgap.methods.task import Batch, Draw, Phase, Task
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.spec.schema import BatchSize, RunSpec


@register("ssil")
class SSIL(Method):
    """Keeps old and new classes in separate softmaxes, with a fixed share of replay."""

    uses_teacher = needs_memory = True
    uses_maps = False
    ignores_softmax = "always keeps old and new classes in separate softmaxes"
    first_task = FirstTask("cross-entropy")

    class Config(DistillationConfig):
        replay_batch_size: BatchSize = Field(32, description="Exemplars added to every batch.")

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        if sizes and 1 in sizes:
            raise SpecError(
                "scenario.tasks",
                "ssil has zero loss on a one-class task; give every task two classes or more.",
            )

    def phases(self, task: Task) -> Iterable[Phase]:
        fresh = task.phase(self.trainable(task), task.data)
        replay, size = task.replay, self.config.replay_batch_size

        def plan(rng: np.random.Generator) -> list[Draw]:
            draws = fresh.plan(rng)
            rounds = -(-len(draws) * size // len(replay))
            cycle = np.concatenate([rng.permutation(replay) for _ in range(rounds)])
            return [
                Draw.of({"stream": draw.indices, "replay": cycle[n * size : (n + 1) * size]})
                for n, draw in enumerate(draws)
            ]

        yield fresh if task.first else replace(fresh, plan=plan)

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        if self.task.first:
            return super().loss(batch, out)
        logits, y = batch.split(out.logits), batch.split(batch.y)
        new = cross_entropy_within(logits["stream"], y["stream"], self.task.new, "sum")
        old = cross_entropy_within(logits["replay"], y["replay"], self.task.old, "sum")
        return {"ce": (new + old) / len(batch.y)} | distil_tasks(self, out)
