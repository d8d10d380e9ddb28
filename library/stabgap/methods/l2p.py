"""L2P: Learning to Prompt (Wang et al., 2022), with the settings of its authors' code.

Departure: each image chooses its own prompts. In the published code a batch votes, and a test batch
is of one task, so the vote gives that task away.
"""

from collections.abc import Sequence
from typing import Self, cast

from pydantic import Field, model_validator
from torch import Tensor, nn

from stabgap.methods.pretrained import ADAM, PROMPT_INIT, FromPretrained, PromptInit, new_prompts
from stabgap.methods.task import Batch, Task
from stabgap.nets.adapters.vit import Prompted, Prompts, check_vit, similarities, vit_of
from stabgap.nets.net import Net, Output
from stabgap.registry import register
from stabgap.spec.schema import RunSpec


class PromptPool(nn.Module):
    def __init__(self, size: int, length: int, width: int, chosen: int, init: PromptInit) -> None:
        super().__init__()
        self.chosen = chosen
        self.prompts = nn.Parameter(new_prompts(init, size, length, width))
        self.keys = nn.Parameter(new_prompts(init, size, width))

    def nearest(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and the numbers of each image's chosen keys."""
        return similarities(queries, self.keys).topk(self.chosen)

    def forward(self, queries: Tensor) -> Prompts:
        return Prompts(tokens=self.prompts[self.nearest(queries)[1]].flatten(1, 2))


@register("l2p")
class L2P(FromPretrained):
    """A frozen transformer, given the prompts of a pool whose keys are nearest to the image."""

    supports = ("task_labels", "shared_classes", "online")
    defaults = ADAM | {
        "training.epochs": 5,
        "training.batch_size": 16,
        "training.lr": 0.001875,
        "training.schedule": "constant",
        "training.clip_norm": 1,
    }

    class Config(FromPretrained.Config):
        pool: int = Field(10, ge=1, le=1000, description="Prompts in the pool.")
        length: int = Field(10, ge=1, le=100, description="Tokens in a prompt.")
        chosen: int = Field(4, ge=1, le=100, description="Prompts that an image is given.")
        pull: float = Field(1.0, ge=0, description="Weight of the keys' pull to the query.")
        init: PromptInit = Field("small", description=PROMPT_INIT)

        @model_validator(mode="after")
        def _fills_the_choice(self) -> Self:
            if self.chosen > self.pool:
                raise ValueError(f"chosen={self.chosen} needs a pool of {self.chosen} or more.")
            return self

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        net.extractor = Prompted(
            net, PromptPool(config.pool, config.length, net.head.dim, config.chosen, config.init)
        )

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        check_vit(spec)

    def trainable(self, task: Task) -> list[nn.Parameter]:
        return self.all_but([*vit_of(self.net).parameters(), *task.idle_rows])

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        _, queries = out.maps
        cosines, _ = cast(PromptPool, self.net.extractor.prompter).nearest(queries)
        return super().loss(batch, out) | {"pull": -self.config.pull * cosines.sum(1).mean()}
