"""One attempt from start to end: load or resume, train every task, save, analyse."""

import platform
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torchvision

from stabgap import __version__
from stabgap.data.fetch import fetch
from stabgap.data.prepare import RunData, prepare
from stabgap.data.source import Indices
from stabgap.errors import SpecError, StabgapError, some
from stabgap.events import Event, log, typed
from stabgap.learning.memory import quota
from stabgap.resolve.catalog import load_plugins, plugin_digests
from stabgap.resolve.runs import check_method, resolve_stored
from stabgap.resolve.weights import with_weights_located
from stabgap.rows import ArtifactData, ArtifactKind, ClassRow, StartedData
from stabgap.spec.sections import RunSpec
from stabgap.training import notice, sharing
from stabgap.training.analyses import analyse
from stabgap.training.devices import device_name, precision_on
from stabgap.training.files import DamagedError, Files, Saved, pack
from stabgap.training.fingerprints import check_same_data, fingerprints
from stabgap.training.frozen import FrozenFile
from stabgap.training.job import Job
from stabgap.training.loop import Loop, Pause
from stabgap.training.outages import patiently
from stabgap.training.weights import task_weights

T = TypeVar("T")


class Attempt:
    """Owns the job's files. The loop knows nothing of them."""

    def __init__(self, job: Job) -> None:
        self._job, self.spec = job, _resolved_here(job)
        self._files = Files(job.artifacts) if job.artifacts else None
        self._weights = dict(job.weights)
        self._frozen = FrozenFile(job.folder)
        self._saved_at = time.monotonic()

    def events(self) -> Iterator[Event]:
        job, spec, root = self._job, self.spec, Path(self._job.data_root)
        yield from map(log, fetch(spec.data, root))
        data = prepare(spec, root, torch.device(job.device))
        check_method(spec, data.sizes)
        kinds, reference = spec.analysis, None
        if job.analysis is not None:
            yield _started(spec, data, None)
            kinds, reference = job.analysis["kinds"], job.analysis.get("reference")
        else:
            if not (yield from self._train(data)):
                return
            if kinds:
                yield typed("trained", {})
        if kinds:
            yield from analyse(spec, data, root, self._read, self._weights, kinds, reference)
        yield typed("finished", {})

    def _train(self, data: RunData) -> Generator[Event, None, bool]:
        """Whether it reached the last task's end."""
        job, spec, files = self._job, self.spec, self._files
        loop = Loop(spec, data, torch.device(job.device), stored=files is not None)
        checkpoint, notes = yield from self._resume(loop, data)
        yield _started(spec, data, checkpoint)
        yield from notes
        yield log(_summary(spec, data))
        if files and job.resumable:
            loop.wants_pause = self._checkpoint_due if spec.training.online else notice.given
        yield from map(log, loop.learner.net.backbone.notes)
        yield from (log(note, "warning") for note in data.notes + _short_classes(spec, data))
        for number in range(loop.place.task + loop.place.ended, loop.tasks + 1):
            if job.until_task and number > job.until_task:
                return False
            if number == 1 and checkpoint is None and files and job.shared:
                training = sharing.first_task(loop, data, files, job.shared)
            else:
                training = loop.train(number)
            for item in training:
                if not isinstance(item, Pause):
                    yield item
                elif self._checkpoint_due():
                    yield from self._checkpoint(loop, data)
            yield loop.close()
            keep, last = spec.keep_weights, number == loop.tasks
            if files and (keep == "all" or (keep == "last" and last) or spec.analysis):
                net, means = loop.learner.net, loop.evaluator.means
                saved = task_weights(spec, data, number, net, means, posted=job.spec)
                self._weights[number] = yield from self._save("weights", saved, loop)
            yield from self._checkpoint(loop, data)
        return True

    def _resume(
        self, loop: Loop, data: RunData
    ) -> Generator[Event, None, tuple[str | None, list[Event]]]:
        notes = []
        for path in self._job.checkpoints:
            try:
                tensors, header = yield from self._read(path)
            except DamagedError as error:
                notes.append(log(f"Cannot use a checkpoint: {error}", "warning"))
                continue
            check_same_data(header, self.spec, data, since="this run's checkpoint")
            loop.load_state_dict(tensors, header)
            self._frozen.resume(path, header)
            where = "the end" if loop.place.ended else f"epoch {loop.place.epoch}"
            where = f"step {loop.place.step}, inside {where}" if loop.underway else where
            return path, [*notes, log(f"Resumed from {where} of task {loop.place.task}.")]
        return None, notes and [*notes, log("No checkpoint is usable; starting again.", "warning")]

    def _checkpoint_due(self) -> bool:
        unsaved = time.monotonic() - self._saved_at
        return notice.given() or unsaved >= self.spec.training.checkpoint_seconds

    def _checkpoint(self, loop: Loop, data: RunData) -> Iterator[Event]:
        if self._files and self._job.resumable:
            tensors, header = loop.state_dict()
            yield from self._save("checkpoint", (tensors, header | fingerprints(data)), loop)
            self._saved_at = time.monotonic()

    def _save(self, kind: ArtifactKind, saved: Saved, loop: Loop) -> Generator[Event, None, str]:
        """The frozen weights go first, so that no rollback to a file can drop what it needs."""
        if content := self._frozen.due(loop.learner.net):
            self._frozen.path = yield from self._store("frozen", content, loop)
        return (yield from self._store(kind, pack(*self._frozen.without(*saved)), loop))

    def _store(self, kind: ArtifactKind, content: bytes, loop: Loop) -> Generator[Event, None, str]:
        at = loop.place
        name = f"{kind}-task{at.task}" + ("" if at.ended else f"-epoch{at.epoch}")
        name += f"-step{at.step}" if loop.underway else ""
        stem = f"{self._job.folder}/{name}".removeprefix("./")
        path = yield from self._with_files(lambda files: files.write(stem, content))
        stored = ArtifactData(
            kind=kind,
            path=path,
            bytes=len(content),
            task=at.task,
            epoch=at.epoch,
            task_end=at.ended,
        )
        if loop.underway:
            stored["step"] = at.step
        yield typed("artifact", stored)
        return path

    def _read(self, path: str) -> Generator[Event, None, Saved]:
        return self._with_files(lambda files: files.read(path))

    def _with_files(self, action: Callable[[Files], T]) -> Generator[Event, None, T]:
        files = self._files
        assert files is not None
        if self._job.patient:
            return (yield from patiently(lambda: action(files)))
        return action(files)


def _started(spec: RunSpec, data: RunData, checkpoint: str | None) -> Event:
    device = data.train.device
    versions = {"stabgap": __version__, "python": platform.python_version()}
    versions |= {"torch": str(torch.__version__), "torchvision": torchvision.__version__}
    facts = StartedData(
        checkpoint=checkpoint,
        classes=_classes(data),
        node=platform.node(),
        device=device_name(device),
        threads=torch.get_num_threads(),
        versions=versions,
        plugins=plugin_digests(spec),
        precision=precision_on(device, spec.training.precision),
        data=data.content,
        data_notes=data.notes,
    )
    return typed("started", facts)


def _classes(data: RunData) -> list[ClassRow]:
    """A class that several tasks test is listed under the first that trains on it."""
    met = np.repeat(np.arange(len(data.sizes)) + 1, data.sizes)
    train, test = _counts(data)
    return [
        ClassRow(task=int(task), name=name, train_images=int(train[n]), test_images=int(test[n]))
        for n, (task, name) in enumerate(
            zip(met if data.homes is None else data.homes, data.class_names, strict=True)
        )
    ]


def _counts(data: RunData) -> tuple[Indices, Indices]:
    """Each class's training and evaluated images, over all tasks."""
    return (
        np.bincount(data.train.labels[data.train_tasks > 0]),
        np.bincount(data.test.labels[data.test_tasks > 0]),
    )


def _summary(spec: RunSpec, data: RunData) -> str:
    (train, test), tasks = _counts(data), len(data.sizes)
    return (
        f"{len(data.class_names)} classes ({some(data.class_names)}) in {tasks} "
        f"task{'s' * (tasks > 1)}, with {train.sum():,} training and {test.sum():,} "
        f"{spec.evaluation.split} images."
    )


def _short_classes(spec: RunSpec, data: RunData) -> list[str]:
    counts, short = _counts(data)[0], []
    for task in range(1, len(data.sizes) + 1):
        classes = data.classes_of(task)
        least = quota(spec.memory, classes.stop) or 0
        short += [data.class_names[c] for c in classes if counts[c] < least]
    if not short or spec.memory.streams:
        return []
    return [f"The classes {some(short)} have fewer images than their quota and are kept whole."]


def _resolved_here(job: Job) -> RunSpec:
    failures = load_plugins(job.plugins)
    try:
        spec = resolve_stored(job.spec)
    except SpecError as error:
        if not job.patient and not failures:
            raise
        raise StabgapError(
            f"the worker {platform.node()} cannot run this spec. {error} "
            f"{'; '.join(failures)} Install the same plug-ins and version of stabgap there."
        ) from None
    return with_weights_located(spec, Path(job.data_root))
