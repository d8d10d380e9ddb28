"""What the default step schedule adds to an online run, and to a run of 100 tasks.

The data is generated. The CPU time of the schedule's evaluations is booked inside each run.
"""

import tempfile
from pathlib import Path

import numpy as np

import stabgap
from explaining import Ledger
from stabgap.evaluation.evaluator import Evaluator
from workload import Workload, hardware

ONLINE_TASKS = 20
ON_ONE_THREAD = {"resources": {"cpus": 1, "gpus": 0}}


def online(ledger, folder):
    """Train two tasks of CIFAR-100's size, and scale the second's evaluations to all twenty."""
    Workload(tasks=2, classes_per_task=5, train_per_class=500, test_per_class=100).write(folder)
    spec = {
        "data": {"path": str(folder / "images.npz")},
        "scenario": {"tasks": 2},
        "model": "resnet18_slim",
        "method": "er",
        "memory": {"total": 2000},
        "training": {"online": True, "batch_size": 10},
        # These are what the default gives to 100 classes.
        "evaluation": {"step_test_per_class": 50, "step_train_per_class": 50},
    }
    list(stabgap.train(spec | ON_ONE_THREAD))
    training, ends, schedule = (ledger.seconds[2, k] for k in ("training", "epochs", "schedule"))
    print(f"online, task 2: {training + ends:.1f} s; the schedule adds {schedule:.1f} s")
    growth = (1 + ONLINE_TASKS) / 2 / 2  # the mean task has so many times the classes of task 2
    share = growth * schedule / (training + growth * ends)
    print(f"online, extrapolated to {ONLINE_TASKS} tasks: the schedule adds {share:.0%}")


def many_tasks(ledger, folder):
    """Train an MLP on 200 classes of vectors, where scoring and not embedding takes the time."""
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(200), 40)
    vectors = rng.normal(size=(200, 64))[labels] + rng.normal(size=(len(labels), 64))
    np.savez(folder / "vectors.npz", x=vectors.astype(np.float32), y=labels)
    spec = {
        "data": {"name": "vectors", "path": str(folder / "vectors.npz")},
        "scenario": {"tasks": 100},
        "model": {"backbone": "mlp", "hidden": 64},
        "memory": {"per_class": 2},
        "training": {"epochs": 5},
    }
    list(stabgap.train(spec | ON_ONE_THREAD))
    schedule = sum(spent for (_, kind), spent in ledger.seconds.items() if kind == "schedule")
    rest = sum(spent for (task, _), spent in ledger.seconds.items() if task) - schedule
    print(f"100 tasks: {rest:.1f} s; the schedule adds {schedule:.1f} s, {schedule / rest:.0%}")


def main():
    ledger = Ledger()
    ledger.watch_tasks()
    ledger.watch(Evaluator, "evaluate", "epochs")
    ledger.watch(Evaluator, "evaluate_step", "schedule", generator=True)
    print(hardware())
    for run in (many_tasks, online):
        ledger.task = 0
        ledger.seconds.clear()
        with tempfile.TemporaryDirectory() as folder:
            run(ledger, Path(folder))


if __name__ == "__main__":
    main()
