"""Reports and figures say in which scenario, and on what data, their runs were made."""

import httpx
import pytest
from sqlalchemy import update

from results.shown import drawn, report
from results.test_client import answered_by
from results.written import add_curve, add_experiment, add_run, resolved
from stabgap_api.cli import output, progress
from stabgap_service import tables
from stabgap_service.results.latex import latex
from stabgap_service.results.render import markdown

DUPLICATES = "12 test images are also training images."


def counted(conn, run, train, test):
    row = tables.run_classes.c
    counts = {"train_images": train + row.label, "test_images": test}
    conn.execute(update(tables.run_classes).where(row.run_id == run).values(counts))


def test_every_format_states_the_classes_the_counts_and_the_notes(conn, capsys):
    experiment = add_experiment(conn)
    for variant in "ab":
        run = add_run(conn, experiment, {"head": {}}, (6, 6), variant=variant, spec=resolved())
        counted(conn, run, 100, 20)
    conn.execute(update(tables.attempts).values(data_notes=[DUPLICATES]))

    found = report(conn, experiment)
    output.print_report(found)

    text = (
        "digits, class-incremental, 2 tasks: 12 classes (0, 1, 2, 3, 4, 5, 6, 7, 8, 9 and 2 more), "
        "1,266 training images (100 to 111 a class) and 240 test images."
    )
    for shown in (capsys.readouterr().out, markdown(found), latex(found)):
        assert (shown.count(text), shown.count(DUPLICATES)) == (1, 1)


def test_inputs_that_are_not_images_are_called_examples(sqlite_conn):
    experiment, spec = add_experiment(sqlite_conn), resolved() | {"data": {"inputs": "text"}}
    counted(sqlite_conn, add_run(sqlite_conn, experiment, {"head": {}}, spec=spec), 100, 20)
    written = markdown(report(sqlite_conn, experiment))
    assert "406 training examples" in written and "image" not in written


def test_a_run_that_stops_early_is_not_said_to_have_used_all_the_data(sqlite_conn):
    experiment, spec = add_experiment(sqlite_conn), {"scenario": {"stop_after_task": 2}}
    add_run(sqlite_conn, experiment, {"head": {}}, (1, 1), spec=spec)
    (data,) = report(sqlite_conn, experiment)["data"]
    assert "2 tasks, where the run stops. All tasks, later ones included, have" in data["text"]


def test_data_that_differs_by_variant_or_seed_is_told_apart(sqlite_conn):
    conn, experiment = sqlite_conn, add_experiment(sqlite_conn)
    add_run(conn, experiment, {"head": {}}, (1, 1), variant="old", spec={"scenario": {"tasks": 2}})
    for seed in (0, 1):
        run = add_run(conn, experiment, {"head": {}}, (1,), variant="new", seed=seed)
        counted(conn, run, 5 + seed, 1)
    assert [data["text"] for data in report(conn, experiment)["data"]] == [
        "digits, class-incremental, 2 tasks: 2 classes (0, 1). Used by old.",
        "digits, 1 task: 1 class (0), 5 training examples (5 a class) and 1 test example. "
        "That is run 2; other seeds have other classes or counts. Used by new.",
    ]


def test_a_measure_that_is_null_throughout_is_left_out(sqlite_conn):
    conn, (domain, single) = sqlite_conn, (add_experiment(sqlite_conn) for _ in range(2))
    minima = {"min_acc_in_task": 0.1, "wc_acc_in_task": 0.2}
    add_run(conn, domain, {"head": minima}, classes=(4, 0), spec=resolved("domain"))
    none = {"sg": None, "sg_tasks": None}
    for seed in (0, 1):
        add_run(conn, single, {"head": none, "nmc": none}, classes=(4,), seed=seed)

    shared, alone = report(conn, domain), report(conn, single)

    assert shared["tables"][1]["header"] == ["classifier", "WC-ACC", "min-ACC", "SG", "ACC", "n"]
    assert [table["header"][1:] for table in alone["tables"]] == [["ACC", "avg. inc. ACC", "n"]]
    assert (alone["verdict"], alone["notes"]) == (None, [])


def test_different_scenarios_are_named_and_warned_of(sqlite_conn):
    conn, ids = sqlite_conn, [add_experiment(sqlite_conn, name) for name in "ab"]
    for experiment, spec in zip(
        ids, [resolved("task"), resolved("blurry", online=True)], strict=True
    ):
        add_curve(conn, add_run(conn, experiment, {"head": {}}, spec=spec), [0.5])

    unlike, cadences = report(conn, *ids)["warnings"]

    assert "different scenarios (task-incremental and online blurry)" in unlike
    assert "different cadences" in cadences
    assert report(conn, ids[0])["warnings"] == []
    assert "different scenarios" in "".join(drawn(conn, "accuracy", *ids)["title"]["subtitle"])
    assert drawn(conn, "accuracy", ids[1])["title"]["subtitle"] == (
        "online blurry; test split; evaluated at each task's end"
    )


@pytest.mark.parametrize(("epochs", "words"), [(1, "step 1,200"), (3, "epoch 1/3")])
def test_progress_counts_steps_where_a_task_is_one_epoch(epochs, words):
    at = {"task": 2, "tasks": 5, "phase": "main", "epoch": 1, "epochs": epochs, "step": 1200}
    run = {"status": "running", "reason": None, "progress": at | {"seconds_left": None}}
    assert progress.where(run) == f"task 2/5, {words}"


def test_progress_shows_what_a_run_logs_while_it_loads(capsys):
    run = {"id": 1, "variant": "default", "seed": 0, "reason": None, "progress": None}
    run |= {"latest": None, "analysis_error": None, "imported": False, "reason_code": None}
    statuses, lines = iter(["running", "running", "succeeded"]), iter(["Started.", "12 of 160 MB"])

    def answer(request):
        if request.url.path.endswith("/logs"):
            return httpx.Response(
                200, json={"items": [{"id": 1, "message": next(lines)}], "next": None}
            )
        return httpx.Response(200, json=run | {"status": next(statuses)})

    progress.watch(answered_by(answer), "/v1/runs/1")

    shown = capsys.readouterr().out
    assert "loading the data" in shown
    assert "12 of 160 MB" in shown
