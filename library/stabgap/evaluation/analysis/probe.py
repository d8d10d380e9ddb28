"""The probe M′: a new classifier over all classes, future ones too, on a frozen extractor."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stabgap import heartbeat, seeds
from stabgap.data.task_stream import TaskStream
from stabgap.evaluation.lbfgs import minimise
from stabgap.nets.heads import HEADS, Head
from stabgap.nets.net import Net
from stabgap.runs.events import ProbeRow
from stabgap.runtime import as_float64, sent
from stabgap.schedules import lr_factor, shuffled_batches
from stabgap.spec.schema import ModelConfig, RunSpec, Training

_COSINE_SCALE = 24.0
_ITERATIONS = 500
_PIECE = 1 << 26
"""The most features, or logits, that a GPU holds at once: 256 MiB."""


def probe(spec: RunSpec, data: TaskStream, net: Net, task: int) -> list[ProbeRow]:
    """Return the probe's accuracy on all test examples, as task 0, and on each task's."""
    classes, tasks = range(sum(data.layout.sizes)), data.layout.tasks
    train, test = data.train_through(tasks), data.test_through(tasks)
    features = net.features(data.test.in_order(test))
    if spec.analysis_options.probe_recipe == "paper":
        with torch.no_grad():
            scores = _trained_head(spec, data, net, len(classes))(features)
    else:
        fitted = torch.cat([net.features([x]).cpu() for x in data.train.in_order(train)])
        if spec.model.head != "linear":  # a cosine head sees directions only
            fitted, features = F.normalize(fitted, dim=1), F.normalize(features, dim=1)
        labels = sent(data.train.labels[train], net.device)
        scores = logistic_scores(fitted, labels, len(classes), features)
    truth = data.test.labels[test]
    if data.layout.gives_task:
        homes = np.repeat(np.arange(tasks), data.layout.sizes)
        scores = scores.masked_fill(sent(homes != homes[truth, None], net.device), -torch.inf)
    right = scores.argmax(1).cpu().numpy() == truth
    parts = [right, *(right[np.isin(test, part)] for part in data.test_parts)]
    return [
        {"task": task, "eval_task": i, "acc": float(part.mean())} for i, part in enumerate(parts)
    ]


def logistic_scores(features: Tensor, labels: Tensor, classes: int, queries: Tensor) -> Tensor:
    """Score `queries` by logistic regression on standardised features, penalised by ½‖W‖².

    It runs on the device of `queries`. If there are many `features`, they go there in pieces.
    """
    device, (count, width) = queries.device, features.shape
    rows = count if device.type == "cpu" else max(1, _PIECE // max(width, classes))
    features = features.to(device) if rows >= count else features
    mean, std = features.mean(0).to(device), features.std(0, correction=0).to(device)
    std = torch.where(std > 1e-8, std, 1)

    def standardised() -> Iterator[Tensor]:
        return ((piece.to(device) - mean) / std for piece in features.split(rows))

    # Deep features are strongly correlated. Solving in whitened coordinates has the same optimum
    # and takes a fraction of the iterations.
    products = sum((piece.T @ piece for piece in standardised()), queries.new_zeros(width, width))
    variances, axes = torch.linalg.eigh(as_float64(products / count))
    basis = (axes / (variances.clamp(min=0) + 50 / count).sqrt()).float().to(device)
    whitened = [(piece @ basis).to(features.device) for piece in standardised()]
    penalty = basis.square().sum(0) / (2 * count)

    def logits(point: Tensor, inputs: Tensor) -> Tensor:
        return F.linear(inputs, point[classes:].view(classes, width), point[:classes])

    @torch.enable_grad()
    def objective(point: Tensor) -> tuple[Tensor, Tensor]:
        heartbeat.beat()
        point = point.detach().requires_grad_()
        loss: Tensor = (point[classes:].view(classes, width).square() * penalty).sum()
        loss.backward()
        for piece, targets in zip(whitened, labels.split(rows), strict=True):
            fit = F.cross_entropy(logits(point, piece.to(device)), targets) * (len(targets) / count)
            fit.backward()
            loss = loss.detach() + fit.detach()
        assert point.grad is not None
        return loss, point.grad

    # A point holds the biases, and then the weights.
    best = minimise(objective, queries.new_zeros(classes * (1 + width)), _ITERATIONS, 1e-6)
    return logits(best, (queries - mean) / std @ basis)


@torch.enable_grad()
def _trained_head(spec: RunSpec, data: TaskStream, net: Net, classes: int) -> Head:
    """Train a head by the paper's recipe, with the same randomness at every task's end."""
    kind = "linear" if spec.model.head == "linear" else "cosine"
    torch.manual_seed(seeds.key(spec.seed, "probe"))
    head = HEADS[kind](
        ModelConfig.model_validate({"head": kind, "head_scale": _COSINE_SCALE}), net.head.dim
    )
    head.grow(classes, net.device)
    head.to(net.device)
    recipe = Training.model_validate(
        {"epochs": spec.analysis_options.probe_epochs, "schedule": "polynomial"}
    )
    optimiser = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    for epoch in range(recipe.epochs):
        optimiser.param_groups[0]["lr"] = 0.1 * lr_factor(recipe, epoch)
        rng = seeds.generator(spec.seed, "probe", epoch)
        plan = shuffled_batches(data.train_through(data.layout.tasks), 512, rng)
        for indices, x in zip(plan, data.train.batches(plan, rng), strict=True):
            labels = sent(np.asarray(data.train.labels[indices]), net.device)
            optimiser.zero_grad()
            F.cross_entropy(head(net.features([x])), labels).backward()
            optimiser.step()
    return head
