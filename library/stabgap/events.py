"""What a run tells the world."""

from dataclasses import dataclass
from typing import Any, Literal, overload

from stabgap import rows

ENDED = ("succeeded", "failed", "cancelled", "halved", "incomplete")
"""The statuses in which nothing more happens unasked."""

Kind = Literal[
    "started",
    "progress",
    "evaluation",
    "losses",
    "stage",
    "analysis",
    "artifact",
    "log",
    "waiting",
    "trained",
    "finished",
    "failed",
    "status",
    "rollback",
]
DATA: dict[Kind, type] = {
    "started": rows.StartedData,
    "progress": rows.ProgressData,
    "evaluation": rows.EvaluationData,
    "losses": rows.LossesData,
    "stage": rows.StageData,
    "analysis": rows.AnalysisData,
    "artifact": rows.ArtifactData,
    "log": rows.LogData,
    "waiting": rows.WaitingData,
    "trained": rows.NoData,
    "finished": rows.NoData,
    "failed": rows.FailedData,
    "status": rows.StatusData,
    "rollback": rows.RollbackData,
}
"""The shape of each kind's data, for checking events that come from outside."""


@dataclass(frozen=True)
class Event:
    """One thing that happened in a run. `data` is plain JSON.

    In `evaluation`, `losses`, `stage` and `analysis` events it maps table names to their new rows.
    """

    kind: Kind
    data: dict[str, Any]


@overload
def typed(kind: Literal["started"], data: rows.StartedData) -> Event: ...
@overload
def typed(kind: Literal["progress"], data: rows.ProgressData) -> Event: ...
@overload
def typed(kind: Literal["evaluation"], data: rows.EvaluationData) -> Event: ...
@overload
def typed(kind: Literal["losses"], data: rows.LossesData) -> Event: ...
@overload
def typed(kind: Literal["stage"], data: rows.StageData) -> Event: ...
@overload
def typed(kind: Literal["analysis"], data: rows.AnalysisData) -> Event: ...
@overload
def typed(kind: Literal["artifact"], data: rows.ArtifactData) -> Event: ...
@overload
def typed(kind: Literal["log"], data: rows.LogData) -> Event: ...
@overload
def typed(kind: Literal["waiting"], data: rows.WaitingData) -> Event: ...
@overload
def typed(kind: Literal["trained", "finished"], data: rows.NoData) -> Event: ...
@overload
def typed(kind: Literal["failed"], data: rows.FailedData) -> Event: ...
def typed(kind: Kind, data: Any) -> Event:
    """An event whose data the type checker holds to its kind."""
    return Event(kind, data)


def log(message: str, level: rows.Level = "info") -> Event:
    return typed("log", {"level": level, "message": message})
