"""AFC: Adaptive Feature Consolidation (Kang et al., 2022), with its code's distance.

Departure: importances are measured in eval mode, so BatchNorm's statistics stay as they are.
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.base import FirstTask
from stabgap.methods.losses import nca, unit_distance
from stabgap.methods.podnet import ProxyMethod, energy
from stabgap.methods.task import Task, shuffled
from stabgap.nets.net import Net, Output, evaluating
from stabgap.registry import register


@register("afc")
class AFC(ProxyMethod):
    """PODNet's head, distilling each channel in proportion to its effect on the loss."""

    first_task = FirstTask("nca, then importances")

    class Config(ProxyMethod.Config):
        strength: float = Field(4.0, ge=0, description="Distillation weight; 10 on ImageNet.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        with evaluating(net), torch.no_grad():
            self.widths = [maps.shape[1] for maps in net.embed(net.example())[1]]
        self.importance = nn.Buffer(torch.ones(sum(self.widths)))

    def distil(self, out: Output, teacher: Output) -> dict[str, Tensor]:
        stages = zip(self.importance.split(self.widths), out.maps, teacher.maps, strict=True)
        drifts = [
            (weight * unit_distance(energy(a).flatten(2), energy(b).flatten(2))).mean()
            for weight, a, b in stages
        ]
        return {"channels": self.config.strength * torch.stack(drifts).mean()}

    def end_task(self, task: Task) -> None:
        draws = shuffled(task.with_replay, task.spec.training.batch_size, task.rng("importance"))
        squares = torch.zeros_like(self.importance)
        with evaluating(self):
            for batch in task.batches(draws, "importance"):
                out = self.net(batch.x)
                slopes = self.net.loss_scale.grad(nca(out.logits, batch.y) * len(batch.y), out.maps)
                squares += torch.cat([energy(slope).sum((0, 2, 3)) for slope in slopes])
        stages = (squares + 1e-30).split(self.widths)  # a perfect fit counts all channels alike
        self.importance.copy_(torch.cat([stage / stage.mean() for stage in stages]))
