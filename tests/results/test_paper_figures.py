"""The figures that papers show, and how their lines and axes read."""

from xml.etree import ElementTree

import pytest
from sqlalchemy import insert, update

from results.shown import SVG, column, drawn, points, report, texts
from results.written import (
    add_curve,
    add_experiment,
    add_parts,
    add_run,
    add_settings,
    add_trained,
    listing,
    resolved,
)
from stabgap.errors import SpecError
from stabgap_service import tables
from stabgap_service.results.figures.draw import panel_of, render
from stabgap_service.results.figures.style import Style

CURVE = [[[500], [900]], [[100, 600], [700, 800]]]


def pens(figure):
    (line,) = [
        layer["encoding"]
        for layer in panel_of(figure)["layer"]
        if "strokeDash" in layer["encoding"]
    ]
    colours, dashes = line["color"]["scale"], line["strokeDash"]["scale"]
    return dict(
        zip(
            colours["domain"],
            zip(colours["range"], map(tuple, dashes["range"]), strict=True),
            strict=True,
        )
    )


def test_accuracy_after_each_task_as_lines_and_as_a_matrix(conn):
    experiment = add_experiment(conn)
    for variant in ("lwf", "er"):
        add_trained(conn, experiment, {"head": CURVE, "nmc": CURVE}, 1, variant=variant)

    seen = drawn(conn, "seen", experiment, classifiers=["head"])
    matrix = drawn(conn, "matrix", experiment, variants=["er"], classifiers=["NMC"])

    assert points(seen, "variant", "classes", "mean") == [
        (variant, *point) for variant in ("lwf", "er") for point in [(2, 90), (4, 75)]
    ]
    assert seen["title"]["subtitle"].startswith("head; class-incremental")
    assert points(matrix, "task", "eval_task", "mean") == [(1, 1, 90), (2, 1, 70), (2, 2, 80)]


def test_where_tasks_share_classes_the_axis_counts_tasks(sqlite_conn):
    experiment = add_experiment(sqlite_conn)
    add_trained(sqlite_conn, experiment, {"head": CURVE}, spec=resolved("domain"))
    assert drawn(sqlite_conn, "seen", experiment)["layer"][0]["encoding"]["x"]["field"] == "task"


def test_scalars_have_a_panel_each(conn):
    experiment = add_experiment(conn)
    key = {
        "run_id": add_run(conn, experiment),
        "cadence": "epoch",
        "task": 1,
        "epoch": 1,
        "step": 1,
    }
    stored = [("ece", "head", 0.25), ("ece", "nmc", 0.5), ("norm", None, 300.0)]
    rows = [dict(zip(("name", "classifier", "value"), values, strict=True)) for values in stored]
    conn.execute(insert(tables.scalars), [key | row for row in rows])

    assert points(drawn(conn, "scalars", experiment), "panel", "classifier", "mean") == [
        ("ece", "head", 0.25),
        ("ece", "NMC", 0.5),
        ("norm", "logged by the method", 300),
    ]
    assert points(drawn(conn, "scalars", experiment, key="norm"), "mean") == [(300,)]
    with pytest.raises(SpecError, match="did you mean norm"):
        drawn(conn, "scalars", experiment, key="nrom")


def test_a_line_keeps_its_colour_and_its_dash_whatever_else_is_drawn(sqlite_conn):
    conn, experiment, labels = sqlite_conn, add_experiment(sqlite_conn), ["head", "knn", "ridge"]
    for n in range(12):
        run = add_run(
            conn, experiment, {k: {} for k in labels}, variant=f"v{n}", spec=listing(*labels)
        )
        add_curve(conn, run, [0.5])

    every = pens(drawn(conn, "accuracy", experiment))
    some = pens(drawn(conn, "gap", experiment, variants=["v1", "v7", "v11"]))
    three, one = (
        pens(drawn(conn, "gap", experiment, variants=["v0"], classifiers=c))
        for c in ([], ["ridge"])
    )

    assert [len(set(part)) for part in zip(*every.values(), strict=True)] == [10, 10]
    assert (some["v1"], some["v7"]) == (every["v1"], every["v7"])
    assert len(set(some.values())) == 3
    assert one == {"ridge": three["ridge"]}


def test_a_choice_that_a_figure_cannot_follow_is_refused(sqlite_conn):
    experiment = add_experiment(sqlite_conn)
    add_trained(sqlite_conn, experiment, {"head": CURVE})
    for kind, options, words in [
        ("loss", {"classifiers": ["head"]}, "the loss figure has no classifier to choose"),
        ("seen", {"cadence": "step"}, "no cadence to choose"),
        ("seen", {"classifiers": ["haed"]}, "did you mean head"),
    ]:
        with pytest.raises(SpecError, match=words):
            drawn(sqlite_conn, kind, experiment, **options)


def test_a_method_that_makes_no_updates_still_has_its_fall_drawn(sqlite_conn):
    conn, experiment = sqlite_conn, add_experiment(sqlite_conn)
    run = add_trained(conn, experiment, {"head": [[[900]], [[600, 800]]]})
    for table in (tables.metrics, tables.task_metrics):
        conn.execute(update(table).values(step=0))
    add_parts(conn, run, "repair", {"competition": 0.2, "head": 0.1}, task=2, step=0)

    def marks(kind, shape):
        root = ElementTree.fromstring(render(drawn(conn, kind, experiment), "svg"))
        groups = root.iter(f"{SVG}g")
        return sum(len(g) for g in groups if f"mark-{shape} role-mark" in g.get("class", ""))

    assert points(drawn(conn, "why", experiment), "update", "points") == [(0, 20), (0, 10)]
    assert points(drawn(conn, "boundary", experiment), "update", "mean") == [(0, -30)]
    assert marks("why", "rect") and marks("boundary", "symbol") == marks("steps", "symbol") == 1


def test_swept_numbers_read_as_they_are_written(sqlite_conn):
    conn, values = sqlite_conn, [0.001, 16.0, 300, 2000000]
    experiment = add_experiment(conn, spec={"sweep": {"model.head_scale": values}})
    for value in values:
        run = add_run(conn, experiment, {"head": {}}, variant=f"model.head_scale={value}")
        add_settings(conn, run, {"model": {"head_scale": value}})

    assert {"0.001", "16", "300", "2000000"} <= set(texts(drawn(conn, "sweep", experiment)))
    assert column(report(conn, experiment)["tables"][0], "variant")[1] == "model.head_scale=16"
    for typed in ("model.head_scale=16", "model.head_scale=16.0"):
        found = drawn(conn, "gap", experiment, variants=[typed])
        assert points(found, "variant") == [("model.head_scale=16",)]


def test_a_narrow_figure_names_its_axis_once_and_has_the_height_asked(sqlite_conn):
    experiment = add_experiment(sqlite_conn)
    for variant in "ab":
        curves = dict.fromkeys(("head", "nmc", "nmc_oracle"), CURVE)
        add_trained(sqlite_conn, experiment, curves, variant=variant)

    figure = drawn(sqlite_conn, "accuracy", experiment, style=Style(width=400, height=90))

    root = ElementTree.fromstring(render(figure, "svg"))
    assert [node.text for node in root.iter(f"{SVG}text")].count("Task being trained") == 1
    assert float(root.get("width")) <= 400
    assert panel_of(figure)["height"] == 90
