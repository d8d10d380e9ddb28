"""Training a spec's runs into run folders, from where each one stopped."""

import bdb
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stabgap.errors import some
from stabgap.events import Event
from stabgap.resolve.runs import Run, resolve, resolve_stored
from stabgap.run_folder import FolderError, Header, History, RunFolder, read
from stabgap.run_folder.header import EVENTS, HEADER, folder_name
from stabgap.spec.keys import as_text, flatten
from stabgap.spec.parse import Document
from stabgap.training.job import Job
from stabgap.training.run import execute, local_job

_WRITTEN = ("checkpoint-task*", "weights-task*", "frozen-task*")


@dataclass(frozen=True)
class FolderRun:
    """One run of a spec, and the folder that it trains in."""

    path: Path
    run: Run
    index: int
    name: str
    posted: Document

    def history(self) -> History | None:
        """What the folder holds of this run. Another run there is an error."""
        with _naming(self.path):
            if not (self.path / HEADER).exists():
                if (self.path / EVENTS).exists() and (self.path / EVENTS).stat().st_size:
                    raise FolderError(f"it has events but no {HEADER}; restore or delete it.")
                return None
            history = read(self.path)
            if not (changes := self._changes(history.header)):
                return history
            if not history.attempts:  # it never started, as with a wrong data.path
                return None
            raise FolderError(
                f"it holds a run of another spec ({some(changes, 5)}); use another --out, or "
                "delete that folder."
            )

    def train(self, data_root: Path, device: str | None, shared: Path | None) -> Iterator[Event]:
        """Each event once the folder has it. `shared` lies beside it, and holds first tasks."""
        with RunFolder(self.path) as folder:
            if history := self.history():  # again, now that no other process can change it
                if history.finished:
                    return
                folder.resume(history)
            else:
                folder.begin(self._header())
            try:
                job = local_job(
                    resolve_stored(folder.history.header.spec), device=device, data_root=data_root
                )
                for event in execute(self._resuming(job, folder.history, shared)):
                    yield self._keep(event, folder)
            except bdb.BdbQuit:  # leaving the debugger is no more a failure than Ctrl-C is
                raise
            except Exception as error:
                with suppress(FolderError):  # on a full disk, the first error is the one to show
                    folder.fail(error)
                raise

    def _header(self) -> Header:
        return Header.new(
            name=self.name,
            variant=self.run.variant,
            seed=self.run.spec.seed,
            spec=self.run.spec.model_dump(mode="json"),
            index=self.index,
            posted=self.posted,
            overrides=self.run.overrides,
        )

    def _changes(self, stored: Header) -> list[str]:
        """The same words mean the same run, even where a default has changed since it began."""
        ours = self._header()
        if (stored.variant, stored.seed) != (ours.variant, ours.seed):
            return [f"its variant is {stored.variant} and its seed {stored.seed}"]
        if stored.experiment == ours.experiment:
            return []
        then, now = flatten(stored.spec), flatten(ours.spec)
        return [
            f"{key} is {as_text(then.get(key))[:60]} there and {as_text(now.get(key))[:60]} here"
            for key in now | then
            if then.get(key) != now.get(key)
        ]

    def _resuming(self, job: Job, history: History, shared: Path | None) -> Job:
        here = self.path.name
        return replace(
            job,
            # The parent is the root, so that runs can share a first task under it.
            artifacts=str(self.path.absolute().parent),
            folder=here,
            shared=shared.name if shared else None,
            checkpoints=[f"{here}/{name}" for name in history.checkpoints],
            weights={task: f"{here}/{own['path']}" for task, own in history.weights.items()},
            resumable=True,
            # A resume is exact only with the same thread count.
            threads=history.attempts[0].threads if history.attempts else job.threads,
        )

    def _keep(self, event: Event, folder: RunFolder) -> Event:
        key = {"started": "checkpoint", "artifact": "path"}.get(event.kind)
        if key and event.data[key]:
            event = Event(event.kind, event.data | {key: Path(event.data[key]).name})
        folder.append(event)
        if event.kind in ("artifact", "finished"):
            wanted = folder.history.needed
            for file in (found for pattern in _WRITTEN for found in self.path.glob(pattern)):
                if file.name not in wanted:
                    file.unlink()
        return event


def plan(posted: Document, out: Path, data_root: Path) -> list[FolderRun]:
    """In the order, and under the name, that the service would give them."""
    runs = resolve(posted, data_root)
    first, methods = runs[0].spec, dict.fromkeys(run.spec.method.name for run in runs)
    name = first.name or "-".join([first.data.name, *list(methods)[:3]])
    return [
        FolderRun(out / folder_name(run.variant, run.spec.seed), run, index, name, posted)
        for index, run in enumerate(runs)
    ]


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except FolderError as error:
        raise FolderError(f"{path}: {error}") from None
