"""The adapter of PyCIL, of PILOT, which shares its interface, and of their forks."""

from __future__ import annotations

import copy
import inspect
import re
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

from .adapter import Adapter
from .hooks import after_import, recording
from .run import UnmeasurableError, to_numpy
from .updates import Watcher

_NEEDED = ("incremental_train", "eval_task", "_eval_cnn", "_network")
_HEAD_NAME = re.compile("fc|head|classifier")


class PyCIL(Adapter):
    watches = "utils.factory:get_model"
    label_position = -1

    def __init__(self) -> None:
        self._made_datasets: list[Any] = []
        self._in_training = False
        after_import("torchvision.datasets.vision", self._watch_datasets)

    def watch(self, *args: Any, **kwargs: Any) -> Watcher:
        given = [*args, *kwargs.values()]
        settings = dict(next((value for value in given if isinstance(value, Mapping)), {}))
        learner = yield
        absent = [name for name in _NEEDED if not hasattr(learner, name)]
        if absent:
            raise UnmeasurableError(f"what get_model returns has no {', '.join(absent)}")
        name = next((value for value in given if isinstance(value, str)), type(learner).__name__)
        self.end_run()
        self.learner, self._settings, self._method = learner, settings, name
        self._class_names: list[str] | None = None
        # The class is wrapped, so that the learner can still be copied and pickled.
        self.wrap(type(learner), "incremental_train", self._train_task)
        self.wrap(type(learner), "eval_task", self._evaluate_task)

    def _train_task(self, learner: Any, data_manager: Any, *_: Any, **__: Any) -> Watcher:
        if learner is not self.learner:
            return
        self._data = data_manager
        if self._class_names is None:
            self._class_names = self._read_class_names()
            seed = self._settings.pop("seed", None)
            self._settings.pop("device", None)
            self.begin_run(
                learner,
                method=self._method,
                seed=seed if isinstance(seed, (int, np.integer)) else None,  # type: ignore[arg-type]
                settings=self._settings,
                data=self._settings.get("dataset"),
                tasks=getattr(data_manager, "nb_tasks", None),
                classes=len(self._class_names) or None,
            )
            self._prints_eval_cnn = _reaches_eval_cnn(type(learner))
        if self.run:
            self._known = learner._known_classes
            self._total = self._known + data_manager.get_task_size(learner._cur_task + 1)
            self._memory = copy.deepcopy(learner._get_memory())  # it is rebuilt before eval_task
            self._datasets: dict[str, Any] = {}
            labels = range(self._known, self._total)
            self.begin_task([self._class_names[c] if self._class_names else c for c in labels])
        self._in_training = True  # some methods call eval_task after each epoch
        try:
            yield
        finally:
            self._in_training = False

    def _evaluate_task(self, learner: Any, *_: Any, **__: Any) -> Watcher:
        """End the task with the very predictions that the code base grades."""
        run = self.run
        if learner is not self.learner or self._in_training or not (run and run.is_training):
            return
        with ExitStack() as stack:
            ranked = stack.enter_context(recording(torch, "topk"))
            # On the class, since eval_task may copy or pickle the learner.
            predicted = stack.enter_context(recording(type(learner), "_eval_cnn"))
            graded = stack.enter_context(recording(type(learner), "_evaluate"))
            result = yield
        candidates = [args[1] for args, _ in graded[:1] if len(args) > 1]
        candidates += [answer[0] for _, answer in predicted[:1]]
        if not candidates:
            raise UnmeasurableError("eval_task calls neither _eval_cnn nor _evaluate")
        if not (predicted and np.array_equal(candidates[0], candidates[-1])):
            self._prints_eval_cnn = False
            if run.scored_head_mid_task:
                raise UnmeasurableError(
                    "eval_task does not grade the predictions of _eval_cnn, which the head's rows "
                    "in mid-task are of; measure at task ends only, or write an adapter"
                )
        in_order = isinstance(getattr(learner.test_loader, "sampler", None), SequentialSampler)
        self.end_task(_top1(result), self._answers(candidates[0], ranked) if in_order else None)

    def network(self) -> nn.Module:
        network: nn.Module = self.learner._network  # FOSTER swaps it in each task
        return network

    def loaders(self, role: str) -> Sequence[DataLoader[Any]]:
        test_loader = self.learner.test_loader
        if role == "test":
            return [test_loader]
        memory = self._memory if role == "memory" else None
        classes = {"task": range(self._known, self._total), "earlier": range(self._known)}
        if memory is None and not classes.get(role):
            return []
        if role not in self._datasets:
            self._datasets[role] = self._data.get_dataset(
                np.array(classes.get(role, ()), int), "train", "test", appendent=memory
            )
        size, workers = test_loader.batch_size, test_loader.num_workers
        return [DataLoader(self._datasets[role], size, num_workers=workers)]

    def predict(self, loader: DataLoader[Any], place: int) -> Any:
        with recording(torch, "topk") as ranked:
            best = self.learner._eval_cnn(loader)[0]
        return self._answers(best, ranked)

    def features(self, loader: DataLoader[Any]) -> Any:
        return self.learner._extract_vectors(loader)[0]

    def check_predictor(self, loader: DataLoader[Any], trained: set[int]) -> None:
        """Refuse a predictor that ignores the head in training, since it is only fitted later."""
        if not self._prints_eval_cnn:
            raise UnmeasurableError("eval_task does not grade the predictions of _eval_cnn")
        network = self.network()
        network = network.module if isinstance(network, nn.DataParallel) else network
        head = [
            parameter
            for name, parameter in network.named_parameters()
            if id(parameter) in trained and _HEAD_NAME.search(name.partition(".")[0])
        ]
        random_state = torch.get_rng_state()
        answers = self.predict(loader, 0)
        for parameter in head:
            parameter.data = torch.randn_like(parameter)
        torch.set_rng_state(random_state)
        if head and np.array_equal(answers, self.predict(loader, 0)):
            raise UnmeasurableError(
                "it trains one head and predicts with another, which it fits after training"
            )

    def _answers(self, best: Any, ranked: list[tuple[tuple[Any, ...], Any]]) -> Any:
        """Return the scores that `torch.topk` ranked to give `best`, or else its first column.

        `_eval_cnn` returns only the best few classes, and task-aware accuracy needs them all.
        """
        best = to_numpy(best).reshape(len(best), -1)
        batches, done = [], 0
        for args, (_, indices) in ranked:
            if args and np.array_equal(to_numpy(indices), best[done : done + len(indices)]):
                batches.append(to_numpy(args[0]))
                done += len(indices)
        first = best[:, 0]
        if done != len(best) or first.max() >= self._total:
            return first
        scores = np.concatenate(batches)[:, : self._total]
        rows = np.flatnonzero(scores.argmax(1) != first)  # ties, which topk breaks in its own way
        scores[rows, first[rows]] = np.nextafter(scores[rows, first[rows]], np.inf)
        return scores if np.isfinite(scores).all() and (scores.argmax(1) == first).all() else first

    def _watch_datasets(self, module: Any) -> None:
        self.wrap(module.VisionDataset, "__init__", self._dataset_made)

    def _dataset_made(self, dataset: Any, *_: Any, **__: Any) -> Watcher:
        if not self.run:
            self._made_datasets = [*self._made_datasets[-3:], dataset]
        yield

    def _read_class_names(self) -> list[str]:
        """Return names by label. A DataManager keeps none, so find the data set that it read."""
        datasets, self._made_datasets = self._made_datasets, []
        order = list(getattr(self._data, "_class_order", ()))
        targets = getattr(self._data, "_train_targets", None)
        if not order or targets is None:
            return [str(number) for number in order]
        as_read = np.array(order)[targets]
        for dataset in datasets:
            names = getattr(dataset, "classes", ())
            if len(names) > max(order) and np.array_equal(getattr(dataset, "targets", ()), as_read):
                return [str(names[number]) for number in order]
        if getattr(self._data, "use_path", False):
            paths = self._data._train_data
            folders = {(int(c), PurePath(path).parent.name) for c, path in zip(targets, paths)}
            if len(folders) == len({name for _, name in folders}) == len(order):
                return [name for _, name in sorted(folders)]
        return [str(number) for number in order]


def _reaches_eval_cnn(learner_class: type) -> bool:
    """Return whether `eval_task` names `_eval_cnn`, itself or through that of a base class."""
    for base in learner_class.__mro__:
        if "eval_task" in vars(base):
            names = inspect.unwrap(vars(base)["eval_task"]).__code__.co_names
            if "_eval_cnn" in names or "eval_task" not in names:
                return "_eval_cnn" in names
    return False


def _top1(result: Any) -> float | None:
    first = result[0] if isinstance(result, (tuple, list)) and result else result
    return first.get("top1") if isinstance(first, Mapping) else None
