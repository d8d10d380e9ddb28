"""Real run states, halving groups, CKA that outlives its reference, and means of like runs."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from alembic import op
from alembic.operations import BatchOperations

revision = "0003"
down_revision = "0002"

STATUSES = (
    *("queued", "running", "paused", "succeeded"),
    *("failed", "cancelled", "halved", "incomplete"),
)
_STATUS_OF_REASON = {"comparing": "paused", "halved": "halved", "unfinished": "incomplete"}
_MEASURES = (
    *("acc", "acc_pooled", "acc_task_aware", "min_acc", "wc_acc", "min_acc_in_task"),
    *("wc_acc_in_task", "sg", "sg_tasks", "ltb", "forgetting", "avg_inc_acc", "probe_first"),
    *("probe_last", "probe_delta", "sg_points", "bwt", "fwt", "aaa", "wf10", "wf100", "wp10"),
    *("wp100", "avg_sg"),
)
_SECTIONS = ("data", "scenario", "model", "method", "memory", "training", "evaluation")
_WITHOUT_EFFECT = ("data.path", "training.checkpoint_seconds")


def upgrade() -> None:
    _add_columns()
    with _altering("runs", sqlite_autoincrement=True) as runs:
        runs.drop_constraint(op.f("ck_runs_status"), type_="check")
        runs.create_check_constraint(op.f("ck_runs_status"), f"status IN {STATUSES}")
    # A run's id is never used again, so a reference stays unambiguous after the run is deleted.
    with _altering("analyses", sqlite_autoincrement=True) as analyses:
        analyses.drop_constraint(op.f("fk_analyses_reference_run_id"), type_="foreignkey")
    with _altering("cka", sqlite_with_rowid=False) as cka:
        cka.drop_constraint(op.f("fk_cka_reference_run_id"), type_="foreignkey")
    _add_tables()
    _name_states()
    _fill_halving_groups()
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP VIEW summary")
        op.execute(f"CREATE VIEW summary AS {_summary(sqlite=True)}")
    else:  # replacing keeps grants and users' own views, and needs new columns to come last
        op.execute(f"CREATE OR REPLACE VIEW summary AS {_summary(sqlite=False)}")


def _add_columns() -> None:
    spec_format = sa.Column("spec_format", sa.Integer(), nullable=False, server_default="1")
    op.add_column("experiments", spec_format)
    op.add_column(
        "tokens",
        sa.Column("may_send_code", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    op.add_column("runs", sa.Column("halving_group", sa.Text()))
    op.add_column("attempts", sa.Column("source", sa.Text()))


def _add_tables() -> None:
    def create(name: str, key: dict[str, Any], *values: sa.Column[Any]) -> None:
        op.create_table(
            name,
            sa.Column("run_id", sa.Integer(), nullable=False),
            *(sa.Column(c, kind, autoincrement=False, nullable=False) for c, kind in key.items()),
            *values,
            sa.ForeignKeyConstraint(
                ["run_id"], ["runs.id"], name=op.f(f"fk_{name}_run_id"), ondelete="CASCADE"
            ),
            sa.PrimaryKeyConstraint("run_id", *key, name=op.f(f"pk_{name}")),
            sqlite_with_rowid=False,
        )

    create(
        "switches",
        {"classifier": sa.Text(), "cadence": sa.Text(), "task": sa.Integer()},
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("before", "lowest", "after")),
        sa.Column("lowest_step", sa.Integer(), nullable=False),
        sa.Column("recovery_steps", sa.Integer()),
    )
    moment = dict.fromkeys(("task", "epoch", "step"), sa.Integer())
    create(
        "drop_parts",
        {"cadence": sa.Text(), **moment, "view": sa.Text(), "part": sa.Text()},
        sa.Column("value", sa.Double(), nullable=False),
    )


@contextmanager
def _altering(table: str, **options: Any) -> Iterator[BatchOperations]:
    """Change a table's constraints. SQLite can do that only by rebuilding the table."""
    conn = op.get_bind()
    if conn.dialect.name != "sqlite":
        with op.batch_alter_table(table) as batch:
            yield batch
        return
    counter = sa.table("sqlite_sequence", sa.column("name"), sa.column("seq"))
    last_id = conn.scalar(sa.select(counter.c.seq).where(counter.c.name == table))
    # The rebuild would drop a user's triggers, and indexes on expressions.
    attached = sa.text(
        "SELECT type, name, sql FROM sqlite_master "
        "WHERE tbl_name = :table COLLATE NOCASE AND type IN ('index', 'trigger') AND sql NOT NULL"
    )
    set_aside = conn.execute(attached, {"table": table}).all()
    for kind, name, _ in set_aside:
        conn.exec_driver_sql(f"DROP {kind} {conn.dialect.identifier_preparer.quote(name)}")
    # Without this, every view that reads the table, a user's own included, stops the rebuild.
    op.execute("PRAGMA legacy_alter_table = ON")
    with op.batch_alter_table(table, table_kwargs=options) as batch:
        yield batch
    op.execute("PRAGMA legacy_alter_table = OFF")
    for *_, definition in set_aside:
        conn.exec_driver_sql(definition)
    # The copy counts on from its highest id, and would give out those of deleted rows again.
    if last_id:
        conn.execute(counter.delete().where(counter.c.name == table))
        conn.execute(counter.insert().values(name=table, seq=last_id))


def _name_states() -> None:
    """Give each run, and each status in its stream, the state that its reason stood for."""
    waits_for_ever = "status = 'queued' AND not_before >= 1e18"
    op.execute(f"UPDATE runs SET status = 'paused' WHERE {waits_for_ever}")
    op.execute("UPDATE runs SET not_before = 0 WHERE not_before >= 1e18")
    for code in ("halved", "unfinished"):
        stood_for = f"status = 'cancelled' AND reason_code = '{code}'"
        op.execute(f"UPDATE runs SET status = '{_STATUS_OF_REASON[code]}' WHERE {stood_for}")

    conn = op.get_bind()
    statuses = sa.text("SELECT run_id, id, data FROM events WHERE kind = 'status'")
    rewrite = sa.text("UPDATE events SET data = :data WHERE run_id = :run_id AND id = :id")
    for run_id, number, packed in conn.execute(statuses).all():
        event = json.loads(zlib.decompress(packed))
        if status := _STATUS_OF_REASON.get(event.get("reason_code")):
            packed = zlib.compress(json.dumps(event | {"status": status}).encode())
            conn.execute(rewrite, {"run_id": run_id, "id": number, "data": packed})


def _fill_halving_groups() -> None:
    """Group the runs that a halved experiment began with. Those added later never compete."""
    conn = op.get_bind()
    submitted = sa.text(
        "SELECT r.id, r.experiment_id, r.overrides FROM runs r WHERE r.experiment_id IN "
        "(SELECT experiment_id FROM runs WHERE until_task IS NOT NULL OR status = 'halved') "
        "AND r.created_at = "
        "(SELECT min(created_at) FROM runs WHERE experiment_id = r.experiment_id)"
    ).columns(overrides=sa.JSON)
    by_experiment: dict[int, dict[int, Any]] = defaultdict(dict)
    for run_id, experiment_id, overrides in conn.execute(submitted):
        by_experiment[experiment_id][run_id] = overrides
    fill = sa.text("UPDATE runs SET halving_group = :name WHERE id = :id")
    for members in by_experiment.values():
        swept = any(overrides["sweep"] for overrides in members.values())
        for run_id, overrides in members.items():
            conn.execute(fill, {"id": run_id, "name": (overrides["name"] or "") if swept else ""})


def _summary(*, sqlite: bool) -> str:
    """Means over the seeds of a variant, kept apart where the runs differ in anything else."""

    def spread(x: str) -> str:
        if not sqlite:
            return f"stddev_samp(CAST({x} AS double precision))"
        squares = f"max(sum({x} * {x}) - sum({x}) * avg({x}), 0)"
        return f"sqrt({squares} / nullif(count({x}) - 1, 0))"

    def scenario(key: str) -> str:
        if sqlite:
            return f"json_extract(r.spec, '$.scenario.{key}')"
        return f"r.spec -> 'scenario' ->> '{key}'"

    def settings_of(run_id: str) -> str:
        sections = " OR ".join(f"p.key LIKE '{name}.%'" for name in _SECTIONS)
        matter = f"({sections}) AND p.key NOT IN {_WITHOUT_EFFECT}"
        return f"FROM run_params p WHERE p.run_id = {run_id} AND {matter}"

    def as_text(params: str) -> str:
        pair = "p.key || '=' || coalesce(p.value, 'null')"
        if sqlite:
            ordered = f"SELECT {pair} AS pair {params} ORDER BY p.key"
            return f"(SELECT group_concat(pair, ' ') FROM ({ordered}))"
        return f"(SELECT string_agg({pair}, ' ' ORDER BY p.key) {params})"

    # An earlier release recorded only `data`, which changes with the seed if the tasks do.
    same_tasks = (
        f"coalesce({scenario('name')}, 'class') IN ('class', 'task') "
        f"AND coalesce({scenario('class_order')}, '') <> 'shuffled'"
    )
    a_sibling_differs = """EXISTS (
        SELECT 1 FROM runs s
        LEFT JOIN run_params q ON q.run_id = s.id AND q.key = p.key
        WHERE s.experiment_id = means.experiment_id AND s.variant = means.variant
          AND s.status || '' = 'succeeded' AND coalesce(q.value, '') <> coalesce(p.value, ''))"""
    differences = as_text(f"{settings_of('means.first_run')} AND {a_sibling_differs}")
    keys = "experiment_id, experiment, variant, method, dataset, backbone, split, classifier"
    facts = 'task, "precision", plugins, data'
    statistics = ",\n         ".join(
        f"avg(CAST({x} AS double precision)) AS {x}_mean, {spread(x)} AS {x}_std" for x in _MEASURES
    )
    # The service gives all seeds of a variant one spec, so only imported ones need be compared.
    return f"""
SELECT {keys}, n,
       {", ".join(f"{x}_mean, {x}_std" for x in _MEASURES)},
       {facts}, CASE WHEN all_settings IS NOT NULL THEN {differences} END AS settings
FROM (
  SELECT {keys}, {facts}, all_settings, min(run_id) AS first_run, count(*) AS n,
         {statistics}
  FROM (
    SELECT results.*, a."precision", nullif(CAST(a.plugins AS text), '{{}}') AS plugins,
           coalesce(a.source, CASE WHEN {same_tasks} THEN a.data END) AS data,
           CASE WHEN r.imported THEN {as_text(settings_of("r.id"))} END AS all_settings
    FROM results
    JOIN runs r ON r.id = results.run_id
    LEFT JOIN attempts a ON a.run_id = r.id AND a.number = r.attempt
  ) AS described
  GROUP BY {keys}, {facts}, all_settings
) AS means"""
