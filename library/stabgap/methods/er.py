"""Experience Replay (Chaudhry et al., 2019) from a reservoir that is updated after every step.

With `stream_weight` and a memory chosen at each task's end, it is that of De Lange et al. (2023).
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from stabgap.data.source import Indices
from stabgap.learning.memory import Offer
from stabgap.learning.method import FirstTask, Method
from stabgap.learning.phase import Batch, Draw, Phase
from stabgap.learning.task import Task
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.spec.sections import RunSpec, Share, Training


@dataclass(frozen=True)
class Step:
    """A batch is the offered images, then those of each replay draw's slots."""

    offer: Offer
    replayed: list[Indices]


@register("er")
class ER(Method):
    """Experience Replay: every batch is doubled with images from the memory."""

    needs_memory = fills_memory = True
    defaults: ClassVar[Mapping[str, Any]] = {"memory.total": 500, "memory.selection": "reservoir"}
    supports = ("task_labels", "shared_classes", "online")
    first_task = FirstTask("cross-entropy", options=("stream_weight",))
    replay_draws = 1

    class Config(Method.Config):
        stream_weight: Share | None = Field(
            None, description="Of the stream's loss; the rest is replay's. Null: one loss on both."
        )

    @classmethod
    def first_task_depends_on(cls, spec: RunSpec) -> Any:
        # A reservoir is filled and replayed within the first task.
        return None if spec.memory.streams else super().first_task_depends_on(spec)

    def phases(self, task: Task) -> Iterable[Phase]:
        stream = task.phase(self.trainable(task), task.data)

        def plan(rng: np.random.Generator) -> list[Draw]:
            # A reservoir ignores the weights, so a copy can run an epoch ahead for prefetching.
            ahead, draws = replace(task.memory), []
            for update, fresh in enumerate(stream.plan(rng), 1):
                held = ahead.indices
                size = min(self._replay_size(len(fresh.indices)), len(held))
                slots = [
                    rng.choice(len(held), size, replace=False) for _ in range(self.replay_draws)
                ]
                indices = np.concatenate([fresh.indices, *(held[chosen] for chosen in slots)])
                offer = Offer.withheld(fresh.indices)
                if ahead.config.streams and update % stream.training.updates_per_batch == 0:
                    offer = ahead.offer(fresh.indices, rng)
                draws.append(Draw(indices, Step(offer, slots)))
            return draws

        yield replace(stream, plan=plan)

    def _replay_size(self, fresh: int) -> int:
        """Exemplars to draw beside so many images of the stream."""
        return fresh

    def _images_drawn(self, training: Training, fresh: int, held: int) -> int:
        size = training.batch_size
        return fresh + fresh * self.replay_draws * min(self._replay_size(size), held) // size

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        # A subclass's Config need not derive from this one.
        weight = self.config.stream_weight if isinstance(self.config, ER.Config) else None
        if weight is None:
            return super().loss(batch, out)
        return self._weighted(batch, out, stream=weight, replay=1 - weight)

    def _weighted(
        self, batch: Batch, out: Output, stream: float, replay: float
    ) -> dict[str, Tensor]:
        fresh, logits, y = len(batch.note.offer.images), out.logits, batch.y
        terms = {"ce": stream * self._stream_loss(logits[:fresh], y[:fresh])}
        if len(y) > fresh:
            terms["replay"] = replay * self.task.cross_entropy(logits[fresh:], y[fresh:])
        return terms

    def _stream_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return self.task.cross_entropy(logits, y)

    def after_step(self, batch: Batch, out: Output) -> None:
        self.task.memory.accept(batch.note.offer)
