"""`Adapter`: what stabgap must be taught about a code base."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, Subset

from . import hooks, updates
from .run import Run, UnmeasurableError
from .updates import Watcher


class Adapter:
    """Tells stabgap when a code base's runs and tasks begin and end, and how it predicts.

    Set `watches`, and write `watch`, `loaders` and `predict`; add `features` for the classifiers
    that need them. Labels count from 0, in the order in which tasks bring their classes. An error
    in any of these methods is reported, and never reaches the code base.
    """

    watches: str
    """The function that begins a run, as `module:function` or `module:Class.method`."""
    learner: Any
    """What `begin_run` was given."""
    label_position = 1
    """Where an example's label is, among what a data set returns."""
    sees_updates = False
    """Whether the adapter itself calls the run's `update` and `end_epoch`."""

    def watch(self, *args: Any, **kwargs: Any) -> Watcher:
        """Surround a call of the watched function, which `result = yield` makes."""
        raise NotImplementedError("the adapter has no `watch` method")

    def loaders(self, role: str) -> Sequence[DataLoader[Any]]:
        """Return loaders of examples as they are prepared for testing.

        Args:
            role: "test" is the test examples of every task so far. The others are training
                examples: "task" of the present task, "memory" the exemplars of earlier tasks, and
                "earlier" all examples of earlier tasks. In the domain scenario, "test" and
                "earlier" have one loader for each task.
        """
        raise NotImplementedError("the adapter has no `loaders` method")

    def predict(self, loader: DataLoader[Any], place: int) -> Any:
        """Return the method's answers: a row of scores or a predicted label for each example.

        Args:
            loader: Gives some or all of the batches of a test loader.
            place: That test loader's place in its list, from 0.
        """
        raise NotImplementedError("the adapter has no `predict` method")

    def features(self, loader: DataLoader[Any]) -> Any:
        """Return a row of features for each example of the loader."""
        raise UnmeasurableError("the adapter has no `features` method")

    def network(self) -> nn.Module:
        """Return the network. A step of an optimiser is an update only if it trains this."""
        network: nn.Module = self.learner
        return network

    def labels(self, dataset: Any) -> Any:
        """Return the label of each of a data set's examples."""
        if isinstance(dataset, Subset):
            return np.asarray(self.labels(dataset.dataset))[np.asarray(dataset.indices, int)]
        if getattr(dataset, "target_transform", None) is None:
            for name in ("targets", "labels"):
                if hasattr(dataset, name):
                    return getattr(dataset, name)
        return [int(dataset[index][self.label_position]) for index in range(len(dataset))]

    def check_predictor(self, loader: DataLoader[Any], trained: set[int]) -> None:
        """Raise an error if the method has no predictor in mid-task. Its changes are undone.

        Args:
            loader: Gives one batch of test examples.
            trained: The `id` of each parameter that the task's first update trained.
        """
        self.predict(loader, 0)

    def wrap(self, owner: Any, name: str, hook: hooks.Hook) -> None:
        """Surround each call of a class's method or a module's function, as `watch` does."""
        hooks.wrap(owner, name, hook, updates.fault)

    def begin_run(
        self,
        learner: Any,
        *,
        method: str,
        seed: int | None,
        settings: Mapping[str, Any] | None = None,
        data: str | None = None,
        scenario: str = "class",
        tasks: int | None = None,
        classes: int | None = None,
    ) -> None:
        """Begin a run, and end the one before it.

        Args:
            learner: The object that holds the network. stabgap restores its attributes after each
                evaluation. If it is not itself the network, write `network`.
            method: The method's name, which is the run's variant by default.
            seed: The run's seed.
            settings: Stored with the run. Leave out whatever differs from seed to seed.
            data: The data set's name.
            scenario: "class", "task" or "domain".
            tasks: How many tasks there will be. The run then ends with the last.
            classes: How many classes there will be, which sizes the step series' set of examples.
        """
        self.end_run()
        self.learner = learner
        described = {"method": method, "settings": dict(settings or {}), "data": data}
        shape = {"scenario": scenario, "tasks": tasks, "classes": classes}
        Run.begin(self, {"code_base": type(self).__name__, "seed": seed, **described, **shape})

    def begin_task(self, class_names: Sequence[Any]) -> None:
        """Begin the next task, which brings the classes of these names."""
        if self.run:
            self.run.begin_task([str(name) for name in class_names])

    def end_task(self, printed: float | None = None, answers: Any = None) -> None:
        """Evaluate at the end of the task.

        Args:
            printed: The accuracy that the code base prints, in percent. Measuring stops if the
                head's differs.
            answers: What `predict` would return for all test examples, if that is at hand.
        """
        if self.run:
            self.run.end_task(printed, answers)

    def end_run(self) -> None:
        """End the run, which has finished if its last task has ended."""
        if self.run:
            self.run.end()

    @property
    def run(self) -> Run | None:
        """The run that this adapter is measuring."""
        run = updates.state.run
        return run if run and run.adapter is self else None
