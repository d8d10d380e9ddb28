"""A Monitor and the callbacks measure a lab's own loop, and do not change its training."""

from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stabgap
from stabgap.runtime import run_settings
from support.pretend_cuda import has_shim
from support.tiny_runs import changed, weights

TASKS = [[0, 1, 2], [3, 4]]
OPTIONS = {"explain": True, "classifiers": ["head", "nmc", "nmc_oracle", "sdc"]}


def digits(classes, part):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    chosen = torch.cat([(y == c).nonzero()[part, 0] for c in classes])
    return TensorDataset(x[chosen].view(-1, 1, 8, 8).float() / 16, y[chosen])


TRAINS = [digits(classes, slice(32)) for classes in TASKS]
TESTS = [digits(classes, slice(32, 52)) for classes in TASKS]


def loader(*parts, shuffle=False):
    return DataLoader(sum(parts[1:], parts[0]), 16, shuffle)


def network():
    torch.manual_seed(0)
    maps = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*maps, nn.Linear(288, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 5))


def plain_loop(model, device, watched, _):
    monitor = stabgap.Monitor(None, step_series=True, **OPTIONS) if watched else None
    optimiser, step, found = torch.optim.SGD(model.to(device).parameters(), 0.1), 0, []
    for number, classes in enumerate(TASKS, 1):
        data = {"test": TESTS[:number], "available": [TRAINS[number - 1]], "seen": TRAINS[:number]}
        loaders = {role: loader(*parts) for role, parts in data.items()}
        if monitor:
            monitor.begin_task(classes)
        for last in (False, True):
            for x, y in loader(TRAINS[number - 1], shuffle=True):
                optimiser.zero_grad()
                F.cross_entropy(model(x.to(device)), y.to(device)).backward()
                optimiser.step()
                step += 1
                if monitor and monitor.is_due(step):
                    monitor.observe_model(model, step=step, cadence="step", **loaders)
            if monitor:
                found += monitor.observe_model(model, step=step, task_end=last, **loaders)
    return monitor and (found, monitor.drop_parts)


def with_lightning(model, device, watched, _):
    """It moves the model back to the CPU after each task."""
    lightning = pytest.importorskip("lightning")
    from stabgap.integrations.lightning import MonitorCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x)

        def training_step(self, batch, _):
            return F.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, callback = Module(), MonitorCallback(None, TESTS, train=TRAINS, **OPTIONS)
    settings = {"accelerator": device, "devices": 1, "max_epochs": 2, "barebones": True}
    settings["precision"] = "32-true" if device == "cpu" else "bf16-mixed"
    for data in TRAINS:
        trainer = lightning.Trainer(callbacks=[callback] * watched, **settings)
        trainer.fit(module, loader(data, shuffle=True))
    return callback.rows, callback.drop_parts


def with_transformers(model, device, watched, folder):
    transformers = pytest.importorskip("transformers")
    from stabgap.integrations.transformers import MonitorCallback

    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, pixel_values, labels=None):
            logits = self.model(pixel_values)
            loss = {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
            return loss | {"logits": logits}

    trains, tests = (
        [[{"pixel_values": x, "labels": y} for x, y in data] for data in split]
        for split in (TRAINS, TESTS)
    )
    module, callback = Module(), MonitorCallback(None, tests, train=trains, **OPTIONS)
    settings = {"num_train_epochs": 2, "learning_rate": 0.01, "per_device_train_batch_size": 16}
    settings |= {"use_cpu": device == "cpu", "bf16": device != "cpu", "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, report_to="none", **settings)
    for data in trains:
        transformers.Trainer(module, arguments, None, data, callbacks=[callback] * watched).train()
    return callback.rows, callback.drop_parts


# The two trainers ask more of CUDA than a pretended card has.
LOOPS = [plain_loop] if has_shim() else [plain_loop, with_lightning, with_transformers]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_rows_are_the_models_own_and_its_weights_are_as_without(device, loop, tmp_path):
    with run_settings(None, strict=True):
        loop(unwatched := network(), device, False, tmp_path)
        found, parts = loop(model := network(), device, True, tmp_path)
    assert not changed(weights(model), weights(unwatched))

    model.cpu().eval()
    right = [(model(x).argmax(1) == y).float().mean() for x, y in (t.tensors for t in TESTS)]
    final = {row["classifier"]: row["acc"] for row in found}
    assert final["head"] == pytest.approx(float(sum(right) / 2), abs=0.03)
    assert final.keys() == {*OPTIONS["classifiers"]} and final["nmc_oracle"] > 0.7

    sums = defaultdict(lambda: defaultdict(float))
    for row in parts:
        sums[row["cadence"], row["step"]][row["view"]] += row["value"]
    both = [views for views in sums.values() if len(views) == 2]
    assert both and all(views["cause"] == pytest.approx(views["repair"]) for views in both)
