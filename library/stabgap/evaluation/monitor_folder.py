"""Where a Monitor's events go: to its run folder, and to a function of the user's."""

import platform
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from stabgap import __version__, registry
from stabgap.errors import StabgapError
from stabgap.runs.events import (
    DropPartRow,
    EvaluationData,
    Event,
    ScalarRow,
    StartedData,
    SwitchRow,
    typed,
)
from stabgap.runs.folder import RunFolder

_KEPT = ("switches", "drop_parts", "scalars")
"""The tables that a user can read from the Monitor itself."""
_UNKNOWN_COSTS = ("parameters", "gmacs", "memory_images", "train_seconds", "eval_seconds")


class Tables:
    """The rows so far that a Monitor's calls do not return. Its plug-ins have them too."""

    def _rows(self, table: str) -> list[Any]:
        raise NotImplementedError

    @property
    def switches(self) -> list[SwitchRow]:
        """A row for each classifier, series and ended task after the first."""
        return self._rows("switches")

    @property
    def drop_parts(self) -> list[DropPartRow]:
        """The parts of the head's fall at each evaluation."""
        return self._rows("drop_parts")

    @property
    def scalars(self) -> list[ScalarRow]:
        """The values of `metrics`, the losses, and the gradient trace."""
        return self._rows("scalars")


class Recorder:
    """Passes events on. It holds back the latest step evaluation, which an epoch's may replace.

    Args:
        path: The run folder, or None.
        header: Its `name`, `variant`, `seed` and `spec`.
        plugins: The kind and name of each classifier and metric.
        on_event: Is called with each event after the folder has it.
        resume: What `state_dict` returned, if the run goes on from there.
    """

    def __init__(
        self,
        path: str | Path | None,
        header: Mapping[str, Any],
        plugins: Iterable[tuple[str, str]],
        on_event: Callable[[Event], object] | None,
        resume: Mapping[str, Any] | None,
    ) -> None:
        self._on_event, self._folder = on_event, None
        self._held: EvaluationData | None = resume["held"] if resume else None
        self._kept: dict[str, list[Any]] = resume["kept"] if resume else {t: [] for t in _KEPT}
        if path is not None and resume is None:
            self._folder = RunFolder.create(path, **header)
            self._folder.append(typed("started", started_data(plugins)))
        elif path is not None and resume is not None:
            if resume["mark"] is None:
                raise StabgapError("resume is the state of a Monitor without a folder; give None.")
            self._folder = RunFolder.reopen(path, resume["mark"])

    @property
    def has_folder(self) -> bool:
        return self._folder is not None

    def add_classes(self, task: int, names: Iterable[str]) -> None:
        if self._folder:
            self._folder.add_classes(task, names)

    def add_step(self, tables: EvaluationData) -> None:
        self._release()
        self._held = tables

    def add_epoch(self, tables: EvaluationData, *, replaces_step: bool) -> None:
        if replaces_step:
            self._held = None
        self.add(typed("evaluation", tables))

    def end_task(self, task: int) -> None:
        stage: Any = {"task": task} | dict.fromkeys(_UNKNOWN_COSTS)
        self.add(typed("stage", {"stages": [stage]}))

    def add(self, event: Event) -> None:
        self._release()
        if self._folder:
            self._folder.append(event)
        for table, rows in self._kept.items():
            rows += event.data.get(table, ())
        if self._on_event:
            self._on_event(event)

    def state_dict(self) -> dict[str, Any]:
        mark = self._folder.mark() if self._folder else None
        return {"mark": mark, "held": self._held, "kept": self._kept}

    def rows(self, table: str) -> list[Any]:
        held: Any = self._held or {}
        return [*self._kept[table], *held.get(table, ())]

    def close(self, error: BaseException | None, *, complete: bool) -> None:
        try:
            self._release()
            if self._folder and error is None and complete:
                self._folder.append(typed("finished", {}))
            elif self._folder and isinstance(error, Exception):
                self._folder.fail(error)  # an interrupted run is unfinished, and has not failed
        finally:
            if self._folder:
                self._folder.close()

    def _release(self) -> None:
        held, self._held = self._held, None
        if held:
            self.add(typed("evaluation", held))


def started_data(plugins: Iterable[tuple[str, str]]) -> StartedData:
    """Describe this process, and the plug-ins among these kinds and names."""
    digests = {f"{kind} {name}": registry.find(kind, name).digest for kind, name in plugins}
    return {
        "checkpoint": None,
        "classes": [],
        "node": platform.node(),
        "device": "unknown",
        "threads": torch.get_num_threads(),
        "versions": {
            "stabgap": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        },
        "plugins": {name: digest for name, digest in digests.items() if digest},
    }
