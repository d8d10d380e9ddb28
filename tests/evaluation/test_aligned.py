"""SLCA's alignment, against its definition written out class by class."""

import torch
import torch.nn.functional as F

from evaluation.fitting import blobs, fitter
from stabgap import heartbeat
from stabgap.evaluation.classifiers.base import FitData

TASKS = ([0, 1], [2, 3])


def by_definition(features, labels, epochs, lr, temperature):
    """It shares only the order of its random draws with the classifier."""
    groups = [features[labels == c] for c in range(4)]
    means = torch.stack([group.mean(0) for group in groups]).float()
    roots = [torch.linalg.cholesky(g.T.cov() + 1e-4 * torch.eye(12)).float() for g in groups]
    shrunk = means * torch.tensor([0.95, 0.95, 1, 1])[:, None]
    head, generator = torch.nn.Linear(12, 4), torch.Generator().manual_seed(0)
    head.load_state_dict({"weight": F.normalize(means), "bias": torch.zeros(4)})
    sgd = torch.optim.SGD(head.parameters(), lr, momentum=0.9, weight_decay=5e-4)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, epochs)
    for _ in range(epochs):
        noise = torch.randn(4, 256, 12, generator=generator)
        drawn = torch.cat([shrunk[c] + noise[c] @ roots[c].T for c in range(4)])
        targets = torch.arange(4).repeat_interleave(256)
        for batch in torch.randperm(1024, generator=generator).split(256):
            logits = head(drawn[batch])
            length = sum(logits[:, task].norm(dim=1, keepdim=True) for task in TASKS) / len(TASKS)
            sgd.zero_grad()
            F.cross_entropy(logits / length / temperature, targets[batch]).backward()
            sgd.step()
        cosine.step()
    return head


def test_it_is_a_head_trained_on_draws_from_each_classes_shrunk_gaussian():
    (features, labels), test = blobs([5, 9, 7, 20]), blobs([3] * 4, seed=1)[0]
    options, first = {"epochs": 3, "lr": 0.05, "temperature": 0.2}, labels < 2
    aligned = fitter("aligned", **options)
    aligned.end_task(FitData(features[first], labels[first], 2))
    beats = heartbeat.count()
    aligned.fit(FitData(features[~first], labels[~first], 4))

    assert heartbeat.count() > beats  # or a long fit would be taken for a hang
    expected = by_definition(features, labels, **options)(test.float())
    torch.testing.assert_close(aligned.scores(test), expected, atol=1e-4, rtol=0)
