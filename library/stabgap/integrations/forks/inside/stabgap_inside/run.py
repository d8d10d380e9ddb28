"""One run of a measured code base: when it is evaluated, and what is sent to stabgap's process."""

from __future__ import annotations

import math
import platform
import socket
import traceback
import weakref
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from . import updates, wire
from .isolation import undisturbed
from .startup import folder, plan

if TYPE_CHECKING:
    from .adapter import Adapter

_LONGEST_SETTING = 2000
_DEEPEST_SETTING = 4


class UnmeasurableError(Exception):
    """Something cannot be measured, for a reason that its message gives in full."""


class Run:
    """Counts a run's updates and epochs, and evaluates when the plan says."""

    def __init__(self, adapter: Adapter, connection: socket.socket, described: dict[str, Any]):
        self.adapter, self._connection, self._described = adapter, connection, described
        self._distributed = _is_distributed()
        self._evaluating = self._has_begun = False
        self._lost: set[str] = set()
        """What cannot be measured for the rest of the run: `features`, or a role's examples."""
        self._missing: dict[str, str] = {}
        """Why each thing is missing. Each message carries all of it."""
        self._step = self._task = self._classes = 0
        self._names: list[str] | None = None
        """The names of the present task's classes, or None between tasks."""
        self._optimizers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """Whether each optimiser trains the network."""
        self.backward_losses: list[Tensor] = []
        self.has_stepped = False
        """Set at each step that trains the network, for an adapter that counts the updates."""
        self.scored_head_mid_task = False

    @classmethod
    def begin(cls, adapter: Adapter, described: dict[str, Any]) -> None:
        updates.state.has_told = True
        if updates.state.run or (_is_distributed() and torch.distributed.get_rank()):
            return
        with suppress(OSError):  # stabgap's process has gone
            updates.watch_loop(cls(adapter, wire.connect(folder), _plain(described)))

    @property
    def is_training(self) -> bool:
        """Whether a task is under way, and the code base itself is at work."""
        return self._names is not None and not self._evaluating

    def begin_task(self, names: list[str]) -> None:
        if self._names is not None:
            raise UnmeasurableError(
                f"task {self._task} was never evaluated, as when a run starts from a later task"
            )
        self._task, self._names = self._task + 1, names
        shared = self._described["scenario"] == "domain"
        self._classes = len(names) if shared else self._classes + len(names)
        self._epoch = self._updates_in_task = self._updates_in_epoch = 0
        self._losses: list[Tensor] = []
        self._trained: set[int] = set()
        self._epoch_loader: DataLoader[Any] | None = None
        self._held: dict[str, Any] | None = None
        """An epoch's evaluation. If no update follows, the task's end takes its place."""
        self._labels: dict[tuple[str, int], Any] = {}
        self._announced = self._head_mid_task = self._epoch_scored = False
        self._schedule: dict[str, Any] | None = None

    def optimizer_stepped(self, optimizer: Any) -> None:
        losses, self.backward_losses = self.backward_losses, []
        if not self._trains_network(optimizer):
            return
        if not self._announced:
            self._trained |= {id(p) for p in _parameters(optimizer) if p.grad is not None}
        self.has_stepped = True
        if not self.adapter.sees_updates:
            # After several backward passes, nothing says which of them was the loss.
            self.update(losses[0] if len(losses) == 1 else None)

    def pass_begins(self, loader: DataLoader[Any]) -> None:
        """End the epoch when a shuffling loader starts again, or follows one that is used up."""
        if self.adapter.sees_updates:
            return
        current, count = self._epoch_loader, self._updates_in_epoch
        if count and (current is None or loader is current or count >= _batches(current)):
            self.end_epoch()
            self._epoch_loader = loader
        elif not count and (current is None or _batches(loader) >= _batches(current)):
            self._epoch_loader = loader  # a shorter one is read beside it, as a memory is

    def update(self, loss: Any) -> None:
        """Count an update of the network, and evaluate if the step series is due."""
        self._announce(trains=True)
        if self._held:
            self._send(self._held)
            self._held = None
        self._step += 1
        self._updates_in_task += 1
        self._updates_in_epoch += 1
        if loss is not None and torch.as_tensor(loss).numel() == 1:
            self._losses.append(torch.as_tensor(loss).detach().reshape(()).float())
        if self._watches_task and self._is_step_due():
            self._send(self._evaluation("step", self._epoch + 1))

    def end_epoch(self, *, evaluate: bool = True) -> None:
        if not self._updates_in_epoch:
            return
        # CL-LoRA updates twice on each batch, with two losses, whose mean would be neither.
        batches = math.inf if self._epoch_loader is None else _batches(self._epoch_loader)
        seen = len(self._losses) == self._updates_in_epoch <= batches
        loss = float(torch.stack([loss.cpu() for loss in self._losses]).mean()) if seen else None
        self._epoch, self._updates_in_epoch, self._losses = self._epoch + 1, 0, []
        self._send({"kind": "epoch", "epoch": self._epoch, "step": self._step, "loss": loss})
        if evaluate and self._watches_task and self._epoch % plan["every_epochs"] == 0:
            self._held = self._evaluation("epoch", self._epoch)
            if not self._epoch_scored:
                self._epoch_scored, self._schedule = True, None

    def end_task(self, printed: float | None, answers: Any) -> None:
        self._announce(trains=False)
        self.end_epoch(evaluate=False)
        message = self._evaluation("epoch", self._epoch, task_end=True, answers=answers)
        self._send({**message, "printed": None if printed is None else float(printed)})
        self._names = self._held = None
        if self._task == self._described["tasks"]:
            self.end()

    def end(self) -> None:
        if self._has_begun:
            self._send({"kind": "end", "in_task": self._names is not None})
        self.close()

    def fail(self, error: Exception) -> None:
        trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        self._send({"kind": "fault", "reason": _reason(error), "traceback": trace})
        self.close()

    def close(self) -> None:
        self._connection.close()
        self._names = None
        if updates.state.run is self:
            updates.state.run = None

    def lose_head_mid_task(self, reason: str) -> None:
        self._head_mid_task = False
        self._missing.setdefault("head", reason)

    @property
    def _watches_task(self) -> bool:
        return self._task >= plan["from_task"] and not self._distributed

    def _is_step_due(self) -> bool:
        """Follow the step series' schedule, which stabgap's process gives a stretch at a time."""
        count = self._updates_in_task
        if self._schedule is None or count > self._schedule["until"]:
            self._send({"kind": "schedule", "from": count, "epoch_scored": self._epoch_scored})
            try:
                self._schedule = wire.receive(self._connection)
            except (EOFError, OSError):
                self.close()
                return False
        return count in self._schedule["due"]

    def _trains_network(self, optimizer: Any) -> bool:
        if optimizer not in self._optimizers:
            network = {id(parameter) for parameter in self.adapter.network().parameters()}
            self._optimizers[optimizer] = any(id(p) in network for p in _parameters(optimizer))
        return self._optimizers[optimizer]

    def _announce(self, *, trains: bool) -> None:
        """Describe the task, at the first moment when its network and loaders surely exist."""
        if self._announced:
            return
        self._announced = True
        with self._reading():
            tests = self._examples("test")
            counts = {"test_images": self._counts(tests), "train_images": None}
            with suppress(Exception):  # if a classifier needs these, it is said below
                counts["train_images"] = self._counts(self._examples("task"))
        first_batch = _reloaded(tests[0][0], _batches_of(*tests[0])[:1], workers=False)
        if self._distributed:
            # Evaluating in one process alone could leave the others waiting for ever.
            self._missing["mid-task"] = "the run is distributed"
            self._lose("features", "the run is distributed")
        if plan["roles"] and self._task == 1 and "features" not in self._lost:
            with self._reading(), self._or_lose("features"):
                _matrix(self.adapter.features(first_batch))
        if self._watches_task and not trains:
            self._missing.setdefault("mid-task", "no optimiser trained the network")
        if self._watches_task and trains and plan["head"]:
            try:
                with self._reading():
                    self.adapter.check_predictor(first_batch, self._trained)
                self._head_mid_task = True
            except Exception as error:
                self.lose_head_mid_task(_reason(error))
        self._send({"kind": "task", "names": self._names, **counts})

    def _evaluation(
        self, cadence: str, epoch: int, *, task_end: bool = False, answers: Any = None
    ) -> dict[str, Any]:
        most_tested = most_trained = None
        if cadence == "step" and self._schedule:
            most_tested = self._schedule["step_test_per_class"]
            most_trained = self._schedule["step_train_per_class"]
        arrays: dict[str, Any] = {}
        with self._reading():
            # Whole batches are scored, since some methods' answers depend on the batch.
            tests = self._chosen("test", most_tested, whole_batches=True)
            arrays.update(_describe("test", tests))
            if plan["head"] and task_end:
                arrays.update(self._answers(tests, answers))
            elif self._head_mid_task:
                try:
                    arrays.update(self._answers(tests, None))
                    self.scored_head_mid_task = True
                except Exception as error:
                    self.lose_head_mid_task(_reason(error))
            for role in plan["roles"]:
                if self._lost & {"features", role}:
                    continue
                with self._or_lose("features" if role in ("test", "task") else role):
                    chosen = tests if role == "test" else self._chosen(role, most_trained)
                    arrays.update(self._features(role, chosen))
        message = {"kind": "evaluation", "cadence": cadence, "epoch": epoch, "step": self._step}
        return {**message, "task_end": task_end, "arrays": arrays}

    def _answers(self, tests: list[tuple[DataLoader[Any], Any]], answers: Any) -> dict[str, Any]:
        """Return the head's answers as `logits` or as `predictions`."""
        if answers is None:
            parts = [self.adapter.predict(loader, n) for n, (loader, _) in enumerate(tests)]
            answers = np.concatenate([to_numpy(part) for part in parts])
        answers, examples = to_numpy(answers), sum(len(labels) for _, labels in tests)
        if len(answers) != examples or answers.ndim > 2:
            raise UnmeasurableError(
                f"its answers have the shape {answers.shape}, for {examples} test examples"
            )
        if answers.ndim == 1:
            return {"predictions": answers}
        if answers.shape[1] < self._classes:
            raise UnmeasurableError(f"it scores {answers.shape[1]} of {self._classes} classes")
        logits = answers[:, : self._classes]
        # A run that has diverged still prints an accuracy.
        return {"logits": logits} if (logits < np.inf).all() else {"predictions": logits.argmax(1)}

    def _features(self, role: str, chosen: list[tuple[DataLoader[Any], Any]]) -> dict[str, Any]:
        with torch.no_grad():
            parts = [_matrix(self.adapter.features(part)) for part, labels in chosen if len(labels)]
        features = np.concatenate(parts) if parts else np.zeros((0, 0), np.float32)
        return {f"{role}/features": features, **_describe(role, chosen)}

    def _examples(self, role: str) -> list[tuple[DataLoader[Any], Any]]:
        """Return each of the adapter's loaders for a role, with the labels of its examples."""
        found = []
        for place, loader in enumerate(self.adapter.loaders(role)):
            if role == "memory" or (role, place) not in self._labels:  # a memory may change
                self._labels[role, place] = to_numpy(self.adapter.labels(loader.dataset))
            found.append((loader, self._labels[role, place].astype(np.int64)))
        return found

    def _chosen(
        self, role: str, per_class: int | None, *, whole_batches: bool = False
    ) -> list[tuple[DataLoader[Any], Any]]:
        """Return new, ordered loaders of the first examples of each class, and their labels."""
        chosen = []
        for loader, labels in self._examples(role):
            wanted = np.zeros(len(labels), bool)
            for label in np.unique(labels[labels >= 0]):  # -1 marks an example with no label
                wanted[np.flatnonzero(labels == label)[:per_class]] = True
            if whole_batches:
                batches = [rows for rows in _batches_of(loader, labels) if wanted[rows].any()]
            else:
                batches = _batches_of(loader, labels, np.flatnonzero(wanted))
            rows = [row for batch in batches for row in batch]
            chosen.append((_reloaded(loader, batches), labels[rows]))
        return chosen

    def _counts(self, examples: list[tuple[DataLoader[Any], Any]]) -> Any:
        if self._described["scenario"] == "domain":
            examples = examples[-1:]
        labels = np.concatenate([labels for _, labels in examples])
        counts = np.bincount(labels[labels >= 0], minlength=self._classes)[: self._classes]
        return counts[self._classes - len(self._names or ()) :].tolist()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._evaluating = True
        try:
            with undisturbed(self.adapter.learner):
                yield
        finally:
            self._evaluating = False

    @contextmanager
    def _or_lose(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._lose(what, _reason(error))

    def _lose(self, what: str, reason: str) -> None:
        self._lost.add(what)
        self._missing.setdefault(what, reason)

    def _send(self, message: dict[str, Any]) -> None:
        message = {**message, "missing": self._missing}
        if not self._has_begun:
            self._has_begun = True
            message["run"] = {**self._described, **_machine(self.adapter)}
        try:
            wire.send(self._connection, message)
        except OSError:  # stabgap's process has gone, or has stopped measuring
            self.close()
        except BaseException:  # what would follow half a message could not be read
            self.close()
            raise


def to_numpy(values: Any) -> Any:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def _matrix(features: Any) -> Any:
    matrix = to_numpy(features)
    if matrix.ndim != 2:
        raise UnmeasurableError(f"they have the shape {matrix.shape}, and not a row for each image")
    return matrix.astype(np.float32, copy=False)


def _describe(role: str, chosen: list[tuple[DataLoader[Any], Any]]) -> dict[str, Any]:
    """Return each example's label, and the place of its loader."""
    sizes = [len(labels) for _, labels in chosen]
    return {
        f"{role}/labels": np.concatenate([np.zeros(0, np.int64), *(part for _, part in chosen)]),
        f"{role}/places": np.repeat(np.arange(len(sizes)), sizes),
    }


def _batches_of(loader: DataLoader[Any], labels: Any, rows: Any = None) -> list[list[int]]:
    rows = np.arange(len(labels)) if rows is None else rows
    size = loader.batch_size or 1
    return [rows[start : start + size].tolist() for start in range(0, len(rows), size)]


def _reloaded(
    loader: DataLoader[Any], batches: list[list[int]], *, workers: bool = True
) -> DataLoader[Any]:
    """Make a loader of these batches that shares no generator, sampler or worker with training."""
    return DataLoader(
        loader.dataset,
        batch_sampler=batches,
        collate_fn=loader.collate_fn,
        num_workers=min(loader.num_workers, len(batches) // 2) if workers else 0,
        worker_init_fn=loader.worker_init_fn,
    )


def _batches(loader: DataLoader[Any]) -> float:
    try:
        return len(loader)
    except TypeError:  # a stream
        return math.inf


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_distributed() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


def _machine(adapter: Adapter) -> dict[str, Any]:
    device = "unknown"
    with suppress(Exception):
        device = str(next(adapter.network().parameters()).device)
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return {"device": device, "threads": torch.get_num_threads(), "versions": versions}


def _reason(error: Exception) -> str:
    return (
        str(error) if isinstance(error, UnmeasurableError) else f"{type(error).__name__}: {error}"
    )


def _plain(value: Any, depth: int = 0) -> Any:
    """Return a setting as JSON can hold it."""
    if isinstance(value, (np.generic, np.ndarray, Tensor)):
        value = value.tolist()
    if isinstance(value, Mapping) and depth < _DEEPEST_SETTING:
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and depth < _DEEPEST_SETTING:
        return [_plain(item, depth + 1) for item in value[:_LONGEST_SETTING]]
    if (
        value is None
        or isinstance(value, int)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    text = str(value)
    if " at 0x" in text:  # an address would make each run's settings differ
        text = getattr(value, "__name__", type(value).__name__)
    return text[:_LONGEST_SETTING].encode(errors="backslashreplace").decode().replace("\0", "")
