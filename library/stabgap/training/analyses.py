"""Analyses read the stored weights, so they can follow training or come much later."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stabgap.data.images.prediction import PREPROCESSING_KEYS
from stabgap.data.task_stream import TaskStream, prepare
from stabgap.errors import DataError
from stabgap.evaluation.analysis.cka import compare
from stabgap.evaluation.analysis.probe import probe
from stabgap.evaluation.analysis.tsne import tsne
from stabgap.evaluation.batch_size import fit_to_memory
from stabgap.nets.net import Net
from stabgap.runs.events import AnalysisData, Event, typed
from stabgap.spec.schema import RunSpec
from stabgap.state_dicts import Saved
from stabgap.training.checkpoint import check_same_data, rebuild

Read = Callable[[str], Generator[Event, None, Saved]]
_HELD_BYTES = 1 << 28
"""Until their weights reach this, tasks share CKA's passes through the reference."""


def analyse(
    spec: RunSpec,
    data: TaskStream,
    root: Path,
    read: Read,
    weights: dict[int, str],
    kinds: Sequence[str],
    reference: dict[str, Any] | None = None,
) -> Iterator[Event]:
    """Run these `kinds` of analysis on the files in `weights`, and yield their rows.

    CKA compares with the first stored task, or with the `reference` run's `task`, at its `path`.
    """
    device, tasks = data.train.device, sorted(weights)

    def stored(task: int) -> Generator[Event, None, Net]:
        tensors, header = yield from read(weights[task])
        check_same_data(header, spec, data, since="this run stored its weights")
        _, net = rebuild(tensors, header, device)
        fit_to_memory(net, data.train, data.test)
        return net

    first = yield from stored(tasks[0])
    against, inputs = first, (data.test, data.test)
    reference_run, reference_task = None, tasks[0]
    if reference:
        tensors, header = yield from read(reference["path"])
        other, against = rebuild(tensors, header, device)
        seen = _as_seen_by(other, spec, data, root).test
        inputs = (data.test, seen.prepared_as(header["preprocessing"]))
        reference_run, reference_task = reference["run_id"], reference["task"]
    compared: Any = {"reference_run_id": reference_run, "reference_task": reference_task}

    def stored_together(left: list[int]) -> Generator[Event, None, dict[int, Net]]:
        nets: dict[int, Net] = {}
        for task in left:
            nets[task] = first if task == tasks[0] else (yield from stored(task))
            if "cka" not in kinds or _weight_bytes(nets.values()) >= _HELD_BYTES:
                break
        return nets

    held: dict[int, Net] = {}
    for done, task in enumerate(tasks):
        fraction = done / len(tasks)
        yield typed(
            "progress",
            {"task": task, "tasks": tasks[-1], "phase": "analysis", "fraction": fraction},
        )
        started = time.perf_counter()
        if not held:
            held = yield from stored_together(tasks[done:])
            cka = compare(spec, held, against, inputs, data.test_of(1)) if "cka" in kinds else {}
            seconds_each = (time.perf_counter() - started) / len(held)
            started = time.perf_counter()
        net, tables = held.pop(task), AnalysisData(stages=[])
        if "probe" in kinds:
            tables["probes"] = probe(spec, data, net, task)
        if "cka" in kinds:
            tables["cka"] = [{"task": task} | compared | row for row in cka[task]]
        if "tsne" in kinds and task == tasks[-1]:
            tables["tsne"] = tsne(spec, data, {tasks[0]: first, task: net})
        seconds = seconds_each + time.perf_counter() - started
        tables["stages"] = [{"task": task, "analysis_seconds": seconds}]
        yield typed("analysis", tables)


def _weight_bytes(nets: Iterable[Net]) -> int:
    return sum(weight.nbytes for net in nets for weight in (*net.parameters(), *net.buffers()))


def _as_seen_by(other: RunSpec, spec: RunSpec, data: TaskStream, root: Path) -> TaskStream:
    """Return this run's examples, with the other run's preprocessing."""
    looks = {key: getattr(other.data, key) for key in PREPROCESSING_KEYS}
    if all(getattr(spec.data, key) == value for key, value in looks.items()):
        return data
    restyled = spec.model_copy(update={"data": spec.data.model_copy(update=looks)})
    seen = prepare(restyled, root, data.train.device)
    if not np.array_equal(seen.test.labels, data.test.labels):
        raise DataError("the data changed while it was being read; try again.")
    return seen
