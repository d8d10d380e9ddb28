"""A plain model, and one for each way in which real ones are hard to measure."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from utils.datasets import normalise


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Tanh())
        self.classifier = nn.Linear(12, 6)

    def forward(self, images, returnt="out"):
        features = self.layers(images)
        return features if returnt == "features" else self.classifier(features)


class Sgd(nn.Module):
    COMPATIBILITY = ("class-il", "domain-il")

    def __init__(self, args, dataset):
        super().__init__()
        self.NAME, self.args, self.device, self.net = args.model, args, "cpu", Backbone()
        self.opt = torch.optim.SGD(self.net.parameters(), args.lr)

    def forward(self, images):
        return self.net(images)

    def meta_begin_task(self, dataset):
        offsets = dataset.get_offsets(len(dataset.test_loaders) - 1)
        self.n_past_classes, self.n_seen_classes = offsets

    def meta_observe(self, images, labels, plain_images, epoch=None):
        return self.observe(images, labels, plain_images)

    def observe(self, images, labels, plain_images):
        self.opt.zero_grad()
        loss = F.cross_entropy(self.net(images), labels)
        loss.backward()
        self.opt.step()
        return loss.item()

    def meta_end_task(self, dataset):
        pass


class Domains(Sgd):
    pass


class Columns(Sgd):
    """As PNN, it must be told the task."""

    COMPATIBILITY = ("task-il",)

    def forward(self, images, task):
        return self.net(images)


class Er(Sgd):
    """Its buffer is not normalised, and holds images of the present task too."""

    def __init__(self, args, dataset):
        super().__init__(args, dataset)
        self.buffer = SimpleNamespace(examples=torch.zeros(0, 8), labels=torch.zeros(0).long())

    def observe(self, images, labels, plain_images):
        buffer = self.buffer
        rows = torch.randperm(len(buffer.labels))[:8]
        replayed = normalise(buffer.examples[rows]), buffer.labels[rows]
        buffer.examples = torch.cat([buffer.examples, plain_images[:2]])
        buffer.labels = torch.cat([buffer.labels, labels[:2]])
        return super().observe(*map(torch.cat, zip((images, labels), replayed)), None)


class Means(Sgd):
    """As iCaRL, it predicts by class means, which it has only at a task's end."""

    def observe(self, *batch):
        self.means = None
        return super().observe(*batch)

    def meta_end_task(self, dataset):
        self.means = F.normalize(self.net.classifier.weight.detach()[: self.n_seen_classes])

    def forward(self, images):
        return self.net(images, returnt="features") @ self.means.T


class Joint(Sgd):
    """It gathers the examples, and trains at the task's end."""

    batches = ()

    def observe(self, *batch):
        self.batches += (batch,)
        return 0

    def meta_end_task(self, dataset):
        for batch in self.batches:
            super().observe(*batch)
