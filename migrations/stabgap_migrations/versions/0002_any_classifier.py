"""Scalars, per-class accuracy, more metrics, imported runs, owners, code, and packed events."""

import zlib

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0002"
down_revision = "0001"

JSON = sa.JSON(none_as_null=True).with_variant(JSONB(none_as_null=True), "postgresql")
OLD_METRICS = (
    *("acc", "acc_pooled", "acc_task_aware", "min_acc", "wc_acc", "min_acc_in_task"),
    *("wc_acc_in_task", "sg", "sg_tasks", "ltb", "forgetting"),
)
NEW_METRICS = ("sg_points", "bwt", "fwt", "aaa", "wf10", "wf100", "wp10", "wp100")
_EVENTS_AT_ONCE = 2000


def upgrade() -> None:
    sqlite = op.get_bind().dialect.name == "sqlite"
    if sqlite:
        op.execute("DROP VIEW summary")
        op.execute("DROP VIEW results")
    _add_columns()
    _create_tables()
    _pack_events()
    # Replacing keeps PostgreSQL's grants and users' own views, and needs new columns to come last.
    create = "CREATE VIEW" if sqlite else "CREATE OR REPLACE VIEW"
    op.execute(f"{create} results AS {_results()}")
    op.execute(f"{create} summary AS {_summary()}")
    if not sqlite:
        _extend_grants()


def _add_columns() -> None:
    def flag(name: str) -> sa.Column[bool]:
        return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())

    added = {
        "metrics": [sa.Column(name, sa.Double()) for name in NEW_METRICS],
        "experiments": [
            *(
                sa.Column(name, sa.Text())
                for name in ("import_key", "owner", "notes", "code", "git_commit")
            ),
            sa.Column("git_dirty", sa.Boolean()),
            sa.Column("added_variants", sa.JSON(none_as_null=True)),
        ],
        "runs": [
            *(sa.Column(name, sa.Text()) for name in ("reason_code", "uuid")),
            sa.Column("overrides", sa.JSON(none_as_null=True)),
            sa.Column("until_task", sa.Integer()),
            *map(flag, ("imported", "trained")),
        ],
        "analyses": [sa.Column("reason_code", sa.Text())],
        "attempts": [
            *(sa.Column(name, sa.Text()) for name in ("precision", "data")),
            sa.Column("data_notes", JSON),
        ],
        "run_classes": [sa.Column(name, sa.Integer()) for name in ("train_images", "test_images")],
        "stages": [sa.Column("data_seconds", sa.Double())],
        "artifacts": [sa.Column("step", sa.Integer())],
        "service": [
            sa.Column("place", sa.Text()),
            *(sa.Column(name, JSON) for name in ("own_folders", "inherited_folders")),
        ],
    }
    # In place: rebuilding a table with children would endanger their rows on SQLite.
    for table, columns in added.items():
        for column in columns:  # type: ignore[attr-defined]
            op.add_column(table, column)
    op.create_index("ix_runs_uuid", "runs", ["uuid"], unique=True)
    op.create_index("ix_experiments_import_key", "experiments", ["import_key"], unique=True)
    with op.batch_alter_table("stages", table_kwargs={"sqlite_with_rowid": False}) as stages:
        for name in ("parameters", "gmacs", "memory_images", "train_seconds", "eval_seconds"):
            stages.alter_column(name, nullable=True)


def _run_id(table: str) -> sa.Column[int]:
    owner = sa.ForeignKey("runs.id", name=op.f(f"fk_{table}_run_id"), ondelete="CASCADE")
    return sa.Column("run_id", sa.Integer(), owner, nullable=False)


def _create_tables() -> None:
    op.create_table(
        "code",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("archive", sa.LargeBinary(), nullable=False),
        sa.Column("sent", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_code")),
    )
    op.create_table(
        "tokens",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("name", "digest", "role")),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_tokens")),
        sa.UniqueConstraint("digest", name=op.f("uq_tokens_digest")),
    )
    op.create_table(
        "scalars",
        _run_id("scalars"),
        sa.Column("classifier", sa.Text()),
        sa.Column("cadence", sa.Text(), nullable=False),
        *(sa.Column(name, sa.Integer(), nullable=False) for name in ("task", "epoch", "step")),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Double()),
    )
    key, logged = ["run_id", "task", "epoch", "step", "cadence", "name"], "classifier IS NULL"
    op.create_index("ix_scalars_measured", "scalars", [*key, "classifier"], unique=True)
    op.create_index(
        "ix_scalars_logged",
        "scalars",
        key,
        unique=True,
        sqlite_where=sa.text(logged),
        postgresql_where=sa.text(logged),
    )
    op.create_table(
        "class_metrics",
        _run_id("class_metrics"),
        sa.Column("classifier", sa.Text(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("class_name", sa.Text(), nullable=False),
        sa.Column("acc", sa.Double()),
        sa.PrimaryKeyConstraint(
            "run_id", "classifier", "task", "class_name", name=op.f("pk_class_metrics")
        ),
        sqlite_with_rowid=False,
    )


def _pack_events() -> None:
    conn = op.get_bind()
    op.create_table(
        "packed_events",
        _run_id("events"),
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "id", name=op.f("pk_packed_events")),
    )
    page = sa.text(
        "SELECT run_id, id, kind, CAST(data AS text) AS data, created_at FROM events "
        f"WHERE (run_id, id) > (:run_id, :id) ORDER BY run_id, id LIMIT {_EVENTS_AT_ONCE}"
    )
    copy = sa.text("INSERT INTO packed_events VALUES (:run_id, :id, :kind, :data, :created_at)")
    last = {"run_id": 0, "id": 0}
    while rows := conn.execute(page, last).mappings().all():
        conn.execute(copy, [{**row, "data": zlib.compress(row["data"].encode())} for row in rows])
        last = {key: rows[-1][key] for key in last}
    op.drop_table("events")
    op.rename_table("packed_events", "events")
    if conn.dialect.name == "postgresql":
        op.execute("ALTER TABLE events RENAME CONSTRAINT pk_packed_events TO pk_events")


def _extend_grants() -> None:
    """Whoever may select `metrics` may select the new result tables."""
    readers = sa.text(
        "SELECT DISTINCT CAST(CAST(grantee AS regrole) AS text) FROM pg_class, aclexplode(relacl) "
        "WHERE oid = CAST('metrics' AS regclass) AND privilege_type = 'SELECT' AND grantee <> 0"
    )
    for quoted in op.get_bind().scalars(readers).all():
        op.execute(f"GRANT SELECT ON scalars, class_metrics TO {quoted}")


def _results() -> str:
    def probe(task: str) -> str:
        own = "p.run_id = r.id AND p.eval_task = 0"
        return f"(SELECT p.acc FROM probes p WHERE {own} AND p.task = {task})"

    def over_task_ends(value: str) -> str:
        own = "a.run_id = r.id AND a.cadence = 'epoch' AND a.classifier = m.classifier"
        return f"(SELECT {value} FROM metrics a WHERE {own} AND a.task_end)"

    # With the bare status, a planner that lacks statistics walks every succeeded run.
    return f"""
SELECT r.id AS run_id, r.experiment_id, e.name AS experiment, r.variant, r.seed, r.method,
       r.dataset, r.backbone, r.split, m.classifier, m.cadence, m.task, m.phase, m.epoch, m.step,
       m.task_end, {", ".join(f"m.{name}" for name in OLD_METRICS)},
       {over_task_ends("avg(a.acc_pooled)")} AS avg_inc_acc,
       {probe("1")} AS probe_first,
       {probe("m.task")} AS probe_last,
       {probe("m.task")} - {probe("1")} AS probe_delta,
       r.id, r.status, r.reason, r.attempt, r.spec,
       {", ".join(f"m.{name}" for name in NEW_METRICS)},
       {over_task_ends("CASE WHEN count(a.sg) = count(*) - 1 THEN avg(a.sg) END")} AS avg_sg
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

    names = (*OLD_METRICS, "avg_inc_acc", "probe_first", "probe_last", "probe_delta")
    columns = ",\n       ".join(
        f"avg(CAST({x} AS double precision)) AS {x}_mean, {spread(x)} AS {x}_std"
        for x in (*names, *NEW_METRICS, "avg_sg")
    )
    keys = "experiment_id, experiment, variant, method, dataset, backbone, split, classifier"
    return f"\nSELECT {keys}, count(*) AS n,\n       {columns}\nFROM results\nGROUP BY {keys}"
