"""One attempt from start to end: load or resume, train every task, save, analyse."""

import platform
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from stabgap import registry
from stabgap.data.fetch import fetch
from stabgap.data.prepare import RunData, prepare
from stabgap.errors import SpecError, StabgapError
from stabgap.events import Event, log, typed
from stabgap.resolve.catalog import load_plugins
from stabgap.resolve.runs import check_method, resolve_stored
from stabgap.resolve.weights import with_weights_located
from stabgap.rows import ArtifactData, ArtifactKind
from stabgap.spec.sections import RunSpec
from stabgap.training import notice, sharing
from stabgap.training.analyses import analyse
from stabgap.training.files import DamagedError, Files, Saved, pack
from stabgap.training.fingerprints import check_same_data, fingerprints
from stabgap.training.frozen import FrozenFile
from stabgap.training.job import Job
from stabgap.training.loop import Loop, Pause
from stabgap.training.opening import short_classes, started, summary
from stabgap.training.outages import patiently
from stabgap.training.waiting import bottleneck_notes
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
            yield started(spec, data, None)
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
        yield started(spec, data, checkpoint)
        yield from notes
        yield log(summary(spec, data))
        if files and job.resumable:
            loop.wants_pause = self._checkpoint_due if spec.training.online else notice.given
        yield from map(log, loop.learner.net.backbone.notes)
        yield from (log(note, "warning") for note in data.notes + short_classes(spec, data))
        side = registry.find("dataset", spec.data.name).component.side
        photographs = data.from_files and side is None
        for number in range(loop.place.task + loop.place.ended, loop.tasks + 1):
            if job.until_task and number > job.until_task:
                return False
            if number == 1 and checkpoint is None and files and job.shared:
                training = sharing.first_task(loop, data, files, job.shared, job.code)
            else:
                training = loop.train(number)
            for item in training:
                if not isinstance(item, Pause):
                    yield item
                elif self._checkpoint_due():
                    yield from self._checkpoint(loop, data)
            yield (stage := loop.close())
            yield from bottleneck_notes(stage.data["stages"][0], spec.data, photographs=photographs)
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
