"""Where a folder's run stands, from its events."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import cast

from stabgap.rows import ArtifactData, ArtifactKind, ClassRow, FailedData, MetricsRow
from stabgap.run_folder.header import EVENTS, HEADER, FolderError, Header, TooLargeError
from stabgap.run_folder.lines import FILE_NAME, MAX_EVENT_BYTES, Line, check_values, lines, refusal

MAX_ATTEMPTS = 10_000
_CHECKPOINTS_KEPT = 2


@dataclass
class Attempt:
    """From one `started` event to the next."""

    started_at: datetime
    checkpoint: str | None
    threads: int
    classes: list[ClassRow]
    last_at: datetime
    trained: bool = False
    """Only analyses were left."""
    finished: bool = False
    failure: FailedData | None = None


@dataclass
class History:
    path: Path
    header: Header
    until: datetime
    """The last event's time."""
    lines: int = 0
    size: int = 0
    """Bytes of whole lines."""
    attempts: list[Attempt] = field(default_factory=list)
    failure: FailedData | None = None
    """What stopped the last try, which may have failed before it started."""
    last_task_end: list[MetricsRow] = field(default_factory=list)
    """Each classifier's row."""
    _artifacts: list[ArtifactData] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].finished

    @property
    def trained(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].trained

    @property
    def succeeded(self) -> bool:
        """As in the service, an analysis fails alone."""
        return self.finished or (self.trained and self.failure is not None)

    @property
    def checkpoints(self) -> list[str]:
        """Those to resume from, newest first."""
        return [] if self.finished else [own["path"] for own in self._of("checkpoint")][::-1]

    @property
    def weights(self) -> dict[int, ArtifactData]:
        """By task. A finished run has only those that its spec keeps."""
        stored = {own["task"]: own for own in self._of("weights")}
        keep = self.header.spec.get("keep_weights") if self.finished else "all"
        tasks = [] if keep == "none" else sorted(stored)[-1 if keep == "last" else 0 :]
        return {task: stored[task] for task in tasks}

    @property
    def weights_files(self) -> list[ArtifactData]:
        """`weights`, after the file of frozen weights that they need, if there is one."""
        return [*self._of("frozen"), *self.weights.values()] if self.weights else []

    @property
    def needed(self) -> set[str]:
        """Every file that still counts."""
        files = self.weights_files if self.finished else self._artifacts
        return {own["path"] for own in files}

    def add(self, line: Line) -> None:
        if self.finished:
            raise refusal(line.number, "it follows `finished`")
        attempt = self.attempts[-1] if self.attempts and self.failure is None else None
        match line.kind, attempt:
            case "started", _:
                self._start(line)
            case "failed", _:
                self.failure = cast("FailedData", line.data)
            case "log", _:
                pass
            case _, None:
                raise refusal(line.number, f"`{line.kind}` must follow a `started` event")
            case "classes", Attempt():
                attempt.classes += line.data["classes"]
            case "evaluation", _:
                ends = [
                    r for r in line.data["metrics"] if r["task_end"] and r["cadence"] == "epoch"
                ]
                self.last_task_end = ends or self.last_task_end
            case "artifact", _:
                self._record(cast("ArtifactData", line.data))
            case "trained", Attempt():
                attempt.trained = True
            case "finished", Attempt():
                attempt.finished = True
        if attempt and line.kind != "started":
            attempt.last_at, attempt.failure = line.time, self.failure
        self.lines, self.size, self.until = line.number, line.end, line.time

    def locate(self, artifact: ArtifactData) -> Path:
        """The file, if it is there in full."""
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
        """The file, if it is what was written."""
        file = self.locate(artifact)
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        named = FILE_NAME.fullmatch(file.name)
        if not (named and digest.startswith(named[1])):
            raise FolderError(f"{file.name} does not match the hash in its name; copy it again.")
        return file

    def _of(self, kind: ArtifactKind) -> list[ArtifactData]:
        return [own for own in self._artifacts if own["kind"] == kind]

    def _start(self, line: Line) -> None:
        """What was written after the checkpoint that this attempt loaded no longer counts."""
        data, paths = line.data, [own["path"] for own in self._artifacts]
        if (checkpoint := data["checkpoint"]) and checkpoint not in self.checkpoints:
            raise refusal(line.number, f"{checkpoint} is not one of the last two checkpoints")
        if len(self.attempts) == MAX_ATTEMPTS:
            raise refusal(line.number, f"a run has at most {MAX_ATTEMPTS:,} attempts")
        del self._artifacts[paths.index(checkpoint) + 1 if checkpoint else 0 :]
        self.attempts.append(
            Attempt(line.time, checkpoint, data["threads"], [*data["classes"]], line.time)
        )
        self.failure = None

    def _record(self, artifact: ArtifactData) -> None:
        self._artifacts.append(artifact)
        if artifact["kind"] == "checkpoint":
            for old in self._of("checkpoint")[:-_CHECKPOINTS_KEPT]:
                self._artifacts.remove(old)


def read(path: str | Path, *, limited: bool = False) -> History:
    """Check a folder's header and every event. `limited` applies the size limit of an import."""
    path = Path(path)
    for name in (HEADER, EVENTS):
        if (path / name).exists() and not (path / name).is_file():
            raise FolderError(f"{name} is not a plain file, so it is not a run folder.")
    header = Header.read(path)
    if limited and (path / EVENTS).exists():
        check_size((path / EVENTS).stat().st_size)
    history = History(path, header, header.created_at)
    for line in lines(path):
        check_values(line)
        history.add(line)
    return history


def check_size(event_bytes: int) -> None:
    if event_bytes > MAX_EVENT_BYTES:
        raise TooLargeError(
            f"{EVENTS} has {event_bytes:,} bytes, and an import takes at most "
            f"{MAX_EVENT_BYTES >> 20} MiB; evaluate less often, or with fewer classifiers."
        )
