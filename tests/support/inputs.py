"""Short ways to resolve, load and run a spec."""

from collections import defaultdict

import numpy as np
import pytest
import torch

import stabgap
from stabgap.data.task_stream import prepare
from stabgap.resolve.runs import resolve, resolve_one
from stabgap.spec.parse import read

CPU = torch.device("cpu")
RAW = {"mean": [0], "std": [1 / 255]}
"""Normalisation that leaves pixels in 0 to 255."""
QUICK = {
    "model": {"backbone": "small", "width": 4},
    "memory": {"per_class": 2},
    "training": {"epochs": 1, "batch_size": 16},
    "evaluation.first_steps": 0,
}


def resolved(spec):
    return resolve_one(read(spec))


def runs(spec):
    return resolve(read(spec))


def refusal(spec):
    """The first offending field and its message."""
    with pytest.raises(stabgap.SpecError) as caught:
        runs(spec)
    return caught.value.problems[0]


def loaded(root, data, **sections):
    return prepare(resolved({"data": RAW | {"keep_overlap": True} | data} | sections), root, CPU)


def failure(root, data, **sections):
    with pytest.raises(stabgap.StabgapError) as caught:
        loaded(root, data, **sections)
    return str(caught.value)


def pixels(images):
    """A split as the network would see it unaugmented, channels last and rounded."""
    batches = images.in_order(np.arange(len(images.labels)))
    return torch.cat(list(batches)).permute(0, 2, 3, 1).round().numpy()


def names(data, images):
    return [data.class_names[label] for label in images.labels]


def tables(events):
    rows = defaultdict(list)
    for event in events:
        if event.kind in ("evaluation", "losses"):
            for name, more in event.data.items():
                rows[name] += more
    return dict(rows)


def trained(spec, root=None, **options):
    return tables(stabgap.train(spec, data_root=root, device="cpu", **options))


def last(rows, classifier="nmc"):
    return [row for row in rows["metrics"] if row["classifier"] == classifier][-1]
