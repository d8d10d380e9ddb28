"""RanPAC's head: a linear map, with no bias, on a fixed random expansion of the features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stabgap.nets.heads import Head


class RandomHead(Head):
    """Its rows are assigned, never trained. Until they are, an `interim` head can stand in."""

    def __init__(self, usual: Head, columns: int | None, *, trains: bool) -> None:
        super().__init__(usual.config, usual.dim)
        self.width = columns or self.dim
        self.projection = nn.Buffer(torch.randn(self.dim, columns)) if columns else None
        self.interim = usual if trains else None
        self.assigned = nn.Buffer(torch.tensor(False))

    def grow(self, classes: int, device: torch.device) -> None:
        if self.interim is not None:
            self.interim.grow(classes, device)
        self.weights.append(torch.zeros(classes, self.width, device=device))

    def assign(self, rows: Tensor) -> None:
        super().assign(rows)
        self.assigned.fill_(True)

    def expand(self, features: Tensor) -> Tensor:
        return features if self.projection is None else (features @ self.projection).relu()

    def forward(self, features: Tensor) -> Tensor:
        scores = F.linear(self.expand(features), torch.cat(list(self.weights)))
        if self.interim is None:
            return scores
        # Not an `if`, which would make every step wait for the device.
        return torch.where(self.assigned, scores, self.interim(features))
