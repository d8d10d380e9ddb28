"""stabgap beside Avalanche where updates are small: scored after each one, and online ER."""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import stabgap
from workload import MEAN, STD, hardware, racing, seconds, show

# Classes, tasks, each class's training and test images, and an image's shape.
SIZES = {
    "every-update": (10, 5, 1280, 500, (28, 28, 1)),
    "online": (20, 4, 100, 20, (32, 32, 3)),
    "online-100": (100, 20, 50, 10, (32, 32, 3)),  # a tenth of CIFAR-100, split as in the recipe
}
SPECS = {
    "every-update": {
        "data": {"mean": [0.5], "std": [0.25]},
        "model": "mlp",
        "memory": {"total": 2000, "selection": "random"},
        "training": {"epochs": 2, "batch_size": 256, "lr": 0.01, "schedule": "constant"},
        "evaluation": {"every_steps": 1, "step_test_per_class": 500},
    },
    "online": {
        "data": {"augment": "crop_flip", "pad": 4, "mean": MEAN, "std": STD},
        "model": "resnet18_slim",
        "memory": {"total": 2000, "selection": "balanced"},
        "training": {"online": True, "updates_per_batch": 3, "batch_size": 10, "lr": 0.06},
        "evaluation": {"first_steps": 0},  # Avalanche evaluates at the tasks' ends alone
    },
}
SPECS["online-100"] = SPECS["online"]


def write(name, file):
    """Generated images: the time does not depend on what they show."""
    classes, _, train, test, shape = SIZES[name]
    rng, arrays = np.random.default_rng(0), {}
    looks = rng.integers(64, 192, (classes, *shape))
    for split, count in (("train", train), ("test", test)):
        y = np.repeat(np.arange(classes), count)
        x = looks[y] + rng.integers(-64, 64, (len(y), *shape))
        arrays |= {f"x_{split}": x.astype(np.uint8), f"y_{split}": y}
    np.savez(file, **arrays)


def ours(name, file):
    spec = SPECS[name] | {"method": "er", "scenario": {"tasks": SIZES[name][1]}}
    spec |= {"data.path": str(file), "evaluation.classifiers": ["head"]}
    spec |= {"training.momentum": 0, "training.weight_decay": 0}
    spec |= {"resources.cpus": torch.get_num_threads()}
    for _ in stabgap.train(spec, device="cpu"):
        pass


class Images(torch.utils.data.Dataset):
    """Tensors, as in Avalanche's SplitMNIST, or Pillow's images, as in its SplitCIFAR100."""

    def __init__(self, x, y):
        self.x, self.targets, self.coloured = torch.from_numpy(x), y.tolist(), x.shape[-1] == 3

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        image = Image.fromarray(x.numpy()) if self.coloured else x.permute(2, 0, 1) / 255
        return image, self.targets[index]

    def through(self, transform):
        x = torch.stack([transform(self[index][0]) for index in range(len(self))])
        done = torch.utils.data.TensorDataset(x, torch.tensor(self.targets))
        done.targets = self.targets
        return done


def theirs(name, file, ready):
    """With `ready` the images are normalised beforehand, which spares it work for each of them."""
    from avalanche.benchmarks import nc_benchmark
    from avalanche.benchmarks.scenarios import split_online_stream
    from avalanche.evaluation.metrics import accuracy_metrics
    from avalanche.models import SimpleMLP, SlimResNet18
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
    from avalanche.training.storage_policy import ClassBalancedBuffer
    from torchvision import transforms

    warnings.showwarning = lambda *_: None  # it warns at each batch, past any filter

    def tasks_of(*augment):
        arrays, data = np.load(file), SPECS[name]["data"]
        finish = [transforms.Normalize(data["mean"], data["std"])]
        sets = [Images(arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "test")]
        if sets[0].coloured:
            finish.insert(0, transforms.ToTensor())
        if ready:
            sets, finish = [images.through(transforms.Compose(finish)) for images in sets], []
        return nc_benchmark(
            *sets,
            SIZES[name][1],
            task_labels=False,
            shuffle=False,
            train_transform=transforms.Compose([*augment, *finish]),
            eval_transform=transforms.Compose(finish),
        )

    def replaying(model, batch, lr, **options):
        memory = ClassBalancedBuffer(2000, adaptive_size=True)
        return Naive(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), lr),
            criterion=torch.nn.CrossEntropyLoss(),
            train_mb_size=batch,
            plugins=[ReplayPlugin(2000, batch, batch, storage_policy=memory)],
            evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
            **options,
        )

    def every_update():
        tasks, model = tasks_of(), SimpleMLP(10, 784, 400, hidden_layers=2, drop_rate=0)
        often = {"eval_every": 1, "peval_mode": "iteration", "eval_mb_size": 1000}
        strategy = replaying(model, 256, 0.01, train_epochs=2, **often)
        for number, task in enumerate(tasks.train_stream, 1):
            strategy.train(task, eval_streams=[tasks.test_stream[:number]])

    def online():
        tasks = tasks_of(transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip())
        model = SlimResNet18(SIZES[name][0])
        strategy = replaying(model, 10, 0.06, train_epochs=3, eval_mb_size=128)
        for number, task in enumerate(tasks.train_stream, 1):
            strategy.train(split_online_stream([task], 10), eval_streams=[])
            strategy.eval(tasks.test_stream[:number])

    if name == "every-update":
        every_update()
    else:
        online()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=SIZES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(hardware(), flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        racing(options.rounds, "avalanche.training") as race,
    ):
        for name in options.workloads:
            write(name, file := Path(folder, f"{name}.npz"))
            contenders = {
                "stabgap": partial(seconds, ours, name, file),
                "Avalanche": partial(seconds, theirs, name, file, False),
                "Avalanche, ready": partial(seconds, theirs, name, file, True),
            }
            show(name, race(contenders))


if __name__ == "__main__":
    main()
