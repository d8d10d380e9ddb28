"""What a report says of a stability gap that could mislead."""

import csv
import io

import pytest
from pydantic import TypeAdapter

from results.shown import column, drawn, pivoted, report, table
from results.written import add_experiment, add_run, add_task_end
from stabgap.evaluation.metrics import COLUMNS
from stabgap_service.results import render
from stabgap_service.results.measures import MEASURES
from stabgap_service.results.shapes import Report


def with_gaps(conn, **gaps):
    """A variant for each pair of the head's SG and the oracle's."""
    experiment = add_experiment(conn)
    for variant, (head, oracle) in gaps.items():
        final = {"head": {"sg": head}, "nmc_oracle": {"sg": oracle}}
        add_run(conn, experiment, final, variant=variant)
    return report(conn, experiment)


def test_an_sg_divided_by_an_accuracy_near_zero_gets_one_warning(conn):
    experiment = add_experiment(conn)
    final = {"head": {"sg": -2.28, "sg_points": -0.032}, "nmc": {"sg": 0.9, "sg_points": 0.045}}
    run = add_run(conn, experiment, final | {"nmc_oracle": {"sg": 0.1, "sg_points": 0.08}})
    for classifier, before in {"head": 0.014, "nmc": 0.05, "nmc_oracle": 0.8}.items():
        add_task_end(conn, run, [before], classifier)

    found = report(conn, experiment)

    assert column(table(found, "final"), "SG") == ["-228.0", "90.0", "10.0"]
    (warning,) = found["warnings"]
    assert warning.startswith("SG is erratic for head, NMC, since")
    assert warning in table(found, "final")["caption"]
    assert "under 10%" in render.markdown(found)
    rows = list(csv.DictReader(io.StringIO(render.summary_csv(found))))
    assert [row["sg_near_zero"] + row["sg_negative"] for row in rows] == ["11", "10", "00"]
    assert (
        "some SGs rest on accuracy under 10%" in drawn(conn, "gap", experiment)["title"]["subtitle"]
    )


def test_the_mean_over_tasks_is_doubted_for_its_own_tasks(conn):
    """An old run: it has no `sg_points`. Only task 2 began from an accuracy near 0."""
    experiment = add_experiment(conn)
    run = add_run(conn, experiment, {"head": {"sg": 0.2}}, classes=(2, 2, 2), images=(9, 9, 9))
    add_task_end(conn, run, [0.02])
    add_task_end(conn, run, [0.0, 0.9], sg=1.0)

    last, mean = (pivoted(conn, experiment, metrics=name) for name in ("sg", "avg_sg"))

    assert (last["tables"][0]["rows"][0][-1], last["warnings"]) == ("20.0", [])
    assert mean["tables"][0]["rows"][0][-1] == "60.0"
    assert "under 10%" in mean["warnings"][0]


def test_each_variant_has_its_own_share_however_odd(conn):
    found = with_gaps(conn, a=(0.4, 0.1), b=(0.2, 0.5), c=(0.2, -0.1), d=(0.005, 0.3))

    shares = [row["head_share"] for row in found["summary"] if row["classifier"] == "head"]
    assert shares == pytest.approx([0.75, -1.5, 1.5, None])
    assert column(table(found, "final"), "head's share")[::2] == ["75", "-150", "150", ""]
    assert "a comparison, not a cause" in found["notes"][0]


def test_the_json_has_its_declared_shape_and_the_csv_its_released_columns_first(conn):
    found = with_gaps(conn, a=(0.4, 0.1))
    assert TypeAdapter(Report).validate_python(found) == found
    assert set(COLUMNS) <= set(MEASURES)
    header = render.summary_csv(found).splitlines()[0].split(",")
    assert header == list(found["summary"][0])
    assert (header.index("acc_mean"), header.index("probe_delta_n")) == (9, 53)
