"""A report averages, ranks and pairs only what is alike, and says only what its rows show."""

import json
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sqlalchemy import update

import stabgap
from results.written import (
    add_experiment,
    add_run,
    add_settings,
    add_task_end,
    add_trained,
    resolved,
)
from run_folders.commands import Site, command, write_spec
from stabgap_service import tables
from stabgap_service.db.schema import open_database
from stabgap_service.settings import Settings
from support.local_api import api

DIP = [[[900]] * 4, [[300, 800], [500, 800], [700, 800], [800, 800]]]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("fair") / "home")
    opened = open_database(settings)
    with api(settings) as http:
        yield opened, http
    opened.engine.dispose()


class Study:
    """A new experiment, whose runs a test writes and then reads through the API."""

    def __init__(self, served, posted=None):
        self.database, self.http = served
        with self.database.write() as conn:
            self.id = add_experiment(conn, spec=posted)

    def add(self, final=None, curves=None, attempt=None, before=None, spec=None, **run):
        spec = spec or resolved(classifiers=list(curves or final))
        with self.database.write() as conn:
            if curves:
                number = add_trained(conn, self.id, curves, spec=spec, **run)
            else:
                number = add_run(conn, self.id, final, spec=spec, **run)
            add_settings(conn, number, spec)
            if attempt:
                conn.execute(update(tables.attempts).filter_by(run_id=number).values(attempt))
            if before:
                add_task_end(conn, number, before)

    def seeds(self, variant, *values, **run):
        for seed, head in enumerate(values):
            self.add({"head": head}, variant=variant, seed=seed, **run)

    def report(self, **options):
        return self.http.get(f"/v1/experiments/{self.id}/report", params=options).json()

    def figure(self, kind, **options):
        return self.http.get(f"/v1/figures/{kind}", params={"experiment": self.id} | options)

    def bold(self, **options):
        return {
            (table["rows"][row][0], table["header"][column])
            for table in self.report(**options)["tables"]
            for row, column in table.get("best") or table.get("ahead") or ()
        }


@pytest.fixture
def study(served):
    return Study(served)


def means(report):
    return [(row["label"], row["n"], round(row["acc_mean"], 3)) for row in report["summary"]]


def test_the_opening_sentence_gives_a_fall_that_a_rising_task_hides_from_sg(study):
    # In task 3, task 1 rises from 8% to 12% and task 2 falls from 90% to 45%, so SG is 0.
    head = [[[900]] * 2, [[80, 900]] * 2, [[120, 450, 900]] * 2]
    oracle = [[[900]] * 2, [[880, 900]] * 2, [[880, 860, 900]] * 2]
    study.add(curves={"head": head, "nmc_oracle": oracle})

    found = study.report()

    assert found["summary"][0]["sg_mean"] == pytest.approx(0)
    assert "falls from 69.5% to 18." in found["verdict"]


def test_the_opening_sentence_of_real_runs_agrees_with_their_rows(tmp_path):
    spec = {"data": "digits", "scenario": {"tasks": 3, "class_order": "shuffled"}, "seeds": [0, 1]}
    spec |= {"training": {"epochs": 2, "batch_size": 64}, "memory": {"total": 20}}
    command("train", write_spec(tmp_path, spec), "--out", tmp_path / "runs")
    with Site(tmp_path / "home") as site:
        site.cli("import", tmp_path / "runs")
        rows = site.rows(
            "SELECT * FROM task_metrics WHERE classifier = 'head' AND cadence = 'step' "
            "ORDER BY run_id, step"
        )
        with api(site.database.settings) as http:
            found = http.get("/v1/experiments/1/report").json()

    by_moment = pd.DataFrame(rows).set_index(["run_id", "task", "step", "eval_task"]).acc.unstack()
    befores, lowests = [], []
    for run, task in product((1, 2), (2, 3)):
        befores.append(by_moment.loc[(run, task - 1)].iloc[-1].mean())
        old = by_moment.loc[(run, task)].iloc[:, : task - 1].mean(axis=1)
        lowests.append(min(befores[-1], old.min()))
    assert np.mean(befores) - np.mean(lowests) > 0.1
    assert f"falls from {np.mean(befores):.1%} to {np.mean(lowests):.1%} in" in found["verdict"]
    assert {row["n"] for row in found["summary"]} == {2}  # though each seed has its own order


def test_a_lead_within_the_seeds_spread_or_of_one_seed_is_not_bold(study):
    study.seeds("wild", {"sg": 0.01, "acc": 0.80}, {"sg": 0.79, "acc": 0.82})
    study.seeds("steady", {"sg": 0.50, "acc": 0.60}, {"sg": 0.52, "acc": 0.62})
    study.seeds("lucky", {"sg": 0.7, "acc": 0.5, "wc_acc_in_task": 0.9})
    study.seeds("plain", *[{"sg": 0.7, "acc": 0.5, "wc_acc_in_task": 0.1}] * 2)
    assert study.bold() == study.bold(rows="variant", metrics="acc,sg") == {("wild", "ACC")}


@pytest.mark.parametrize(("epochs", "bold"), [(2, set()), (3, {("good", "SG")})])
def test_a_gap_is_not_bold_if_a_task_ends_before_its_first_evaluation(study, epochs, bold):
    spec = resolved(classifiers=["head"], every_epochs=2) | {"training": {"epochs": epochs}}
    study.seeds("good", {"sg": 0.1}, {"sg": 0.1}, spec=spec)
    study.seeds("poor", {"sg": 0.9}, {"sg": 0.9}, spec=spec)
    assert study.bold() == bold


def test_a_sweep_draws_no_point_for_an_accuracy_that_was_not_measured(study):
    for total, accuracy in ((10, 0.8), (20, None)):
        spec = resolved(classifiers=["head"]) | {"memory": {"total": total}}
        study.seeds(f"m{total}", {"acc_task_aware": accuracy}, spec=spec)
    rows = study.figure("sweep", key="memory.total", task_aware=True).json()["datasets"]["rows"]
    assert [(row["value"], row["mean"]) for row in rows] == [(10, 80)]


@pytest.mark.parametrize("left", [0.02, 0.2])
def test_a_variant_with_little_left_to_lose_is_not_bold_for_losing_little(study, left):
    forgot = {"sg": 0.05, "sg_points": 0.01, "min_acc_in_task": left - 0.01, "min_acc": 0.01}
    study.seeds("forgot", forgot, forgot, before=[left])
    kept = {"sg": 0.4, "sg_points": 0.36, "min_acc_in_task": 0.54, "min_acc": 0.5}
    study.seeds("kept", kept, kept, before=[0.9])
    assert study.bold() == {("kept", "min-ACC")}


@pytest.mark.parametrize("fault", [{"sg": -0.5}, {"sg_tasks": 0}, {"sg": None}, "failed"])
def test_a_mean_that_is_in_doubt_or_lacks_a_seed_is_not_bold(study, fault):
    study.seeds("good", {"sg": 0.1}, {"sg": 0.1})
    study.seeds("poor", {"sg": 0.9}, {"sg": 0.9})
    assert study.bold() == {("good", "SG")}
    if fault == "failed":
        study.add({"head": {}}, variant="good", seed=2, status="failed")
    else:
        study.add({"head": {"sg": 0.1} | fault}, variant="good", seed=2)
    assert study.bold() == set()


HEAD_ONLY = {"classifiers": ["head"]}
UNLIKE = {
    "data=aaaaaaaa": [{"attempt": {"data": letter * 32}} for letter in "ab"],
    "scenario.name=class": [{"spec": resolved(name, **HEAD_ONLY)} for name in ("class", "domain")],
    "tasks=2": [{"classes": (1,) * tasks} for tasks in (2, 10)],
    "precision=fp32": [{"attempt": {"precision": name}} for name in ("fp32", "bf16")],
    "method mine=a": [{"plugins": {"method mine": digest}} for digest in "ab"],
    "memory.total=0": [
        {"spec": resolved(**HEAD_ONLY) | {"memory": {"total": total}}} for total in (0, 20)
    ],
}


@pytest.mark.parametrize("difference", UNLIKE)
def test_unlike_seeds_get_separate_rows_and_lines_that_say_what_differs(study, difference):
    usual, odd = UNLIKE[difference]
    for seed, (acc, conditions) in enumerate([(0.9, usual), (0.1, odd), (0.8, usual)]):
        study.add({"head": {"acc": acc}}, variant="v", seed=seed, imported=True, **conditions)

    found, pivoted = study.report(), study.report(rows="experiment")

    (label, *first), (other, *second) = means(found)
    assert (label, first, second) == (f"v ({difference})", [2, 0.85], [1, 0.1])
    assert other.startswith(f"v ({difference.partition('=')[0]}=")
    assert [row[-1] for row in pivoted["tables"][0]["rows"]] == ["85.0 ± 7.1", "10.0 (n=1)"]
    points = study.figure("average").json()["datasets"]["rows"]
    assert [(point["variant"], point["mean"]) for point in points] == [(label, 85), (other, 10)]
    assert means(study.report(variant="v")) == means(found)


def test_a_regenerated_file_is_noticed_when_each_seed_has_its_own_class_order(tmp_path):
    spec = {"name": "mine", "data": {"path": str(tmp_path / "images.npz")}}
    spec |= {"scenario": {"tasks": 2, "class_order": "shuffled"}, "training": {"epochs": 1}}
    labels = np.repeat(np.arange(4), 10)
    for seed, version in enumerate((0, 0, 1)):
        images = np.random.default_rng(version).integers(256, size=(40, 8, 8), dtype=np.uint8)
        np.savez(tmp_path / "images.npz", x=images, y=labels)
        written = write_spec(tmp_path, spec | {"seeds": [seed]})
        command("train", written, "--out", tmp_path / "runs" / str(seed))
    with Site(tmp_path / "home") as site, api(site.database.settings) as http:
        site.cli("import", tmp_path / "runs")
        found = http.get("/v1/experiments/1/report", params={"classifier": "head"}).json()
    assert [(row["label"][:5], row["n"]) for row in found["summary"]] == [
        ("data=", 2),
        ("data=", 1),
    ]


def test_a_fact_that_a_run_lacks_is_no_difference(study):
    study.add({"head": {"acc": 0.4}})
    study.add({"head": {"acc": 0.6}}, seed=1, attempt={"data": "a" * 32, "precision": "fp32"})
    assert means(study.report()) == [("default", 2, 0.5)]


def test_minima_of_different_cadences_are_neither_side_by_side_nor_paired(study):
    for variant, epochs in {"often": 1, "seldom": 2}.items():
        spec = resolved(every_epochs=epochs, **HEAD_ONLY)
        for seed in (0, 1):
            study.add(
                curves={"head": DIP}, epoch_steps=epochs, spec=spec, variant=variant, seed=seed
            )

    found = study.report(compare=["often", "seldom"])

    with_sg = [table for table in found["tables"] if {"SG", "drop"} & {*table["header"]}]
    assert [[row[0] for row in table["rows"]] for table in with_sg] == [["often"], ["seldom"]] * 2
    assert "evaluated every 2 epochs" in with_sg[1]["title"]
    assert found["tables"][-1]["header"] == ["variant", "classifier", "ACC", "p", "n"]
    assert "sg" not in found["differences"][0]
    (pivoted,) = study.report(rows="variant", metrics="sg")["tables"]
    assert [row[1] for row in pivoted["rows"]] == ["every epoch", "every 2 epochs"]
    assert study.bold() == study.bold(rows="variant", metrics="sg") == set()
    gap = study.figure("gap").json()
    assert {point["variant"] for point in gap["datasets"]["rows"]} == {"often"}
    assert "without seldom" in json.dumps(gap["title"])


def test_the_cadence_of_a_users_own_loop_is_read_from_its_rows(tmp_path):
    labels = np.repeat([0, 1, 2, 3], 5)
    features = np.eye(4)[labels] + 0.01
    loops = {"a": (4, 8), "longer": (5, 8), "slower": (4, 20), "ends": (1, 32)}
    for variant, (evaluations, spacing) in loops.items():
        folder = tmp_path / "runs" / variant
        with stabgap.Monitor(folder, name="mine", variant=variant, classifiers=["nmc"]) as monitor:
            for task in (1, 2):
                monitor.begin_task([2 * task - 2, 2 * task - 1])
                seen = (features[labels < 2 * task], labels[labels < 2 * task])
                for n in range(1, evaluations + 1):
                    step = ((task - 1) * evaluations + n) * spacing
                    monitor.observe(step=step, task_end=n == evaluations, test=seen, available=seen)
    with Site(tmp_path / "home") as site, api(site.database.settings) as http:
        site.cli("import", tmp_path / "runs")
        found = http.get("/v1/experiments/1/report").json()
    finals = [table for table in found["tables"] if "drop" in table["header"]]
    assert [{row[0] for row in table["rows"]} for table in finals] == [
        {"a", "longer", "slower"},
        {"ends"},
    ]


OTHER_DATA = {
    "data.name": {"spec": resolved(**HEAD_ONLY) | {"data": {"name": "cifar100"}}},
    "data": {"attempt": {"data": "b" * 32}},
    "tasks": {"classes": (1, 1, 2)},
    "evaluation.split": {"split": "validation"},
}


@pytest.mark.parametrize("difference", OTHER_DATA)
def test_variants_on_different_data_are_neither_paired_nor_ranked(study, difference):
    usual = {"spec": resolved(**HEAD_ONLY) | {"data": {"name": "digits"}}}
    usual["attempt"] = {"data": "a" * 32}
    study.seeds("one", {"acc": 0.9}, {"acc": 0.9}, **usual)
    study.seeds("other", {"acc": 0.1}, {"acc": 0.1}, **usual | OTHER_DATA[difference])

    assert f"differ in {difference}," in study.report(compare=["one", "other"]).get("detail", "")
    assert study.bold() == set()


def test_the_same_images_at_another_size_are_paired(study):
    for variant, size in {"small": 32, "large": 224}.items():
        spec = resolved(**HEAD_ONLY) | {"data": {"name": "cub", "size": size}}
        study.seeds(variant, {}, {}, spec=spec, attempt={"data": variant})
    assert study.report(compare=["small", "large"])["differences"][0]["acc"]["n"] == 2


def test_the_best_is_never_chosen_on_test_data(study):
    study.seeds("a", {"acc": 0.9})
    study.seeds("b", {"acc": 0.1})
    assert "must not choose" in study.report(best=True).get("detail", "")


@pytest.mark.parametrize(
    ("listed", "tuning"), [(["nmc", "head"], {}), (["head", "nmc"], {"classifier": "nmc"})]
)
def test_the_best_and_a_pivot_go_by_the_classifier_that_halving_does(served, listed, tuning):
    study = Study(served, {"tuning": tuning})
    for variant, (head, nmc) in {"a": (0.9, 0.5), "b": (0.2, 1.0)}.items():
        final = {"head": {"acc": head}, "nmc": {"acc": nmc}}
        study.add(final, spec=resolved(classifiers=listed), variant=variant, split="validation")

    assert {row["label"] for row in study.report(best=True)["summary"]} == {"b"}
    assert study.report(rows="variant")["tables"][0]["rows"] == [["a", "50.0"], ["b", "100.0"]]
    assert {row["label"] for row in study.report(best=True, classifier="head")["summary"]} == {"a"}


@pytest.mark.parametrize("kind", ["accuracy", "gap", "boundary", "sweep"])
def test_names_that_every_javascript_object_has_are_drawn(served, kind):
    study, names = Study(served), ["constructor", "__proto__", "toString"]
    for name in names:
        spec = resolved(classifiers=["head", "valueOf"], every_steps=1) | {"method": {"name": name}}
        study.add(curves={"head": DIP, "valueOf": DIP}, spec=spec, variant=name)

    answer = study.figure(kind, format="svg", key="method.name")

    assert answer.status_code == 200
    shown = {text.strip() for text in ElementTree.fromstring(answer.content).itertext()}
    assert {*names, "valueOf"} <= shown
