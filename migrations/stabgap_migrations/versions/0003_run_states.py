"""Run states, halving groups, switches and drop parts, lasting CKA, and means of like runs."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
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
_RUNS_AT_ONCE = 200
_ROUNDING = 1e-12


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
    _fill_switches()
    sqlite = op.get_bind().dialect.name == "sqlite"
    for name, query in {"summary": _summary(sqlite=sqlite), "head_vs_nmc": _head_vs_nmc()}.items():
        if sqlite:
            op.execute(f"DROP VIEW {name}")
            op.execute(f"CREATE VIEW {name} AS {query}")
        else:  # replacing keeps grants and users' own views, and needs new columns to come last
            op.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")
    if not sqlite:
        _extend_grants()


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


def _fill_switches() -> None:
    """Describe each stored switch, in one pass over `task_metrics` in the order of its key."""
    conn = op.get_bind()
    series, of_runs = "run_id, cadence, classifier, task", "run_id BETWEEN :first AND :last"
    task_ends = sa.text(f"SELECT {series}, step, acc FROM metrics WHERE {of_runs} AND task_end")
    old_accuracies = sa.text(
        f"SELECT {series}, step, avg(acc) FROM task_metrics WHERE {of_runs} AND eval_task < task "
        f"GROUP BY {series}, epoch, step ORDER BY {series}, epoch, step"
    ).execution_options(yield_per=10_000)
    add = sa.text(
        "INSERT INTO switches VALUES (:run_id, :classifier, :cadence, :task, :before, :lowest, "
        ":after, :lowest_step, :recovery_steps)"
    )
    ids = conn.scalars(sa.text("SELECT id FROM runs ORDER BY id")).all()
    for start in range(0, len(ids), _RUNS_AT_ONCE):
        page = {"first": ids[start], "last": ids[start : start + _RUNS_AT_ONCE][-1]}
        ends = {row[:4]: row[4:] for row in conn.execute(task_ends, page)}
        rows = []
        for key, points in groupby(conn.execute(old_accuracies, page), itemgetter(0, 1, 2, 3)):
            run_id, cadence, classifier, task = key
            if key in ends and (earlier := ends.get((run_id, cadence, classifier, task - 1))):
                switch_step, before = earlier
                curve = [(0, before), *((point[4] - switch_step, point[5]) for point in points)]
                where = {"run_id": run_id, "classifier": classifier, "cadence": cadence}
                rows.append(where | {"task": task} | _switch(curve))
        if rows:
            conn.execute(add, rows)


def _switch(curve: list[tuple[int, float]]) -> dict[str, Any]:
    """Describe old accuracy by the updates since a switch. The first point is the switch itself."""
    before, lowest = curve[0][1], min(acc for _, acc in curve)
    trough = next(n for n, (_, acc) in enumerate(curve) if acc <= lowest + _ROUNDING)
    enough = before - (before - lowest) / 10 - _ROUNDING
    return {
        "before": before,
        "lowest": lowest,
        "after": curve[-1][1],
        "lowest_step": curve[trough][0],
        "recovery_steps": next((step for step, acc in curve[trough + 1 :] if acc >= enough), None),
    }


def _extend_grants() -> None:
    """Whoever may select `metrics` may select the new result tables."""
    readers = sa.text(
        "SELECT DISTINCT CAST(CAST(grantee AS regrole) AS text) FROM pg_class, aclexplode(relacl) "
        "WHERE oid = CAST('metrics' AS regclass) AND privilege_type = 'SELECT' AND grantee <> 0"
    )
    for quoted in op.get_bind().scalars(readers).all():
        op.execute(f"GRANT SELECT ON switches, drop_parts TO {quoted}")


def _head_vs_nmc() -> str:
    """The usual classifiers side by side. A task ends once, unless a step series was asked for."""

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
WHERE m.cadence = 'epoch' OR NOT m.task_end OR EXISTS (
  SELECT 1 FROM run_params p
  WHERE p.run_id = m.run_id AND p.number > 0
    AND p.key IN ('evaluation.first_steps', 'evaluation.every_steps'))
GROUP BY {keys}"""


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
