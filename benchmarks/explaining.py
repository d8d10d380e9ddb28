"""What the default step schedule and `evaluation.explain` add to a default run on CIFAR-100.

It trains the first two of ten tasks with both on, and books the CPU time of each kind of work
inside that one run. A whole run's cost is then extrapolated by how many images each kind reads.
"""

import argparse
import json
import time
from collections import Counter
from functools import wraps
from pathlib import Path

import stabgap
from stabgap.evaluation.evaluator import Evaluator
from stabgap.evaluation.explainer import Explainer
from stabgap.evaluation.scoring import Scorer
from stabgap.evaluation.step_schedule import is_step_due
from stabgap.spec.schema import Evaluation
from stabgap.training.trainer import Trainer
from workload import hardware

EPOCHS, BATCH, CLASSES, TRAIN_PER_CLASS, EXEMPLARS = 20, 128, 100, 500, 20
SPEC = {
    "name": "explained-cifar100",
    "data": "cifar100",
    "scenario": {"tasks": 10, "stop_after_task": 2},
    "evaluation": {"explain": True},
    "resources": {"cpus": 1, "gpus": 0},
}
GROUPS = {
    "the run without either": ("training", "epoch series"),
    "the default schedule": ("scheduled updates", "its rows at epochs"),
    "explain": ("interventions", "gradients", "a task's end"),
}


class Ledger:
    """CPU seconds by task and kind of work. Work that is booked inside other work counts once."""

    def __init__(self):
        self.seconds = Counter()
        self.task, self._kinds, self._since = 0, ["training"], time.process_time()

    @property
    def kind(self):
        return self._kinds[-1]

    def book(self):
        now = time.process_time()
        self.seconds[self.task, self.kind] += now - self._since
        self._since = now

    def watch(self, owner, name, kind, when=lambda *_: True, generator=False):
        plain = getattr(owner, name)

        @wraps(plain)
        def timed(*arguments, **options):
            if not when(*arguments):
                return plain(*arguments, **options)
            self.book()
            self._kinds.append(kind)
            result = plain(*arguments, **options)
            result = iter(list(result)) if generator else result
            self.book()
            self._kinds.pop()
            return result

        setattr(owner, name, timed)

    def watch_tasks(self):
        plain = Trainer.train

        def train(trainer, number):
            self.book()
            self.task = number
            return plain(trainer, number)

        Trainer.train = train


def measure(seed, data_root, out):
    ledger = Ledger()
    ledger.watch_tasks()
    ledger.watch(Evaluator, "evaluate", "epoch series")
    ledger.watch(Evaluator, "evaluate_step", "scheduled updates", generator=True)
    ledger.watch(Evaluator, "_observations", "its rows at epochs")
    ledger.watch(
        Evaluator, "_observe", "epoch series", lambda *_: ledger.kind == "its rows at epochs"
    )
    ledger.watch(Scorer, "_predictions", "its rows at epochs", lambda _, o: o.cadence == "step")
    ledger.watch(Evaluator, "_explained", "interventions")
    ledger.watch(Explainer, "_gradients", "gradients")
    ledger.watch(Explainer, "end_task", "a task's end")
    # The seconds are saved with each checkpoint, so that a stopped benchmark can go on.
    saved = Path(out, f"seconds-{seed}.json")
    if saved.exists():
        ledger.seconds.update({(task, kind): s for task, kind, s in json.loads(saved.read_text())})
    for event in stabgap.train(SPEC | {"seeds": [seed]}, data_root=data_root, out=out):
        if event.kind == "artifact" and event.data["kind"] == "checkpoint":
            ledger.book()
            saved.write_text(json.dumps([[*key, s] for key, s in ledger.seconds.items()]))
    return ledger


def extrapolate(ledger, tasks):
    """Scale the second task's seconds to a whole run of so many equal tasks."""
    new, measured, total = CLASSES // tasks, ledger.seconds, Counter()

    def trained(old, fresh):
        return TRAIN_PER_CLASS * fresh + EXEMPLARS * old

    def scheduled(old, fresh):
        per_epoch = -(-trained(old, fresh) // BATCH)
        due = (is_step_due(Evaluation(), 2, n, epoch_scored=n > per_epoch) for n in range(1, 999))
        return sum(due) if old else 0

    def work(old, fresh):
        steps, so_far = scheduled(old, fresh), old + fresh
        explained = steps + EPOCHS if old else 0
        return {
            "training": trained(old, fresh),
            "epoch series": so_far,
            # 50 test and 50 training images of each class, and at most all the exemplars.
            "scheduled updates": steps * (100 * so_far + EXEMPLARS * old),
            "its rows at epochs": so_far,
            # Three passes over the test images, one for the means, and one for the statistics.
            "interventions": explained * (200 * old + min(50 * old, 1024)),
            "gradients": explained,
            "a task's end": so_far,
        }

    second = work(10, 10)
    rates = {kind: measured[2, kind] / amount for kind, amount in second.items()}
    rates["a task's end"] = measured[1, "a task's end"] / 10  # the last task needs none
    for task in range(tasks):
        total.update({kind: rates[kind] * n for kind, n in work(task * new, new).items()})
    return total


def summary(seconds):
    plain, schedule, explain = (sum(seconds[kind] for kind in kinds) for kinds in GROUPS.values())
    return (
        f"{plain:,.0f} s without either; the schedule adds {schedule / plain:.1%}, "
        f"and explain a further {explain / plain:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", help="the folder that holds cifar100")
    parser.add_argument("--out", default="runs", help="where the run folder is written")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ledger = measure(options.seed, options.data_root, options.out)
    print(hardware())
    both = Counter()
    for kind in (kind for kinds in GROUPS.values() for kind in kinds):
        first, second = ledger.seconds[1, kind], ledger.seconds[2, kind]
        both[kind] = first + second
        print(f"{kind:20} task 1: {first:6.1f} s   task 2: {second:6.1f} s")
    print("Measured, two tasks:", summary(both))
    for tasks in (5, 10):
        print(f"Extrapolated, all classes in {tasks} tasks:", summary(extrapolate(ledger, tasks)))


if __name__ == "__main__":
    main()
