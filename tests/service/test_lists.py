"""What lists of experiments and of runs say, on each database."""

import unicodedata

import pytest
from sqlalchemy import insert, update

from results.written import add_experiment, add_run, add_trained, resolved, run_row
from stabgap_service import tables
from stabgap_service.errors import ConflictError
from stabgap_service.results.frame import read_frame
from stabgap_service.results.variants import experiment_names, read_cohorts
from stabgap_service.store import experiments, runs

CURVES = {
    "head": [[[900], [900]], [[100, 900], [300, 900]], [[50, 200, 900], [250, 500, 900]]],
    "nmc": [[[800], [800]], [[550, 800], [600, 800]], [[500, 600, 700], [550, 750, 800]]],
}


@pytest.fixture
def conn(database):
    with database.write() as opened:
        yield opened


def test_a_search_folds_case_in_any_script_and_every_field(conn):
    spellings = {
        "Łapacz": "łAPACZ",
        "ОПЫТ": "опыт",
        "ΟΔΟΣ": "οδος",
        "Größe": "GRÖSSE",
        "İzmir": "izmir",
        unicodedata.normalize("NFD", "Été"): "ÉTÉ",
        "50%_a": "0%_A",
    }
    expected = {}
    for stored, typed in spellings.items():
        fields = [{"name": stored}, {"notes": stored}, {"owner": stored}, {"tags": [stored]}, {}]
        expected[typed] = [add_experiment(conn, "-") for _ in fields]
        for experiment, values in zip(expected[typed], fields, strict=True):
            experiments.edit(conn, experiment, values)
            method = "-" if values else stored
            conn.execute(insert(tables.runs), run_row(experiment, method=method))

    for typed, ids in expected.items():
        first = experiments.page(conn, None, 3, search=typed)
        rest = experiments.page(conn, first[-1]["id"], 3, search=typed)
        assert [row["id"] for row in first + rest] == ids[::-1], typed


def test_an_experiment_is_running_only_while_a_run_is(conn):
    experiment = add_experiment(conn)
    for status in ("succeeded", "cancelled", "failed", "paused", "queued", "running"):
        fence = "fence" if status == "running" else None
        add_run(conn, experiment, variant=status, status=status, fence=fence)
        assert experiments.get(conn, experiment)["status"] == status


def test_an_edit_overwrites_only_what_its_sender_saw(conn):
    add_run(conn, experiment := add_experiment(conn, "old"))
    for _ in range(2):  # as after a lost answer
        experiments.edit_unless_changed(conn, experiment, {"notes": "theirs"}, {"notes": None})
    with pytest.raises(ConflictError, match=r"the notes of experiment \d+ changed meanwhile"):
        experiments.edit_unless_changed(
            conn, experiment, {"name": "new", "notes": "mine"}, {"name": "old", "notes": None}
        )
    stored = experiments.require(conn, experiment)
    assert (stored["name"], stored["notes"]) == ("old", "theirs")


def test_a_listed_run_has_the_classifier_and_the_drop_of_the_report(conn):
    latest = {label: {"place": place} for place, label in enumerate(CURVES)}
    variants = {
        "head": {"every_steps": 1},
        "own predictor": {"every_steps": 1, "predictor": "nmc"},
        "late": {"every_steps": 1, "from_task": 3},
        "by epoch": {},
    }
    plain, tuned = add_experiment(conn), add_experiment(conn, spec={"tuning.classifier": "nmc"})
    for experiment in (plain, tuned):
        for variant, evaluation in variants.items():
            spec = resolved(classifiers=list(CURVES), **evaluation)
            every = evaluation.get("every_steps", 100)
            stated = {"variant": variant, "spec": spec, "latest": latest}
            add_trained(conn, experiment, CURVES, every=every, **stated)
    conn.execute(update(tables.experiments).filter_by(id=tuned).values(owner="lab"))

    cohorts = read_cohorts(conn, experiment_names(conn, [plain, tuned]))
    frame, listed = read_frame(conn, cohorts), runs.page(conn)
    for cohort, run in zip(cohorts, listed, strict=True):
        assert run["predictor"] == frame.deciding(cohort)
        for label, scores in run["latest"].items():
            assert scores["drop"] == pytest.approx(frame.values[run["id"]][label]["drop"])
    leads = [run["latest"][run["predictor"]]["drop"] for run in listed[:4]]
    assert leads == pytest.approx([0.6375, 0.2, 0.475, 0.4125])
    assert [run["latest"][run["predictor"]]["name"] for run in listed[4:]] == ["NMC"] * 4
    assert [(run["experiment"], run["owner"]) for run in listed[3:5]] == [
        ("test", None),
        ("test", "lab"),
    ]
