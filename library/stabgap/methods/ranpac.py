"""RanPAC (McDonnell et al., 2023): ridge regression on a random expansion of frozen features.

Departures: the sums are kept in float64, and a strength too small to tell from their rounding is
raised until it can be.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap import heartbeat
from stabgap.methods.aper import ADAPTING
from stabgap.methods.pretrained import ComputedHead
from stabgap.methods.task import Phase, Task
from stabgap.nets.adapters.vit import Adapted, check_vit, vit_of
from stabgap.nets.heads import RandomHead
from stabgap.nets.net import Net
from stabgap.registry import register
from stabgap.runtime import as_float64
from stabgap.spec.schema import Positive, RunSpec

STRENGTHS = [10.0**power for power in range(8, -9, -1)]
_ROWS = 2048
"""Images expanded at a time."""


class Sums(nn.Module):
    """G = ΦᵀΦ and Q = ΦᵀY, over all images so far.

    They are no buffers: not every device has float64, and a first task's checkpoints, and a network
    that is only rebuilt, should not pay for a G of zeros.
    """

    def __init__(self) -> None:
        super().__init__()
        self.both = torch.zeros(0, 0, dtype=torch.float64)

    def add(self, pieces: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Take more rows of Φ and Y, and return G and Q."""
        for expanded, targets in pieces:
            width, columns = expanded.shape[1], expanded.shape[1] + targets.shape[1]
            if self.both.shape != (width, columns):
                growth = (0, columns - self.both.shape[1], 0, width - len(self.both))
                self.both = F.pad(self.both, growth)
            self.both = self.both.to(expanded.device)
            self.both.addmm_(expanded.T, torch.cat([expanded, targets], 1))
        return self.both[:, : len(self.both)], self.both[:, len(self.both) :]

    def get_extra_state(self) -> Tensor:
        return self.both

    def set_extra_state(self, state: Tensor) -> None:
        self.both = state.clone()


@register("ranpac")
class RanPAC(ComputedHead):
    """Adapts on the first task; then a ridge head on 10,000 fixed random features."""

    image_options = {"adapter_width": None}
    supports = ("task_labels", "shared_classes")
    defaults = ADAPTING

    class Config(ComputedHead.Config):
        adapter_width: int | None = Field(
            64, ge=1, le=4096, description="Hidden units of each adapter; null adapts nothing."
        )
        projection: int | None = Field(
            10_000, ge=1, le=30_000, description="Random features; null uses the backbone's own."
        )
        strength: Positive | None = Field(
            None, description="Strength of the ridge; null chooses it in each task."
        )

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        if config.adapter_width:
            net.extractor = Adapted(net, config.adapter_width)
        net.head = RandomHead(net.head, config.projection, trains=bool(config.adapter_width))
        if self.head.projection is not None:
            net.fix([self.head.projection])
        self.sums = Sums()

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        if cast(RanPAC.Config, spec.method).adapter_width:
            check_vit(spec)
        super().check(spec, sizes)

    @property
    def head(self) -> RandomHead:
        return cast(RandomHead, self.net.head)

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.net.frozen = not (task.first and self.config.adapter_width)
        if not task.first:
            self.head.interim = None

    def phases(self, task: Task) -> Iterable[Phase]:
        if not self.net.frozen:
            yield task.phase(self.all_but([*vit_of(self.net).parameters(), *self.head.weights]))

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        features = task.features(task.data)
        labels = torch.as_tensor(task.images.labels[task.data], device=features.device)
        strength = self.config.strength
        if strength is None:
            order = torch.as_tensor(task.rng("strength").permutation(len(labels)))
            strength = self.best_strength(features[order], labels[order])
        gram, sums = self.sums.add(self._pieces(features, labels))
        strength = max(strength, _rounding(gram))
        self.log("strength", strength)
        ridged = gram.clone()
        ridged.diagonal().add_(strength)
        self.head.assign(torch.linalg.solve(ridged, sums).T.float())

    def best_strength(self, features: Tensor, labels: Tensor) -> float:
        """Return the strength whose fit to 80% of the images has the least error on the rest."""
        cut = max(1, len(labels) * 4 // 5)
        # One eigendecomposition, of the smaller of ΦΦᵀ and ΦᵀΦ, gives the fit for every strength.
        if cut < self.head.width:
            expanded, targets = self._expanded(features[:cut], labels[:cut])
            values, vectors = torch.linalg.eigh(gram := expanded @ expanded.T)
            basis, weights = expanded.T @ vectors, vectors.T @ targets
        else:
            gram, sums = Sums().add(self._pieces(features[:cut], labels[:cut]))
            values, basis = torch.linalg.eigh(gram)
            weights = basis.T @ sums
        strengths = values.new_tensor(STRENGTHS).clamp(min=_rounding(gram))
        errors = torch.zeros_like(strengths)
        for expanded, targets in self._pieces(features[cut:], labels[cut:]):
            turned = expanded @ basis
            for n, strength in enumerate(strengths):
                errors[n] += ((turned / (values + strength)) @ weights - targets).square().sum()
        return float(strengths[errors.argmin()])

    def _pieces(self, features: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for piece in zip(features.split(_ROWS), labels.split(_ROWS), strict=True):
            heartbeat.beat()
            yield self._expanded(*piece)

    def _expanded(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Φ, and the one-hot Y."""
        targets = F.one_hot(labels, len(self.task.seen))
        return as_float64(self.head.expand(features)), as_float64(targets)


def _rounding(gram: Tensor) -> float:
    """Return a bound on the rounding error of the matrix's eigenvalues."""
    return torch.finfo(gram.dtype).eps * float(gram.trace())
