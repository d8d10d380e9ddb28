"""One attempt at a run or an analysis, as an actor is told of it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Job:
    spec: dict[str, Any]
    """The resolved spec."""
    data_root: str = "."
    artifacts: str | None = None
    """An fsspec URL. With none, nothing is saved."""
    folder: str = "."
    """Where this attempt writes, under `artifacts`."""
    checkpoints: list[str] = field(default_factory=list)
    """To resume from, newest first."""
    weights: dict[int, str] = field(default_factory=dict)
    """The weights that earlier attempts stored, by task."""
    analysis: dict[str, Any] | None = None
    """Analyse `weights` instead of training: the `kinds`, and for CKA perhaps a `reference`."""
    until_task: int | None = None
    """If later tasks follow, the attempt ends after this one, without `finished`."""
    resumable: bool = True
    """Whether to write checkpoints."""
    plugins: list[str] = field(default_factory=list)
    code: bytes | None = None
    """The experiment's stored code, which a slot installs before its first job."""
    device: str = "cpu"
    threads: int | None = None
    patient: bool = False
    """Wait out a passing fault of the artifact store, instead of failing with it."""
    shared: str | None = None
    """Where runs share their first task, under `artifacts`."""
