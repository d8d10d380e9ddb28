"""Avalanche's callbacks to a `Monitor`'s calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import SupervisedPlugin
from torch import Tensor
from torch.utils.data import DataLoader

from stabgap.errors import StabgapError
from stabgap.evaluation.entries import StatedEntries, as_stored, classifier_entries
from stabgap.evaluation.model_reader import ModuleOrName
from stabgap.evaluation.monitor import Monitor
from stabgap.integrations.avalanche import refusals
from stabgap.integrations.avalanche.memory import memory_of
from stabgap.integrations.avalanche.models import model_and_head
from stabgap.rows import MetricsRow
from stabgap.spec.schema import FIRST_CLASSIFIERS


class MonitorPlugin(SupervisedPlugin):  # type: ignore[misc]
    """Measures a strategy after each epoch, and writes a run folder for `stabgap import`.

    Each experience is a task. The run finishes when every class of `test_stream` has been
    trained, or at `close()`. `memory` takes the strategy and returns its replay images as a
    dataset, or None; Avalanche's own buffers are found without it. The rest is as for `Monitor`.
    """

    rows: list[MetricsRow]
    """The `metrics` rows so far."""

    def __init__(
        self,
        folder: str | Path | None,
        test_stream: Iterable[Any],
        *,
        name: str = "avalanche",
        variant: str | None = None,
        seed: int = 0,
        classifiers: StatedEntries = FIRST_CLASSIFIERS,
        metrics: StatedEntries = (),
        head: ModuleOrName | None = None,
        layers: Sequence[ModuleOrName] = (),
        memory: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        entries = classifier_entries(classifiers)
        self.rows = []
        self._tests = refusals.tests_of(test_stream)
        self._scores_head = any(entry.fit_on is None for entry in entries)
        self._variant, self._head, self._layers = variant, head, layers
        self._memory_of = memory
        self._new_monitor = partial(
            Monitor,
            folder,
            name=name,
            seed=seed,
            classifiers=[as_stored(entry) for entry in entries],
            metrics=metrics,
        )
        self._monitor: Monitor | None = None
        self._open = ExitStack()
        self._closed = self._copied = False
        self._trained: list[Any] = []
        self._classes: set[int] = set()

    def before_training(self, strategy: Any, **_: Any) -> None:
        # Last, so that other plug-ins have finished with the weights and the clock has ticked.
        # A new list, since Avalanche is walking the old one.
        strategy.plugins = [*(other for other in strategy.plugins if other is not self), self]

    def before_training_exp(self, strategy: Any, **_: Any) -> None:
        if self._copied:
            raise StabgapError(
                "this MonitorPlugin is a copy, as from a checkpoint, and a measured run cannot "
                "resume; start again with a new folder, or remove it from strategy.plugins."
            )
        refusals.require_measurable(strategy, len(self._trained), self._scores_head)
        new = refusals.new_classes(strategy.experience, self._classes, self._tested)
        if self._closed:
            raise StabgapError("this MonitorPlugin is closed; make a new one for a new run.")
        # Taken now: by the experience's end, most strategies have refilled it for the next.
        memory = (self._memory_of or memory_of)(strategy) if self._classes else None
        if self._monitor is None:  # not sooner, so that a refused strategy leaves no folder
            variant = type(strategy).__name__ if self._variant is None else self._variant
            self._monitor = self._open.enter_context(self._new_monitor(variant=variant))
        self._monitor.begin_task(new)
        self._memory, self._old, self._epoch = memory, self._classes, 0
        self._classes = self._classes | new
        self._trained.append(strategy.experience.dataset)

    def after_training_epoch(self, strategy: Any, num_workers: int = 0, **_: Any) -> None:
        # The last epoch waits for the experience's end, where weights may still change.
        if (epoch := strategy.clock.train_exp_epochs) < strategy.train_epochs:
            self._observe(strategy, epoch, num_workers, task_end=False)

    def after_training_exp(self, strategy: Any, num_workers: int = 0, **_: Any) -> None:
        self._observe(strategy, self._epoch + 1, num_workers, task_end=True)
        if self._classes == self._tested:
            self.close()

    def close(self) -> None:
        """Mark the run as finished. Leaving a `with` block does this."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._closed = True
        self._open.__exit__(*error)

    def __getstate__(self) -> dict[str, Any]:
        """Avalanche's checkpoints pickle the plug-ins, and must not take the open folder."""
        return {"rows": self.rows, "_copied": True, "_open": ExitStack()}

    @property
    def _tested(self) -> set[int]:
        return set().union(*(classes for classes, _ in self._tests))

    def _observe(self, strategy: Any, epoch: int, workers: int, *, task_end: bool) -> None:
        assert self._monitor is not None
        # Both default to 1, and many set only the first.
        size = max(strategy.train_mb_size, strategy.eval_mb_size)
        read = partial(_batches, size=size, workers=workers)
        tests = [dataset for classes, dataset in self._tests if classes & self._classes]
        memory = [] if self._memory is None else [self._memory]
        model, head = model_and_head(strategy.model)
        self.rows += self._monitor.observe_model(
            model,
            step=strategy.clock.train_iterations,
            epoch=epoch,
            task_end=task_end,
            test=read(tests, self._classes),
            # Old classes only, since some buffers already hold some of the experience's images.
            available=chain(read(self._trained[-1:], self._classes), read(memory, self._old)),
            seen=read(self._trained, self._classes),
            head=head if self._head is None else self._head,
            layers=self._layers,
        )
        self._epoch = epoch


def _batches(
    datasets: Iterable[Any], classes: set[int], *, size: int, workers: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Lazy, so that the loaders draw their seeds while the Monitor guards the random state."""
    for dataset in datasets:
        plain = dataset.eval() if isinstance(dataset, AvalancheDataset) else dataset
        collate = getattr(plain, "collate_fn", None)
        for images, labels, *_ in DataLoader(plain, size, num_workers=workers, collate_fn=collate):
            if (kept := torch.isin(labels, labels.new_tensor([*classes]))).any():
                yield images[kept], labels[kept]
