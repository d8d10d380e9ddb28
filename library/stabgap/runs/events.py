"""What a run reports: its events, and the shape of their data and of each table's rows.

A row in an event has no `run_id`. What is `NotRequired` is missing from some events.
"""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired, overload

from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

Cadence = Literal["epoch", "step"]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]
Level = Literal["info", "warning", "error"]
ArtifactKind = Literal["weights", "checkpoint", "frozen"]
DropView = Literal["repair", "cause"]


class EvaluationKey(TypedDict):
    classifier: str
    cadence: Cadence
    task: int
    epoch: int
    step: int


class MetricValues(TypedDict):
    acc: float
    acc_pooled: float
    acc_task_aware: float | None
    min_acc: float | None
    wc_acc: float | None
    min_acc_in_task: float | None
    wc_acc_in_task: float | None
    sg: float | None
    sg_tasks: int | None
    ltb: float | None
    forgetting: float | None
    sg_points: NotRequired[float | None]
    bwt: NotRequired[float | None]
    fwt: NotRequired[float | None]
    aaa: NotRequired[float | None]
    wf10: NotRequired[float | None]
    wf100: NotRequired[float | None]
    wp10: NotRequired[float | None]
    wp100: NotRequired[float | None]


class MetricsRow(EvaluationKey, MetricValues):
    phase: str
    task_end: bool


class TaskValues(TypedDict):
    eval_task: int
    acc: float
    acc_task_aware: float | None
    sg: float | None


class TaskMetricsRow(EvaluationKey, TaskValues):
    pass


class ConfusionRow(TypedDict):
    classifier: str
    task: int
    true_task: int
    predicted_task: int
    images: int


class ClassMetricsRow(TypedDict):
    classifier: str
    task: int
    class_name: str
    acc: float | None


class SwitchRow(TypedDict):
    """Old accuracy, the mean over the tasks before `task`, from that task's start to its end."""

    classifier: str
    cadence: Cadence
    task: int
    before: float
    lowest: float
    """`before` counts too, so the drop is never negative."""
    after: float
    lowest_step: int
    """In updates from the switch, like `recovery_steps`."""
    recovery_steps: int | None
    """None if no evaluation after the lowest is back within a tenth of the drop."""


class DropPartRow(TypedDict):
    """A part of the fall in the head's old accuracy since the end of the task before."""

    cadence: Cadence
    task: int
    epoch: int
    step: int
    view: DropView
    part: str
    value: float


class ScalarRow(TypedDict):
    classifier: str | None
    """None for what a method logged."""
    cadence: Cadence
    task: int
    epoch: int
    step: int
    name: str
    value: float | None
    """None where it was not finite, which JSON cannot say."""


class LossRow(TypedDict):
    task: int
    epoch: int
    term: str
    value: float | None


class StageRow(TypedDict):
    """A task's end. Only stabgap's own loop knows the costs."""

    task: int
    parameters: int | None
    gmacs: float | None
    memory_images: int | None
    train_seconds: float | None
    eval_seconds: float | None
    data_seconds: NotRequired[float | None]
    """The part of those two that was spent waiting for images."""


class AnalysisTimeRow(TypedDict):
    task: int
    analysis_seconds: float


class ProbeRow(TypedDict):
    task: int
    eval_task: int
    acc: float


class CkaValues(TypedDict):
    branch: str
    layer: str
    layer_index: int
    cka: float | None


class CkaRow(CkaValues):
    task: int
    reference_run_id: int | None
    """None for the run itself."""
    reference_task: int


class TsneRow(TypedDict):
    task: int
    image: int
    class_name: str
    x: float
    y: float


class ClassRow(TypedDict):
    task: int
    name: str
    train_images: NotRequired[int | None]
    test_images: NotRequired[int | None]


class StartedData(TypedDict):
    checkpoint: str | None
    classes: list[ClassRow]
    node: str
    device: str
    threads: int
    versions: dict[str, str]
    plugins: dict[str, str]
    precision: NotRequired[Precision | None]
    data: NotRequired[str | None]
    """The fingerprint of the images' content."""
    source: NotRequired[str | None]
    """A hash of the data set as read, which is the same for every seed."""
    data_notes: NotRequired[list[str] | None]


class ProgressData(TypedDict):
    task: int
    tasks: int
    phase: str
    epoch: NotRequired[int]
    epochs: NotRequired[int]
    step: NotRequired[int]
    fraction: float
    seconds_left: NotRequired[float | None]


class EvaluationData(TypedDict):
    metrics: list[MetricsRow]
    task_metrics: list[TaskMetricsRow]
    confusion: list[ConfusionRow]
    class_metrics: NotRequired[list[ClassMetricsRow]]
    scalars: NotRequired[list[ScalarRow]]
    switches: NotRequired[list[SwitchRow]]
    drop_parts: NotRequired[list[DropPartRow]]


class LossesData(TypedDict):
    losses: list[LossRow]
    scalars: NotRequired[list[ScalarRow]]


class StageData(TypedDict):
    stages: list[StageRow]


class AnalysisData(TypedDict):
    probes: NotRequired[list[ProbeRow]]
    cka: NotRequired[list[CkaRow]]
    tsne: NotRequired[list[TsneRow]]
    stages: list[AnalysisTimeRow]


class RollbackData(TypedDict):
    task: int
    epoch: int
    task_end: bool
    step: NotRequired[int | None]
    """Only inside an epoch: the last update that counts."""


class ArtifactData(RollbackData):
    kind: ArtifactKind
    path: str
    bytes: int


class LogData(TypedDict):
    level: Level
    message: str


class WaitingData(TypedDict):
    reason: str | None
    """None once the wait is over."""


class FailedData(TypedDict):
    reason: str
    traceback: str
    retry: NotRequired[bool]
    code: NotRequired[str]


class HalvedData(TypedDict):
    reason: str


class ClassesData(TypedDict):
    classes: list[ClassRow]


class SettingsData(TypedDict):
    spec: dict[str, Any]
    """The sections, such as `method`, that a run's command has told of itself."""


class StatusData(TypedDict):
    status: str
    reason: str | None
    reason_code: NotRequired[str | None]
    attempt: int


class NoData(TypedDict):
    pass


ENDED = ("succeeded", "failed", "cancelled", "halved", "incomplete")
"""The statuses in which nothing more happens to a run until someone asks."""

EventKind = Literal[
    "started",
    "settings",
    "classes",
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
FolderKind = Literal["halved"]
"""The kind that only a run folder holds."""
DATA: dict[EventKind, type] = {
    "started": StartedData,
    "settings": SettingsData,
    "classes": ClassesData,
    "progress": ProgressData,
    "evaluation": EvaluationData,
    "losses": LossesData,
    "stage": StageData,
    "analysis": AnalysisData,
    "artifact": ArtifactData,
    "log": LogData,
    "waiting": WaitingData,
    "trained": NoData,
    "finished": NoData,
    "failed": FailedData,
    "status": StatusData,
    "rollback": RollbackData,
}
"""The shape of each kind's data, for checking events that come from outside."""


@dataclass(frozen=True)
class Event:
    """One thing that happened in a run. `data` is plain JSON.

    In `evaluation`, `losses`, `stage` and `analysis` events it maps table names to their new rows.
    """

    kind: EventKind | FolderKind
    data: dict[str, Any]


@overload
def typed(kind: Literal["started"], data: StartedData) -> Event: ...
@overload
def typed(kind: Literal["settings"], data: SettingsData) -> Event: ...
@overload
def typed(kind: Literal["classes"], data: ClassesData) -> Event: ...
@overload
def typed(kind: Literal["progress"], data: ProgressData) -> Event: ...
@overload
def typed(kind: Literal["evaluation"], data: EvaluationData) -> Event: ...
@overload
def typed(kind: Literal["losses"], data: LossesData) -> Event: ...
@overload
def typed(kind: Literal["stage"], data: StageData) -> Event: ...
@overload
def typed(kind: Literal["analysis"], data: AnalysisData) -> Event: ...
@overload
def typed(kind: Literal["artifact"], data: ArtifactData) -> Event: ...
@overload
def typed(kind: Literal["log"], data: LogData) -> Event: ...
@overload
def typed(kind: Literal["waiting"], data: WaitingData) -> Event: ...
@overload
def typed(kind: Literal["trained", "finished"], data: NoData) -> Event: ...
@overload
def typed(kind: Literal["failed"], data: FailedData) -> Event: ...
def typed(kind: EventKind, data: Any) -> Event:
    """Make an event, with data that the type checker compares with its kind."""
    return Event(kind, data)


def log(message: str, level: Level = "info") -> Event:
    return typed("log", {"level": level, "message": message})
