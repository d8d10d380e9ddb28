"""DER: Dynamically Expandable Representation (Yan et al., 2021), and the second paper's pDER.

No masking or pruning, as in that paper. Departure: the head is copied at each task, with zeros for
the new branch, since the official new head drops old tasks to chance and hides the stability gap.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, cast

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap import registry
from stabgap.errors import SpecError
from stabgap.methods.base import FirstTask, Method
from stabgap.methods.task import Batch, Draw, Phase, Task, shuffled
from stabgap.nets.net import Chain, Expanding, Net, Output
from stabgap.spec.schema import Epochs, RunSpec


@registry.register("der")
class DER(Method):
    """Dynamically Expandable Representation: a new backbone for each task. Unrelated to derpp."""

    needs_memory = True
    heads = ("linear",)
    uses_maps = False
    first_task = FirstTask("cross-entropy")
    defaults = {"model.head_bias": False, "memory.selection": "herding"}

    class Config(Method.Config):
        new_head: Literal["copied", "reset"] = Field(
            "copied", description="How a task's head starts."
        )
        debias: Literal["retrain", "align", "none"] = Field(
            "retrain", description="Retrain the head on balanced data, or align its weights."
        )
        balance_epochs: Epochs = Field(30, description="Epochs of the head's retraining.")
        balance_lr: float = Field(0.1, gt=0, description="Learning rate of the retraining.")
        temperature: float = Field(5.0, gt=0, description="Temperature of the retraining.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        self.dim = net.head.dim

    def shared_stages(self) -> int:
        return 0

    def grow(self, task: Task) -> None:
        if task.number == 2:
            self.net.extractor = Expanding(cast(Chain, self.net.extractor), self.shared_stages())
        if isinstance(self.net.extractor, Expanding):
            self.net.extractor.add_branch()
            self.net.head.widen(self.dim)
            self.auxiliary = nn.Linear(self.dim, len(task.new) + 1, self.net.head.config.head_bias)
        super().grow(task)

    def begin_task(self, task: Task) -> None:
        if not task.first and self.config.new_head == "reset":
            self.net.head.reset()

    def trainable(self, task: Task) -> list[nn.Parameter]:
        if task.first:
            return super().trainable(task)
        newest = cast(Expanding, self.net.extractor).branches[-1]
        return [p for part in (newest, self.net.head, self.auxiliary) for p in part.parameters()]

    def phases(self, task: Task) -> Iterable[Phase]:
        def plan(rng: np.random.Generator) -> list[Draw]:
            return shuffled(
                task.balanced(task.with_replay, rng), task.spec.training.batch_size, rng
            )

        def softened(batch: Batch, out: Output) -> dict[str, Tensor]:
            return {"ce": F.cross_entropy(out.logits / self.config.temperature, batch.y)}

        yield task.phase(self.trainable(task))
        if not task.first and self.config.debias == "retrain":
            head, epochs = self.net.head, self.config.balance_epochs
            steps = {"schedule": "step", "milestones": [-(-epochs // 2)], "warmup_epochs": 0}
            rates = {"epochs": epochs, "lr": self.config.balance_lr, "gamma": 0.1, **steps}
            phase = task.phase(list(head.parameters()), name="balance", **rates)
            yield replace(phase, plan=plan, loss=softened, begin=head.reset)

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        terms = super().loss(batch, out)
        if not self.task.first:
            label = (batch.y - self.task.new.start + 1).clamp(min=0)  # 0 is any old class
            terms["auxiliary"] = F.cross_entropy(
                self.auxiliary(out.features[:, -self.dim :]), label
            )
        return terms

    def end_task(self, task: Task) -> None:
        if not task.first and self.config.debias == "align":
            self.net.head.align()


@registry.register("pder")
class PartialDER(DER):
    """Partial DER: only the stages from the branch point on are added for each task."""

    least_stages = 2
    first_task = FirstTask("cross-entropy")

    class Config(DER.Config):
        branch_point: int = Field(4, ge=2, le=4, description="The first stage that is replicated.")

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        stages = registry.find("backbone", spec.model.backbone).component(spec.model).stages
        if cast(PartialDER.Config, spec.method).branch_point > stages:
            raise SpecError(
                "method.branch_point",
                f"{spec.model.backbone} has {stages} stages; use 2 to {stages}.",
            )

    def shared_stages(self) -> int:
        return int(self.config.branch_point - 1)
