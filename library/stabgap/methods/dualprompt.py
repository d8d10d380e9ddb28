"""DualPrompt (Wang et al., 2022), with the settings of its authors' code.

Departure: each test image chooses its own task's prefixes. In the published code a batch votes, and
a test batch is of one task, so the vote gives that task away.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.pretrained import ADAM, PROMPT_INIT, FromPretrained, PromptInit, new_prompts
from stabgap.methods.task import Batch, Task
from stabgap.nets.adapters.vit import Prompted, Prompts, check_vit, similarities, vit_of
from stabgap.nets.net import Net, Output
from stabgap.registry import register
from stabgap.spec.schema import RunSpec


class Experts(nn.Module):
    """General prefixes for the first blocks; for the next, each task's own, and a key to them."""

    def __init__(self, general_blocks: int, length: int, width: int, init: PromptInit) -> None:
        super().__init__()
        self.init: PromptInit = init
        self.general = nn.Parameter(new_prompts(init, general_blocks, 2, length, width))
        self.experts, self.keys = nn.ParameterList(), nn.ParameterList()

    def grow(self, blocks: int) -> None:
        shape = self.general.shape
        self.experts.append(new_prompts(self.init, blocks, *shape[1:]))
        self.keys.append(new_prompts(self.init, 1, shape[-1]))

    def forward(self, queries: Tensor) -> Prompts:
        general = self.general.expand(len(queries), *self.general.shape)
        if self.training:
            experts = self.experts[-1].expand(len(queries), *self.experts[-1].shape)
        else:
            nearest = similarities(queries, torch.cat(list(self.keys))).argmax(1)
            experts = torch.stack(list(self.experts))[nearest]
        return Prompts(prefixes=[*general.unbind(1), *experts.unbind(1)])


@register("dualprompt")
class DualPrompt(FromPretrained):
    """A frozen transformer with prefixes that all tasks share, and others for each task."""

    supports = ("task_labels", "shared_classes")
    defaults = ADAM | {
        "training.epochs": 5,
        "training.batch_size": 24,
        "training.lr": 0.0028125,
        "training.schedule": "constant",
        "training.clip_norm": 1,
    }

    class Config(FromPretrained.Config):
        general_blocks: int = Field(2, ge=0, le=100, description="Blocks with shared prefixes.")
        expert_blocks: int = Field(3, ge=1, le=100, description="Blocks with task prefixes.")
        length: int = Field(
            5, ge=1, le=100, description="Rows of keys, and of values, in a prefix."
        )
        pull: float = Field(1.0, ge=0, description="Weight of the key's pull to its queries.")
        init: PromptInit = Field("small", description=PROMPT_INIT)

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        experts = Experts(config.general_blocks, config.length, net.head.dim, config.init)
        net.extractor = Prompted(net, experts)

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        config = cast(DualPrompt.Config, spec.method)
        check_vit(spec, config.general_blocks + config.expert_blocks)

    @property
    def prompter(self) -> Experts:
        return cast(Experts, self.net.extractor.prompter)

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.prompter.grow(self.config.expert_blocks)

    @torch.no_grad()
    def begin_task(self, task: Task) -> None:
        if not task.first:
            self.prompter.experts[-1].copy_(self.prompter.experts[-2])

    def trainable(self, task: Task) -> list[nn.Parameter]:
        earlier = [*list(self.prompter.experts)[:-1], *list(self.prompter.keys)[:-1]]
        return self.all_but([*vit_of(self.net).parameters(), *earlier, *task.idle_rows])

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        _, queries = out.maps
        cosines = F.cosine_similarity(queries, self.prompter.keys[-1])
        return super().loss(batch, out) | {"pull": -self.config.pull * cosines.mean()}
