"""The work that the training benchmarks time: the stability-gap paper's recipe, in small."""

import json
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

MEAN, STD = [0.5071, 0.4866, 0.4409], [0.2009, 0.1984, 0.2023]
BATCH, LR = 128, 0.1


@dataclass(frozen=True)
class Workload:
    tasks: int = 5
    classes_per_task: int = 20
    train_per_class: int = 100
    test_per_class: int = 20
    epochs: int = 2
    exemplars: int = 200
    size: int = 32
    stem: str = "imagenet"

    @property
    def classes(self):
        return self.tasks * self.classes_per_task

    @property
    def jpeg(self):
        return self.size > 32

    def write(self, folder):
        """Generated images: the time does not depend on what they show, and nothing is fetched."""
        rng = np.random.default_rng(0)
        looks = rng.integers(64, 192, (self.classes, 32, 32, 3))
        arrays = {}
        for split, count in (("train", self.train_per_class), ("test", self.test_per_class)):
            y = np.repeat(np.arange(self.classes), count)
            x = (looks[y] + rng.integers(-64, 64, (len(y), 32, 32, 3))).astype(np.uint8)
            arrays |= {f"x_{split}": x, f"y_{split}": y}
            for n in range(len(y) if self.jpeg else 0):
                file = Path(folder, split, f"{y[n]:03}", f"{n:06}.jpg")
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(x[n]).resize((500, 375), Image.Resampling.BICUBIC).save(file)
        np.savez(Path(folder, "images.npz"), **arrays)

    def spec(self, folder, classifiers=("head", "nmc", "nmc_oracle"), method="finetune"):
        data = {"path": str(Path(folder, "images.npz")), "pad": 4}
        if self.jpeg:
            data = {"path": str(folder), "size": self.size, "resize": self.size * 8 // 7}
        plain = {"head_init": "zeros"} if method == "finetune" else {}
        return {
            "data": data | {"augment": "resized_crop", "mean": MEAN, "std": STD},
            "scenario": {"tasks": self.tasks},
            "model": {"backbone": "resnet18", "stem": self.stem} | plain,
            "method": method,
            "memory": {"total": self.exemplars, "rounding": "ceil"},
            "training": {"epochs": self.epochs, "batch_size": BATCH, "lr": LR, "momentum": 0}
            | {"schedule": "linear", "weight_decay": 0},
            # The other contenders evaluate after epochs alone.
            "evaluation": {"classifiers": list(classifiers), "first_steps": 0},
        }


WORKLOADS = {
    "paper": Workload(),
    "cifar-stem": Workload(tasks=2, train_per_class=25, test_per_class=10, stem="cifar"),
    "jpeg": Workload(2, 5, train_per_class=25, test_per_class=10, exemplars=20, size=224),
}


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def timed(script, *arguments, python=sys.executable):
    """Run one contender in a new process; it prints its seconds, imports left out, last."""
    command = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def hardware():
    import torch

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.processor()
    return f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"
