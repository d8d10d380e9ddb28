"""The peers. One is the usual loop: a stock model, a DataLoader with per-image transforms, and one
classifier for each training. The other is Avalanche, on the same model and images.
"""

import math
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import datasets, models, transforms
from torchvision.models.resnet import BasicBlock

from workload import BATCH, LR, MEAN, STD


class Arrays(Dataset):
    def __init__(self, folder, split, transform):
        stored = np.load(Path(folder, "images.npz"))
        self.x, self.targets = stored[f"x_{split}"], stored[f"y_{split}"].tolist()
        self.transform = transform

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.x[index])), self.targets[index]


def image_sets(work, folder):
    """Return the augmented training images, the plain training images, and the test images."""
    finish = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    crop = [transforms.RandomResizedCrop(work.size), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(work.size * 8 // 7), transforms.CenterCrop(work.size)]
    random = transforms.Compose((crop if work.jpeg else [transforms.Pad(4), *crop]) + finish)
    plain = transforms.Compose((centre if work.jpeg else []) + finish)
    wanted = (("train", random), ("train", plain), ("test", plain))
    if work.jpeg:
        return [datasets.ImageFolder(Path(folder, split), change) for split, change in wanted]
    return [Arrays(folder, split, change) for split, change in wanted]


def stock_backbone(work):
    """Return the workload's network in torchvision's layers, and how many features it gives."""
    if work.backbone == "resnet32":
        return resnet32(), 64
    backbone = models.resnet18()
    if work.stem == "cifar":
        backbone.conv1, backbone.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    backbone.fc = nn.Identity()
    return backbone, 512


def resnet32():
    layers = [nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
    layers += [BasicBlock(16, 16) for _ in range(5)]
    for width in (32, 64):
        projection = nn.Conv2d(width // 2, width, 1, 2, bias=False)
        shortcut = nn.Sequential(projection, nn.BatchNorm2d(width))
        layers.append(BasicBlock(width // 2, width, 2, shortcut))
        layers += [BasicBlock(width, width) for _ in range(4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Tuned(nn.Module):
    """What stock torch offers for speed: channels-last, and autocast if stabgap would use it."""

    def __init__(self, backbone, precision):
        super().__init__()
        self.backbone = backbone.to(memory_format=torch.channels_last)
        self.half_type = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)

    def forward(self, x):
        with torch.autocast(x.device.type, self.half_type, enabled=self.half_type is not None):
            return self.backbone(x.contiguous(memory_format=torch.channels_last)).float()


def run(work, folder, classifier, device, tuned_for=None):
    """Train, and score one classifier after each epoch. With a precision, the model is `Tuned`."""
    augmented, plain, test = image_sets(work, folder)
    labels, test_labels = np.array(plain.targets), np.array(test.targets)
    (backbone, width), heads = stock_backbone(work), nn.ModuleList()
    backbone = (Tuned(backbone, tuned_for) if tuned_for else backbone).to(device)
    rng, memory = np.random.default_rng(0), np.zeros(0, int)
    workers = 0 if device == "cpu" else 4  # on a CPU, workers would only take training's cores

    def loader(images, indices, shuffle=False):
        return DataLoader(Subset(images, indices), BATCH, shuffle, num_workers=workers)

    def logits(features):
        return torch.cat([head(features) for head in heads], 1)

    @torch.no_grad()
    def embed(images, indices):
        return torch.cat([backbone(x.to(device)) for x, _ in loader(images, indices)])

    for task in range(work.tasks):
        seen = (task + 1) * work.classes_per_task
        heads.append(nn.Linear(width, work.classes_per_task, device=device))
        nn.init.zeros_(heads[-1].weight)
        nn.init.zeros_(heads[-1].bias)
        current = np.concatenate([np.flatnonzero(labels // work.classes_per_task == task), memory])
        optimiser = torch.optim.SGD([*backbone.parameters(), *heads.parameters()], LR)
        for epoch in range(work.epochs):
            optimiser.param_groups[0]["lr"] = LR * (1 - 0.99 * epoch / work.epochs)
            backbone.train()
            for x, y in loader(augmented, current, shuffle=True):
                optimiser.zero_grad()
                F.cross_entropy(logits(backbone(x.to(device))), y.to(device)).backward()
                optimiser.step()
            backbone.eval()
            scored = np.flatnonzero(test_labels < seen)
            features = embed(test, scored)
            if classifier == "head":
                scores = logits(features)
            else:
                source = current if classifier == "nmc" else np.flatnonzero(labels < seen)
                unit = F.normalize(embed(plain, source))
                means = torch.stack([unit[labels[source] == c].mean(0) for c in range(seen)])
                scores = F.normalize(features) @ F.normalize(means).T
            accuracy = (scores.argmax(1).cpu().numpy() == test_labels[scored]).mean()
        quota = math.ceil(work.exemplars / seen)
        chosen = (rng.permutation(current[labels[current] == c])[:quota] for c in range(seen))
        memory = np.concatenate(list(chosen))
    return accuracy


def run_avalanche(work, folder, device):
    """Train with replay in Avalanche, and score the head as often as the other contenders do."""
    from avalanche.benchmarks import nc_benchmark
    from avalanche.evaluation.metrics import accuracy_metrics
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin

    warnings.showwarning = lambda *_: None  # it warns again and again, past any filter
    augmented, _, test = image_sets(work, folder)
    benchmark = nc_benchmark(augmented, test, work.tasks, task_labels=False, shuffle=False)
    backbone, width = stock_backbone(work)
    model = nn.Sequential(backbone, nn.Linear(width, work.classes))
    # Its default doubles every batch with exemplars; this share replays each about once.
    images = work.classes_per_task * work.train_per_class
    replayed = round(BATCH * work.exemplars / (images + work.exemplars))
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), LR),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=BATCH,
        train_epochs=work.epochs,
        eval_mb_size=BATCH,
        device=device,
        plugins=[ReplayPlugin(work.exemplars, BATCH - replayed, replayed)],
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
        eval_every=-1,  # it would also evaluate before a task's first epoch
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        for _ in range(work.epochs):
            strategy.eval(benchmark.test_stream[: task + 1])
