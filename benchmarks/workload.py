"""What the benchmarks share: the stability-gap paper's recipe in small, and how it is timed."""

import platform
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import median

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
    backbone: str = "resnet18"

    @property
    def classes(self):
        return self.tasks * self.classes_per_task

    @property
    def jpeg(self):
        return self.size > 32

    @property
    def model(self):
        return {"backbone": self.backbone} | ({"stem": "cifar"} if self.stem == "cifar" else {})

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
            "model": self.model | plain,
            "method": method,
            "memory": {"total": self.exemplars, "rounding": "ceil"},
            "training": {"epochs": self.epochs, "batch_size": BATCH, "lr": LR, "momentum": 0}
            | {"schedule": "linear", "weight_decay": 0},
            # The other contenders evaluate after epochs alone.
            "evaluation": {"classifiers": list(classifiers), "first_steps": 0},
        }


# The stability-gap paper's run on CIFAR-100, at a fiftieth of its images. Every epoch is
# evaluated, so one for each task has the same mixture of work as many.
_SLICE = Workload(classes_per_task=4, train_per_class=50, test_per_class=10, epochs=1, exemplars=40)
WORKLOADS = {
    "resnet32": replace(_SLICE, backbone="resnet32"),
    "resnet18-cifar": replace(_SLICE, tasks=2, stem="cifar"),
    "resnet18": _SLICE,
    "jpeg": Workload(2, 5, train_per_class=25, test_per_class=10, exemplars=20, size=224),
    "paper": Workload(),
}


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


@contextmanager
def racing(rounds, *imports):
    """Yield a function that times contenders in turn, and returns each one's seconds by round.

    A contender is a picklable function that returns its seconds. Those named "stabgap…" share one
    warm process and the peers another, since stabgap changes how its process allocates memory.
    """
    spawn, modules = get_context("spawn"), ["torch._dynamo", "stabgap.training.run", *imports]
    with (
        ProcessPoolExecutor(1, spawn, _import_all, [modules]) as ours,
        ProcessPoolExecutor(1, spawn, _import_all, [modules]) as theirs,
    ):
        for started in [pool.submit(int) for pool in (ours, theirs)]:
            started.result()

        def race(contenders):
            times = {name: [] for name in contenders}
            for number in range(rounds):
                # The order alternates, so that a machine that warms or slows favours none.
                for name in reversed(contenders) if number % 2 else contenders:
                    pool = ours if name.startswith("stabgap") else theirs
                    times[name].append(pool.submit(contenders[name]).result())
            return times

        yield race


def _import_all(modules):
    for module in modules:
        import_module(module)


def show(work, times, ours="stabgap"):
    """Print each contender's median, and the median and range of its ratios to `ours`."""
    print(f"{work}: {ours} {median(times[ours]):.3g} s")
    for name in (name for name in times if name != ours):
        ratios = [other / base for other, base in zip(times[name], times[ours], strict=True)]
        spread = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"    {name:<28}{median(times[name]):7.3g} s  {spread}", flush=True)


def hardware():
    import torch

    from stabgap.runtime import cpu_has_bf16

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.processor()
    bf16 = "with" if cpu_has_bf16() else "without"
    instructions = f"{torch.backends.cpu.get_cpu_capability()} {bf16} bf16"
    return f"{cpu}, {instructions}, {torch.get_num_threads()} threads, torch {torch.__version__}"
