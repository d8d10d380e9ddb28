"""Losses that several methods share. None makes the host wait for the device."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor


def distillation(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T²·KL(teacher ‖ student), on the classes that the teacher has."""
    student = (logits[:, : teacher.shape[1]] / temperature).log_softmax(1)
    target = (teacher / temperature).log_softmax(1)
    return temperature**2 * F.kl_div(student, target, reduction="batchmean", log_target=True)


def taskwise_distillation(
    logits: Tensor, teacher: Tensor, tasks: Iterable[range], temperature: float
) -> Tensor:
    """Distillation within each old task, which leaves the tasks' relative levels free."""
    columns = [slice(classes.start, classes.stop) for classes in tasks]
    return torch.stack(
        [distillation(logits[:, c], teacher[:, c], temperature) for c in columns]
    ).sum()


def soft_cross_entropy(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Distillation without the T², and with the teacher's entropy left in."""
    student = logits[:, : teacher.shape[1]] / temperature
    return F.cross_entropy(student, (teacher / temperature).softmax(1))


def cross_entropy_within(
    logits: Tensor, y: Tensor, classes: range, reduction: str = "mean"
) -> Tensor:
    """Cross-entropy with the softmax over `classes` alone."""
    within = logits[:, classes.start : classes.stop]
    return F.cross_entropy(within, y - classes.start, reduction=reduction)


def cross_entropy_new(logits: Tensor, y: Tensor, new: range) -> Tensor:
    """An image of a `new` class is scored among those alone, and any other among all classes."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    hidden = (y >= new.start)[:, None] & ((columns < new.start) | (columns >= new.stop))
    return F.cross_entropy(logits.masked_fill(hidden, -torch.inf), y)


def feature_cosine(features: Tensor, teacher: Tensor) -> Tensor:
    """The mean cosine distance between the student's features and the teacher's."""
    return (1 - F.cosine_similarity(features, teacher)).mean()


def nca(logits: Tensor, y: Tensor) -> Tensor:
    """PODNet's NCA as its code computes it: the top score stands in for the true class's."""
    rivals = logits.scatter(1, y[:, None], logits.amax(1, keepdim=True))
    return (rivals.logsumexp(1) - logits.gather(1, y[:, None])[:, 0]).mean()


def unit_distance(a: Tensor, b: Tensor) -> Tensor:
    """Distance of the last axes, each normalised. torch's norm has gradient 0 at 0, not NaN."""
    distance: Tensor = torch.linalg.vector_norm(
        F.normalize(a, dim=-1) - F.normalize(b, dim=-1), dim=-1
    )
    return distance
