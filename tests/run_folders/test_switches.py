"""A switch's row, and that those filled in for older runs are the ones that a run makes itself."""

import random
import shutil
from itertools import product
from pathlib import Path
from statistics import fmean

import pytest
from sqlalchemy import text

from formats.test_formats import restore
from run_folders.commands import comparable, edit_header, events_of, write_events
from stabgap.runs.folder import read
from stabgap.runs.switches import switch_row, switches_from_rows
from stabgap_service import tables
from stabgap_service.db.database import Database, insert_rows, rows_of
from stabgap_service.db.schema import open_database
from stabgap_service.settings import Settings

HERE = Path(__file__).parent
FIGURES = ("before", "lowest", "after", "lowest_step", "recovery_steps")


def written(folder, table):
    return [row for event in events_of(folder) for row in event["data"].get(table, ())]


def by_switch(rows):
    return {(r["classifier"], r["cadence"], r["task"], k): r[k] for r in rows for k in FIGURES}


def random_rows(seed, tasks=4):
    """Few test images, so that ties and exact recoveries are common."""
    rng, metrics, task_metrics = random.Random(seed), [], []
    for classifier, task, epoch in product(map(str, range(30)), range(1, tasks + 1), range(1, 7)):
        if (task, epoch) == (tasks, 6) and int(classifier) % 2:
            continue  # this task never ends
        key = {"classifier": classifier, "cadence": "epoch", "task": task, "epoch": epoch}
        key["step"] = 18 * (task - 1) + 3 * epoch
        scores = [rng.randint(0, 10) / 10 for _ in range(task)]
        metrics.append(key | {"phase": "train", "task_end": epoch == 6, "acc": fmean(scores)})
        task_metrics += [key | {"eval_task": n, "acc": acc} for n, acc in enumerate(scores, 1)]
    return metrics, task_metrics


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([0.5, 0.3, 0.74, 0.75, 0.6], (0.3, 0.6, 2, 4)),
        ([0.5, 0.8, 0.3, 0.7], (0.3, 0.7, 3, None)),  # it was back, but before the lowest
        ([0.3, 0.8, 0.3], (0.3, 0.3, 1, 2)),  # of two equal lows, the first counts
        ([0.9, 0.8], (0.8, 0.8, 0, 1)),
    ],
)
def test_a_switch_is_described_alike_however_its_curve_is_cut(curve, expected):
    points = list(enumerate(curve, 1))
    for cut in range(len(points) + 1):
        so_far = switch_row("head", "step", 2, 0.8, points[:cut])
        row = switch_row("head", "step", 2, 0.8, points[cut:], so_far)
        assert tuple(row[name] for name in FIGURES) == (0.8, *expected)


def test_the_migration_fills_in_what_a_run_makes(trained, backend, tmp_path):
    settings = Settings(home=tmp_path, **restore(HERE.parent / "formats/0002", backend, tmp_path))
    stored = {1: [written(trained, "metrics"), written(trained, "task_metrics")], 2: random_rows(0)}
    older = Database(settings)
    with older.write() as conn:
        for n, table in enumerate((tables.metrics, tables.task_metrics)):
            conn.execute(text(f"DELETE FROM {table.name}"))
            for run_id, rows in stored.items():
                insert_rows(conn, table, [row | {"run_id": run_id} for row in rows[n]])
    older.engine.dispose()

    upgraded = open_database(settings)
    expected = {1: written(trained, "switches"), 2: switches_from_rows(*stored[2])}
    assert [len(rows) for rows in expected.values()] == [2 * 3 * 2, 30 * 3 - 15]
    with upgraded.read() as conn:
        for run_id, rows in expected.items():
            filled = rows_of(conn, tables.switches.select().filter_by(run_id=run_id))
            assert by_switch(filled) == pytest.approx(by_switch(rows), abs=1e-14)
    upgraded.engine.dispose()


def test_an_older_folder_gets_the_rows_that_a_run_makes(trained, folder, site):
    events = events_of(folder)
    for event in events:
        event["data"].pop("switches", None)
    write_events(folder, events)
    edit_header(folder, format=1)
    live = comparable(written(trained, "switches"))
    assert live and comparable(read(folder).switches) == live
    run_id = site.imported(folder)["run_id"]
    assert site.tables(run_id, ["switches"])["switches"] == live


def test_a_resumed_folder_counts_each_row_once(open_site, tmp_path):
    site = open_site("home")
    for number, stored in enumerate(sorted(HERE.glob("format-*/default-seed0"))):
        folder = shutil.copytree(stored, tmp_path / str(number))
        edit_header(folder, experiment=str(number))
        history, run_id = read(folder), site.imported(folder)["run_id"]
        assert len(history.attempts) == 2 and history.switches
        assert site.tables(run_id, ["switches", "drop_parts"]) == {
            "switches": comparable(history.switches),
            "drop_parts": comparable(history.drop_parts),
        }


def test_the_client_and_rest_give_both_tables(trained, open_site):
    site = open_site("home")
    run_id = site.imported(trained)["run_id"]
    for name in ("switches", "drop_parts"):
        frame, rows = getattr(site.client, name)(run_id), written(trained, name)
        assert rows and len(frame) == len(rows) and set(frame) == {"run_id", *rows[0]}
        paged = site.client.pages(f"/v1/runs/{run_id}/{name}", limit=2, cadence="step", task=3)
        wanted = [row for row in rows if (row["cadence"], row["task"]) == ("step", 3)]
        assert comparable(paged) == comparable(wanted)


@pytest.mark.parametrize(
    ("asked", "cadences"),
    [({"first_steps": "auto"}, ["epoch"]), ({"first_steps": 1}, ["epoch", "step"])],
)
def test_head_vs_nmc_has_a_tasks_end_once_unless_steps_were_asked_for(
    folder, site, asked, cadences
):
    spec = read(folder).header.spec
    edit_header(folder, spec=spec | {"evaluation": spec["evaluation"] | asked})
    site.imported(folder)
    found = site.rows("SELECT cadence FROM head_vs_nmc WHERE task = 3 AND task_end ORDER BY 1")
    assert [row["cadence"] for row in found] == cadences
    assert site.rows("SELECT 1 FROM head_vs_nmc WHERE cadence = 'step' AND NOT task_end")
    assert [row["n"] for row in site.rows("SELECT n FROM summary")] == [1, 1, 1]
