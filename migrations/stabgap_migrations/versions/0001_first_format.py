"""The first format."""

import uuid

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0001"
down_revision = None

JSON = sa.JSON(none_as_null=True).with_variant(JSONB(none_as_null=True), "postgresql")
TIME = sa.DateTime(timezone=True)
METRICS = (
    *("acc", "acc_pooled", "acc_task_aware", "min_acc", "wc_acc", "min_acc_in_task"),
    *("wc_acc_in_task", "sg", "sg_tasks", "ltb", "forgetting"),
)


def upgrade() -> None:
    _create_tables()
    op.execute(f"INSERT INTO service (id, database_id) VALUES (1, '{uuid.uuid4()}')")
    op.execute(f"CREATE VIEW results AS {_results()}")
    op.execute(f"CREATE VIEW summary AS {_summary()}")
    op.execute(f"CREATE VIEW head_vs_nmc AS {_head_vs_nmc()}")


def _results() -> str:
    def probe(task: str) -> str:
        own = "p.run_id = r.id AND p.eval_task = 0"
        return f"(SELECT p.acc FROM probes p WHERE {own} AND p.task = {task})"

    # With the bare status, a planner that lacks statistics walks every succeeded run.
    return f"""
SELECT r.id AS run_id, r.experiment_id, e.name AS experiment, r.variant, r.seed, r.method,
       r.dataset, r.backbone, r.split, m.classifier, m.cadence, m.task, m.phase, m.epoch, m.step,
       m.task_end, {", ".join(f"m.{name}" for name in METRICS)},
       (SELECT avg(a.acc_pooled) FROM metrics a
        WHERE a.run_id = r.id AND a.cadence = 'epoch' AND a.classifier = m.classifier
          AND a.task_end) AS avg_inc_acc,
       {probe("1")} AS probe_first,
       {probe("m.task")} AS probe_last,
       {probe("m.task")} - {probe("1")} AS probe_delta,
       r.id, r.status, r.reason, r.attempt, r.spec
FROM runs r
JOIN experiments e ON e.id = r.experiment_id
JOIN metrics m ON m.run_id = r.id AND m.cadence = 'epoch' AND m.task_end
WHERE r.status || '' = 'succeeded'
  AND m.task = (SELECT max(s.task) FROM stages s WHERE s.run_id = r.id)"""


def _summary() -> str:
    def spread(x: str) -> str:
        if op.get_bind().dialect.name == "postgresql":
            return f"stddev_samp(CAST({x} AS double precision))"
        squares = f"max(sum({x} * {x}) - sum({x}) * avg({x}), 0)"
        return f"sqrt({squares} / nullif(count({x}) - 1, 0))"

    names = (*METRICS, "avg_inc_acc", "probe_first", "probe_last", "probe_delta")
    columns = ",\n       ".join(
        f"avg(CAST({x} AS double precision)) AS {x}_mean, {spread(x)} AS {x}_std" for x in names
    )
    keys = "experiment_id, experiment, variant, method, dataset, backbone, split, classifier"
    return f"\nSELECT {keys}, count(*) AS n,\n       {columns}\nFROM results\nGROUP BY {keys}"


def _head_vs_nmc() -> str:
    def of(classifier: str, column: str) -> str:
        return f"max(CASE WHEN m.classifier = '{classifier}' THEN m.{column} END)"

    columns = ",\n       ".join(
        f"{of(classifier, column)} AS {classifier}_{column}"
        for column in ("acc", "sg", "ltb")
        for classifier in ("head", "nmc", "nmc_oracle")
    )
    keys = "m.run_id, r.experiment_id, r.variant, r.seed, "
    keys += "m.cadence, m.task, m.phase, m.epoch, m.step, m.task_end"
    return f"""
SELECT {keys},
       {columns},
       CASE WHEN {of("head", "sg")} >= 0.01
             AND {of("head", "sg_tasks")} = m.task - 1
             AND {of("nmc_oracle", "sg_tasks")} = m.task - 1
            THEN 1 - {of("nmc_oracle", "sg")} / {of("head", "sg")} END AS head_share
FROM metrics m
JOIN runs r ON r.id = m.run_id
GROUP BY {keys}"""


def _create_tables() -> None:
    op.create_table(
        "experiments",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("tags", JSON, nullable=False),
        sa.Column("spec", sa.JSON(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("idempotency_key", sa.Text()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_experiments")),
        sa.UniqueConstraint("idempotency_key", name=op.f("uq_experiments_idempotency_key")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "service",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("database_id", sa.Text(), nullable=False),
        sa.Column("leader", sa.Text()),
        sa.Column("lease_ends", sa.Double(), server_default="0", nullable=False),
        sa.Column("nodes", JSON),
        sa.Column("problem", sa.Text()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_service")),
    )
    op.create_table(
        "sweeps",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("due", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_sweeps")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "runs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("experiment_id", sa.Integer(), nullable=False),
        sa.Column("variant", sa.Text(), nullable=False),
        sa.Column("seed", sa.BigInteger(), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("backbone", sa.Text(), nullable=False),
        sa.Column("split", sa.Text(), nullable=False),
        sa.Column("spec", JSON, nullable=False),
        sa.Column("latest", JSON),
        sa.Column("stream_position", sa.Integer(), server_default="0", nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("traceback", sa.Text()),
        sa.Column("attempt", sa.Integer(), server_default="0", nullable=False),
        sa.Column("progress", JSON),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("started_at", TIME),
        sa.Column("finished_at", TIME),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("cpus", sa.Integer(), nullable=False),
        sa.Column("cpus_auto", sa.Boolean(), nullable=False),
        sa.Column("gpus", sa.Double()),
        sa.Column("threads", sa.Integer()),
        sa.Column("fence", sa.Text()),
        sa.Column("actor", sa.Text()),
        sa.Column("last_event", sa.Integer(), server_default="0", nullable=False),
        sa.Column("failures", sa.Integer(), server_default="0", nullable=False),
        sa.Column("not_before", sa.Double(), server_default="0", nullable=False),
        sa.CheckConstraint(
            "(status = 'running') = (fence IS NOT NULL)", name=op.f("ck_runs_fence")
        ),
        sa.CheckConstraint(
            "status IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')",
            name=op.f("ck_runs_status"),
        ),
        sa.ForeignKeyConstraint(
            ["experiment_id"],
            ["experiments.id"],
            name=op.f("fk_runs_experiment_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_runs")),
        sa.UniqueConstraint("experiment_id", "variant", "seed", name=op.f("uq_runs_experiment_id")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_runs_status"), "runs", ["status", "priority", "id"], unique=False)
    op.create_table(
        "analyses",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("kinds", JSON, nullable=False),
        sa.Column("options", JSON, nullable=False),
        sa.Column("reference_run_id", sa.Integer()),
        sa.Column("reference_task", sa.Integer()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("traceback", sa.Text()),
        sa.Column("attempt", sa.Integer(), server_default="0", nullable=False),
        sa.Column("progress", JSON),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("started_at", TIME),
        sa.Column("finished_at", TIME),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("cpus", sa.Integer(), nullable=False),
        sa.Column("cpus_auto", sa.Boolean(), nullable=False),
        sa.Column("gpus", sa.Double()),
        sa.Column("threads", sa.Integer()),
        sa.Column("fence", sa.Text()),
        sa.Column("actor", sa.Text()),
        sa.Column("last_event", sa.Integer(), server_default="0", nullable=False),
        sa.Column("failures", sa.Integer(), server_default="0", nullable=False),
        sa.Column("not_before", sa.Double(), server_default="0", nullable=False),
        sa.CheckConstraint(
            "(status = 'running') = (fence IS NOT NULL)", name=op.f("ck_analyses_fence")
        ),
        sa.CheckConstraint(
            "status IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')",
            name=op.f("ck_analyses_status"),
        ),
        sa.ForeignKeyConstraint(
            ["reference_run_id"],
            ["runs.id"],
            name=op.f("fk_analyses_reference_run_id"),
            ondelete="CASCADE",
        ),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_analyses_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_analyses")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        op.f("ix_analyses_reference_run_id"), "analyses", ["reference_run_id"], unique=False
    )
    op.create_index(op.f("ix_analyses_run_id"), "analyses", ["run_id"], unique=False)
    op.create_index(
        op.f("ix_analyses_status"), "analyses", ["status", "priority", "id"], unique=False
    )
    op.create_table(
        "artifacts",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("task_end", sa.Boolean(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_artifacts_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "path", name=op.f("pk_artifacts")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attempts",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("node", sa.Text()),
        sa.Column("device", sa.Text()),
        sa.Column("threads", sa.Integer()),
        sa.Column("versions", JSON),
        sa.Column("plugins", JSON),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("finished_at", TIME),
        sa.Column("outcome", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_attempts_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "number", name=op.f("pk_attempts")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "cka",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("reference_run_id", sa.Integer(), nullable=False),
        sa.Column("reference_task", sa.Integer(), nullable=False),
        sa.Column("branch", sa.Text(), nullable=False),
        sa.Column("layer", sa.Text(), nullable=False),
        sa.Column("layer_index", sa.Integer(), nullable=False),
        sa.Column("cka", sa.Double()),
        sa.ForeignKeyConstraint(
            ["reference_run_id"],
            ["runs.id"],
            name=op.f("fk_cka_reference_run_id"),
            ondelete="CASCADE",
        ),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_cka_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint(
            "run_id",
            "task",
            "reference_run_id",
            "reference_task",
            "branch",
            "layer",
            name=op.f("pk_cka"),
        ),
        sqlite_with_rowid=False,
    )
    op.create_index(op.f("ix_cka_reference_run_id"), "cka", ["reference_run_id"], unique=False)
    op.create_table(
        "confusion",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("classifier", sa.Text(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("true_task", sa.Integer(), nullable=False),
        sa.Column("predicted_task", sa.Integer(), nullable=False),
        sa.Column("images", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_confusion_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint(
            "run_id", "classifier", "task", "true_task", "predicted_task", name=op.f("pk_confusion")
        ),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "events",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_events_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "id", name=op.f("pk_events")),
    )
    op.create_table(
        "losses",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("term", sa.Text(), nullable=False),
        sa.Column("value", sa.Double()),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_losses_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "task", "epoch", "term", name=op.f("pk_losses")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "metrics",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("cadence", sa.Text(), nullable=False),
        sa.Column("classifier", sa.Text(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("phase", sa.Text(), nullable=False),
        sa.Column("task_end", sa.Boolean(), nullable=False),
        sa.Column("acc", sa.Double()),
        sa.Column("acc_pooled", sa.Double()),
        sa.Column("acc_task_aware", sa.Double()),
        sa.Column("min_acc", sa.Double()),
        sa.Column("wc_acc", sa.Double()),
        sa.Column("min_acc_in_task", sa.Double()),
        sa.Column("wc_acc_in_task", sa.Double()),
        sa.Column("sg", sa.Double()),
        sa.Column("sg_tasks", sa.Integer()),
        sa.Column("ltb", sa.Double()),
        sa.Column("forgetting", sa.Double()),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_metrics_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint(
            "run_id", "cadence", "classifier", "task", "epoch", "step", name=op.f("pk_metrics")
        ),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "ix_metrics_task_end",
        "metrics",
        ["run_id", "cadence", "classifier", "task"],
        unique=True,
        sqlite_where=sa.text("task_end"),
        postgresql_where=sa.text("task_end"),
    )
    op.create_table(
        "probes",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("eval_task", sa.Integer(), nullable=False),
        sa.Column("acc", sa.Double()),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_probes_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "task", "eval_task", name=op.f("pk_probes")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "run_classes",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("label", sa.Integer(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_run_classes_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "label", name=op.f("pk_run_classes")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "run_params",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.Text()),
        sa.Column("number", sa.Double()),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_run_params_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "key", name=op.f("pk_run_params")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "stages",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("parameters", sa.BigInteger(), nullable=False),
        sa.Column("gmacs", sa.Double(), nullable=False),
        sa.Column("memory_images", sa.Integer(), nullable=False),
        sa.Column("train_seconds", sa.Double(), nullable=False),
        sa.Column("eval_seconds", sa.Double(), nullable=False),
        sa.Column("analysis_seconds", sa.Double(), server_default="0", nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_stages_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "task", name=op.f("pk_stages")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "task_metrics",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("cadence", sa.Text(), nullable=False),
        sa.Column("classifier", sa.Text(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("eval_task", sa.Integer(), nullable=False),
        sa.Column("acc", sa.Double()),
        sa.Column("acc_task_aware", sa.Double()),
        sa.Column("sg", sa.Double()),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_task_metrics_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint(
            "run_id",
            "cadence",
            "classifier",
            "task",
            "epoch",
            "step",
            "eval_task",
            name=op.f("pk_task_metrics"),
        ),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "tsne",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("image", sa.Integer(), nullable=False),
        sa.Column("class_name", sa.Text(), nullable=False),
        sa.Column("x", sa.Double(), nullable=False),
        sa.Column("y", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_tsne_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "task", "image", name=op.f("pk_tsne")),
        sqlite_with_rowid=False,
    )
