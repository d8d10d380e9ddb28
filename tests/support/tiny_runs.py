"""Tiny runs on digits, at the level that each test needs."""

from functools import cache
from pathlib import Path

import torch

import stabgap
from stabgap import registry
from stabgap.data.task_stream import prepare
from stabgap.evaluation.analysis.cka import gram
from stabgap.resolve.runs import resolve_one
from stabgap.spec.keys import nest
from stabgap.training.job import Job
from stabgap.training.run import execute
from stabgap.training.trainer import Pause, Trainer
from support import minute

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests" / "reference"
CPU = torch.device("cpu")
METHODS = [entry.name for entry in registry.entries("method") if entry.file is None]
TABLES = ("metrics", "task_metrics", "confusion", "losses")

TINY = {
    "data.name": "digits",
    "data.train_per_class": 24,
    "data.test_per_class": 10,
    "scenario.sizes": [4, 3, 3],
    "model.width": 8,
    "training.epochs": 2,
    "training.batch_size": 32,
    "evaluation.first_steps": 0,
    "resources.cpus": 1,
    "resources.gpus": 0,
}
_UNSPLIT = {"scenario.sizes": None}
SCENARIOS = {
    "class": {},
    "task": {"scenario.name": "task"},
    "domain": _UNSPLIT | {"scenario.name": "domain", "scenario.rotations": [0, 90, 180]},
    "homogeneous": _UNSPLIT | {"scenario.name": "homogeneous", "scenario.tasks": 3},
    "blurry": _UNSPLIT | {"scenario.name": "blurry", "scenario.tasks": 3, "scenario.blur": 0.3},
}
MLP = {"model.backbone": "mlp", "model.width": None, "model.hidden": 32, "training.lr": 0.05}
"""For what must learn within a few updates, before BatchNorm's statistics would have settled."""
ONLINE = {"training.online": True, "training.epochs": None, "training.batch_size": 10}
_BALANCE, _FINETUNE = {"method.balance_epochs": 2}, {"method.finetune_epochs": 2}
SHORT_PHASES = {
    "afc": _FINETUNE,
    "podnet": _FINETUNE,
    "der": _BALANCE,
    "pder": _BALANCE,
    "mas": {"method.images": 16},
    "bic": {"method.bias_epochs": 2, "method.bias_passes": 2},
} | minute.SETTINGS


def tiny(method="finetune", settings=None):
    """A spec, from dotted keys. None removes one of the usual keys."""
    keys = TINY | {"method.name": method} | SHORT_PHASES.get(method, {}) | (settings or {})
    return nest({key: value for key, value in keys.items() if value is not None or key not in TINY})


def events(method="finetune", settings=None, **arguments):
    return list(stabgap.train(tiny(method, settings), **arguments))


def attempt(spec, **job):
    """What an actor does with a spec."""
    return list(execute(Job(resolve_one(spec).model_dump(mode="json"), threads=1, **job)))


def rows(found, table, **where):
    listed = (row for event in found for row in event.data.get(table, []))
    return [row for row in listed if all(row[key] == value for key, value in where.items())]


def tables(found):
    return {table: rows(found, table) for table in TABLES}


def artifacts(found, kind):
    return [e.data for e in found if e.kind == "artifact" and e.data["kind"] == kind]


def messages(found):
    return [event.data["message"] for event in found if event.kind == "log"]


def full_batch_cka(x, y):
    """The biased form, as the reference code has it, on our Gram matrices."""
    k, m = gram(x), gram(y)
    return float((k * m).sum() / (k.norm() * m.norm()))


def weights(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def changed(before, after):
    """The names, among those in both, that are not bit for bit the same."""
    return {name for name in before.keys() & after.keys() if not before[name].equal(after[name])}


class Run(Trainer):
    """The real loop, driven a task at a time. `watch` is called after each step."""

    def __init__(self, method="finetune", settings=None, watch=None, device=CPU):
        spec = resolve_one(tiny(method, settings))
        self.data = prepare(spec, Path(), device)
        super().__init__(spec, self.data, device)
        learner, self.watch = self.learner, watch
        self.net, self.method, self.memory = learner.net, learner.method, learner.memory
        self.events, self.ended = [], 0

    @property
    def task(self):
        return self.method.task

    @property
    def teacher(self):
        return self.learner.teacher

    def through(self, last):
        for number in range(self.ended + 1, last + 1):
            self.events += [item for item in self.train(number) if not isinstance(item, Pause)]
            self.events.append(self.close())
        self.ended = last
        return self

    def begin(self, number):
        """Stand at the start of a task, before its first step."""
        self.through(number - 1)
        self.begin_task(number)
        return self

    def step(self, phase, optimiser, batch):
        terms = super().step(phase, optimiser, batch)
        if self.watch:
            self.watch(self, phase, optimiser, batch)
        return terms

    def forward(self):
        """A batch and its output with the teacher's, all in eval mode."""
        phase = next(iter(self.method.phases(self.task)))
        batch = next(self.task.batches(phase.plan(self.task.rng("test")), "test"))
        self.method.requires_grad_(True).eval()
        out = self.net(batch.x)
        if self.teacher:
            with torch.no_grad():
                out.teacher = self.teacher(batch.x)
        return batch, out


@cache
def history(method):
    """A whole tiny run, and the method's weights after each (task, phase) and at each "end"."""
    states = {}

    def watch(run, phase, optimiser, batch):
        states[run.task.number, phase.name] = weights(run.method)

    run = Run(method, watch=watch)
    for number in (1, 2, 3):
        states[number, "end"] = weights(run.through(number).method)
    run.watch = None
    return run, states
