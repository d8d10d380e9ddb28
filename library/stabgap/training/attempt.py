"""One attempt at a job from start to end: load or resume, train each task, save, analyse."""

import platform
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torchvision

from stabgap import __version__
from stabgap.data.sets.published import fetch
from stabgap.data.task_stream import TaskStream, prepare
from stabgap.errors import SpecError, StabgapError, some
from stabgap.gpu_faults import naming_gpu_errors
from stabgap.methods.memory import quota
from stabgap.methods.softmax import refuse_one_class_tasks
from stabgap.resolve.catalog import load_plugins, plugin_digests
from stabgap.resolve.runs import check_method, resolve_stored
from stabgap.resolve.weights import with_weights_located
from stabgap.runs.events import ArtifactData, ArtifactKind, ClassRow, Event, StartedData, log, typed
from stabgap.runtime import device_name, precision_of
from stabgap.spec.schema import RunSpec
from stabgap.state_dicts import Saved
from stabgap.training.analyses import analyse
from stabgap.training.checkpoint import (
    DamagedError,
    FrozenFile,
    TensorFiles,
    check_same_data,
    fingerprints,
    pack,
    patiently,
    task_weights,
)
from stabgap.training.first_task_cache import first_task
from stabgap.training.job import Job, notice_given
from stabgap.training.out_of_memory import cause_and_advice
from stabgap.training.trainer import Pause, Trainer

T = TypeVar("T")


class Attempt:
    """Runs a job, and reads and writes its files."""

    def __init__(self, job: Job) -> None:
        spec = _resolved_here(job)
        precision = precision_of(spec, torch.device(job.device), job.precision)
        training = spec.training.model_copy(update={"precision": precision})
        self._job, self.spec = job, spec.model_copy(update={"training": training})
        self._usual_precision = precision_of(spec, torch.device(job.device))
        self._files = TensorFiles(job.artifacts) if job.artifacts else None
        self._weights = dict(job.weights)
        self._frozen = FrozenFile(job.folder)
        self._saved_at = time.monotonic()

    def events(self) -> Iterator[Event]:
        """Do the job, yielding what happens."""
        try:
            with naming_gpu_errors(torch.device(self._job.device)):
                yield from self._events()
        except torch.OutOfMemoryError as error:
            cause, advice = cause_and_advice(error, self._job.spec["training"])
            error.add_note(f"The GPU ran out of memory {cause}; {advice}.")
            raise

    def _events(self) -> Iterator[Event]:
        job, spec, root = self._job, self.spec, Path(self._job.data_root)
        # A card that torch has no kernels for fails here, before minutes of reading data.
        torch.ones(1, device=job.device)
        yield from map(log, fetch(spec.data, root))
        data = prepare(spec, root, torch.device(job.device))
        check_method(spec, data.layout.sizes)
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

    def _train(self, data: TaskStream) -> Generator[Event, None, bool]:
        """Train the tasks that are left, and return whether the last one has ended."""
        job, spec, files = self._job, self.spec, self._files
        device, stored = torch.device(job.device), files is not None
        trainer = Trainer(spec, data, device, stored=stored, wants_pause=self._wants_pause)
        checkpoint, notes = yield from self._resume(trainer)
        if checkpoint is None:
            refuse_one_class_tasks(spec, data.layout.sizes)
        yield _started(spec, data, checkpoint)
        yield from notes
        if spec.training.precision != self._usual_precision:
            yield log(
                f"It keeps {spec.training.precision}, in which it or another seed of its variant "
                f"began. A new experiment would use {self._usual_precision} on this device."
            )
        yield from _describe(spec, data, trainer.learner.net.backbone.notes)
        first = trainer.place.task + 1 if trainer.place.ended else trainer.place.task
        for number in range(first, trainer.tasks + 1):
            if job.until_task and number > job.until_task:
                return False
            if number == 1 and checkpoint is None and files and job.shared:
                training = first_task(trainer, files, job.shared, job.code)
            else:
                training = trainer.train(number)
            for item in training:
                if not isinstance(item, Pause):
                    yield item
                elif self._checkpoint_due():
                    yield from self._checkpoint(trainer)
            yield trainer.close()
            yield from trainer.progress.advice_on_waiting()
            keep, last = spec.keep_weights, number == trainer.tasks
            if files and (keep == "all" or (keep == "last" and last) or spec.analysis):
                net, means = trainer.learner.net, trainer.evaluator.means
                saved = task_weights(spec, data, number, net, means, posted=job.spec)
                self._weights[number] = yield from self._save("weights", saved, trainer)
            # A later attempt may begin exactly here: after a pause, or to repeat the analyses.
            if self._checkpoint_due() or number == job.until_task or (last and spec.analysis):
                yield from self._checkpoint(trainer)
        return True

    def _resume(self, trainer: Trainer) -> Generator[Event, None, tuple[str | None, list[Event]]]:
        """Load the newest usable checkpoint. Return its path, and what to log about it."""
        notes = []
        for path in self._job.checkpoints:
            try:
                tensors, header = yield from self._read(path)
            except DamagedError as error:
                notes.append(log(f"Cannot use a checkpoint: {error}", "warning"))
                continue
            check_same_data(header, self.spec, trainer.data, since="this run's checkpoint")
            trainer.load_state_dict(tensors, header)
            self._frozen.resume(path, header)
            where = "the end" if trainer.place.ended else f"epoch {trainer.place.epoch}"
            where = f"step {trainer.place.step}, inside {where}" if trainer.epoch_state else where
            return path, [*notes, log(f"Resumed from {where} of task {trainer.place.task}.")]
        if notes:
            notes.append(log("No checkpoint is usable; starting again.", "warning"))
        return None, notes

    def _wants_pause(self) -> bool:
        """Return whether to stop inside an epoch. Online, one epoch is the whole task."""
        if not (self._files and self._job.resumable):
            return False
        return self._checkpoint_due() if self.spec.training.online else notice_given()

    def _checkpoint_due(self) -> bool:
        unsaved = time.monotonic() - self._saved_at
        return notice_given() or unsaved >= self.spec.training.checkpoint_seconds

    def _checkpoint(self, trainer: Trainer) -> Iterator[Event]:
        if self._files and self._job.resumable:
            tensors, header = trainer.state_dict()
            yield from self._save(
                "checkpoint", (tensors, header | fingerprints(trainer.data)), trainer
            )
            self._saved_at = time.monotonic()

    def _save(
        self, kind: ArtifactKind, saved: Saved, trainer: Trainer
    ) -> Generator[Event, None, str]:
        """Store a file, after the frozen weights, so that no rollback can drop what it needs."""
        if content := self._frozen.due(trainer.learner.net):
            self._frozen.stored_at((yield from self._store("frozen", content, trainer)))
        return (yield from self._store(kind, pack(*self._frozen.without(*saved)), trainer))

    def _store(
        self, kind: ArtifactKind, content: bytes, trainer: Trainer
    ) -> Generator[Event, None, str]:
        at = trainer.place
        name = f"{kind}-task{at.task}" + ("" if at.ended else f"-epoch{at.epoch}")
        name += f"-step{at.step}" if trainer.epoch_state else ""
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
        if trainer.epoch_state:
            stored["step"] = at.step
        yield typed("artifact", stored)
        return path

    def _read(self, path: str) -> Generator[Event, None, Saved]:
        return self._with_files(lambda files: files.read(path))

    def _with_files(self, action: Callable[[TensorFiles], T]) -> Generator[Event, None, T]:
        files = self._files
        assert files is not None
        if self._job.patient:
            return (yield from patiently(lambda: action(files)))
        return action(files)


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


def _started(spec: RunSpec, data: TaskStream, checkpoint: str | None) -> Event:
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
        precision=precision_of(spec, device),
        data=data.content,
        source=data.source_content,
        data_notes=data.notes,
    )
    return typed("started", facts)


def _classes(data: TaskStream) -> list[ClassRow]:
    """List the classes. One that several tasks test is under the first that trains on it."""
    layout = data.layout
    met = np.repeat(np.arange(layout.tasks) + 1, layout.sizes)
    tasks = met if layout.homes is None else layout.homes
    train, test = layout.train_counts.sum(0), np.bincount(data.test.labels[data.test_tasks > 0])
    return [
        ClassRow(
            task=int(tasks[c]), name=name, train_images=int(train[c]), test_images=int(test[c])
        )
        for c, name in enumerate(data.class_names)
    ]


def _describe(spec: RunSpec, data: TaskStream, backbone_notes: Sequence[str]) -> Iterator[Event]:
    """Log what the run trains on, and what its user should know about that."""
    layout, names = data.layout, data.class_names
    counts, tested = layout.train_counts.sum(0), np.count_nonzero(data.test_tasks)
    tasks = "1 task" if layout.tasks == 1 else f"{layout.tasks} tasks"
    yield log(
        f"{len(names)} classes ({some(names)}) in {tasks}, with {counts.sum():,} training and "
        f"{tested:,} {spec.evaluation.split} {data.noun}."
    )
    yield from map(log, backbone_notes)
    yield from (log(note, "warning") for note in data.notes)
    short = []
    for task in range(1, layout.tasks + 1):
        least = quota(spec.memory, layout.classes_through(task)) or 0
        short += [names[c] for c in layout.classes_of(task) if counts[c] < least]
        if layout.sizes[task - 1] == 1 and spec.training.head_warmup_epochs:
            yield log(f"Task {task} has one class, so its head warm-up has no loss and is skipped.")
    if short and not spec.memory.streams:
        kept = f"have fewer {data.noun} than their quota and are kept whole"
        yield log(f"The classes {some(short)} {kept}.", "warning")
