"""What the host does for a step, with and without `training.compile`. A GPU would wait for that.

It counts on a CPU, with batches so small that their arithmetic hardly shows. Views and bare
allocations launch nothing, and are left out. So is the copy of each batch's labels to a GPU.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise
from statistics import median
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode

import stabgap
from stabgap.training.recording import Recording
from stabgap.training.trainer import EpochState
from workload import Workload, hardware

IDLE = ("empty", "new_empty", "_unsafe_view", "_record_function")
BATCH, STEPS, EPOCHS = 2, 10, 4


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not (func.is_view or name.startswith(IDLE)):
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


def after_each_step(spec, read, context):
    """Train, and return what `read` gives after each step."""
    readings, add = [], EpochState.add

    def noted(state, terms):
        add(state, terms)
        readings.append(read())

    with patch.object(EpochState, "add", noted), context:
        list(stabgap.train(spec, device="cpu"))
    return readings


def launched(spec):
    """The last step's operations. A replay counts as one, since CUDA launches it as one."""
    launches, run = Launches(), Recording.run

    def as_one(recording):
        before = launches.counts.copy()
        outputs = run(recording)
        launches.counts = before + Counter(graph=1)
        return outputs

    with patch.object(Recording, "run", as_one):
        *_, before, after = after_each_step(spec, lambda: launches.counts.copy(), launches)
    return after - before


def milliseconds(spec):
    """The time of an epoch's second step. A CPU records it anew, since its rate has changed."""
    clock = after_each_step(spec, time.process_time, nullcontext())
    steps = [later - earlier for earlier, later in pairwise(clock)]
    return 1000 * median(steps[STEPS::STEPS])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet32")
    backbone = parser.parse_args().backbone
    work = Workload(1, BATCH, STEPS, test_per_class=1, epochs=EPOCHS, exemplars=0)
    print(f"{backbone}; {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        work.write(folder)
        for compiled in (False, True):
            spec = work.spec(folder, ["head"]) | {"model": backbone, "resources.cpus": 1}
            spec["training"] |= {"batch_size": BATCH, "lr": 0.001, "momentum": 0.9}
            spec["training"] |= {"compile": compiled, "speedups": False, "precision": "fp32"}
            counts = launched(spec)
            commonest = ", ".join(f"{name} {count}" for name, count in counts.most_common(5))
            print(f"compile: {compiled}. {counts.total()} launches a step: {commonest}")
            print(f"  an epoch's second step takes {milliseconds(spec):.0f} ms")


if __name__ == "__main__":
    main()
