"""The usual loop: a stock model, a DataLoader with per-image transforms, one classifier a training.

Usage: textbook.py WORKLOAD FOLDER CLASSIFIER DEVICE
"""

import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import datasets, models, transforms

from workload import BATCH, LR, MEAN, STD, WORKLOADS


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
    """Augmented training images, plain training images, and test images."""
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
    backbone = models.resnet18()
    if work.stem == "cifar":
        backbone.conv1, backbone.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    backbone.fc = nn.Identity()
    return backbone


def run(work, folder, classifier, device):
    augmented, plain, test = image_sets(work, folder)
    labels, test_labels = np.array(plain.targets), np.array(test.targets)
    backbone, heads = stock_backbone(work).to(device), nn.ModuleList()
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
        heads.append(nn.Linear(512, work.classes_per_task, device=device))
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


if __name__ == "__main__":
    started = time.perf_counter()
    run(WORKLOADS[sys.argv[1]], *sys.argv[2:])
    print(time.perf_counter() - started)
