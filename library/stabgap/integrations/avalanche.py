"""stabgap's measurements for an Avalanche strategy. Only `MonitorPlugin` is public."""

# ruff: noqa: E402

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from stabgap.errors import DataError, StabgapError, some
from stabgap.evaluation.entries import StatedEntries, as_stored, classifier_entries
from stabgap.evaluation.model_reader import ModuleOrName
from stabgap.evaluation.monitor import Monitor
from stabgap.evaluation.monitor_batches import TaskLoader
from stabgap.evaluation.monitor_folder import Tables
from stabgap.evaluation.monitor_steps import StepSeries
from stabgap.integrations.extras import require_extra
from stabgap.runs.events import MetricsRow
from stabgap.spec.schema import FIRST_CLASSIFIERS

require_extra(__name__, "avalanche", "avalanche")

from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.benchmarks.utils import AvalancheDataset, concat_datasets
from avalanche.core import SupervisedPlugin
from avalanche.distributed import DistributedHelper
from avalanche.models import (
    FeatureExtractorModel,
    IncrementalClassifier,
    MultiTaskModule,
    SCRModel,
    TrainEvalModel,
)
from avalanche.models.cosine_layer import CosineIncrementalClassifier, CosineLinear
from avalanche.training.plugins import AGEMPlugin, CoPEPlugin, GEMPlugin, GSS_greedyPlugin
from avalanche.training.storage_policy import ExemplarsBuffer
from avalanche.training.supervised import (
    Cumulative,
    ExpertGateStrategy,
    FeatureReplay,
    JointTraining,
)
from avalanche.training.supervised.icarl import _ICaRLPlugin
from avalanche.training.supervised.strategy_wrappers import AETraining, VAETraining
from avalanche.training.templates import SupervisedTemplate

__all__ = ["MonitorPlugin"]


class MonitorPlugin(Tables, SupervisedPlugin):  # type: ignore[misc]
    """Measures a strategy after each epoch and just after each switch, for `stabgap import`.

    Each experience is a task. The run finishes when every class of `test_stream` has been
    trained, or at `close()`.

    Args:
        folder: Where the run is written, or None.
        test_stream: The benchmark's whole test stream.
        name: As for `Monitor`, as are `variant`, `seed`, `classifiers`, `metrics`, `step_series`
            and `explain`. The variant is by default the strategy's class name.
        head: As for `Monitor.observe_model`, as is `layers`.
        memory: Takes the strategy, and returns its replay images as a dataset, or None if it has
            none. Avalanche's own buffers are found without it.
    """

    rows: list[MetricsRow]
    """The `metrics` rows of the epoch series so far."""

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
        step_series: StepSeries = True,
        explain: bool = False,
        head: ModuleOrName | None = None,
        layers: Sequence[ModuleOrName] = (),
        memory: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        entries = classifier_entries(classifiers)
        self.rows = []
        self._tests = _tests_of(test_stream)
        self._scores_head = any(entry.fit_on is None for entry in entries)
        self._reads_memory = any(entry.fit_on == "available" for entry in entries)
        self._variant, self._head, self._layers = variant, head, layers
        self._memory_of = memory
        self._new_monitor = partial(
            Monitor,
            folder,
            name=name,
            seed=seed,
            classifiers=[as_stored(entry) for entry in entries],
            metrics=metrics,
            step_series=step_series,
            explain=explain,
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

    def before_training_exp(self, strategy: Any, num_workers: int = 0, **_: Any) -> None:
        if self._copied:
            raise StabgapError(
                "this MonitorPlugin is a copy, as from a checkpoint, and a measured run cannot "
                "resume; start again with a new folder, or remove it from strategy.plugins."
            )
        _require_measurable(strategy, len(self._trained), self._scores_head)
        if self._reads_memory and self._memory_of is None:
            _require_known_memory(strategy)
        new = _new_classes(strategy.experience, self._classes, self._tested)
        if self._closed:
            raise StabgapError("this MonitorPlugin is closed; make a new one for a new run.")
        # Taken now: by the experience's end, most strategies have refilled it for the next.
        memory = (self._memory_of or _memory_of)(strategy) if self._classes else None
        if self._monitor is None:  # not sooner, so that a refused strategy leaves no folder
            variant = type(strategy).__name__ if self._variant is None else self._variant
            self._monitor = self._open.enter_context(self._new_monitor(variant=variant))
        self._monitor.begin_task(new)
        old, self._classes, self._epoch = self._classes, self._classes | new, 0
        self._trained.append(strategy.experience.dataset)
        self._loaders = self._task_loaders(strategy, memory, old, num_workers)

    def after_training_iteration(self, strategy: Any, **_: Any) -> None:
        assert self._monitor is not None
        if self._monitor.has_step_series and self._monitor.is_due(strategy.clock.train_iterations):
            self._observe(strategy, cadence="step")

    def after_training_epoch(self, strategy: Any, **_: Any) -> None:
        # The last epoch waits for the experience's end, where weights may still change.
        if strategy.clock.train_exp_epochs < strategy.train_epochs:
            self.rows += self._observe(strategy)
            self._epoch += 1

    def after_training_exp(self, strategy: Any, **_: Any) -> None:
        self.rows += self._observe(strategy, task_end=True)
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
        return {"rows": self.rows, "_copied": True, "_monitor": None, "_open": ExitStack()}

    def _rows(self, table: str) -> list[Any]:
        return self._monitor._rows(table) if self._monitor else []

    @property
    def _tested(self) -> set[int]:
        return set().union(*(classes for classes, _ in self._tests))

    def _task_loaders(
        self, strategy: Any, memory: Any, old: set[int], workers: int
    ) -> dict[str, Any]:
        # Both default to 1, and many set only the first.
        size = max(strategy.train_mb_size, strategy.eval_mb_size)
        read, classes = partial(_batches, size=size, workers=workers), self._classes
        tests = [dataset for tested, dataset in self._tests if tested & classes]
        replayed = [] if memory is None else [memory]
        return {
            "test": TaskLoader(partial(read, tests, classes)),
            # Old classes only, since some buffers already hold some of the experience's images.
            "available": TaskLoader(
                lambda: chain(read(self._trained[-1:], classes), read(replayed, old))
            ),
            "seen": TaskLoader(partial(read, self._trained, classes)),
        }

    def _observe(self, strategy: Any, **when: Any) -> list[MetricsRow]:
        assert self._monitor is not None
        model, head = _model_and_head(strategy.model)
        return self._monitor.observe_model(
            model,
            step=strategy.clock.train_iterations,
            epoch=self._epoch + 1,
            head=head if self._head is None else self._head,
            layers=self._layers,
            **self._loaders,
            **when,
        )


def _batches(
    datasets: Iterable[Any], classes: set[int], *, size: int, workers: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches lazily, so that the loaders draw their seeds inside the Monitor's guard."""
    for dataset in datasets:
        plain = dataset.eval() if isinstance(dataset, AvalancheDataset) else dataset
        collate = getattr(plain, "collate_fn", None)
        for images, labels, *_ in DataLoader(plain, size, num_workers=workers, collate_fn=collate):
            if (kept := torch.isin(labels, labels.new_tensor([*classes]))).any():
                yield images[kept], labels[kept]


# Where the features are

_HEADS = (IncrementalClassifier, CosineIncrementalClassifier, CosineLinear)


def _model_and_head(model: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """Find the head. If it is None, the Monitor takes the last linear layer, and checks it."""
    if isinstance(model, TrainEvalModel | FeatureExtractorModel):
        # The trained head: an `eval_classifier` learns a class only when its experience ends.
        names = ("feature_extractor", "train_classifier")
        parts = OrderedDict((name, getattr(model, name)) for name in names)
        return nn.Sequential(parts), parts["train_classifier"]
    return model, next((m for m in model.modules() if isinstance(m, _HEADS)), None)


# Where the replay images are

_FIX = "give MonitorPlugin memory=, a function from the strategy to a dataset of its replay images"
_WITH_A_STORE = (Cumulative, AGEMPlugin, GEMPlugin, GSS_greedyPlugin, _ICaRLPlugin)


def _require_known_memory(strategy: Any) -> None:
    """Refuse a user's strategy or plug-in that may keep replay images where they are not found."""
    holders = [strategy, *strategy.plugins]
    if any(isinstance(holder, _WITH_A_STORE) or [*_policies(holder)] for holder in holders):
        return
    known = ("avalanche.", "stabgap.")
    if foreign := [holder for holder in holders if not type(holder).__module__.startswith(known)]:
        raise StabgapError(
            f"found no replay buffer in {_names(foreign)}, and cannot tell whether it keeps one "
            f"elsewhere; {_FIX}, or memory=lambda strategy: None if it has none."
        )


def _memory_of(strategy: Any) -> Any:
    """Return the replay images as a dataset that later training does not change, or None."""
    holders = [strategy, *strategy.plugins]
    policies = {id(p): (holder, p.buffer) for holder in holders for p in _policies(holder)}
    found = [*policies.values(), *((holder, _store_of(holder)) for holder in holders)]
    found = [(holder, images) for holder, images in found if images is not None]
    if len(found) > 1:
        raise StabgapError(
            f"the strategy has {len(found)} replay buffers, in "
            f"{_names(holder for holder, _ in found)}; {_FIX}."
        )
    return found[0][1] if found else None


def _policies(holder: Any) -> Iterator[Any]:
    if isinstance(holder, FeatureReplay):  # its buffer holds features
        return
    for value in vars(holder).values():
        policy = getattr(value, "storage_policy", value)  # MER and La-MAML wrap theirs
        if isinstance(policy, ExemplarsBuffer):
            yield policy


def _store_of(holder: Any) -> Any:
    match holder:
        case Cumulative():
            return holder.dataset
        case AGEMPlugin():
            return concat_datasets(holder.buffers)
        case GEMPlugin():
            return _copied(holder.memory_x.values(), holder.memory_y.values())
        case GSS_greedyPlugin():
            filled = holder.ext_mem_list_current_index
            return _copied([holder.ext_mem_list_x[:filled]], [holder.ext_mem_list_y[:filled]])
        case _ICaRLPlugin():
            return _copied(holder.x_memory, map(torch.tensor, holder.y_memory))
    return None


def _copied(images: Iterable[Tensor], labels: Iterable[Tensor]) -> TensorDataset:
    return TensorDataset(torch.cat([*images]).cpu(), torch.cat([*labels]).cpu())


def _names(holders: Iterable[Any]) -> str:
    return " and ".join(type(holder).__name__ for holder in holders)


# What would be measured wrongly

_ONE_HEAD = "use one head for all classes, such as IncrementalClassifier"
_REFUSED = {
    JointTraining: "trains all experiences as one; use Cumulative as an upper bound",
    ExpertGateStrategy: f"has a model for each task; {_ONE_HEAD}",
    AETraining: "trains no classifier; measure the strategy that does",
    VAETraining: "trains no classifier; measure the strategy that does",
    MultiTaskModule: f"is a multi-task module, which is told each image's task; {_ONE_HEAD}",
    SCRModel: "trains a projection and no head; give its features to Monitor.observe",
}
_INCREMENTAL = "stabgap measures class-incremental runs, where each class is in one experience."


def _require_measurable(strategy: Any, measured: int, scores_head: bool) -> None:
    """Refuse a strategy that cannot be measured. `measured` counts the experiences seen so far."""
    name = type(strategy).__name__
    for part in (strategy, *strategy.model.modules()):
        for kind, reason in _REFUSED.items():
            if isinstance(part, kind):
                raise StabgapError(f"{type(part).__name__} {reason}.")
    if _overrides(strategy, SupervisedTemplate, "forward", "eval_epoch"):
        raise StabgapError(
            f"{name} predicts by its own forward or eval_epoch, so the model's output may not be "
            "its logits; give its features and logits to Monitor.observe."
        )
    for plugin in strategy.plugins if scores_head else ():
        hooks = ("before_eval_forward", "after_eval_forward")
        if isinstance(plugin, CoPEPlugin) or _overrides(plugin, SupervisedPlugin, *hooks):
            raise StabgapError(
                f"{type(plugin).__name__} can change predictions outside the model, where head "
                "would miss it; leave head out of classifiers, or use Monitor.observe."
            )
    if DistributedHelper.is_distributed:
        raise StabgapError("distributed training cannot be measured; train in one process.")
    if (trained := strategy.clock.train_exp_counter) != measured:
        raise StabgapError(
            f"{name} has trained {trained} experiences, and this MonitorPlugin has seen "
            f"{measured}; give each strategy a new one, before it trains."
        )


def _new_classes(experience: Any, old: set[int], tested: set[int]) -> set[int]:
    if isinstance(experience, OnlineCLExperience):
        raise DataError(
            "an online stream's experiences are not tasks; train on the stream that it was "
            "split from, with train_epochs=1."
        )
    classes = _classes_of("the experience", experience)
    if repeated := classes & old:
        raise DataError(f"the experience repeats the classes {_listed(repeated)}; {_INCREMENTAL}")
    if absent := classes - tested:
        raise DataError(
            f"test_stream has no images of the classes {_listed(absent)}; give the whole test "
            "stream of the benchmark that you train on."
        )
    return classes


def _tests_of(stream: Any) -> list[tuple[set[int], Any]]:
    """Return each test experience's classes and dataset."""
    tests: list[tuple[set[int], Any]] = []
    earlier: set[int] = set()
    for experience in stream if isinstance(stream, Iterable) else [stream]:
        classes = _classes_of("test_stream", experience)
        if repeated := classes & earlier:
            raise DataError(f"test_stream repeats the classes {_listed(repeated)}; {_INCREMENTAL}")
        earlier |= classes
        tests.append((classes, experience.dataset))
    return tests


def _classes_of(what: str, experience: Any) -> set[int]:
    targets = getattr(getattr(experience, "dataset", None), "targets", None)
    if targets is None:
        raise DataError(
            f"{what} gives a {type(experience).__name__}, which has no dataset with targets; "
            "use the streams of a classification benchmark, such as benchmark.test_stream."
        )
    return set(map(int, targets))


def _overrides(instance: Any, base: type, *methods: str) -> bool:
    kind = type(instance)
    return any(getattr(kind, name, None) not in (None, getattr(base, name)) for name in methods)


def _listed(classes: set[int]) -> str:
    return some(map(str, sorted(classes)))
