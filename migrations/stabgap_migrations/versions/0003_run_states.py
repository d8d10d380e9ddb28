"""Paused, halved and incomplete runs, halving groups, and CKA that outlives its reference."""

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
    _name_states()
    _fill_halving_groups()


def _add_columns() -> None:
    spec_format = sa.Column("spec_format", sa.Integer(), nullable=False, server_default="1")
    op.add_column("experiments", spec_format)
    right = sa.Column("may_send_code", sa.Boolean(), nullable=False, server_default=sa.false())
    op.add_column("tokens", right)
    op.add_column("runs", sa.Column("halving_group", sa.Text()))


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
    # Without this, every view that reads the table, a user's own included, stops the rebuild.
    op.execute("PRAGMA legacy_alter_table = ON")
    with op.batch_alter_table(table, table_kwargs=options) as batch:
        yield batch
    op.execute("PRAGMA legacy_alter_table = OFF")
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
