"""EASE: Expandable Subspace Ensemble (Zhou et al., 2024), as the authors' code has it.

That code scores a task only at its end. Until then the new classes' rows are here those of the
cosine head that trains the task's adapters.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.aper import ADAPTING
from stabgap.methods.losses import cross_entropy_within
from stabgap.methods.pretrained import ComputedHead
from stabgap.methods.task import Batch, Phase, Task
from stabgap.nets.adapters.vit import Subspaces, check_vit
from stabgap.nets.heads import CosineHead, Head
from stabgap.nets.net import Net, Output
from stabgap.registry import register
from stabgap.spec.schema import RunSpec


class EnsembleHead(CosineHead):
    """Sums a class's cosines in all subspaces: its own task's, and `alpha` × the others' mean."""

    def __init__(self, usual: Head, alpha: float) -> None:
        super().__init__(usual.config, usual.dim)
        self.width, self.alpha = usual.dim, alpha

    def by_subspace(self, rows: Tensor) -> Tensor:
        """View rows or features as rows × subspaces × width."""
        return rows.view(len(rows), -1, self.width)

    def forward(self, features: Tensor) -> Tensor:
        tasks = len(self.weights)
        subspaces = torch.arange(tasks, device=features.device)[:, None]
        others = self.alpha / max(1, tasks - 1)
        rows = [
            F.normalize(self.by_subspace(part), dim=2) * torch.where(subspaces == task, 1, others)
            for task, part in enumerate(self.weights)
        ]
        units = F.normalize(self.by_subspace(features), dim=2)
        return self.scale * F.linear(units.flatten(1), torch.cat(rows).flatten(1))


@register("ease")
class EASE(ComputedHead):
    """New adapters for each task, and class means in the features of all of them."""

    supports = frozenset({"task_labels"})
    ignores_softmax = "always trains among the new classes alone"
    defaults = ADAPTING | {"training.lr": 0.025}

    class Config(ComputedHead.Config):
        adapter_width: int = Field(64, ge=1, le=4096, description="Hidden units of each adapter.")
        alpha: float = Field(
            0.1, ge=0, description="Weight of the other tasks' subspaces, against a class's own."
        )

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        net.head = EnsembleHead(net.head, config.alpha)

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        check_vit(spec)
        super().check(spec, sizes)

    @property
    def head(self) -> EnsembleHead:
        return cast(EnsembleHead, self.net.head)

    def grow(self, task: Task) -> None:
        self.net.extractor = Subspaces(self.net, self.config.adapter_width)
        if not task.first:
            self.head.widen(self.head.width)
        super().grow(task)

    @torch.no_grad()
    def begin_task(self, task: Task) -> None:
        """Make the new rows a new cosine head on the new subspace alone."""
        rows = self.head.by_subspace(self.head.weights[-1])
        rows[:, :-1] = 0
        rows[:, -1] *= task.number**0.5  # they were drawn for the width of all subspaces
        if isinstance(self.head.scale, nn.Parameter):
            self.head.scale.fill_(1)

    def trainable(self, task: Task) -> list[nn.Parameter]:
        adapters = cast(Subspaces, self.net.extractor).adapters[-1]
        return [*adapters.parameters(), *self.head.newest(), *self.head.parameters(recurse=False)]

    def phases(self, task: Task) -> Iterable[Phase]:
        yield task.phase(self.trainable(task), task.data)

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        return {"ce": cross_entropy_within(out.logits, batch.y, self.task.new)}

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        self.head.weights[-1].copy_(torch.stack([h.mean(0) for h in task.class_features()]))
        means = self.head.by_subspace(torch.cat(list(self.head.weights)))
        complete(means, [*task.earlier, task.new])
        self.head.assign(means.flatten(1))


def complete(means: Tensor, tasks: Sequence[range]) -> None:
    """Estimate each class's mean in the subspaces that came after its images had gone.

    It is a mixture of the classes that have true means in both that subspace and the class's own,
    weighted by the softmax of their cosines with the class in its own.

    Args:
        means: Classes × subspaces × width. It is changed in place.
        tasks: Each task's classes.
    """
    for home, classes in enumerate(tasks):
        old = slice(classes.start, classes.stop)
        for later in range(home + 1, len(tasks)):
            known = means[tasks[later].start :]
            cosines = F.normalize(means[old, home], dim=1) @ F.normalize(known[:, home], dim=1).T
            means[old, later] = cosines.softmax(1) @ known[:, later]
