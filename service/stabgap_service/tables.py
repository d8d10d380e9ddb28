"""The tables. docs/sql.md describes those that users may rely on; migrations hold the views."""

import zlib
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from pydantic_core import from_json, to_json
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    column,
    false,
    table,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

from stabgap.evaluation.metrics import COLUMNS

Status = Literal[
    "queued", "running", "paused", "succeeded", "failed", "cancelled", "halved", "incomplete"
]
"""A run's states. Only halving pauses or halves a run, and only an imported one is incomplete."""
STATUSES = get_args(Status)
QUEUED, RUNNING, PAUSED, SUCCEEDED, FAILED, CANCELLED, HALVED, INCOMPLETE = STATUSES
ACTIVE = (QUEUED, RUNNING, PAUSED)
"""The states that a run leaves without being asked to."""
_ANALYSIS_STATUSES = (QUEUED, RUNNING, SUCCEEDED, FAILED, CANCELLED)

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)
_JSON = JSON(none_as_null=True).with_variant(JSONB(none_as_null=True), "postgresql")


class _Utc(TypeDecorator[datetime]):
    """SQLite stores no time zone; its clock is UTC."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class _Packed(TypeDecorator[Any]):
    """Compressed JSON. Events repeat the other tables' rows, and as text would dwarf them."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Any) -> bytes:
        return zlib.compress(to_json(value, inf_nan_mode="null"))

    def process_result_value(self, value: bytes | None, dialect: Any) -> Any:
        return value and from_json(zlib.decompress(value))


UTC_TIME = _Utc()


def _key(name: str, kind: Any = Integer) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any, default: int | None = None) -> Column[Any]:
    return Column(
        name, kind, nullable=False, server_default=None if default is None else str(default)
    )


def _flag(name: str) -> Column[Any]:
    return Column(name, Boolean, nullable=False, server_default=false())


def _parent(name: str, parent: str, **options: Any) -> Column[Any]:
    return Column(name, Integer, ForeignKey(f"{parent}.id", ondelete="CASCADE"), **options)


def _of_a_run(name: str, *columns: Any) -> Table:
    """Define a table that is clustered by run, whose key makes a doubled row an error."""
    run_id = _parent("run_id", "runs", primary_key=True)
    return Table(name, metadata, run_id, *columns, sqlite_with_rowid=False)


def _job(name: str, statuses: tuple[str, ...], *columns: Any) -> Table:
    """Define a table of what the dispatcher schedules: runs, or analyses of them."""
    return Table(
        name,
        metadata,
        Column("id", Integer, primary_key=True),
        *columns,
        _required("status", Text),
        Column("reason", Text),
        Column("reason_code", Text),
        Column("traceback", Text),
        _required("attempt", Integer, 0),
        Column("progress", _JSON),
        _required("created_at", UTC_TIME),
        Column("started_at", UTC_TIME),
        Column("finished_at", UTC_TIME),
        _required("priority", Integer),
        _required("cpus", Integer),
        _required("cpus_auto", Boolean),  # then it may get fewer than `cpus`
        Column("gpus", Double),  # NULL is auto
        Column("threads", Integer),
        Column("fence", Text),
        Column("actor", Text),
        _required("last_event", Integer, 0),
        _required("failures", Integer, 0),
        _required("not_before", Double, 0),
        CheckConstraint(f"status IN {statuses}", name="status"),
        CheckConstraint("(status = 'running') = (fence IS NOT NULL)", name="fence"),
        Index(None, "status", "priority", "id"),
        sqlite_autoincrement=True,
    )


def _evaluation_key() -> list[Column[Any]]:
    return [_key("cadence", Text), _key("classifier", Text), *map(_key, ("task", "epoch", "step"))]


experiments = Table(
    "experiments",
    metadata,
    Column("id", Integer, primary_key=True),
    _required("name", Text),
    _required("tags", _JSON),
    _required("spec", JSON),  # not JSONB, which would reorder what was posted
    _required("created_at", UTC_TIME),
    Column("idempotency_key", Text, unique=True),
    Column("import_key", Text, index=True, unique=True),
    Column("owner", Text),  # a token's name, which outlives the token
    Column("notes", Text),
    Column("code", Text),  # a digest in `code`
    Column("git_commit", Text),
    Column("git_dirty", Boolean),
    Column("added_variants", JSON(none_as_null=True)),
    _required("spec_format", Integer, 1),  # the rules by which `spec` is read
    sqlite_autoincrement=True,
)
code = Table(
    "code",
    metadata,
    _key("digest", Text),
    _required("archive", LargeBinary),
    _required("sent", Double),  # when it was last uploaded or submitted with
)
tokens = Table(
    "tokens",
    metadata,
    _key("name", Text),
    Column("digest", Text, nullable=False, unique=True),
    _required("role", Text),
    _required("created_at", UTC_TIME),
    _flag("may_send_code"),
)
runs = _job(
    "runs",
    STATUSES,
    _parent("experiment_id", "experiments", nullable=False),
    _required("variant", Text),
    _required("seed", BigInteger),
    *(_required(name, Text) for name in ("method", "dataset", "backbone", "split")),
    _required("spec", _JSON),
    Column("latest", _JSON),
    _required("stream_position", Integer, 0),
    Column("uuid", Text, index=True, unique=True),  # of the run folder that it came from
    Column("overrides", JSON(none_as_null=True)),
    Column("until_task", Integer),  # where it next waits to be compared; see store/halving.py
    _flag("imported"),
    _flag("trained"),  # all that is left is its spec's analyses
    Column("halving_group", Text),  # the runs that it competes with; NULL if it is never halved
    UniqueConstraint("experiment_id", "variant", "seed"),
)
analyses = _job(
    "analyses",
    _ANALYSIS_STATUSES,
    _parent("run_id", "runs", nullable=False, index=True),
    _required("kinds", _JSON),
    _required("options", _JSON),
    Column("reference_run_id", Integer, index=True),  # may have been deleted since
    Column("reference_task", Integer),
)
run_params = _of_a_run(
    "run_params", _key("key", Text), Column("value", Text), Column("number", Double)
)
run_classes = _of_a_run(
    "run_classes",
    _key("label"),
    _required("task", Integer),
    _required("name", Text),
    Column("train_images", Integer),
    Column("test_images", Integer),
)
attempts = _of_a_run(
    "attempts",
    _key("number"),
    Column("node", Text),
    Column("device", Text),
    Column("threads", Integer),
    Column("versions", _JSON),
    Column("plugins", _JSON),
    _required("started_at", UTC_TIME),
    Column("finished_at", UTC_TIME),
    Column("outcome", Text),
    Column("reason", Text),
    Column("precision", Text),
    Column("data", Text),
    Column("data_notes", _JSON),
    Column("source", Text),
)
metrics = _of_a_run(
    "metrics",
    *_evaluation_key(),
    _required("phase", Text),
    _required("task_end", Boolean),
    *(Column(name, Integer if name == "sg_tasks" else Double) for name in COLUMNS),
    Index(
        "ix_metrics_task_end",
        *("run_id", "cadence", "classifier", "task"),
        unique=True,
        sqlite_where=text("task_end"),
        postgresql_where=text("task_end"),
    ),
)
task_metrics = _of_a_run(
    "task_metrics",
    *_evaluation_key(),
    _key("eval_task"),
    *(Column(name, Double) for name in ("acc", "acc_task_aware", "sg")),
)
confusion = _of_a_run(
    "confusion",
    _key("classifier", Text),
    *map(_key, ("task", "true_task", "predicted_task")),
    _required("images", Integer),
)
class_metrics = _of_a_run(
    "class_metrics",
    *(_key("classifier", Text), _key("task"), _key("class_name", Text)),
    Column("acc", Double),
)
switches = _of_a_run(
    "switches",
    *(_key("classifier", Text), _key("cadence", Text), _key("task")),
    *(_required(name, Double) for name in ("before", "lowest", "after")),
    _required("lowest_step", Integer),
    Column("recovery_steps", Integer),
)
drop_parts = _of_a_run(
    "drop_parts",
    _key("cadence", Text),
    *map(_key, ("task", "epoch", "step")),
    *(_key("view", Text), _key("part", Text)),
    _required("value", Double),
)
_SCALAR_KEY = ("run_id", "task", "epoch", "step", "cadence", "name")
scalars = Table(
    "scalars",
    metadata,
    _parent("run_id", "runs", nullable=False),
    Column("classifier", Text),  # NULL for a method's, so it can be in no primary key
    _required("cadence", Text),
    *(_required(name, Integer) for name in ("task", "epoch", "step")),
    _required("name", Text),
    Column("value", Double),
    Index("ix_scalars_measured", *_SCALAR_KEY, "classifier", unique=True),
    Index(
        "ix_scalars_logged",
        *_SCALAR_KEY,
        unique=True,
        sqlite_where=text("classifier IS NULL"),
        postgresql_where=text("classifier IS NULL"),
    ),
)
losses = _of_a_run(
    "losses", _key("task"), _key("epoch"), _key("term", Text), Column("value", Double)
)
stages = _of_a_run(
    "stages",
    _key("task"),
    Column("parameters", BigInteger),  # these five are unknown for a user's own loop
    Column("gmacs", Double),
    Column("memory_images", Integer),
    Column("train_seconds", Double),
    Column("eval_seconds", Double),
    _required("analysis_seconds", Double, 0),
    Column("data_seconds", Double),
)
probes = _of_a_run("probes", _key("task"), _key("eval_task"), Column("acc", Double))
cka = _of_a_run(
    "cka",
    _key("task"),
    Column("reference_run_id", Integer, primary_key=True, index=True),  # may have been deleted
    _key("reference_task"),
    _key("branch", Text),
    _key("layer", Text),
    _required("layer_index", Integer),
    Column("cka", Double),
)
tsne = _of_a_run(
    "tsne",
    _key("task"),
    _key("image"),
    _required("class_name", Text),
    _required("x", Double),
    _required("y", Double),
)
artifacts = _of_a_run(
    "artifacts",
    _key("path", Text),
    _required("kind", Text),
    _required("task", Integer),
    _required("epoch", Integer),
    _required("task_end", Boolean),
    _required("bytes", BigInteger),
    _required("position", Integer),  # in the run's stream, which orders them
    Column("step", Integer),
)
events = Table(
    "events",
    metadata,
    _parent("run_id", "runs", primary_key=True),
    _key("id"),
    _required("kind", Text),
    _required("data", _Packed),
    _required("created_at", UTC_TIME),
)
sweeps = Table(
    "sweeps",
    metadata,
    Column("id", Integer, primary_key=True),
    _required("path", Text),  # whatever lies here, and is not in `artifacts`, is to be deleted
    _required("run_id", Integer),
    _required("due", Double),
    sqlite_autoincrement=True,
)
service = Table(
    "service",
    metadata,
    _key("id"),  # always 1
    _required("database_id", Text),
    Column("leader", Text),
    _required("lease_ends", Double, 0),
    Column("nodes", _JSON),
    Column("problem", Text),
    Column("place", Text),  # see artifact_store.py for these three
    Column("own_folders", _JSON),
    Column("inherited_folders", _JSON),
)

results = table(
    "results",
    *map(column, ("run_id", "experiment_id", "experiment", "variant", "seed", "method", "dataset")),
    *map(column, ("backbone", "split", "classifier", "task", *COLUMNS, "avg_inc_acc")),
    *map(column, ("probe_first", "probe_last", "probe_delta", "avg_sg")),
)
READABLE = (
    *("experiments", "runs", "run_params", "run_classes", "attempts", "analyses", "artifacts"),
    *("metrics", "task_metrics", "confusion", "losses", "stages", "probes", "cka", "tsne"),
    *("scalars", "class_metrics", "switches", "drop_parts", "results", "summary", "head_vs_nmc"),
)
"""What a user's SQL may select."""
