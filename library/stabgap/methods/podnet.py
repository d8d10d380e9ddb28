"""PODNet (Douillard et al., 2020), with its code's forms of NCA and of the spatial loss.

Departures: the backbone is the spec's own, with ReLU between stages, and BatchNorm stays frozen in
the balanced fine-tune.
"""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.losses import feature_cosine, nca, unit_distance
from stabgap.methods.task import Batch, Draw, Phase, Task, shuffled
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.spec.schema import EpochsOrZero


class ProxyMethod(Method):
    """What PODNet and AFC share: an LSC head, NCA, and a balanced fine-tune of the proxies."""

    uses_teacher = needs_memory = True
    heads, least_stages = ("lsc", "cosine"), 2
    ignores_softmax = "trains on NCA, not on cross-entropy"
    defaults = {
        "model.head": "lsc",
        "memory.selection": "herding",
        "training.clip_value": 5,
    }

    class Config(Method.Config):
        finetune_epochs: EpochsOrZero = Field(20, description="Epochs of the balanced fine-tune.")
        finetune_lr: float = Field(0.05, gt=0, description="Learning rate of the fine-tune.")

    def begin_task(self, task: Task) -> None:
        if not task.first:
            count, seed = self.net.head.rows_per_class, int(task.rng("proxies").integers(2**31))
            self.net.head.imprint(
                torch.cat([centres(h, count, seed) for h in task.class_features()])
            )

    def trainable(self, task: Task) -> list[nn.Parameter]:
        return self.all_but(self.net.head.older())

    def phases(self, task: Task) -> Iterable[Phase]:
        def plan(rng: np.random.Generator) -> list[Draw]:
            # Chosen here, with the backbone that the main phase leaves.
            return shuffled(task.select_exemplars(), task.spec.training.batch_size, rng)

        yield task.phase(self.trainable(task))
        if not task.first:
            epochs, lr = self.config.finetune_epochs, self.config.finetune_lr
            rates = {"epochs": epochs, "lr": lr, "schedule": "constant", "warmup_epochs": 0}
            tune = task.phase(list(self.net.head.weights), name="balance", **rates)
            # The backbone is frozen, so the distillation terms are constants and are left out.
            yield replace(
                tune, plan=plan, loss=lambda batch, out: {"nca": nca(out.logits, batch.y)}
            )

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        terms = {"nca": nca(out.logits, batch.y)}
        if out.teacher is not None:
            weight = math.sqrt(len(self.task.seen) / len(self.task.new))
            terms |= {name: weight * term for name, term in self.distil(out, out.teacher).items()}
        return terms

    def distil(self, out: Output, teacher: Output) -> dict[str, Tensor]:
        raise NotImplementedError


@register("podnet")
class PODNet(ProxyMethod):
    """Distils every stage's pooled activations; several proxies for each class."""

    first_task = FirstTask("nca")

    class Config(ProxyMethod.Config):
        spatial: float = Field(3.0, ge=0, description="Weight of POD-spatial; 8 on ImageNet.")
        flat: float = Field(1.0, ge=0, description="Weight of POD-flat; 10 on ImageNet.")

    def distil(self, out: Output, teacher: Output) -> dict[str, Tensor]:
        pairs = zip(out.maps, teacher.maps, strict=True)
        spatial = torch.stack([unit_distance(pooled(a), pooled(b)) for a, b in pairs]).mean()
        flat = feature_cosine(out.features, teacher.features)
        return {"spatial": self.config.spatial * spatial, "flat": self.config.flat * flat}


def pooled(maps: Tensor) -> Tensor:
    squares = energy(maps)
    return torch.cat([squares.sum(3).flatten(1), squares.sum(2).flatten(1)], 1)


def energy(maps: Tensor) -> Tensor:
    """Squared activations. A stage that gives vectors counts as maps of one pixel."""
    return (maps if maps.ndim == 4 else maps[..., None, None]).float().square()


def centres(features: Tensor, count: int, seed: int) -> Tensor:
    """k-means centres of the normalised features, repeated if there are too few images."""
    from sklearn.cluster import KMeans  # slow to import
    from threadpoolctl import threadpool_limits

    unit = F.normalize(features, dim=1).cpu().numpy()
    # Several threads add up in no fixed order. Identical images make scikit-learn warn.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        found = KMeans(min(count, len(unit)), random_state=seed).fit(unit).cluster_centers_
    return torch.from_numpy(found[np.arange(count) % len(found)]).to(features)
