"""What a report says of a stability gap that could mislead."""

import csv
import io

import pytest
from pydantic import TypeAdapter

from results.shown import column, drawn, report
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


def test_an_sg_divided_by_an_accuracy_near_zero_is_marked_beside_its_points(conn):
    experiment = add_experiment(conn)
    final = {"head": {"sg": -2.28, "sg_points": -0.032}, "nmc": {"sg": 0.9, "sg_points": 0.045}}
    run = add_run(conn, experiment, final | {"nmc_oracle": {"sg": 0.1, "sg_points": 0.08}})
    for classifier, before in {"head": 0.014, "nmc": 0.05, "nmc_oracle": 0.8}.items():
        add_task_end(conn, run, [before], classifier)

    found = report(conn, experiment)

    main, gap = found["tables"]
    assert column(main, "SG") == column(gap, "SG") == ["-228.0 †‡", "90.0 †", "10.0"]
    assert column(gap, "SG points") == ["-3.2", "4.5", "8.0"]
    assert [warning[0] for warning in found["warnings"]] == ["†", "‡"]
    assert "under 10%" in render.markdown(found)
    rows = list(csv.DictReader(io.StringIO(render.summary_csv(found))))
    assert [row["sg_near_zero"] + row["sg_negative"] for row in rows] == ["11", "10", "00"]
    assert (
        "some SGs rest on accuracy under 10%" in drawn(conn, "gap", experiment)["title"]["subtitle"]
    )


def test_a_difference_from_such_an_sg_is_marked_too(conn):
    experiment = add_experiment(conn)
    for variant, before in {"a": 0.5, "b": 0.02}.items():
        run = add_run(conn, experiment, {"head": {}, "nmc": {}}, variant=variant)
        add_task_end(conn, run, [before])
    table = report(conn, experiment, compare=["a", "b"])["tables"][-1]
    assert (column(table, "SG"), column(table, "ACC")) == (["+0.0 †", "+0.0"], ["+0.0", "+0.0"])


def test_the_mean_over_tasks_is_shown_and_marked_by_its_own_tasks(conn):
    """An old run: it has no `sg_points`. Only task 2 began from an accuracy near 0."""
    experiment = add_experiment(conn)
    run = add_run(conn, experiment, {"head": {"sg": 0.2}}, classes=(2, 2, 2), images=(9, 9, 9))
    add_task_end(conn, run, [0.02])
    add_task_end(conn, run, [0.0, 0.9], sg=1.0)

    found = report(conn, experiment)

    assert found["tables"][1]["rows"] == [["head", "20.0", "60.0 †", "1"]]
    assert "runs stored before that column existed lack it" in found["warnings"][0]
    assert "the last task alone" in found["notes"][0]


def test_each_variant_has_its_own_share_however_odd(conn):
    found = with_gaps(conn, a=(0.4, 0.1), b=(0.2, 0.5), c=(0.2, -0.1), d=(0.005, 0.3))

    shares = [row["head_share"] for row in found["summary"] if row["classifier"] == "head"]
    assert shares == pytest.approx([0.75, -1.5, 1.5, None])
    assert column(found["tables"][1], "head's share")[::2] == ["75", "-150", "150", ""]


def test_a_share_says_what_it_rests_on(conn):
    experiment = add_experiment(conn)
    final = {"head": {}, "nmc_oracle": {"sg": 0.1}}
    run = add_run(conn, experiment, final, classes=(2, 2, 2), variant="a")
    add_task_end(conn, run, [0.03, 0.9], sg=0.9)
    add_run(conn, experiment, {"head": {}}, variant="b")
    assert column(report(conn, experiment)["tables"][-1], "head's share") == ["80 †", "", ""]


def test_the_json_has_its_declared_shape_and_the_csv_its_released_columns_first(conn):
    found = with_gaps(conn, a=(0.4, 0.1))
    assert TypeAdapter(Report).validate_python(found) == found
    assert set(COLUMNS) <= set(MEASURES)
    header = render.summary_csv(found).splitlines()[0].split(",")
    assert header == list(found["summary"][0])
    assert (header.index("acc_mean"), header.index("probe_delta_n")) == (9, 53)
