"""Real Avalanche on scikit-learn's digits. Tests get this module from the fixture `lab`."""

import random
from functools import partial

import avalanche
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import IncrementalClassifier, SimpleMLP
from avalanche.training import plugins, supervised
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from stabgap.integrations.avalanche import MonitorPlugin
from stabgap.integrations.avalanche import _memory_of as memory_of

__all__ = ["MonitorPlugin", "avalanche", "memory_of", "plugins"]
TASKS = [[3, 0], [5, 1], [2, 4]]
ORDER = [label for task in TASKS for label in task]
OPTIONS = {
    "Replay": {"mem_size": 24},
    "DER": {"mem_size": 24, "batch_size_mem": 8},
    "ER_ACE": {"mem_size": 24, "batch_size_mem": 8},
    "GDumb": {"mem_size": 24},
    "MER": {"mem_size": 24, "n_inner_steps": 1},
    "FeatureReplay": {"mem_size": 24, "last_layer_name": "head"},
    "AGEM": {"patterns_per_exp": 12, "sample_size": 8},
    "GEM": {"patterns_per_exp": 12},
    "GSS_greedy": {"mem_size": 24, "input_size": [64]},
    "CWRStar": {"cwr_layer_name": "classifier"},
}


def digits(split):
    x, y = map(torch.tensor, load_digits(n_class=6, return_X_y=True))
    chosen = slice(0, 240) if split == "train" else slice(240, 420)
    dataset = TensorDataset(x[chosen].float() / 16, y[chosen])
    dataset.targets = y[chosen].tolist()
    return dataset


def noisy(image):
    return image + 0.3 * torch.randn_like(image)


def benchmark(**options):
    """Training images are augmented, so reading them unguarded would change the weights."""
    options = {"task_labels": False, "fixed_class_order": ORDER, "train_transform": noisy} | options
    return nc_benchmark(digits("train"), digits("test"), len(TASKS), **options)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))
        self.head = IncrementalClassifier(32)

    def forward(self, x):
        return self.head(self.body(x))


def strategy(kind, *added, model=None, **options):
    torch.manual_seed(0)
    random.seed(0)
    fixed = partial(SimpleMLP, num_classes=6, input_size=64, hidden_size=32, drop_rate=0.1)
    model = (model or (fixed if kind in ("DER", "CWRStar", "MER") else Growing))()
    parts = {"model": model, "criterion": nn.CrossEntropyLoss()}
    if kind == "ICaRL":
        model.head = nn.Linear(getattr(model.head, "in_features", 32), 6)
        parts = {"feature_extractor": model.body, "classifier": model.head}
        parts |= {"memory_size": 24, "buffer_transform": None, "fixed_memory": True}
    return getattr(supervised, kind)(
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        plugins=list(added),
        evaluator=plugins.EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
        **{"train_mb_size": 36, "eval_mb_size": 64, "train_epochs": 2}
        | parts
        | OPTIONS.get(kind, {})
        | options,
    )


def accuracies(trained, stream):
    """Avalanche's own, for each experience."""
    found = trained.eval(stream)
    return [found[key] for key in sorted(found) if key.startswith("Top1_Acc_Exp")]


class Rerouting(plugins.SupervisedPlugin):
    def after_eval_forward(self, strategy, **_):
        strategy.mb_output = -strategy.mb_output


class StopsEarly(plugins.SupervisedPlugin):
    """Wipes the head as it stops, where EarlyStoppingPlugin would load the best weights."""

    def before_training_epoch(self, strategy, **_):
        if strategy.clock.train_exp_epochs == 2:
            for parameter in strategy.model.head.parameters():
                nn.init.zeros_(parameter)
            strategy.stop_training()
