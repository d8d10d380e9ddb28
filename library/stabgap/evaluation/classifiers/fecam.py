"""FeCAM (Goswami et al., 2023), in its code's two forms.

No d × d matrix is inverted. A class's shrunk covariance is S = λI + XᵀX + β11ᵀ, where X has a row
for each of its n images. By Woodbury, S⁻¹ is I/λ less a form of rank n + 1, so one product
scores every class, at a cost that grows with the images fitted and not with classes × d².
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap.errors import StabgapError
from stabgap.evaluation.classifiers.base import Classifier, by_class, in_blocks, unit
from stabgap.registry import register


@register("fecam")
class FeCAM(Classifier):
    """The nearest class mean, under each class's own correlation matrix."""

    pure = True

    class Config(Classifier.Config):
        form: Literal["auto", "cnn", "transformer"] = Field(
            "auto", description="`cnn` takes roots. Auto: that, unless a feature is negative."
        )

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        negative = bool((features < 0).any())
        if negative and self.config.form == "cnn":
            raise StabgapError(
                f"the classifier {self.config.label} cannot take roots of negative features; "
                "use form: transformer."
            )
        self.rooted = not negative and self.config.form != "transformer"
        groups = by_class(features.double() if self.rooted else unit(features), labels)[1]
        means = torch.stack([group.mean(0) for group in groups])
        self.means = unit(means.sqrt()) if self.rooted else means
        diagonals, rows, forms = zip(*map(self._inverse_correlation, groups), strict=True)
        self.diagonals, self.rows, self.forms = torch.stack(diagonals), torch.cat(rows), forms
        self.offsets = torch.cat([row @ mean for row, mean in zip(rows, self.means, strict=True)])

    def scores(self, features: Tensor) -> Tensor:
        points = unit(features.double().clamp(min=0).sqrt() if self.rooted else features)
        return -in_blocks(self._distances, points, len(self.rows) + len(self.means))

    def _distances(self, points: Tensor) -> Tensor:
        scaled = self.diagonals * self.means
        plain = points.square() @ self.diagonals.T - 2 * points @ scaled.T
        projected = (self.rows @ points.T).sub_(self.offsets[:, None])
        pairs = zip(self.forms, projected.split([len(form) for form in self.forms]), strict=True)
        explained = [(form @ part).mul_(part).sum(0) for form, part in pairs]
        return plain + (scaled * self.means).sum(1) - torch.stack(explained, 1)

    def _inverse_correlation(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return it in the form diag(diagonal) − rowsᵀ·form·rows, with no wait for the device."""
        samples = features.sqrt() if self.rooted else features
        shifted = samples - samples[0]  # so that a constant feature is centred to exactly 0
        spread = (shifted - shifted.mean(0)) / max(len(samples) - 1, 1) ** 0.5
        variances = spread.square().sum(0)
        on, off = variances.mean(), variances.new_zeros(())
        if self.rooted:
            on, off = _twice_shrunk(spread, variances)
        on = torch.where(on > 0, on, 1)  # one image, or copies of it, then gives the identity
        if len(spread) > spread.shape[1]:
            spread = torch.linalg.qr(spread, mode="r").R

        factor = F.pad(spread, (0, 0, 0, 1), value=1)
        mixing = torch.cat([spread.new_ones(len(spread)), off[None]])
        inner = mixing[:, None] * (factor @ factor.T)
        inner.diagonal().add_(on - off)
        form = torch.linalg.solve_ex(inner, mixing.diag()).result
        whole = variances + on
        return whole / (on - off), factor * whole.sqrt(), form / (on - off)


def _twice_shrunk(spread: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Return what is added on and off the diagonal: each part's mean entry, twice over.

    The first mean off the diagonal skips exact zeros, which are those of constant features.
    """
    dim, varying = len(variances), variances.count_nonzero()
    total = spread.sum(1).square().sum() - variances.sum()
    off = 2 * total / (varying * (varying - 1)) + total / (dim * (dim - 1))
    return 3 * variances.mean(), torch.where(varying < 2, 0, off)
