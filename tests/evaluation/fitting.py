"""Short ways to fit a classifier on tensors."""

import json
from pathlib import Path

import torch

from stabgap.evaluation.classifiers.base import FitData, Fitter
from stabgap.evaluation.entries import classifier_entries


def reference(name):
    return json.loads((Path(__file__).parents[1] / "reference" / f"{name}.json").read_text())


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def fitter(name, **options):
    return Fitter(classifier_entries([{"name": name, **options}])[0])


def scores(name, features, labels, test, **options):
    fitted = fitter(name, **options)
    fitted.fit(FitData(features, labels, int(labels.max()) + 1))
    return fitted.scores(test)


def blobs(sizes, width=12, seed=0):
    """Overlapping classes of positive features, shuffled. The classes are the same for any seed."""
    centres = torch.rand(len(sizes), width, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    labels = labels[torch.randperm(len(labels), generator=generator)]
    return (centres[labels] + torch.rand(len(labels), width, generator=generator)).double(), labels
