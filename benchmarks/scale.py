"""Reads over HTTP with 1,000 and then 10,000 runs, each with 1,005 rows of `metrics`."""

from statistics import median

from sqlalchemy import insert, select, text, true

from servers import database_settings, runs, service_for
from stabgap_service import tables

SEEDS, SIZES = 10, (1_000, 10_000)
COPIED = (tables.metrics, tables.stages, tables.attempts, tables.run_params, tables.run_classes)
COPIED += (tables.switches, tables.drop_parts)
READS = {
    "a page of runs": "/v1/runs?cursor=500",
    "a page of experiments": "/v1/experiments",
    "one run's rows": "/v1/runs/1/metrics",
    "one run's figure": "/v1/figures/accuracy?run=1",
    "one experiment's report": "/v1/experiments/50/report",
}


def grow(database, size):
    """Copy run 1 until there are `size` runs, in experiments of ten."""
    runs = tables.runs
    with database.write() as conn:
        if not database.is_sqlite:  # checking ten million foreign keys would take minutes
            conn.execute(text("SET LOCAL session_replication_role = replica"))
        run, experiment = (
            dict(conn.execute(select(table).where(table.c.id == 1)).mappings().one())
            for table in (runs, tables.experiments)
        )
        last = conn.scalar(text("SELECT max(id) FROM runs"))
        places = [(n, (n - 1) // SEEDS + 1) for n in range(last + 1, size + 1)]
        more = [
            experiment | {"id": e, "idempotency_key": None} for n, e in places if n % SEEDS == 1
        ]
        conn.execute(insert(tables.experiments), more)
        conn.execute(
            insert(runs), [run | {"id": n, "experiment_id": e, "seed": n} for n, e in places]
        )
        for table in COPIED:
            first = select(table).where(table.c.run_id == 1).cte().prefix_with("MATERIALIZED")
            copies = select(runs.c.id, *list(first.c)[1:]).join_from(runs, first, true())
            conn.execute(insert(table).from_select(table.c.keys(), copies.where(runs.c.id > last)))
        if not database.is_sqlite:  # as autovacuum would
            conn.execute(text("ANALYZE"))


def milliseconds(service, path):
    answers = [service.http.get(path).raise_for_status() for _ in range(21)]
    return median(answer.elapsed.total_seconds() for answer in answers) * 1e3


def main():
    spec = runs.tiny("scenario.tasks=5", "training.epochs=67", "training.checkpoint_seconds=60")
    for kind in ("sqlite", "postgresql"):
        with database_settings(kind) as stated, service_for(**stated) as service:
            assert service.start().finish(spec)["status"] == "succeeded"
            for size in SIZES:
                service.stop()
                grow(service.database, size)
                service.start().ready().http.get("/v1/catalog")
                rows = service.rows("SELECT count(*) AS n FROM metrics")[0]["n"]
                times = (
                    f"{name} {milliseconds(service, path):.0f}" for name, path in READS.items()
                )
                print(f"{kind}, {size:,} runs, {rows:,} rows, ms: {', '.join(times)}", flush=True)


if __name__ == "__main__":
    main()
