"""Analyses read the stored stages, so they can follow training or come much later."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stabgap.analysis.cka import compare
from stabgap.analysis.probe import probe
from stabgap.analysis.tsne import tsne
from stabgap.data.prepare import RunData, prepare
from stabgap.errors import DataError
from stabgap.events import Event, Row
from stabgap.nets.net import Net
from stabgap.spec.sections import RunSpec
from stabgap.training.files import Tensors
from stabgap.training.stages import rebuild

Read = Callable[[str], Generator[Event, None, tuple[Tensors, dict[str, Any]]]]


def analyse(
    spec: RunSpec,
    data: RunData,
    root: Path,
    read: Read,
    weights: dict[int, str],
    kinds: Sequence[str],
    reference: dict[str, Any] | None = None,
) -> Iterator[Event]:
    """CKA is against the first stage, or against the `reference` run's `task`, stored at `path`."""
    device, stages = data.train.device, sorted(weights)

    def stage(path: str) -> Generator[Event, None, tuple[RunSpec, Net]]:
        return rebuild(*(yield from read(path)), device)

    _, first = yield from stage(weights[stages[0]])
    against, inputs = first, (data.test, data.test)
    source: Row = {"reference_run_id": None, "reference_task": stages[0]}
    if reference:
        other, against = yield from stage(reference["path"])
        inputs = (data.test, _as_seen_by(other, spec, data, root).test)
        source = {"reference_run_id": reference["run_id"], "reference_task": reference["task"]}

    for done, task in enumerate(stages):
        fraction = done / len(stages)
        yield Event(
            "progress",
            {"task": task, "tasks": stages[-1], "phase": "analysis", "fraction": fraction},
        )
        started = time.perf_counter()
        net = first if task == stages[0] else (yield from stage(weights[task]))[1]
        tables: dict[str, list[Row]] = {}
        if "probe" in kinds:
            tables["probes"] = probe(spec, data, net, task)
        if "cka" in kinds:
            rows = compare(spec, net, against, inputs, data.test.of_classes(data.classes_of(1)))
            tables["cka"] = [{"task": task} | source | row for row in rows]
        if "tsne" in kinds and task == stages[-1]:
            tables["tsne"] = tsne(spec, data, {stages[0]: first, task: net})
        tables["stages"] = [{"task": task, "analysis_seconds": time.perf_counter() - started}]
        yield Event("analysis", tables)


def _as_seen_by(other: RunSpec, spec: RunSpec, data: RunData, root: Path) -> RunData:
    """This run's images, with the other run's preprocessing."""
    looks = {key: getattr(other.data, key) for key in ("size", "resize", "mean", "std")}
    if all(getattr(spec.data, key) == value for key, value in looks.items()):
        return data
    restyled = spec.model_copy(update={"data": spec.data.model_copy(update=looks)})
    seen = prepare(restyled, root, data.train.device)
    if not np.array_equal(seen.test.labels, data.test.labels):
        raise DataError("the data changed while it was being read; try again.")
    return seen
