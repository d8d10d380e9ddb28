"""The adapter of Mammoth and its forks."""

from __future__ import annotations

import copy
import sys
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from .adapter import Adapter
from .isolation import undisturbed
from .run import UnmeasurableError
from .updates import Watcher

_NEEDED = ("meta_begin_task", "meta_observe", "meta_end_task", "net")
_PER_RUN = ("seed", "device", "class_order", "ckpt_name", "wandb_url")
"""Settings that differ between the seeds of one variant, as those that begin `conf_` do."""


class Mammoth(Adapter):
    watches = "utils.training:train"
    sees_updates = True

    def watch(self, model: Any = None, dataset: Any = None, *_: Any, **__: Any) -> Watcher:
        absent = [name for name in _NEEDED if not hasattr(model, name)]
        if absent:
            if hasattr(model, "observe"):
                raise UnmeasurableError(f"the model has no {', '.join(absent)}")
            return  # this `train` is not Mammoth's
        setting, compatible = dataset.SETTING, getattr(model, "COMPATIBILITY", ["class-il"])
        if setting not in ("class-il", "task-il", "domain-il"):
            raise UnmeasurableError(f"the setting {setting} has no tasks that can be scored apart")
        self._dataset, self._train_sets = dataset, []  # type: Any, list[Any]
        self._is_told_task = not {"class-il", "general-continual"} & set(compatible)
        self._scenario = "task" if self._is_told_task else "class"
        if setting == "domain-il":
            self._scenario = "domain"
        self._has_trained = False
        settings = vars(model.args)
        self.begin_run(
            model,
            method=getattr(model, "NAME", type(model).__name__),
            seed=settings.get("seed"),
            settings={
                key: value
                for key, value in settings.items()
                if key not in _PER_RUN and not key.startswith("conf_")
            },
            data=getattr(dataset, "NAME", None),
            scenario=self._scenario,
            tasks=settings.get("stop_after") or getattr(dataset, "N_TASKS", None),
            classes=getattr(dataset, "N_CLASSES", None),
        )
        # The class is wrapped, so that the model can still be copied and pickled.
        self.wrap(type(model), "meta_begin_task", self._begin_task)
        self.wrap(type(model), "meta_observe", self._observe)
        self.wrap(type(model), "meta_end_task", self._end_training)
        # Evaluation has moved from this module to the data set.
        owners = (type(dataset), sys.modules[self.watches.partition(":")[0]])
        self._evaluators = [owner for owner in owners if hasattr(owner, "evaluate")]
        for owner in self._evaluators:
            self.wrap(owner, "evaluate", self._evaluate)
        yield
        self.end_run()

    def _begin_task(self, model: Any, *_: Any, **__: Any) -> Watcher:
        if model is not self.learner or not self.run:
            return
        self._train_sets.append(self._training_set())  # before a method adds its exemplars to it
        yield
        self._epoch, self._has_trained = None, False
        self._known, self._total = model.n_past_classes, model.n_seen_classes
        self.begin_task(self._class_names()[self._known : self._total])

    def _observe(self, model: Any, *_: Any, epoch: Any = None, **__: Any) -> Watcher:
        run = self.run
        if model is not self.learner or not (run and run.is_training):
            return
        if epoch != self._epoch:
            run.end_epoch()
        self._epoch, run.has_stepped = epoch, False
        loss = yield
        if run.has_stepped:  # `joint` and `gdumb` only gather examples here
            run.update(loss if isinstance(loss, (float, Tensor)) else None)

    def _end_training(self, model: Any, *_: Any, **__: Any) -> Watcher:
        yield
        if model is self.learner and self.run:
            self._has_trained = True
            if not self._evaluators:
                self.end_task()

    def _evaluate(self, *_: Any, **__: Any) -> Watcher:
        """End the task with the very outputs that the code base grades."""
        if not (self._has_trained and self.run):
            return
        self._has_trained, outputs = False, []

        def keep(_: Any, __: Any, output: Any) -> None:
            if isinstance(output, Tensor):  # a copy, since other tasks' columns are then masked
                outputs.append(output.detach()[:, : self._total].to("cpu", copy=True))

        with self.learner.register_forward_hook(keep):
            result = yield
        examples = sum(len(self.labels(loader.dataset)) for loader in self.loaders("test"))
        whole = sum(map(len, outputs)) == examples
        # With --eval_future, the accuracies of later tasks follow.
        printed = np.mean(result[int(self._is_told_task)][: len(self._train_sets)])
        is_printed = not self._is_told_task or self._dataset.SETTING == "class-il"
        self.end_task(float(printed) if is_printed else None, torch.cat(outputs) if whole else None)

    def loaders(self, role: str) -> Sequence[DataLoader[Any]]:
        tests = self._dataset.test_loaders[: len(self._train_sets)]
        if role == "test":
            return [self._as_evaluated(loader) for loader in tests]
        size, workers = tests[-1].batch_size, tests[-1].num_workers
        if role == "memory":
            return [DataLoader(exemplars, size) for exemplars in self._exemplars()]
        datasets = self._train_sets[-1:] if role == "task" else self._train_sets[:-1]
        if any(dataset is None for dataset in datasets):
            raise UnmeasurableError("the training set has no `data` and `targets`")
        return [DataLoader(dataset, size, num_workers=workers) for dataset in datasets]

    @torch.no_grad()
    def predict(self, loader: DataLoader[Any], place: int) -> Any:
        model, task = self.learner, [place] if self._is_told_task else []
        model.net.eval()
        return torch.cat([model(batch[0].to(model.device), *task).cpu() for batch in loader])

    def features(self, loader: DataLoader[Any]) -> Any:
        net, device = self.learner.net, self.learner.device
        net.eval()
        return torch.cat([net(batch[0].to(device), returnt="features").cpu() for batch in loader])

    def _as_evaluated(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """Keep the few batches that --debug_mode scores."""
        if not getattr(self.learner.args, "debug_mode", False):
            return loader
        size = loader.batch_size or 1
        count = min(len(self.labels(loader.dataset)), (self.learner.get_debug_iters() + 1) * size)
        return DataLoader(Subset(loader.dataset, range(count)), size)

    def _training_set(self) -> Any:
        """Put the task's training examples in a copy of its test set, as --validation does."""
        try:
            train = self._dataset.train_loader.dataset
            test = self._dataset.test_loaders[-1].dataset
            prepared = copy.copy(vars(test).get("dataset", test))  # from within Mammoth's wrapper
            for name in ("data", "targets"):
                getattr(prepared, name)
                setattr(prepared, name, getattr(train, name))
        except AttributeError:
            return None
        return prepared

    def _exemplars(self) -> list[TensorDataset]:
        """Return the buffer's images of earlier classes, normalised as test images are."""
        buffer: Any = getattr(self.learner, "buffer", None)
        if not hasattr(buffer, "examples") or len(self._train_sets) == 1:
            return []
        if self._scenario == "domain" or not hasattr(buffer, "labels"):
            raise UnmeasurableError("the buffer does not say each image's class and task")
        count = min(getattr(buffer, "num_seen_examples", len(buffer.labels)), len(buffer.labels))
        labels = buffer.labels[:count].cpu().long()
        old = (labels >= 0) & (labels < self._known)
        if not old.any():
            return []
        images = buffer.examples[:count].cpu()[old]
        shape = self._dataset.test_loaders[-1].dataset[0][0].shape
        if images.shape[1:] != shape or images.min() < 0 or images.max() > 1:
            raise UnmeasurableError(
                "the buffer does not hold plain images of the test images' size"
            )
        normalise = self._dataset.get_normalization_transform()
        if normalise is not None:
            images = torch.stack([normalise(image) for image in images])
        return [TensorDataset(images, labels[old])]

    def _class_names(self) -> list[Any]:
        try:
            with undisturbed(self._dataset):
                names = list(self._dataset.get_class_names())
            if len(set(names)) == len(names) >= self._total:
                return names
        except Exception:  # many data sets name no classes
            pass
        args = self.learner.args
        if getattr(args, "permute_classes", False):
            return list(np.argsort(args.class_order))
        return list(range(self._total))
