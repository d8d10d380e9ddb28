import io
import random
from typing import get_args
from xml.etree import ElementTree

import pandas as pd
import pytest
from PIL import Image

from results.shown import SVG, drawn
from results.written import HOSTILE, add_curve, add_experiment, add_run
from stabgap_api.figure_kinds import FigureKind
from stabgap_service.results.figures.converter import convert
from stabgap_service.results.figures.curves import MOST_POINTS, thin
from stabgap_service.results.figures.draw import render
from stabgap_service.results.figures.kinds import KINDS
from support.processes import until
from support.runs import tiny


def rows(service, kind, **query):
    spec = service.client.request("GET", f"/v1/figures/{kind}", params=query).json()
    return pd.DataFrame(spec["datasets"]["rows"])


def stored(service, table, experiment, where):
    query = f"""SELECT r.variant, t.* FROM {table} t JOIN runs r ON r.id = t.run_id
                WHERE r.experiment_id = :id AND {where}"""
    return pd.DataFrame(service.rows(query, id=experiment["id"]))


def test_the_route_and_the_command_offer_every_kind():
    assert list(get_args(FigureKind)) == list(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_in_every_format(
    sqlite_service, sqlite_study, sqlite_swept, sqlite_layered, kind
):
    def get(format):
        experiment = {"sweep": sqlite_swept, "layers": sqlite_layered}.get(kind, sqlite_study)
        query = {"experiment": experiment["id"], "format": format}
        return sqlite_service.client.request("GET", f"/v1/figures/{kind}", params=query)

    svg, png, pdf = map(get, ("svg", "png", "pdf"))

    root = ElementTree.fromstring(svg.content)
    assert get("json").json()["title"]["text"] in [node.text for node in root.iter(f"{SVG}text")]
    marks = [group for group in root.iter(f"{SVG}g") if "role-mark" in group.get("class", "")]
    assert marks
    assert all(len(group) for group in marks)
    assert "NaN" not in svg.text
    assert float(root.get("width")) <= 780
    image = Image.open(io.BytesIO(png.content)).convert("HSV")
    assert image.getchannel("S").getextrema()[1] > 128  # something is drawn in colour
    assert pdf.content.startswith(b"%PDF")
    assert [r.headers["content-type"] for r in (png, pdf)] == ["image/png", "application/pdf"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_compiles_with_the_layers_that_only_a_browser_gets(
    sqlite_service, sqlite_study, sqlite_swept, sqlite_layered, kind
):
    experiment = {"sweep": sqlite_swept, "layers": sqlite_layered}.get(kind, sqlite_study)
    for query in ({"experiment": experiment["id"]}, {"run": experiment["runs"][0]["id"]}):
        spec = sqlite_service.client.request("GET", f"/v1/figures/{kind}", params=query).json()
        assert b"role-mark" in convert(spec, "svg")


def test_every_kind_has_rows_for_an_experiment_and_for_a_run(service, study, swept, layered):
    for kind in KINDS:
        experiment = {"sweep": swept, "layers": layered}.get(kind, study)
        assert len(rows(service, kind, experiment=experiment["id"])), kind
        assert len(rows(service, kind, run=experiment["runs"][0]["id"])), kind


@pytest.mark.parametrize("measure", ["acc", "acc_task_aware"])
def test_a_curve_is_the_mean_in_a_band_of_one_deviation(service, study, measure):
    aware = measure == "acc_task_aware"
    found = rows(service, "accuracy", experiment=study["id"], task=2, task_aware=aware)
    found = found[found.classifier == "NMC"].set_index(["variant", "task", "epoch"]).sort_index()
    where = "classifier = 'nmc' AND cadence = 'epoch' AND eval_task = 2"
    seeds = stored(service, "task_metrics", study, where).groupby(["variant", "task", "epoch"])
    mean, std = 100 * seeds[measure].mean(), 100 * seeds[measure].std()

    assert list(found["mean"]) == pytest.approx(list(mean), abs=1e-4)
    assert list(found.low) == pytest.approx(list((mean - std).clip(lower=0)), abs=1e-4)
    assert list(found.high) == pytest.approx(list((mean + std).clip(upper=100)), abs=1e-4)
    assert list(found.loc["replay"].x) == pytest.approx([n / 3 for n in range(4, 10)], abs=1e-5)


def test_the_step_series_starts_from_the_end_of_the_task_before(service, study):
    run = study["runs"][0]["id"]
    found = rows(service, "steps", run=run).query("classifier == 'head' and task == 2")
    where = f"run_id = {run} AND classifier = 'head' AND cadence = 'step' AND eval_task = 1"
    series = stored(service, "task_metrics", study, where).sort_values("step")
    expected = [series[series.task == 1].acc.iloc[-1], *series[series.task == 2].acc[:3]]

    assert list(found["update"]) == [0, 1, 2, 3]
    assert list(found["mean"] / 100) == pytest.approx(expected, abs=1e-6)


def test_confusion_is_the_share_of_each_true_tasks_images(service, study):
    found = rows(service, "confusion", experiment=study["id"], variant="replay", task=2)
    where = "variant = 'replay' AND classifier = 'head' AND task = 2 AND true_task = 1"
    images = stored(service, "confusion", study, where).groupby("predicted_task").images.sum()

    assert set(found.classifier) == {"head", "NMC", "oracle NMC"}
    shown = found.query("classifier == 'head' and true_task == 1").share
    assert list(shown) == pytest.approx(list(100 * images / images.sum()), abs=1e-3)


def test_a_sweep_puts_final_accuracy_against_the_setting(service, swept):
    found = rows(service, "sweep", experiment=swept["id"]).query("classifier == 'NMC'")
    finals = service.client.results(swept).query("classifier == 'nmc'").groupby("variant").acc
    assert list(found.value) == [1, 4]
    assert list(found["mean"]) == pytest.approx(list(100 * finals.mean()), abs=1e-4)
    assert found.variant.nunique() == 1  # so one line joins them


def test_named_variants_are_drawn_against_any_setting(sqlite_service, sqlite_study):
    query = {"experiment": sqlite_study["id"], "key": "model.head"}
    assert list(rows(sqlite_service, "sweep", **query).value.unique()) == ["linear", "cosine"]
    svg = sqlite_service.http.get("/v1/figures/sweep", params=query | {"format": "svg"})
    assert ">cosine<" in svg.text


def test_cka_of_each_branch_and_against_another_run(sqlite_service, sqlite_study):
    service, other = sqlite_service, sqlite_study["runs"][0]["id"]
    method = {"name": "der", "balance_epochs": 1}
    spec = tiny("training.epochs=1", method=method, analysis=["cka"])
    run = service.finish(spec)["runs"][0]["id"]
    asked = {"analysis": ["cka"], "reference_run_id": other}
    service.client.request("POST", f"/v1/runs/{run}/analyses", json=asked)
    until(lambda: service.client.run(run)["analyses"][0]["status"] == "succeeded", "the analysis")

    itself, against = (
        rows(service, "cka", run=run),
        rows(service, "cka", run=run, reference_run=other),
    )

    assert list(itself.series.unique()) == ["branch 1", "branch 2", "branch 3"]
    assert list(itself[itself.branch == "1"]["mean"].unique()) == [1]  # it is frozen
    assert against[against.branch == "1"]["mean"].min() < 1


def test_thinning_keeps_every_dip_and_both_ends():
    rng = random.Random(0)
    curve = [{"n": n, "mean": rng.uniform(80, 90)} for n in range(10_001)]
    dips = range(137, len(curve), 211)
    for n in dips:
        curve[n]["mean"] = rng.uniform(0, 50)

    kept = [point["n"] for point in thin(curve, 600)]

    assert len(kept) <= 600
    assert kept == sorted(kept)
    assert {0, 10_000, *dips} <= set(kept)


def test_a_long_run_is_drawn_thinned_with_its_lowest_point(database):
    with database.write() as conn:
        experiment = add_experiment(conn)
        curve = [0.03 if epoch == 1234 else 0.9 for epoch in range(1, 3001)]
        add_curve(conn, add_run(conn, experiment), curve)
        points = drawn(conn, "accuracy", experiment)["datasets"]["rows"]
    assert len(points) <= MOST_POINTS
    assert [(p["epoch"], p["mean"]) for p in points if p["mean"] < 90] == [(1234, 3)]


def test_failed_seeds_stay_out_of_a_curve_and_many_variants_are_cut(database):
    with database.write() as conn:
        experiment = add_experiment(conn)
        for n in range(12):
            add_curve(conn, add_run(conn, experiment, variant=f"v{n}"), [0.5])
        add_curve(conn, add_run(conn, experiment, variant="v0", seed=1, status="failed"), [0.0])
        spec = drawn(conn, "accuracy", experiment)
    assert [point["mean"] for point in spec["datasets"]["rows"]] == [50] * 10
    assert spec["title"]["subtitle"] == "head; test split; the first 10 of 12 variants"


def test_users_text_stays_text_in_a_figure(database):
    with database.write() as conn:
        experiment = add_experiment(conn)
        for variant in (HOSTILE, "bell\x07'\"]"):
            add_curve(conn, add_run(conn, experiment, variant=variant), [0.5, 0.6])
        root = ElementTree.fromstring(render(drawn(conn, "accuracy", experiment), "svg"))
    assert {HOSTILE, "bell '\"]"} <= {node.text for node in root.iter(f"{SVG}text")}


@pytest.mark.parametrize(
    ("kind", "query", "status", "words"),
    [
        ("probe", {}, 409, "add probe to the spec's analysis list"),
        ("layers", {}, 409, "a classifier with a layer"),
        ("steps", {}, 409, "evaluation.first_steps"),
        ("accuracy", {"task": 9}, 409, "no such task"),
        ("accuracy", {"variant": "memory.perclass=1"}, 422, "did you mean memory.per_class=1?"),
        ("sweep", {"key": "training.epoch"}, 422, "did you mean training.epochs?"),
        ("accuracy", {"width": "colum"}, 422, "'column' or 'page'"),
        ("accuracy", {"y_range": [9, 1]}, 422, "the lower one first"),
        ("accuracy", {"y_range": [0, "nan"]}, 422, "finite number"),
        ("accuracy", {"label": "haed=H"}, 422, "did you mean head?"),
        ("accuracy", {"label": "memory.per_class=1"}, 422, "write memory.per_class=1=LABEL"),
        ("accuracy", {"best": True}, 422, "scored on test data"),
        ("accuracy", {"run": 1}, 422, "which experiments to draw, or else which run"),
        ("accuracy", {"experiment": 999_999}, 404, "no experiment 999999"),
    ],
)
def test_a_figure_that_cannot_be_drawn_says_why(
    sqlite_service, sqlite_swept, kind, query, status, words
):
    query = {"experiment": sqlite_swept["id"], "format": "svg"} | query
    response = sqlite_service.http.get(f"/v1/figures/{kind}", params=query)
    assert response.status_code == status
    assert words in response.json()["detail"]


def test_figures_need_a_token_and_their_script_does_not(sqlite_service, sqlite_swept):
    def get(path):
        return sqlite_service.http.get(path, headers={"Authorization": "Bearer wrong"})

    assert get(f"/v1/figures/accuracy?experiment={sqlite_swept['id']}").status_code == 401
    assert "vegaEmbed" in get("/static/vega.js").text


def test_the_command_saves_what_the_ending_says(sqlite_service, sqlite_study, tmp_path):
    def plot(name, *words):
        done = sqlite_service.cli("plot", sqlite_study["id"], "-o", tmp_path / name, *words)
        assert done.returncode == 0, done.stderr
        return tmp_path / name

    assert Image.open(plot("a.png", "--variant", "replay", "--width", 400)).width == 800
    assert plot("a.pdf", "--kind", "ltb").read_bytes().startswith(b"%PDF")
    assert ">Accuracy on task 1<" not in plot("a.svg", "--no-title").read_text()
