"""Experience Replay (Chaudhry et al., 2019) from a reservoir that is updated after every step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from stabgap.data.source import Indices
from stabgap.errors import SpecError
from stabgap.learning.memory import Offer
from stabgap.learning.method import Method
from stabgap.learning.phase import Batch, Draw, Phase
from stabgap.learning.task import Task
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.spec.sections import RunSpec


@dataclass(frozen=True)
class Step:
    """A batch is the offered images, then those of each replay draw's slots."""

    offer: Offer
    replayed: list[Indices]


@register("er")
class ER(Method):
    """Experience Replay: every batch is doubled with images from a reservoir."""

    needs_memory = fills_memory = True
    defaults: ClassVar[Mapping[str, Any]] = {"memory.total": 500, "memory.selection": "reservoir"}
    replay_draws = 1

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        if spec.memory.selection != "reservoir":
            raise SpecError(
                "memory.selection", f"{spec.method.name} needs a reservoir; remove this."
            )

    def phases(self, task: Task) -> Iterable[Phase]:
        stream = task.phase(self.trainable(task), task.data)

        def plan(rng: np.random.Generator) -> list[Draw]:
            # A reservoir ignores the weights, so a copy can run an epoch ahead for prefetching.
            ahead, draws = replace(task.memory), []
            for fresh in stream.plan(rng):
                held = ahead.indices
                size = min(len(fresh.indices), len(held))
                slots = [
                    rng.choice(len(held), size, replace=False) for _ in range(self.replay_draws)
                ]
                indices = np.concatenate([fresh.indices, *(held[chosen] for chosen in slots)])
                draws.append(Draw(indices, Step(ahead.offer(fresh.indices, rng), slots)))
            return draws

        yield replace(stream, plan=plan)

    def after_step(self, batch: Batch, out: Output) -> None:
        self.task.memory.accept(batch.note.offer)
