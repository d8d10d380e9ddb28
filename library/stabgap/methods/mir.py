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
from stabgap.learning.method import Method
from stabgap.learning.phase import Batch
from stabgap.methods.aside import refuse_compile
from stabgap.methods.er import ER
from stabgap.nets.net import Output, evaluating
from stabgap.registry import register
from stabgap.spec.sections import BatchSize, RunSpec


@register("mir")
class MIR(ER):
    """Replays the exemplars whose loss the coming update would raise the most."""

    supports = ("task_labels", "shared_classes", "online")

    class Config(Method.Config):
        candidates: BatchSize = Field(200, description="Exemplars scored in each step.")

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        refuse_compile(spec)
        candidates, picks = cast(MIR.Config, spec.method).candidates, spec.training.batch_size
        if candidates < picks:
            raise SpecError(
                "method.candidates",
                f"{candidates} cannot fill a replay batch of {picks}; use {picks} or more, "
                "or a smaller training.batch_size.",
            )

    def _replay_size(self, fresh: int) -> int:
        candidates: int = self.config.candidates
        return max(candidates, fresh)

    def before_step(self, batch: Batch) -> None:
        fresh = len(batch.note.offer.images)
        if len(batch.y) > 2 * fresh:
            rise = self.interference(batch, fresh)
            picked = fresh + rise.topk(fresh).indices
            batch.x = torch.cat([batch.x[:fresh], batch.x.index_select(0, picked)])
            batch.y = torch.cat([batch.y[:fresh], batch.y.index_select(0, picked)])
            batch.x = batch.x.contiguous(memory_format=torch.channels_last)

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        return self._weighted(batch, out, stream=1, replay=1)

    def interference(self, batch: Batch, fresh: int) -> Tensor:
        """How much each candidate's loss would rise after a plain SGD step on the stream."""
        ahead = self.virtual_step(batch.x[:fresh], batch.y[:fresh])
        x, y = batch.x[fresh:], batch.y[fresh:]
        with evaluating(self), torch.no_grad():
            passes = self.net(x), functional_call(self.net, ahead, (x,))
            scores = (self.task.own_logits(out.logits, y) for out in passes)
            before, after = (F.cross_entropy(own, y, reduction="none") for own in scores)
        return after - before

    def virtual_step(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        training, backbone = self.task.spec.training, set(self.net.extractor.parameters())
        weights = {name: w for name, w in self.net.named_parameters() if w.requires_grad}
        spare = {name: buffer.clone() for name, buffer in self.net.named_buffers()}
        loss = self._stream_loss(functional_call(self.net, spare, (x,)).logits, y)
        slopes = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        rates = {True: training.lr * training.backbone_lr_factor, False: training.lr}
        return {
            name: w.detach() - rates[w in backbone] * slope
            for (name, w), slope in zip(weights.items(), slopes, strict=True)
        }
