"""Reading and writing a run folder: a header, the run's events as JSON lines, and its weights."""

import hashlib
import os
import shutil
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any, Self, cast

from filelock import FileLock, Timeout

from stabgap.atomic import replacing
from stabgap.errors import StabgapError
from stabgap.runs.events import (
    ArtifactData,
    ClassRow,
    DropPartRow,
    Event,
    FailedData,
    MetricsRow,
    StartedData,
    SwitchRow,
)
from stabgap.runs.schema import (
    EVENTS,
    FILE_NAME,
    HEADER,
    LINE_DATA,
    EventLine,
    FolderError,
    InvalidLineError,
    RowReading,
    RunHeader,
    decode,
    encode,
    invalid_line,
    read_lines,
    split,
)
from stabgap.runs.state import RunEnding, RunState, UnknownCheckpointError
from stabgap.runs.switches import switches_from_rows

LOCK = ".lock"
MAX_ATTEMPTS = 10_000
_SYNCED = ("artifact", "stage", "finished", "failed")
"""A checkpoint counts once its line does, so these and all before them outlast a power cut."""
_TICK = timedelta(microseconds=1)


@dataclass
class FolderAttempt:
    """A folder's events from one `started` to the next."""

    started: StartedData
    classes: list[ClassRow]
    started_at: datetime
    last_at: datetime
    status: RunEnding = "incomplete"
    failure: FailedData | None = None


class History:
    """What a folder's lines so far add up to."""

    def __init__(self, path: Path, header: RunHeader) -> None:
        self.path, self.header = path, header
        self.state = RunState(header.spec.get("keep_weights", "all"))
        self.attempts: list[FolderAttempt] = []
        self.finished = False
        self.failure: FailedData | None = None
        """What stopped the last try, which may have failed before it started."""
        self.halved_because: str | None = None
        self.tasks_ended = 0
        self.lines = 0
        self.size = 0
        """The bytes of whole lines."""
        self.until = header.created_at
        """The last event's time."""
        self._results_so_far: dict[str, list[Any]] | None = None

    @property
    def mark(self) -> str:
        """Names this run and its last line. Times rise, so no other line has the same."""
        return f"{self.header.uuid} {self.lines} {self.until.isoformat()}"

    def add(self, line: EventLine) -> None:
        """Take in the next line, or raise FolderError if it cannot come next."""
        kind, data = line.event.kind, line.event.data
        attempt = self.attempts[-1] if self.attempts and self.failure is None else None
        if self.finished or self.halved_because:
            last = "finished" if self.finished else "halved"
            raise invalid_line(line.number, f"it follows `{last}`")
        if attempt is None and kind not in ("started", "failed", "log"):
            raise invalid_line(line.number, f"`{kind}` must follow a `started` event")
        if kind == "started" and len(self.attempts) == MAX_ATTEMPTS:
            raise invalid_line(line.number, f"a run has at most {MAX_ATTEMPTS:,} attempts")
        try:
            self.state = self.state.apply(line.event)
        except UnknownCheckpointError as error:
            raise invalid_line(line.number, str(error)) from None
        match kind:
            case "started":
                started = cast(StartedData, data)
                attempt = FolderAttempt(started, [*started["classes"]], line.time, line.time)
                self.attempts.append(attempt)
                self.failure = None
                point = self.state.resume_point
                self.tasks_ended = point["task"] if point["task_end"] else point["task"] - 1
            case "stage":
                self.tasks_ended += len(data["stages"])
            case "classes":
                self.attempts[-1].classes += data["classes"]
            case "failed":
                self.failure = cast(FailedData, data)
            case "halved":
                self.halved_because = data["reason"]
            case "finished":
                self.finished = True
        if attempt:
            attempt.last_at = line.time
            attempt.status, attempt.failure = self.state.status, self.failure
        self.lines, self.size, self.until = line.number, line.end, line.time
        self._results_so_far = None

    @property
    def last_task_end(self) -> list[MetricsRow]:
        """Each classifier's row at the end of the last task that has one."""
        ends = [row for row in self._results()["metrics"] if row["cadence"] == "epoch"]
        return [row for row in ends if row["task"] == ends[-1]["task"]]

    @property
    def switches(self) -> list[SwitchRow]:
        """The rows of `switches` that count."""
        results = self._results()
        if self.header.format > 1:
            return results["switches"]
        return switches_from_rows(results["metrics"], results["task_metrics"])

    @property
    def drop_parts(self) -> list[DropPartRow]:
        """The rows of `drop_parts` that count."""
        return self._results()["drop_parts"]

    def _results(self) -> dict[str, list[Any]]:
        """Read the lines again for the rows that sum a run up, without those that were rolled back.

        Of `metrics`, these are the rows of the tasks' ends.
        """
        if self._results_so_far is not None:
            return self._results_so_far
        names = ["metrics", "switches", "drop_parts"]
        if self.header.format == 1:  # it has no `switches`, which are worked out from these
            names.append("task_metrics")
        tables: dict[str, list[Any]] = {name: [] for name in names}
        lengths_at: dict[str | None, dict[str, int]] = {None: dict.fromkeys(names, 0)}
        for line in islice(read_lines(self.path, self.header, "trust"), self.lines):
            match line.event:
                case Event("evaluation", data):
                    data["metrics"] = [row for row in data["metrics"] if row["task_end"]]
                    for name, rows in tables.items():
                        rows += data.get(name, ())
                case Event("artifact", data):
                    lengths_at[data["path"]] = {name: len(rows) for name, rows in tables.items()}
                case Event("started", data):
                    for name, length in lengths_at[data["checkpoint"]].items():
                        del tables[name][length:]
        self._results_so_far = tables
        return tables

    def locate(self, artifact: ArtifactData) -> Path:
        """Return a file's path, if it is there in full."""
        file = self.path / artifact["path"]
        if file.is_symlink():
            raise FolderError(f"{file.name} is a link; put the file itself there, as `cp -L` does.")
        if not file.is_file():
            raise FolderError(
                f"{file.name} is missing; copy the folder again, or import it with --no-weights."
            )
        if (size := file.stat().st_size) != artifact["bytes"]:
            raise FolderError(
                f"{file.name} has {size:,} bytes of its {artifact['bytes']:,}; copy it again."
            )
        return file

    def verify(self, artifact: ArtifactData) -> Path:
        """Return a file's path, if its content is what was written."""
        file = self.locate(artifact)
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        named = FILE_NAME.fullmatch(file.name)
        if not (named and digest.startswith(named[1])):
            raise FolderError(f"{file.name} does not match the hash in its name; copy it again.")
        return file


def task_end_rows(evaluation: Event) -> list[MetricsRow]:
    """Return each classifier's row, if the event has those of a task's end."""
    rows = evaluation.data["metrics"]
    return [row for row in rows if row["task_end"] and row["cadence"] == "epoch"]


def read(path: str | Path, rows: RowReading = "check") -> History:
    """Check a folder's header and events, and return where its run stands."""
    path = Path(path)
    for name in (HEADER, EVENTS):
        if (path / name).exists() and not (path / name).is_file():
            raise FolderError(f"{name} is not a plain file, so it is not a run folder.")
    history = History(path, RunHeader.read(path))
    for line in read_lines(path, history.header, rows):
        history.add(line)
    return history


class RunFolder:
    """Appends to a run folder, which one process at a time can hold."""

    history: History
    """It is kept up to date with each line."""

    def __init__(self, path: str | Path) -> None:
        """Hold the folder. Call `begin` or `resume` next."""
        self.path = Path(path).expanduser().absolute()
        with ExitStack() as stack, self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK, thread_local=False)
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                raise FolderError(
                    f"another process is writing to {self.path}; wait, or use another folder."
                ) from None
            self._held = stack.pop_all()

    @classmethod
    def create(
        cls, path: str | Path, *, name: str, variant: str, seed: int, spec: dict[str, Any]
    ) -> Self:
        """Begin a run of a user's own loop. Those of one `name` are imported as one experiment."""
        header = RunHeader.new(
            experiment=f"name:{name}", name=name, variant=variant, seed=seed, spec=spec
        )
        folder = cls(path)
        with ExitStack() as stack:
            stack.callback(folder.close)
            for file in (folder.path / HEADER, folder.path / EVENTS):
                if file.exists() and file.stat().st_size:
                    raise FolderError(
                        f"{folder.path} already holds a run's {file.name}; use another folder, or "
                        "delete this one."
                    )
            folder.begin(header)
            stack.pop_all()
        return folder

    @classmethod
    def reopen(cls, path: str | Path, mark: str) -> Self:
        """Go on with a user's own loop from a `mark`. The lines after it are deleted."""
        path = Path(path).expanduser()
        if not (path / HEADER).is_file():
            raise FolderError(f"{path} holds no run to resume; give the checkpoint's own folder.")
        folder = cls(path)
        with ExitStack() as stack:
            stack.callback(folder.close)
            history = History(folder.path, RunHeader.read(folder.path))
            later = set()
            for line in read_lines(folder.path, history.header):
                if history.mark == mark:
                    later.add(line.event.kind)
                else:
                    history.add(line)
            if history.mark != mark:
                raise FolderError(
                    f"{path} does not lead up to this checkpoint: it holds another run, or was "
                    "resumed from an earlier one; give a checkpoint of the run as it stands."
                )
            if {"evaluation", "finished"} <= later:
                raise FolderError(
                    f"the run in {path} has finished, and resuming it from this checkpoint would "
                    "delete its later rows; start again in another folder."
                )
            folder.resume(history)
            stack.pop_all()
        return folder

    def mark(self) -> str:
        """Make the lines so far outlast a power cut, and name the place after them."""
        with self._writing():
            os.fsync(self._file.fileno())
        return self.history.mark

    def begin(self, header: RunHeader) -> None:
        """Start a new run. The header comes last, so that a folder with one has its events too."""
        self.resume(History(self.path, header))
        with self._writing(), replacing(self.path / HEADER) as draft:
            draft.write_bytes(header.content())

    def resume(self, history: History) -> None:
        """Go on after the last whole line, in a copy of the events that then takes their name.

        Some shared disks lock only within one machine. An earlier writer on another is thus left
        with a file that nobody reads, and stops at its next line.
        """
        self.history, events = history, self.path / EVENTS
        with self._writing():
            with replacing(events) as draft:
                if history.size:
                    shutil.copyfile(events, draft)
                with draft.open("ab") as copy:
                    copy.truncate(history.size)
                    self._our_events = os.fstat(copy.fileno())
            self._file = self._held.enter_context(events.open("ab", buffering=0))
            self._require_held()

    def append(self, event: Event) -> None:
        """Write an event, unless it only matters while it happens, as progress does."""
        if event.kind not in LINE_DATA:
            return
        data = event.data
        if event.kind == "log":
            data = data | {"message": _encodable(data["message"])}
        if notes := data.get("data_notes"):
            data = data | {"data_notes": [*map(_encodable, notes)]}
        for part in split(Event(event.kind, data)):
            self._write(part)

    def add_classes(self, task: int, names: Iterable[str]) -> None:
        """Begin a task, in a loop that does not know every task's classes when it starts."""
        self.append(Event("classes", {"classes": [{"task": task, "name": n} for n in names]}))

    def fail(self, error: BaseException) -> None:
        known = isinstance(error, StabgapError)
        reason = str(error) if known else f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
        self.append(Event("failed", {"reason": _encodable(reason), "traceback": _encodable(trace)}))

    def delete_unneeded_files(self) -> None:
        """Delete the checkpoints and weights that no longer count, and any that a kill tore."""
        needed = {file["path"] for file in self.history.state.files}
        for pattern in ("checkpoint-task*", "weights-task*", "frozen-task*", ".*.partial"):
            for file in self.path.glob(pattern):
                if file.name not in needed:
                    file.unlink(missing_ok=True)

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, event: Event) -> None:
        history = self.history
        # Times tell which copy of a run is the later, so they rise even if the clock falls.
        time = max(datetime.now(UTC), history.until + _TICK)
        content = encode(time, event)
        with self._writing():
            decode(content)  # what an import would refuse is refused now
            try:
                rest = memoryview(content)
                while rest:
                    rest = rest[self._file.write(rest) :]
                if event.kind in _SYNCED:
                    os.fsync(self._file.fileno())
                self._require_held()
                history.add(EventLine(history.lines + 1, history.size + len(content), time, event))
            except BaseException:  # or the next line would follow half of this one
                self._file.truncate(history.size)
                raise

    def _require_held(self) -> None:
        with (self.path / EVENTS).open("rb") as named:  # NFS answers `stat` from its cache
            if not os.path.samestat(os.fstat(named.fileno()), self._our_events):
                raise FolderError(f"another process has taken over {self.path}, and goes on there.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FolderError(f"cannot write to {self.path}: {error.strerror}.") from None
        except InvalidLineError as error:
            raise FolderError(f"cannot write to {self.path}: {error}.") from None


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
