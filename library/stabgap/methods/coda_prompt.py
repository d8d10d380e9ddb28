"""CODA-Prompt (Smith et al., 2023), as its code now has it: an orthogonal start, and no penalty.

Departure: the spec says how many components each task adds, where the code divides 100 among them.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.errors import SpecError
from stabgap.methods.pretrained import ADAM, FromPretrained
from stabgap.methods.task import Task
from stabgap.nets.adapters.vit import Prompted, Prompts, check_vit, vit_of
from stabgap.nets.net import Net
from stabgap.registry import register
from stabgap.spec.schema import RunSpec


class Components(nn.Module):
    """The paper's P, K and A. Each has a parameter for each task: blocks × components × …"""

    def __init__(self) -> None:
        super().__init__()
        self.prompts, self.keys, self.attentions = (nn.ParameterList() for _ in range(3))

    def grow(self, blocks: int, count: int, length: int, width: int) -> None:
        self.prompts.append(torch.randn(blocks, count, 2, length, width))
        self.keys.append(torch.randn(blocks, count, width))
        self.attentions.append(torch.randn(blocks, count, width))

    def parts(self) -> list[list[Tensor]]:
        return [list(self.prompts), list(self.keys), list(self.attentions)]

    def forward(self, queries: Tensor) -> Prompts:
        prompts, keys, attentions = (torch.cat(part, 1) for part in self.parts())
        # cos(q ⊙ A, K), without making q ⊙ A for every image and component.
        dots = queries @ (attentions * F.normalize(keys, dim=2)).mT
        weights = dots * (queries.square() @ attentions.square().mT).clamp(min=1e-24).rsqrt()
        return Prompts(prefixes=torch.einsum("bnm,bm...->bn...", weights, prompts).unbind())


@register("coda_prompt")
class CodaPrompt(FromPretrained):
    """A frozen transformer whose prefixes are sums of components, weighted for each image."""

    supports = ("task_labels", "shared_classes")
    defaults = ADAM | {
        "training.epochs": 20,
        "training.batch_size": 128,
        "training.lr": 0.001,
        "training.schedule": "quarter_cosine",
    }

    class Config(FromPretrained.Config):
        blocks: int = Field(5, ge=1, le=100, description="Blocks that have prefixes.")
        components: int = Field(10, ge=1, le=1000, description="Components added per task.")
        length: int = Field(4, ge=1, le=100, description="Keys and values in a component.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        net.extractor = Prompted(net, Components())

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        config = cast(CodaPrompt.Config, spec.method)
        width = check_vit(spec, config.blocks)
        tasks = spec.scenario.stop_after_task or (len(sizes) if sizes else spec.scenario.tasks or 1)
        if tasks * config.components > width:
            raise SpecError(
                "method.components",
                f"{config.components} in each of {tasks} tasks cannot all be orthogonal in a "
                f"transformer of width {width}; use fewer, so that they total {width} at most.",
            )

    @property
    def prompter(self) -> Components:
        return cast(Components, self.net.extractor.prompter)

    def grow(self, task: Task) -> None:
        super().grow(task)
        config = self.config
        self.prompter.grow(config.blocks, config.components, config.length, self.net.head.dim)

    @torch.no_grad()
    def begin_task(self, task: Task) -> None:
        """Gram–Schmidt: the new components get unit length, orthogonal to all before them."""
        for *old, new in self.prompter.parts():
            basis = torch.linalg.qr(torch.cat([*old, new], 1).flatten(2).mT).Q.mT
            new.copy_(basis[:, -new.shape[1] :].reshape_as(new))

    def trainable(self, task: Task) -> list[nn.Parameter]:
        earlier = [old for part in self.prompter.parts() for old in part[:-1]]
        return self.all_but([*vit_of(self.net).parameters(), *earlier, *task.idle_rows])
