"""What gpu_check.py runs in each of its processes. Usage: gpu_steps.py FOLDER STEP [ARGUMENT...]"""

import json
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

DEVICE = os.environ["GPU_CHECK_DEVICE"]
SIZES = {
    "cuda": {"train_per_class": 500, "epochs": 3},
    "cpu": {"tasks": 2, "classes_per_task": 2, "train_per_class": 8, "test_per_class": 2}
    | {"epochs": 1, "exemplars": 0},
}

# Steps import what they need, so that a missing package is a row's detail and not a crash.


def device(_):
    import torch

    import stabgap
    from stabgap.runtime import require_gpu
    from workload import hardware

    name = "no GPU, at a tiny size"
    if DEVICE == "cuda":
        require_gpu()
        name = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    return {"detail": f"{name}; {hardware()}; {Path(stabgap.__file__).parent}"}


def tests(folder, file):
    import pytest

    outcomes, skips = {}, []

    class Tally:
        def pytest_collectreport(self, report):
            if report.skipped:
                skips.append(report.longrepr[-1].removeprefix("Skipped: "))

        def pytest_runtest_logreport(self, report):
            name = report.nodeid.partition("::")[2]
            outcomes[name] = outcomes.get(name, True) and report.passed  # a skip shows nothing

    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}"]
    # tests/conftest.py imports the service, and the timeout in pyproject.toml is a plug-in's.
    options += [f"--confcutdir={Path(file).parent}", "-W", "ignore::pytest.PytestConfigWarning"]
    status = pytest.main([file, *options], plugins=[Tally()])
    if skips:
        return {"skipped": True, "detail": skips[0]}
    failed = [name for name, passed in outcomes.items() if not passed]
    detail = f"{len(outcomes) - len(failed)} of {len(outcomes)} tests"
    if failed:
        detail += f"; not {', '.join(failed[:3])}{', …' * (len(failed) > 3)}"
    return {"passed": status == 0 and not failed, "detail": detail if outcomes else "no test ran"}


def textbook(folder):
    from textbook import run

    _finish_importing()
    work, began = _workload(folder), time.time()
    run(work, folder, "head", DEVICE)
    seconds = time.time() - began
    return {"timed": seconds, "detail": f"{seconds:.1f} s a run"}


def ours(folder, count, mode):
    count, spec = int(count), _workload(folder).spec(folder, ["head"])
    spec["resources"], spec["training"]["compile"] = {"cpus": 1}, mode == "compiled"
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        count, context, _wait_for_the_others, [context.Barrier(count)]
    ) as pool:
        began, first, ended, eager = zip(*pool.map(_train, [spec] * count), strict=True)
    seconds = (max(ended) - min(began)) / count
    detail = f"{seconds:.1f} s a run"
    if count == 1:
        detail += f", {ended[0] - first[0]:.1f} s of it after task 1"
    if eager[0]:
        detail += f"; {eager[0][0]}"
    return {"timed": seconds, "detail": detail}


def _workload(folder):
    from workload import Workload

    work = Workload(**SIZES[DEVICE])
    work.write(folder)
    return work


def _wait_for_the_others(barrier):
    import stabgap.training.run  # noqa: F401

    _finish_importing()
    barrier.wait()


def _train(spec):
    """When the run began, when its first and last tasks ended, and why any was not replayed."""
    import stabgap

    began, ends, eager = time.time(), [], []
    for event in stabgap.train(spec, device=DEVICE):
        if event.kind == "stage":
            ends.append(time.time())
        elif "runs eagerly" in event.data.get("message", ""):
            eager.append(event.data["message"])
    return began, ends[0], ends[-1], eager


def _finish_importing():
    """The first optimiser would spend seconds on this, inside the timing."""
    import torch._dynamo  # noqa: F401


if __name__ == "__main__":
    folder, name, *arguments = sys.argv[1:]
    step = {part.__name__: part for part in (device, tests, textbook, ours)}[name]
    try:
        answer = {"passed": True} | step(Path(folder), *arguments)
    except Exception as error:
        traceback.print_exc()
        answer = {"detail": f"{type(error).__name__}: {error}".splitlines()[0]}
    Path(folder, "answer.json").write_text(json.dumps(answer))
