"""Experience Replay (Chaudhry et al., 2019) from a reservoir that is updated after every step.

With `stream_weight` and a memory chosen at each task's end, it is that of De Lange et al. (2023).
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.task import Batch, Draw, Phase, Task
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.spec.schema import BatchSize, RunSpec, Share, Training


class ReplayConfig(Method.Config):
    replay_batch_size: BatchSize | None = Field(
        None, description="Exemplars in a replayed batch. Null: as many as there are new images."
    )


@register("er")
class ER(Method):
    """Experience Replay: every batch is doubled with images from the memory."""

    needs_memory = fills_memory = True
    uses_maps = False
    # The size is that of every method that replays. It is stated because online runs have none.
    defaults = {"memory.per_class": 20, "memory.selection": "reservoir"}
    supports = ("task_labels", "shared_classes", "online")
    first_task = FirstTask("cross-entropy", options=("stream_weight",))
    replay_parts: ClassVar[Sequence[str]] = ("replay",)
    """The parts of a batch besides its stream. Each is a separate sample of the memory."""

    class Config(ReplayConfig):
        stream_weight: Share | None = Field(
            None, description="Weight of the new images' loss, against replay's. Null: one loss."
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
                size = min(self.replay_size(len(fresh.indices)), len(held))
                slots = {
                    part: rng.choice(len(held), size, replace=False) for part in self.replay_parts
                }
                parts = {"stream": fresh.indices} | {part: held[slots[part]] for part in slots}
                offer = None
                if ahead.config.streams and update % stream.training.updates_per_batch == 0:
                    offer = ahead.offer(fresh.indices, rng)
                draws.append(Draw.of(parts, note=slots, offer=offer))
            return draws

        yield replace(stream, plan=plan)

    def replay_size(self, fresh: int) -> int:
        """Return how many exemplars a part has, beside so many images of the stream."""
        # A subclass's Config need not derive from this one.
        stated = self.config.replay_batch_size if isinstance(self.config, ReplayConfig) else None
        return stated or fresh

    def images_drawn(self, training: Training, fresh: int, held: int) -> int:
        size = training.batch_size
        return fresh + fresh * len(self.replay_parts) * min(self.replay_size(size), held) // size

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        weight = self.config.stream_weight if isinstance(self.config, ER.Config) else None
        if weight is None:
            return super().loss(batch, out)
        return self.weighted_loss(batch, out, stream=weight, replay=1 - weight)

    def weighted_loss(
        self, batch: Batch, out: Output, stream: float, replay: float
    ) -> dict[str, Tensor]:
        """Return the stream's loss and the exemplars' as two terms, with these weights."""
        logits, y = batch.split(out.logits), batch.split(batch.y)
        terms = {"ce": stream * self.stream_loss(logits["stream"], y["stream"])}
        if batch.parts.get("replay"):
            terms["replay"] = replay * self.task.cross_entropy(logits["replay"], y["replay"])
        return terms

    def stream_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return self.task.cross_entropy(logits, y)
