"""Small networks on one device: precision, compiled steps, and several runs at once.

Needs only the library. With `--device cpu` it checks the script, and says nothing about a GPU.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import stabgap
from stabgap.spec.expand import with_overrides
from workload import Workload, hardware

SETTINGS = {
    "fp32": ["training.precision=fp32"],
    "bf16": ["training.precision=bf16"],
    "bf16, compiled": ["training.precision=bf16", "training.compile=true"],
    "bf16, deterministic": ["training.precision=bf16", "training.deterministic=true"],
}


def timed(spec, device):
    """When the run began and ended, and when its first task, with any compiling, did."""
    began, ends = time.time(), []
    for event in stabgap.train(spec, device=device):
        if event.kind == "stage":
            ends.append(time.time())
    return began, ends[0], ends[-1]


def in_new_processes(count, *job):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, context, max_tasks_per_child=1) as pool:
        return [run.result() for run in [pool.submit(timed, *job) for _ in range(count)]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--train-per-class", type=int, default=500)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--together", nargs="+", type=int, default=[1, 2, 4, 8])
    options = parser.parse_args()
    gpu = options.device != "cpu"
    if gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    print(f"{torch.cuda.get_device_name() if gpu else 'no GPU'}; {hardware()}")
    work = Workload(train_per_class=options.train_per_class, epochs=options.epochs)
    with tempfile.TemporaryDirectory() as folder:
        work.write(folder)
        spec = work.spec(folder) | {"resources": {"cpus": 1}}
        for name in options.settings:
            job = with_overrides(spec, SETTINGS[name]), options.device
            ((began, first, ended),) = in_new_processes(1, *job)
            print(f"{name}: {ended - began:.1f} s, {first - began:.1f} s of it task 1", flush=True)
        for count in options.together:
            began, _, ended = zip(*in_new_processes(count, spec, options.device), strict=True)
            print(f"{count} at once: {(max(ended) - min(began)) / count:.1f} s a run", flush=True)


if __name__ == "__main__":
    main()
