"""The rows that the readers of experiments and runs return, which are also the API's models."""

from datetime import datetime
from typing import Any, NotRequired

from typing_extensions import TypedDict

from stabgap.runs import events
from stabgap_service.reasons import Code
from stabgap_service.tables import Status


class _OfARun(TypedDict):
    run_id: int


class StatusCounts(TypedDict):
    queued: int
    running: int
    paused: int
    succeeded: int
    failed: int
    cancelled: int
    halved: int
    incomplete: int


class ExperimentName(TypedDict):
    id: int
    name: str
    tags: list[str]
    notes: str | None
    owner: str | None
    created_at: datetime


class PostedExperiment(ExperimentName):
    spec: dict[str, Any]
    code: str | None
    """The digest of its stored code."""
    git_commit: str | None
    git_dirty: bool | None
    added_variants: dict[str, Any] | None


class Tally(TypedDict):
    counts: StatusCounts
    status: Status
    fraction: float


class ListedExperiment(ExperimentName, Tally):
    pass


class ExperimentDetails(PostedExperiment, Tally):
    pass


class Usage(TypedDict):
    id: int
    name: str
    owner: str | None
    weights_bytes: int
    checkpoint_bytes: int


class _JobFields(TypedDict):
    id: int
    status: Status
    reason: str | None
    reason_code: Code | None
    attempt: int
    progress: events.ProgressData | None
    priority: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Latest(TypedDict):
    """One classifier at a run's newest evaluation."""

    acc: float | None
    sg: float | None
    min_acc_in_task: float | None
    ltb: float | None
    sg_points: NotRequired[float | None]
    place: NotRequired[int]
    name: NotRequired[str]
    """As reports spell it."""
    drop: NotRequired[float | None]
    """As in a report: the mean over the switches whose task has ended."""


class RunRow(_JobFields):
    experiment_id: int
    experiment: str
    """Its experiment's name."""
    owner: str | None
    variant: str
    seed: int
    method: str
    dataset: str
    backbone: str
    split: str
    latest: dict[str, Latest] | None
    imported: bool
    analysis_error: str | None
    """The reason of its newest analysis, if that failed."""
    work_seconds: float | None
    """Training and evaluating its ended tasks, without pauses or repeated work."""


class ListedRun(RunRow):
    predictor: str | None
    """The classifier in `latest` whose figures stand for the run, as they do in a report."""


class StoredRun(RunRow):
    spec: dict[str, Any]
    traceback: str | None
    uuid: str | None
    overrides: dict[str, Any] | None


class AttemptRow(TypedDict):
    run_id: int
    number: int
    node: str | None
    device: str | None
    threads: int | None
    versions: dict[str, str] | None
    plugins: dict[str, str] | None
    started_at: datetime
    finished_at: datetime | None
    outcome: str | None
    reason: str | None
    precision: events.Precision | None
    data: str | None
    data_notes: list[str] | None
    source: str | None


class TaskEnd(_OfARun, events.StageRow):
    analysis_seconds: float


class AnalysisRow(_JobFields):
    run_id: int
    kinds: list[str]
    reference_run_id: int | None
    reference_task: int | None
    traceback: str | None


class RunDetails(StoredRun, ListedRun):
    weights: list[int]
    """The tasks whose weights are stored."""
    attempts: list[AttemptRow]
    stages: list[TaskEnd]
    analyses: list[AnalysisRow]


class Metrics(_OfARun, events.MetricsRow):
    pass


class Scalar(_OfARun, events.ScalarRow):
    pass


class ClassMetrics(_OfARun, events.ClassMetricsRow):
    pass


class Switch(_OfARun, events.SwitchRow):
    pass


class DropPart(_OfARun, events.DropPartRow):
    pass


class Result(_OfARun, events.MetricValues):
    experiment_id: int
    experiment: str
    variant: str
    seed: int
    method: str
    dataset: str
    backbone: str
    split: str
    classifier: str
    task: int
    avg_inc_acc: float | None
    avg_sg: float | None
    probe_first: float | None
    probe_last: float | None
    probe_delta: float | None


class LogLine(events.LogData):
    id: int
    run_id: int
    time: datetime


class Artifact(events.ArtifactData):
    run_id: int
    position: int


class StoredEvent(TypedDict):
    run_id: int
    id: int
    kind: str
    data: dict[str, Any]
    created_at: datetime
