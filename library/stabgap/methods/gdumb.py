"""GDumb (Prabhu et al., 2020) with CutMix. The last epoch is reported, not the best."""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy

from pydantic import Field
from torch import Tensor, nn

from stabgap.errors import SpecError
from stabgap.methods.base import Method
from stabgap.methods.task import Batch, Phase, Task
from stabgap.nets.net import Net, Output
from stabgap.registry import register
from stabgap.spec.schema import RunSpec


@register("gdumb")
class GDumb(Method):
    """Starts again at every task and trains on the memory alone."""

    needs_memory = True
    uses_maps = False
    image_options = {"cutmix": 0}
    supports = frozenset({"shared_classes"})
    defaults = {
        "memory.selection": "first",
        "training.batch_size": 16,
        "training.lr": 0.05,
        "training.schedule": "restarts",
        "training.weight_decay": 1e-6,
        "training.clip_norm": 10,
    }

    class Config(Method.Config):
        cutmix: float = Field(0.5, ge=0, le=1, description="Share of batches that are mixed.")
        base_stage: bool = Field(
            False, description="Train the first task on all its images, and restart from there."
        )

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        self.base = deepcopy(net.extractor) if config.base_stage else None

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        if spec.memory.selection not in ("first", "random"):
            raise SpecError(
                "memory.selection", "gdumb chooses before it trains; use first or random."
            )

    def begin_task(self, task: Task) -> None:
        if not task.first:
            self.net.reset()
            if self.base is not None:
                self.net.extractor.load_state_dict(self.base.state_dict())

    def trainable(self, task: Task) -> list[nn.Parameter]:
        return list(self.net.parameters())

    def phases(self, task: Task) -> Iterable[Phase]:
        whole = task.first and self.base is not None
        yield task.phase(self.trainable(task), task.data if whole else task.select_exemplars())

    def before_step(self, batch: Batch) -> None:
        batch.note = 1.0  # the share of pixels that are the image's own
        if self.config.cutmix and batch.rng.random() < self.config.cutmix:
            share = math.sqrt(1 - batch.rng.random())
            spans = []
            for side in batch.x.shape[2:]:
                length = int(side * share)
                start = int(batch.rng.integers(side)) - length // 2
                spans.append(slice(max(start, 0), min(start + length, side)))
            # The batch is shuffled, so its neighbour is as random a partner as any.
            patch = batch.x[:, :, spans[0], spans[1]]
            patch.copy_(patch.roll(1, 0))
            batch.note = 1 - patch[0].numel() / batch.x[0].numel()

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        kept, pasted = (self.task.cross_entropy(out.logits, y) for y in (batch.y, batch.y.roll(1)))
        return {"ce": batch.note * kept + (1 - batch.note) * pasted}

    def end_task(self, task: Task) -> None:
        if task.first and self.base is not None:
            self.base.load_state_dict(self.net.extractor.state_dict())
