"""Reports and figures read their own rows only. Work is counted, since time is not repeatable."""

import pytest
from sqlalchemy import insert, text

from results.written import add_curve, add_experiment, add_run, run_row
from stabgap_service import tables
from stabgap_service.results.figures.draw import draw
from stabgap_service.results.figures.kinds import KINDS, offer
from stabgap_service.results.figures.style import Style
from stabgap_service.results.figures.subject import choose
from stabgap_service.results.report import build_report

OTHER_RUNS = 5000
_READ = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
           WHERE relnamespace = 'public'::regnamespace"""


def work(database, job):
    """SQLite's instructions, or the rows and index entries that PostgreSQL read."""
    with database.read() as conn:
        if not database.is_sqlite:
            before = conn.scalar(text(_READ))
            job(conn)
            return conn.scalar(text(_READ)) - before
        steps, driver = [], conn.connection.driver_connection
        job(conn)  # the first use also reads the schema
        driver.set_progress_handler(lambda: steps.append(1), 1)
        job(conn)
        driver.set_progress_handler(None, 0)
        return len(steps)


def fill(conn, model):
    """Other experiments, each of whose runs has a copy of the model run's rows."""
    others = [add_experiment(conn) for _ in range(OTHER_RUNS // 10)]
    conn.execute(insert(tables.runs), [run_row(e, seed=n) for e in others for n in range(10)])
    names = ("metrics", "task_metrics", "confusion", "stages", "attempts", "run_classes")
    for name in (*names, "run_params", "losses", "probes", "cka", "tsne", "switches", "drop_parts"):
        columns = [column.name for column in tables.metadata.tables[name].c]
        values = ["r.id" if column.endswith("run_id") else f"t.{column}" for column in columns]
        copy = f"""INSERT INTO {name} ({", ".join(columns)}) SELECT {", ".join(values)}
                   FROM runs r, {name} t WHERE t.run_id = :model AND r.experiment_id >= :first"""
        conn.execute(text(copy), {"model": model, "first": others[0]})


@pytest.mark.parametrize("analysed", [False, True], ids=["no-statistics", "statistics"])
def test_other_experiments_add_no_work(database, analysed):
    with database.write() as conn:
        experiment = add_experiment(conn)
        for seed in range(3):
            run = add_run(
                conn, experiment, {"head": {}, "nmc": {}}, variant="priority=1", seed=seed
            )
            add_curve(conn, run, [0.1, 0.2])
        pair = {"reference_run_id": run, "reference_task": 1, "branch": "1", "layer": "conv"}
        at = {"cadence": "epoch", "task": 2}
        fall = {"classifier": "head", "before": 1, "lowest": 0, "after": 0, "lowest_step": 9}
        part = {"epoch": 1, "step": 9, "view": "repair", "part": "head", "value": 1}
        for table, row in {
            tables.switches: at | fall,
            tables.drop_parts: at | part,
            tables.run_params: {"key": "priority", "value": "1", "number": 1},
            tables.losses: {"task": 1, "epoch": 1, "term": "ce", "value": 1},
            tables.probes: {"task": 1, "eval_task": 0, "acc": 1},
            tables.cka: pair | {"task": 1, "layer_index": 1, "cka": 1},
            tables.tsne: {"task": 1, "image": 1, "class_name": "a", "x": 0, "y": 0},
        }.items():
            conn.execute(insert(table), row | {"run_id": run})

    def figure(kind, *which):
        return lambda conn: draw(kind, choose(conn, *which, []), Style())

    jobs = {"report": lambda conn: build_report(conn, [experiment])}
    # Until autovacuum has analysed a table, PostgreSQL takes 13 ids for 6% of it, and may scan.
    if analysed or database.is_sqlite:
        jobs["report on two"] = lambda conn: build_report(conn, [experiment, experiment + 1])
    jobs["offer"] = lambda conn: offer(choose(conn, [experiment], None, []))
    jobs |= {kind: figure(kind, [experiment], None) for kind in KINDS}
    jobs |= {f"{kind} of a run": figure(kind, [], run) for kind in KINDS}
    with database.write() as conn:
        fill(conn, run)
        if analysed:
            conn.execute(text("ANALYZE"))

    # A scan reads a row of each other run at least, which takes SQLite several instructions.
    most = OTHER_RUNS * (3 if database.is_sqlite else 1)
    done = {name: work(database, job) for name, job in jobs.items()}
    assert all(done.values())
    assert {name: amount for name, amount in done.items() if amount >= most} == {}
