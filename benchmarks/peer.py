"""Avalanche on a workload, in its own environment. Usage: peer.py WORKLOAD FOLDER METHOD"""

import sys
import time
import warnings

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import ICaRL, Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from torch import nn

from textbook import image_sets, stock_backbone
from workload import BATCH, LR, WORKLOADS


def run(work, folder, method):
    augmented, _, test = image_sets(work, folder)
    benchmark = nc_benchmark(augmented, test, work.tasks, task_labels=False, shuffle=False)
    backbone, head = stock_backbone(work), nn.Linear(512, work.classes)
    optimiser = torch.optim.SGD([*backbone.parameters(), *head.parameters()], LR)
    evaluator = EvaluationPlugin(accuracy_metrics(experience=True), loggers=[])
    shared = {"train_epochs": work.epochs, "eval_mb_size": BATCH, "evaluator": evaluator}
    # Avalanche would also evaluate before a task's first epoch, which is more than the workload.
    shared["eval_every"] = -1
    if method == "icarl":
        strategy = ICaRL(
            feature_extractor=backbone,
            classifier=head,
            optimizer=optimiser,
            memory_size=work.exemplars,
            buffer_transform=None,
            fixed_memory=True,
            train_mb_size=BATCH,
            **shared,
        )
    else:
        # Its default doubles every batch with exemplars; this share replays each about once.
        images = work.classes_per_task * work.train_per_class
        replayed = round(BATCH * work.exemplars / (images + work.exemplars))
        replay = ReplayPlugin(work.exemplars, BATCH - replayed, replayed)
        strategy = Naive(
            model=nn.Sequential(backbone, head),
            optimizer=optimiser,
            criterion=nn.CrossEntropyLoss(),
            train_mb_size=BATCH,
            plugins=[replay],
            **shared,
        )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        for _ in range(work.epochs):  # one evaluation for each epoch, as the others make
            strategy.eval(benchmark.test_stream[: task + 1])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    started = time.perf_counter()
    run(WORKLOADS[sys.argv[1]], *sys.argv[2:])
    print(time.perf_counter() - started)
