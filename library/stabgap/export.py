"""Using a trained model: `stabgap.load(path).predict(examples)`."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from stabgap import registry
from stabgap.data.kinds import kind_of
from stabgap.errors import DataError, SpecError, StabgapError
from stabgap.evaluation.classifiers.nmc import nmc_scores
from stabgap.nets.inference import freeze
from stabgap.resolve.catalog import load_plugins
from stabgap.runtime import float32_math, half_math
from stabgap.training.checkpoint import PROTOTYPES, read_file, rebuild

StoredClassifier = Literal["head", "nmc"]


class Model:
    """A run's network at the end of one task, with its prototypes and preprocessing."""

    def __init__(self, path: str | Path, device: str) -> None:
        try:
            tensors, header = read_file(Path(path).expanduser())
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}.") from None
        if PROTOTYPES not in tensors:
            raise DataError(f"{path} is a checkpoint; get a model with `stabgap export`.")
        failures = load_plugins()
        try:
            spec, net = rebuild(tensors, header, torch.device(device))
        except SpecError as error:
            if failures:  # which may be why its method is unknown
                raise StabgapError(f"{error} {'; '.join(failures)}") from None
            raise
        self._net = freeze(net)
        self.classes: list[str] = header["classes"]
        self.spec: dict[str, Any] = header["spec"]
        self.preprocessing: dict[str, Any] = header["preprocessing"]
        gives_task = registry.find("scenario", spec.scenario.name).component.gives_task
        self._sizes: list[int] | None = header["sizes"] if gives_task else None
        self._tf32 = spec.training.precision == "tf32"
        self._means = tensors[PROTOTYPES].to(device)
        self._kind = kind_of(spec.data)
        self._preprocessor = self._kind.preprocessor(
            spec.data, self.preprocessing, self._net.device
        )

    def predict(
        self, images: Any, classifier: StoredClassifier = "head", *, task: int | None = None
    ) -> list[str]:
        """Return the class name of each example.

        Args:
            images: The examples, of the kind that the run trained on: files, PIL images or a
                stack of unnormalised arrays; rows of unscaled numbers; or texts.
            classifier: "head", or "nmc" for the nearest class mean.
            task: The examples' task, from 1. Only a model of the scenario `task` takes it.
        """
        return [self.classes[best] for best in self.scores(images, classifier, task=task).argmax(1)]

    def scores(
        self, images: Any, classifier: StoredClassifier = "head", *, task: int | None = None
    ) -> np.ndarray:
        """Return the examples × classes scores of `predict`. Other tasks' classes get −∞."""
        if classifier not in ("head", "nmc"):
            raise ValueError(f"classifier={classifier!r} is not stored; use 'head' or 'nmc'.")
        outside = self._outside(task)
        features = torch.from_numpy(self.features(images)).to(self._net.device)
        head, means = self._net.head, self._means
        with self._precision():
            scores = head(features) if classifier == "head" else nmc_scores(features, means)
        return np.where(outside, -np.inf, scores.cpu().numpy())

    def features(self, images: Any) -> np.ndarray:
        """Return a row of the network's final features for each of `images`, as in `predict`."""
        with self._precision():
            rows = [self._net.features([x]).cpu() for x in self._preprocessor.batches(images)]
        return torch.cat(rows).numpy() if rows else np.zeros((0, self._net.head.dim), np.float32)

    def _outside(self, task: int | None) -> np.ndarray:
        """Mark the classes that an example of this task cannot be."""
        if self._sizes is None:
            if task is not None:
                raise ValueError(
                    f"task={task!r} has no use: this model is told no task; remove it."
                )
            return np.zeros(len(self.classes), bool)
        if isinstance(task, bool) or task not in range(1, len(self._sizes) + 1):
            raise ValueError(
                f"task={task!r}: this model tells only the classes of one task apart; "
                f"pass the {self._kind.noun}' task, from 1 to {len(self._sizes)}."
            )
        return np.asarray(np.repeat(np.arange(len(self._sizes)) + 1, self._sizes) != task)

    def _precision(self) -> AbstractContextManager[object]:
        """TF32's settings are the whole process's, so a model on the CPU leaves them alone."""
        if self._net.device.type == "cuda":
            return float32_math(tf32=self._tf32)
        return half_math(self._net.device, self._net.precision)


def load(path: str | Path, device: str = "cpu") -> Model:
    """Open a file written by `stabgap export`, or a task's weights from `train`.

    Args:
        path: The file.
        device: Where the model runs, such as "cpu" or "cuda".
    """
    return Model(path, device)
