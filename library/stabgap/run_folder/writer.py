"""Appending to a run folder. One process at a time holds it."""

import os
import shutil
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from filelock import FileLock, Timeout

from stabgap.errors import StabgapError
from stabgap.events import Event
from stabgap.run_folder.header import EVENTS, HEADER, FolderError, Header
from stabgap.run_folder.history import History
from stabgap.run_folder.lines import Line, encode

_LOCK = ".lock"
_PASSING = ("progress", "waiting")
_SYNCED = ("artifact", "stage", "finished", "failed")
"""A checkpoint counts once its line does, so these and all before them outlast a power cut."""
_TICK = timedelta(microseconds=1)


class BusyError(FolderError):
    """Another process writes to the folder."""


class RunFolder:
    history: History
    """Kept up to date with each line."""

    def __init__(self, path: str | Path) -> None:
        """Hold the folder. `begin` or `resume` comes next."""
        self.path = Path(path).expanduser().absolute()
        with ExitStack() as stack, self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK, thread_local=False)
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                raise BusyError(
                    f"another process is writing to {self.path}; wait, or use another folder."
                ) from None
            self._held = stack.pop_all()

    @classmethod
    def create(
        cls, path: str | Path, *, name: str, variant: str, seed: int, spec: dict[str, Any]
    ) -> Self:
        """A new run. Those of one `name` are imported as one experiment."""
        header = Header.new(name=name, variant=variant, seed=seed, spec=spec)
        folder = cls(path)
        with ExitStack() as stack:
            stack.callback(folder.close)
            files = (folder.path / name for name in (HEADER, EVENTS))
            if taken := [file.name for file in files if file.exists() and file.stat().st_size]:
                raise FolderError(
                    f"{folder.path} already holds a run's {taken[0]}; use another folder, or "
                    "delete this one."
                )
            folder.begin(header)
            stack.pop_all()
        return folder

    def begin(self, header: Header) -> None:
        """The header comes last, so that a folder with one always has its events."""
        self.resume(History(self.path, header, header.created_at))
        with self._writing():
            header.write(self.path)

    def resume(self, history: History) -> None:
        """Go on after the last whole line, in a copy of the events that then takes their name.

        Some shared disks lock only within one machine. An earlier writer on another is thus left
        with a file that nobody reads, and stops at its next line.
        """
        self.history, events = history, self.path / EVENTS
        draft = self.path / f"{EVENTS}.{uuid4().hex}.partial"
        with self._writing():
            try:
                if history.size:
                    shutil.copyfile(events, draft)
                with draft.open("ab") as copy:
                    copy.truncate(history.size)
                    os.fsync(copy.fileno())
                    self._ours = os.fstat(copy.fileno())
                draft.replace(events)
            finally:
                draft.unlink(missing_ok=True)
            self._file = self._held.enter_context(events.open("ab", buffering=0))
            self._require_held()

    def append(self, event: Event) -> None:
        """What only matters while it happens, such as progress, is not kept."""
        if event.kind not in _PASSING:
            self._write(event.kind, event.data)

    def add_classes(self, task: int, names: Iterable[str]) -> None:
        """For a loop that does not know every task's classes when it starts."""
        self._write("classes", {"classes": [{"task": task, "name": name} for name in names]})

    def fail(self, error: BaseException) -> None:
        known = isinstance(error, StabgapError)
        reason = str(error) if known else f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
        self._write("failed", {"reason": _encodable(reason), "traceback": _encodable(trace)})

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, kind: str, data: dict[str, Any]) -> None:
        if kind == "log":
            data = data | {"message": _encodable(data["message"])}
        if notes := data.get("data_notes"):
            data = data | {"data_notes": [*map(_encodable, notes)]}
        history = self.history
        # Times tell which copy of a run is the later, so they rise even if the clock falls.
        time = max(datetime.now(UTC), history.until + _TICK)
        content = encode(time, kind, data)
        with self._writing():
            try:
                rest = memoryview(content)
                while rest:
                    rest = rest[self._file.write(rest) :]
                if kind in _SYNCED:
                    os.fsync(self._file.fileno())
                self._require_held()
                history.add(Line(history.lines + 1, history.size + len(content), time, kind, data))
            except BaseException:  # or the next line would follow half of this one
                self._file.truncate(history.size)
                raise

    def _require_held(self) -> None:
        with (self.path / EVENTS).open("rb") as named:  # NFS answers `stat` from its cache
            if not os.path.samestat(os.fstat(named.fileno()), self._ours):
                raise BusyError(f"another process has taken over {self.path}, and goes on there.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FolderError(f"cannot write to {self.path}: {error.strerror}.") from None


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
