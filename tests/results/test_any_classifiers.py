"""Reports and figures of classifiers that a user chose and labelled."""

from xml.etree import ElementTree

import pytest
from sqlalchemy import delete, insert

from results.shown import SVG, column, drawn, points, report, texts
from results.written import HOSTILE, add_curve, add_experiment, add_run, add_task_end, listing
from stabgap.resolve.runs import resolve_one
from stabgap_service import tables
from stabgap_service.results.figures.draw import render
from support.runs import tiny


def labelled(*labels):
    return listing(*({"name": "knn", "label": label} for label in labels))


def test_rows_and_curves_follow_the_spec_without_head_or_nmc(conn):
    experiment, labels = add_experiment(conn), ["z", "10", "constructor", "2", HOSTILE]
    for seed in (0, 1):
        run = add_run(conn, experiment, {k: {} for k in labels}, seed=seed, spec=labelled(*labels))
        for label in labels:
            add_curve(conn, run, [0.5], classifier=label)

    found, figure = report(conn, experiment), drawn(conn, "accuracy", experiment)

    assert column(found["tables"][0], "classifier") == labels
    assert found["differences"] == []
    assert found["verdict"] is None
    assert len(set(figure["layer"][-1]["encoding"]["color"]["scale"]["range"])) == len(labels)
    texts = [
        node.text.strip()
        for node in ElementTree.fromstring(render(figure, "svg")).iter(f"{SVG}text")
    ]
    assert {*labels} <= {*texts}
    assert [name.strip() for (name,) in points(figure, "classifier")] == labels


def test_the_head_and_the_oracle_are_known_by_their_entries_not_their_labels(conn):
    spec = listing(
        {"name": "head", "weights": "ema"},
        {"name": "nmc_oracle", "layer": 1},
        {"name": "head", "label": "linear"},
        {"name": "nmc", "fit_on": "seen", "label": "all"},
    )
    gaps = {"head": 0.9, "nmc_oracle": 0.8, "linear": 0.4, "all": 0.1}
    experiment = add_experiment(conn)
    for seed in (0, 1):
        add_run(conn, experiment, {k: {"sg": sg} for k, sg in gaps.items()}, seed=seed, spec=spec)

    found = report(conn, experiment, against="linear")

    assert [row["head_share"] for row in found["summary"]] == [None, None, 0.75, None]
    assert column(found["tables"][-1], "classifier") == ["head", "oracle NMC"]


def test_variants_with_different_classifiers(conn):
    experiment = add_experiment(conn)
    for variant, labels in {"a": ["ridge", "knn", "head"], "b": ["head", "ridge"]}.items():
        for seed in (0, 1):
            run = {"variant": variant, "seed": seed, "spec": listing(*labels)}
            add_run(conn, experiment, {label: {} for label in labels}, **run)

    within = report(conn, experiment, against="head")["tables"][-1]
    between = report(conn, experiment, compare="ab")["tables"][-1]

    assert [row[:2] for row in within["rows"]] == [["a", "ridge"], ["a", "knn"], ["b", "ridge"]]
    assert column(between, "classifier") == ["ridge − head", "ridge", "head"]


def test_a_label_is_never_shown_as_another(conn):
    experiment = add_experiment(conn)
    spec = listing("nmc", {"name": "nmc_euclidean", "label": "NMC"})
    add_run(conn, experiment, {"nmc": {"sg": 0.1}, "NMC": {"sg": 0.2}}, spec=spec)
    assert column(report(conn, experiment)["tables"][0], "classifier") == ["nmc", "NMC"]
    assert points(drawn(conn, "gap", experiment), "classifier", "mean") == [
        ("nmc", 10),
        ("NMC", 20),
    ]


def test_more_classifiers_than_colours_get_a_panel_each(conn):
    experiment, labels = add_experiment(conn), [f"c{n}" for n in range(11)]
    add_run(conn, experiment, {label: {} for label in labels}, spec=labelled(*labels))
    figure = drawn(conn, "gap", experiment)
    assert [text for text in texts(figure) if text in labels] == labels
    assert "role-legend" not in render(figure, "svg").decode()


def test_confusion_counts_a_cell_that_is_not_stored_as_empty(conn):
    experiment = add_experiment(conn)
    seeds = [{(1, 1): 4, (1, 2): 6, (2, 2): 10}, {(1, 2): 10, (2, 2): 10}]
    for seed, cells in enumerate(seeds):
        key = {"run_id": add_run(conn, experiment, seed=seed), "classifier": "head", "task": 2}
        rows = [{"true_task": t, "predicted_task": p, "images": n} for (t, p), n in cells.items()]
        conn.execute(insert(tables.confusion), [key | row for row in rows])
    assert points(drawn(conn, "confusion", experiment), "share", "seeds") == [
        (20, 2),
        (80, 2),
        (100, 2),
    ]
    conn.execute(delete(tables.confusion).where(tables.confusion.c.predicted_task == 1))
    assert drawn(conn, "confusion", experiment)["layer"][0]["encoding"]["x"]["scale"] == {
        "domain": [1, 2]
    }


@pytest.fixture
def by_layer(conn):
    """Entries as a resolved spec holds them, with the SG of each."""
    stated = {
        "head": ({"name": "head"}, 0.6),
        "nmc": ({"name": "nmc"}, 0.3),
        "two": ({"name": "nmc", "layer": 2}, 0.2),
        "one": ({"name": "nmc", "layer": 1}, 0.1),
        "nmc_oracle": ({"name": "nmc_oracle"}, 0.25),
        "seen one": ({"name": "nmc", "fit_on": "seen", "layer": 1}, 0.05),
        "near": ({"name": "knn", "k": 1, "layer": 1}, 0.15),
        "far": ({"name": "knn", "k": 9, "layer": 1}, 0.16),
        "far end": ({"name": "knn", "k": 9}, 0.17),
        "ridge": ({"name": "ridge"}, 0.4),
    }
    classifiers = [entry | {"label": label} for label, (entry, _) in stated.items()]
    spec = resolve_one(tiny(evaluation={"classifiers": classifiers})).model_dump(mode="json")
    experiment, final = add_experiment(conn), {k: {"sg": sg} for k, (_, sg) in stated.items()}
    run = add_run(conn, experiment, final, classes=(2, 2, 2), spec=spec)
    add_task_end(conn, run, [0.05])
    add_task_end(conn, run, [0.5, 0.5], sg=0.9)
    return experiment


def test_layers_joins_entries_that_differ_only_in_depth(conn, by_layer):
    figure = drawn(conn, "layers", by_layer)
    assert points(figure, "series", "depth", "mean") == [
        ("head", None, 60),
        ("NMC", "final", 30),
        ("NMC", "2", 20),
        ("NMC", "1", 10),
        ("oracle NMC", "final", 25),
        ("oracle NMC", "1", 5),
        ("knn (k=1)", "1", 15),
        ("knn (k=9)", "1", 16),
        ("knn (k=9)", "final", 17),
    ]
    assert figure["layer"][-1]["encoding"]["x"]["scale"]["domain"] == ["1", "2", "final"]
    assert figure["title"] == {
        "text": "Stability gap by depth, during task 3",
        "subtitle": "class-incremental; test split",
    }
    earlier = drawn(conn, "layers", by_layer, task=2)
    assert points(earlier, "series", "mean") == [("head", 90)]
    assert "some SGs rest on accuracy under 10%" in earlier["title"]["subtitle"]
