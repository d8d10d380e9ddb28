"""The view `summary` never lets unlike runs share a mean."""

import pytest
from sqlalchemy import insert, text, update

from stabgap_service import tables
from stabgap_service.store.adding import param_rows
from support.events import FINISHED, claim, evaluation, send, started, submit

ACCURACIES = (0.1, 0.3, 0.9)


def finish(database, run_id, acc, tasks=2, **facts):
    (row,) = evaluation(1, acc)[1]["metrics"]
    events = [
        started(),
        ("evaluation", {"metrics": [row | {"task": tasks, "task_end": True}]}),
        ("stage", {"stages": [{"task": tasks}]}),
        FINISHED,
    ]
    send(database, claim(database, run_id), events)
    with database.write() as conn:
        facts = {"precision": "fp32", "data": "a"} | facts
        conn.execute(update(tables.attempts).filter_by(run_id=run_id).values(facts))


def what_parts_the_last_seed(database, column):
    with database.read() as conn:
        found = conn.execute(text("SELECT * FROM summary ORDER BY n DESC")).mappings().all()
    assert [(row["n"], round(row["acc_mean"], 6)) for row in found] == [(2, 0.2), (1, 0.9)]
    return tuple(row[column] for row in found)


@pytest.mark.parametrize(
    ("odd", "column", "said"),
    [
        ({"tasks": 10}, "task", (2, 10)),
        ({"precision": "bf16"}, "precision", ("fp32", "bf16")),
        ({"data": "b"}, "data", ("a", "b")),
    ],
)
def test_a_seed_that_differs_has_its_own_row(database, odd, column, said):
    run_ids = submit(database, seeds=[0, 1, 2], scenario={"class_order": "natural"})
    for run_id, acc, facts in zip(run_ids, ACCURACIES, [{}, {}, odd], strict=True):
        finish(database, run_id, acc, **facts)
    assert what_parts_the_last_seed(database, column) == said


def test_seeds_that_shuffle_the_classes_share_a_mean_unless_the_data_set_changed(database):
    run_ids = submit(database, seeds=[0, 1, 2], scenario={"class_order": "shuffled"})
    for run_id, acc, source in zip(run_ids, ACCURACIES, ["old", "old", "new"], strict=True):
        finish(database, run_id, acc, data=f"in the order of run {run_id}", source=source)
    assert what_parts_the_last_seed(database, "data") == ("old", "new")


def test_imported_seeds_with_other_settings_say_which(database):
    run_ids = submit(database, seeds=[0, 1, 2])
    for run_id, acc, name in zip(run_ids, ACCURACIES, ["class", "class", "task"], strict=True):
        finish(database, run_id, acc)
        spec = {"data": {"name": "digits", "path": f"copy-{run_id}"}, "scenario": {"name": name}}
        with database.write() as conn:
            conn.execute(update(tables.runs).filter_by(id=run_id).values(imported=True, spec=spec))
            conn.execute(tables.run_params.delete().filter_by(run_id=run_id))
            conn.execute(insert(tables.run_params), param_rows(run_id, spec))
    expected = ("scenario.name=class", "scenario.name=task")
    assert what_parts_the_last_seed(database, "settings") == expected
