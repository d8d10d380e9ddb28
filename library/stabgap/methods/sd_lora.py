"""SD-LoRA: Scalable Decoupled Low-Rank Adaptation (Wu et al., 2025), as the authors' code has it.

In that code a task's own change is not normalised until the task has ended, and all magnitudes
start again with every task. So the features move at a task's start, before any update.
"""

from collections.abc import Sequence
from typing import cast

import torch
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.pretrained import STEERING, FromPretrained, WithLowRank, check_low_rank_vit
from stabgap.methods.task import Task
from stabgap.nets.adapters.lora import LowRank
from stabgap.nets.adapters.vit import vit_of
from stabgap.nets.net import Net
from stabgap.registry import register
from stabgap.spec.schema import Positive, RunSpec


class Directions(LowRank):
    """Each task's factors for the queries and the values of one attention layer.

    A factor's first axis has the queries' matrix, then the values'. `up` and `down` are the present
    task's.
    """

    magnitudes: Tensor
    """One for each task. All layers share them."""

    def __init__(self, qkv: Tensor, rank: int) -> None:
        super().__init__(qkv, rank)
        self.rank = rank
        self.ups, self.downs = nn.ParameterList(), nn.ParameterList()

    def grow(self, magnitudes: nn.Parameter) -> None:
        width = self.weight.shape[1]
        self.up = nn.Parameter(torch.zeros(2, width, self.rank))
        self.down = nn.Parameter(torch.empty(2, self.rank, width).uniform_(-1, 1) * width**-0.5)
        self.ups.append(self.up)
        self.downs.append(self.down)
        self.magnitudes = magnitudes

    def change(self) -> Tensor:
        ups, downs = list(self.ups), list(self.downs)
        ups[:-1], downs[:-1] = map(_unit, ups[:-1]), map(_unit, downs[:-1])
        scaled = [up * magnitude for up, magnitude in zip(ups, self.magnitudes, strict=True)]
        queries, values = torch.cat(scaled, 2) @ torch.cat(downs, 1)
        return torch.cat([queries, torch.zeros_like(queries), values])


def _unit(matrices: Tensor) -> Tensor:
    """Divide each matrix by its Frobenius norm. One that never left zero stays zero."""
    norms: Tensor = torch.linalg.matrix_norm(matrices, keepdim=True)
    return matrices / norms.clamp(min=1e-12)


@register("sd_lora")
class SDLoRA(FromPretrained, WithLowRank):
    """LoRA whose earlier tasks keep their directions, while their magnitudes go on training."""

    supports = ("task_labels", "shared_classes")
    defaults = STEERING | {
        "training.epochs": 20,
        "training.batch_size": 128,
        "training.lr": 0.008,
        "training.schedule": "constant",
    }
    adapters: Sequence[Directions]

    class Config(FromPretrained.Config):
        rank: int = Field(10, ge=1, le=4096, description="Rank of each task's LoRA update.")
        magnitude: Positive = Field(0.8, description="Where all magnitudes start, in each task.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        vit = vit_of(net)
        weights = [block.attn.qkv.weight for block in vit.blocks]
        adapters = nn.ModuleList(Directions(weight, config.rank) for weight in weights)
        self.adapters = cast(Sequence[Directions], adapters)
        net.fix(set(vit.parameters()) - set(weights))

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        check_low_rank_vit(spec, cast(SDLoRA.Config, spec.method).rank)

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.magnitudes = nn.Parameter(torch.full((task.number,), self.config.magnitude))
        for adapter in self.adapters:
            adapter.grow(self.magnitudes)

    def begin_task(self, task: Task) -> None:
        for adapter in self.adapters:
            if task.first:
                adapter.start()
            adapter.after_update()

    def trainable(self, task: Task) -> list[nn.Parameter]:
        earlier = [old for a in self.adapters for old in (*a.ups[:-1], *a.downs[:-1])]
        return self.all_but([*self.net.extractor.parameters(), *earlier, *task.idle_rows])
