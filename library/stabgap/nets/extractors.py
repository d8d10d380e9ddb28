"""Images to features: one chain of stages, or the branched forms that methods grow from it."""

from collections.abc import Iterable
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.func import functional_call

Features = tuple[Tensor, list[Tensor]]
"""The pooled features, and each stage's output."""


class Extractor(nn.Module):
    def __init__(self, *, final_relu: bool) -> None:
        super().__init__()
        self.final_relu = final_relu

    def plain(self) -> "Extractor | None":
        """An unchanging network that this one also runs. `forward` then takes its features."""
        return None

    def pool(self, x: Tensor) -> Tensor:
        x = x.relu() if self.final_relu else x
        return (x.mean((2, 3)) if x.ndim == 4 else x).float()


class Chain(Extractor):
    def __init__(self, stages: Iterable[nn.Module], *, final_relu: bool) -> None:
        super().__init__(final_relu=final_relu)
        self.stages = nn.ModuleList(stages)

    def forward(self, x: Tensor) -> Features:
        maps = _through(self.stages, x)
        return self.pool(maps[-1]), maps


class Expanding(Extractor):
    """A shared trunk, then a branch for each task; their features are concatenated."""

    def __init__(self, chain: Chain, shared_stages: int) -> None:
        super().__init__(final_relu=chain.final_relu)
        self.trunk = nn.ModuleList(list(chain.stages)[:shared_stages])
        self.branches = nn.ModuleList([nn.ModuleList(list(chain.stages)[shared_stages:])])

    def add_branch(self) -> None:
        self.branches.append(deepcopy(self.branches[-1]))

    def forward(self, x: Tensor) -> Features:
        shared = _through(self.trunk, x)
        x = shared[-1] if shared else x
        branches = [_through(branch, x) for branch in self.branches]
        return torch.cat([self.pool(maps[-1]) for maps in branches], 1), shared + branches[-1]


class Fused(Extractor):
    """AANet's pair: each stage mixes a plastic copy with one whose kernels are only rescaled."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(final_relu=chain.final_relu)
        self.stable, self.plastic = chain.stages, deepcopy(chain.stages)
        self.scales = nn.ModuleList(
            nn.ParameterList(w.new_ones(*w.shape[:2], 1, 1) for w in kernels(stage).values())
            for stage in self.stable
        )
        self.alpha = nn.Parameter(next(chain.parameters()).new_full((len(self.stable),), 0.5))
        # Modules without parameters of their own, so that an analysis can observe each mixture.
        self.mixed = nn.ModuleList(nn.Identity() for _ in self.stable)

    def forward(self, x: Tensor) -> Features:
        maps = []
        for k, stable in enumerate(self.stable):
            pairs = zip(kernels(stable).items(), self.scales[k].parameters(), strict=True)
            kept = functional_call(stable, {name: w * scale for (name, w), scale in pairs}, (x,))
            x = self.mixed[k](self.alpha[k] * kept + (1 - self.alpha[k]) * self.plastic[k](x))
            maps.append(x)
        return self.pool(x), maps


def kernels(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.ndim == 4}


def _through(stages: nn.Module, x: Tensor) -> list[Tensor]:
    maps = []
    for stage in stages.children():
        x = stage(x)
        maps.append(x)
    return maps
