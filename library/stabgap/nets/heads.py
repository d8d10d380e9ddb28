"""Classifier heads. Each task's rows are a parameter of their own, so they can be frozen."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stabgap.spec.schema import ModelConfig


class Head(nn.Module):
    rows_per_class = 1

    def __init__(self, config: ModelConfig, dim: int) -> None:
        super().__init__()
        self.config, self.dim = config, dim
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        self.future = nn.ParameterDict()
        """Under `model.head_classes: all`, the rows and biases of the classes still to come."""
        self._outputs = 0
        """How many classes the head will have in the end."""

    def grow(
        self, classes: int, device: torch.device, later: int = 0, *, ahead: bool = False
    ) -> None:
        """Add the rows of so many classes. With `ahead`, it may make those of `later` ones too."""
        self._outputs = self._outputs or classes + later
        parts = list(self.future.values())
        if not parts:
            made = classes + later if ahead and self.config.head_classes == "all" else classes
            rows = torch.empty(made * self.rows_per_class, self.dim, device=device)
            parts = [self._initialise(rows)]
            if self.config.head == "linear" and self.config.head_bias:
                parts.append(self._initialise(rows.new_empty(made)))
        self.future.clear()
        count = classes * self.rows_per_class
        for name, part in zip(("weights", "biases"), parts, strict=False):
            getattr(self, name).append(part.detach()[:count].clone())
            if len(part) > count:
                # Its name changes with its shape, since optimisers keep their state by name.
                self.future[f"{name}{len(self.weights)}"] = part.detach()[count:].clone()

    def training_logits(self, features: Tensor) -> Tensor:
        """Score the classes seen, and after them those still to come, while their rows train."""
        logits: Tensor = self(features)
        future = list(self.future.values())
        if future and future[0].requires_grad:
            return torch.cat([logits, self.score(features, *future)], 1)
        return logits

    def score(self, features: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def widen(self, extra: int) -> None:
        """Take `extra` more features, to which the present rows give no weight."""
        self.dim += extra
        self.weights = nn.ParameterList(F.pad(rows.detach(), (0, extra)) for rows in self.weights)
        for name, rows in list(self.future.items())[:1]:
            self.future[name] = F.pad(rows.detach(), (0, extra))

    def reset(self) -> None:
        for parameter in (*self.weights, *self.biases, *self.future.values()):
            self._initialise(parameter.data)

    @torch.no_grad()
    def assign(self, rows: Tensor) -> None:
        """Set every class's row."""
        parts = rows.split([len(weight) for weight in self.weights])
        for weight, part in zip(self.weights, parts, strict=True):
            weight.copy_(part)

    def newest(self) -> list[nn.Parameter]:
        return [self.weights[-1], *list(self.biases)[-1:]]

    def older(self) -> list[nn.Parameter]:
        return [*list(self.weights)[:-1], *list(self.biases)[:-1]]

    @torch.no_grad()
    def old_norm(self) -> Tensor:
        """Return the mean length of the earlier tasks' rows."""
        return torch.cat(list(self.weights)[:-1]).norm(dim=1).mean()  # type: ignore[no-any-return]

    @torch.no_grad()
    def imprint(self, directions: Tensor) -> None:
        """Point the newest rows along `directions`, as long as the old rows are on average."""
        self.weights[-1].copy_(F.normalize(directions, dim=1) * self.old_norm())

    @torch.no_grad()
    def align(self) -> None:
        """Scale the newest rows to the old rows' mean length."""
        self.weights[-1].mul_(self.old_norm() / self.weights[-1].norm(dim=1).mean())

    def _initialise(self, values: Tensor) -> Tensor:
        rule = self.config.head_init
        if rule == "zeros" or (rule != "random" and values.ndim == 1):
            return values.zero_()
        fans = {"random": self.dim, "xavier": (self.dim + self._outputs) / 6, "lecun": self.dim / 3}
        bound = fans[rule] ** -0.5
        # Drawn on the CPU, so that a seed starts alike on any device.
        return values.copy_(torch.empty(values.shape, device="cpu").uniform_(-bound, bound))


class LinearHead(Head):
    def __init__(self, config: ModelConfig, dim: int) -> None:
        super().__init__(config, dim)
        self.corrections = nn.ParameterList()
        """Optionally a gain and an offset for each task's logits."""

    def forward(self, features: Tensor) -> Tensor:
        bias = _joined(self.biases) if self.biases else None
        logits = self.score(features, _joined(self.weights), bias)
        if not self.corrections:
            return logits
        parts = logits.split([len(rows) for rows in self.weights], dim=1)
        return torch.cat([z * c[0] + c[1] for z, c in zip(parts, self.corrections, strict=True)], 1)

    def score(self, features: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(features, rows, bias)


class CosineHead(Head):
    def __init__(self, config: ModelConfig, dim: int) -> None:
        super().__init__(config, dim)
        fixed = config.head_scale
        self.scale = nn.Buffer(torch.tensor(fixed)) if fixed else nn.Parameter(torch.tensor(1.0))

    def similarity(self, features: Tensor, rows: Tensor | None = None) -> Tensor:
        rows = _joined(self.weights) if rows is None else rows
        return F.linear(F.normalize(features, dim=1), F.normalize(rows, dim=1))

    def forward(self, features: Tensor) -> Tensor:
        return self.score(features, _joined(self.weights))

    def score(self, features: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.scale * self.similarity(features, rows)


class LscHead(CosineHead):
    """PODNet's local similarity classifier: a soft maximum over each class's proxies."""

    def __init__(self, config: ModelConfig, dim: int) -> None:
        super().__init__(config, dim)
        self.rows_per_class = config.proxies

    def similarity(self, features: Tensor, rows: Tensor | None = None) -> Tensor:
        # Minus the squared distance of unit vectors, as in PODNet's code.
        near = (2 * super().similarity(features, rows) - 2).unflatten(1, (-1, self.rows_per_class))
        scores: Tensor = (near.softmax(2) * near).sum(2)
        return scores

    def _initialise(self, values: Tensor) -> Tensor:
        return values.copy_(torch.randn(values.shape, device="cpu") * self.dim**-0.5)


class RandomHead(Head):
    """RanPAC's head: a linear map, with no bias, on a fixed random expansion of the features.

    Its rows are assigned, never trained. Until they are, an `interim` head can stand in.
    """

    def __init__(self, usual: Head, columns: int | None, *, trains: bool) -> None:
        super().__init__(usual.config, usual.dim)
        self.width = columns or self.dim
        self.projection = nn.Buffer(torch.randn(self.dim, columns)) if columns else None
        self.interim = usual if trains else None
        self.assigned = nn.Buffer(torch.tensor(False))

    def grow(
        self, classes: int, device: torch.device, later: int = 0, *, ahead: bool = False
    ) -> None:
        if self.interim is not None:
            self.interim.grow(classes, device, later)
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


def _joined(parts: nn.ParameterList) -> Tensor:
    # Indexing a ParameterList is slow enough to show in the step of a small network.
    return torch.cat(list(parts.parameters(recurse=False)))


HEADS: dict[str, type[Head]] = {"linear": LinearHead, "cosine": CosineHead, "lsc": LscHead}
