"""InfLoRA: Interference-free Low-Rank Adaptation (Liang and Li, 2024).

Departure: the first task's subspace also reaches its threshold; the code stops one vector short.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import cast

import torch
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.pretrained import ADAM, FromPretrained, WithLowRank, check_low_rank_vit
from stabgap.methods.task import Task
from stabgap.nets.adapters.lora import LowRank
from stabgap.nets.adapters.vit import vit_of
from stabgap.nets.net import Net
from stabgap.registry import register
from stabgap.runtime import as_float64
from stabgap.spec.schema import RunSpec, Share


@register("inflora")
class InfLoRA(FromPretrained, WithLowRank):
    """LoRA on a transformer's keys and values, in directions that earlier tasks do not use."""

    supports = ("task_labels", "shared_classes")
    defaults = ADAM | {
        "training.epochs": 20,
        "training.batch_size": 128,
        "training.lr": 0.0005,
        "training.schedule": "quarter_cosine",
    }
    used: Tensor
    """For each block UUᵀ, which projects onto the inputs that earlier tasks rely on."""

    class Config(FromPretrained.Config):
        rank: int = Field(10, ge=1, le=4096, description="Rank of each task's LoRA update.")
        threshold: Share = Field(
            0.95,
            description="Share of the first task's inputs to protect; it then rises towards 1.",
        )

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        vit, width = vit_of(net), net.head.dim
        weights = [block.attn.qkv.weight for block in vit.blocks]
        keys_and_values = slice(len(weights[0]) // 3, None)
        adapters = nn.ModuleList(LowRank(w, config.rank, keys_and_values) for w in weights)
        self.adapters = cast(Sequence[LowRank], adapters)
        self.used = nn.Buffer(torch.zeros(len(weights), width, width))
        net.fix(set(vit.parameters()) - set(weights))

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        check_low_rank_vit(spec, cast(InfLoRA.Config, spec.method).rank)

    @torch.no_grad()
    def begin_task(self, task: Task) -> None:
        for adapter, used, moment in zip(self.adapters, self.used, self.moments(task), strict=True):
            rank, directions = self.config.rank, _unused(used, moment)[0]
            # The paper's A is these over √3, and `LowRank` divides by the rank.
            adapter.down.copy_(directions[:, :rank].T.float() * rank / 3**0.5)
            adapter.start()

    def trainable(self, task: Task) -> list[nn.Parameter]:
        idle = set(task.idle_rows)
        head = [parameter for parameter in self.net.head.parameters() if parameter not in idle]
        return [*head, *(adapter.up for adapter in self.adapters)]

    def end_task(self, task: Task) -> None:
        unprotected = (1 - self.config.threshold) * (1 - (task.number - 1) / task.tasks)
        for used, moment in zip(self.used, self.moments(task), strict=True):
            directions, values = _unused(used, moment)
            left_before = values.square().expand(len(values), -1).triu().sum(1)
            added = directions[:, left_before > unprotected * moment.square().sum()]
            used += (added @ added.T).float().to(used.device)

    def moments(self, task: Task) -> Tensor:
        """S for each block, up to a factor: the sum of xxᵀ over its attention's input tokens."""
        sums = as_float64(torch.zeros_like(self.used))

        def add(total: Tensor, _: nn.Module, inputs: tuple[Tensor]) -> None:
            tokens = as_float64(inputs[0].flatten(0, 1))
            total.addmm_(tokens.T, tokens)

        with ExitStack() as hooks:
            for total, block in zip(sums, vit_of(self.net).blocks, strict=True):
                hooks.enter_context(block.attn.qkv.register_forward_pre_hook(partial(add, total)))
            self.net.features(task.images.in_order(task.data))
        return sums


def _unused(used: Tensor, moment: Tensor) -> tuple[Tensor, Tensor]:
    """The left singular vectors and the values of (I − UUᵀ)S."""
    used = as_float64(used)
    vectors, values, _ = torch.linalg.svd(moment - used @ moment)
    # Where little is left, a vector of a vanishing value can point into U.
    return vectors - used @ vectors, values
