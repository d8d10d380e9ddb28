"""MIR: Maximally Interfered Retrieval (Aljundi et al., 2019).

Departures: any exemplar can be a candidate, the current task's too; the virtual step is taken at
the peak rate; candidates are scored in eval mode, and no pass moves BatchNorm's statistics.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor
from torch.func import functional_call

from stabgap.errors import SpecError
from stabgap.methods.base import Method
from stabgap.methods.er import ER
from stabgap.methods.task import Batch
from stabgap.nets.net import Output, evaluating
from stabgap.registry import register
from stabgap.spec.schema import BatchSize, RunSpec


@register("mir")
class MIR(ER):
    """Replays the exemplars whose loss the coming update would raise the most."""

    supports = ("task_labels", "shared_classes", "online")

    class Config(Method.Config):
        candidates: BatchSize = Field(200, description="Exemplars scored in each step.")

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        candidates, picks = cast(MIR.Config, spec.method).candidates, spec.training.batch_size
        if candidates < picks:
            raise SpecError(
                "method.candidates",
                f"{candidates} cannot fill a replay batch of {picks}; use {picks} or more, "
                "or a smaller training.batch_size.",
            )

    def replay_size(self, fresh: int) -> int:
        candidates: int = self.config.candidates
        return max(candidates, fresh)

    def before_step(self, batch: Batch) -> None:
        picks = batch.parts["stream"]
        if batch.parts["replay"] > picks:
            picked = self.interference(batch).topk(picks).indices
            x, y = batch.split(batch.x), batch.split(batch.y)
            batch.x = torch.cat([x["stream"], x["replay"].index_select(0, picked)])
            batch.y = torch.cat([y["stream"], y["replay"].index_select(0, picked)])
            if batch.x.ndim == 4:
                batch.x = batch.x.contiguous(memory_format=torch.channels_last)
            batch.parts = {"stream": picks, "replay": picks}

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        return self.weighted_loss(batch, out, stream=1, replay=1)

    def interference(self, batch: Batch) -> Tensor:
        """Return how much a plain SGD step on the stream would raise each candidate's loss."""
        inputs, labels = batch.split(batch.x), batch.split(batch.y)
        ahead = self.virtual_step(inputs["stream"], labels["stream"])
        x, y = inputs["replay"], labels["replay"]
        with evaluating(self), torch.no_grad():
            passes = self.net(x), functional_call(self.net, ahead, (x,))
            scores = (self.task.own_logits(out.logits, y) for out in passes)
            before, after = (F.cross_entropy(logits, y, reduction="none") for logits in scores)
        return after - before

    def virtual_step(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Return the weights that a plain SGD step on these images would give."""
        training, backbone = self.task.spec.training, set(self.net.extractor.parameters())
        weights = {name: w for name, w in self.net.named_parameters() if w.requires_grad}
        spare = {name: buffer.clone() for name, buffer in self.net.named_buffers()}
        loss = self.stream_loss(functional_call(self.net, spare, (x,)).logits, y)
        slopes = self.net.loss_scale.grad(loss, list(weights.values()))
        rates = {True: training.lr * training.backbone_lr_factor, False: training.lr}
        return {
            name: w.detach() - rates[w in backbone] * slope
            for (name, w), slope in zip(weights.items(), slopes, strict=True)
        }
