"""What an attempt is told: its job, and notice that its process is about to be ended."""

from dataclasses import dataclass, field
from typing import Any

from stabgap.runs.events import Precision


@dataclass(frozen=True)
class Job:
    """One attempt at a run or an analysis."""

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
    precision: Precision | None = None
    """What the run's first attempt used, or else another seed of its variant, if any has begun."""
    patient: bool = False
    """Wait out a passing fault of the artifact store, instead of failing with it."""
    shared: str | None = None
    """Where runs share their first task, under `artifacts`."""


def must_change_precision(chosen: Precision | None, kept: Precision | None) -> bool:
    """Tell whether an attempt must start again, since another seed was first and chose otherwise.

    TF32 binds no one, because a device that lacks it cannot follow.
    """
    return chosen is not None and kept not in (None, "tf32", chosen)


_notice = False


def give_notice() -> None:
    """Make a checkpoint due at once, since the process will be ended. Safe in a signal handler."""
    global _notice
    _notice = True


def withdraw_notice() -> None:
    global _notice
    _notice = False


def notice_given() -> bool:
    return _notice
