"""How far a run has come, and how long the rest should take."""

import time

import numpy as np

from stabgap.events import Event
from stabgap.training.state import State

_REPORT_SECONDS = 1.0
_TRAINING_COST = 3
"""An update costs about three forward passes."""


def task_costs(state: State, tasks: int) -> list[int]:
    """Each task's work, in forward passes of one image. A method's own phases are not foreseen."""
    data, training, evaluation = state.data, state.spec.training, state.spec.evaluation
    counts = np.bincount(data.train.labels, minlength=sum(data.sizes))
    costs = []
    for task in range(1, tasks + 1):
        new = data.classes_of(task)
        replay = counts[: new.start].clip(0, state.memory.quota(max(new.start, 1)))
        trained = int(counts[new].sum() + replay.sum())
        behind_means = {"head": 0, "nmc": trained, "nmc_oracle": int(counts[: new.stop].sum())}
        embedded = max(behind_means[name] for name in evaluation.classifiers)
        embedded += int((data.test.labels < new.stop).sum())
        epochs = (task == 1 and training.first_task_epochs) or training.epochs
        evaluations = -(-epochs // evaluation.every_epochs) if task >= evaluation.from_task else 1
        costs.append(_TRAINING_COST * epochs * trained + evaluations * embedded)
    return costs


class Progress:
    def __init__(self, state: State, tasks: int) -> None:
        self._state, self._costs = state, task_costs(state, tasks)
        self._reported = 0.0
        self._first: tuple[float, float] | None = None
        """The time and fraction of this attempt's first report."""

    @property
    def due(self) -> bool:
        return time.monotonic() - self._reported > _REPORT_SECONDS

    def report(self, phase: str, done: float, epochs: int) -> Event:
        """`done` is how many of the task's `epochs` are behind it."""
        place, costs = self._state.place, self._costs
        now = self._reported = time.monotonic()
        own = costs[place.task - 1] * done / max(epochs, 1)
        fraction = (sum(costs[: place.task - 1]) + own) / sum(costs)
        since, then = self._first = self._first or (now, fraction)
        left = (now - since) * (1 - fraction) / (fraction - then) if fraction > then else None
        where = {"task": place.task, "tasks": len(costs), "phase": phase}
        when = {"epoch": place.epoch, "epochs": epochs, "step": place.step}
        return Event("progress", where | when | {"fraction": fraction, "seconds_left": left})
