"""GEM: Gradient Episodic Memory (Lopez-Paz and Ranzato, 2017).

Its quadratic program is solved on the host, so each step waits for the device once. Departures:
by default the memory is balanced by class, and the passes over it run in eval mode.
"""

from collections.abc import Iterable

import numpy as np
import torch
from pydantic import Field
from scipy.optimize import nnls
from torch import Tensor

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.gradients import gradients_by_batch, set_step_gradient, step_gradient, trained
from stabgap.methods.reference_batches import keep_stream, references, with_references
from stabgap.methods.task import Batch, Phase, Task
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.runtime import as_float64
from stabgap.spec.schema import BatchSize

_RIDGE = 1e-3
_COLUMNS = 1 << 20
"""Of the gradients, multiplied at once. The pieces' products are summed in float64."""


@register("gem")
class GEM(Method):
    """Turns each gradient so that it raises the loss on no earlier task's exemplars."""

    needs_memory = True
    supports = ("task_labels", "shared_classes")
    first_task = FirstTask("cross-entropy")
    defaults = {"memory.selection": "first"}

    class Config(Method.Config):
        margin: float = Field(0.5, ge=0, description="Least weight of each old task's gradient.")
        reference_size: BatchSize = Field(256, description="Most exemplars of a task in a step.")
        replay: bool = Field(
            False, description="Also train on the exemplars, as the code of Hsu et al. does."
        )

    def phases(self, task: Task) -> Iterable[Phase]:
        stream = task.phase(self.trainable(task), None if self.config.replay else task.data)
        held = task.replay
        by_task = {f"task {t}": held[task.origins[held] == t] for t in range(1, task.number)}
        yield with_references(stream, by_task, self.config.reference_size)

    def before_step(self, batch: Batch) -> None:
        batch.note = references(batch)
        keep_stream(batch)

    def after_backward(self, batch: Batch, out: Output) -> None:
        if not batch.note:
            return
        weights = trained(self)
        old = gradients_by_batch(self.net, batch.note, self.task.cross_entropy, weights)
        gradient = step_gradient(weights)
        self.log("projected", (old @ gradient < 0).any())
        set_step_gradient(weights, project(gradient, old, self.config.margin))


def project(gradient: Tensor, old: Tensor, margin: float) -> Tensor:
    """g + Gᵀv, where G is `old`, with a row for each earlier task."""
    products = as_float64(old.new_zeros(len(old), len(old) + 1))
    for rows, piece in zip(old.split(_COLUMNS, 1), gradient.split(_COLUMNS), strict=True):
        products += as_float64(torch.cat([rows @ rows.T, rows @ piece[:, None]], 1))
    return gradient + solve(products, margin).to(old.dtype).to(old.device) @ old


def solve(products: Tensor, margin: float) -> Tensor:
    """From [GGᵀ | Gg], the v ≥ margin that minimises ½vᵀPv + (Gg)ᵀv; 0 where nothing conflicts."""
    known = products.cpu().numpy()
    gram, agreement = known[:, :-1], known[:, -1]
    if agreement.min() >= 0:
        return products.new_zeros(len(gram))
    if not np.isfinite(known).all():  # the loop reports a divergence, once it reaches the loss
        return products.new_full((len(gram),), torch.nan)
    # With P = UᵀU it is a non-negative least-squares problem in v − margin. U comes from
    # eigenvectors, since Cholesky fails once large gradients round the ridge away.
    values, vectors = np.linalg.eigh(gram)
    roots = np.sqrt(values.clip(0) + _RIDGE)
    factor = roots[:, None] * vectors.T
    target = -(vectors.T @ agreement) / roots - margin * factor.sum(1)
    return products.new_tensor(margin + nnls(factor, target, maxiter=100 * len(gram))[0])
