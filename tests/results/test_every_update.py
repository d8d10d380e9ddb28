"""Reports and figures of a step series that runs through all of training."""

import pytest

from results.shown import drawn, pivoted, points, report, table
from results.written import add_experiment, add_trained, resolved
from stabgap.errors import SpecError
from stabgap_service.results.figures.curves import MOST_POINTS

# Epochs are two updates long, so an evaluation per epoch sees every second item.
HEAD = [
    [[500], [700], [800], [900]],
    [[300, 400], [700, 600], [800, 700], [800, 800]],
    [[600, 200, 300], [700, 600, 600], [700, 700, 800], [700, 700, 1000]],
]
ORACLE = [
    [[900]] * 4,
    [[900, 800]] * 4,
    [[900, 640, 900], *[[900, 800, 900]] * 3],
]


def trained(conn, curves, **options):
    experiment = add_experiment(conn)
    add_trained(conn, experiment, curves, **options)
    return experiment


@pytest.mark.parametrize(
    ("every", "said"),
    [(1, "every update,"), (2, "after each task's first 3 updates, then every 2 updates,")],
)
def test_the_report_names_every_kind_of_evaluation(conn, every, said):
    spec = resolved(classifiers=["head"], every_steps=every, first_steps=3)
    found = report(conn, trained(conn, {"head": HEAD}, spec=spec))
    assert f"evaluated {said}" in table(found, "steps")["caption"]


def test_the_report_has_de_langes_measures_and_what_epochs_miss(conn):
    experiment = trained(conn, {"head": HEAD, "nmc_oracle": ORACLE})
    measures = "step_sg,step_fall,step_fall_by_epoch,step_missed,step_head_share"

    steps = table(report(conn, experiment), "steps")
    (gap,) = pivoted(conn, experiment, rows="classifier", metrics=measures)["tables"]

    assert steps["header"] == ["classifier", "ACC", "min-ACC", "WC-ACC", "WF10", "n"]
    assert steps["rows"][0] == ["head", "80.0", "25.0", "50.0", "40.0", "1"]
    assert "every update, on up to 50 images a class" in steps["caption"]
    # Tasks 1 and 2 were learned to 90 and 80, fell to 30 and 20, and at epochs' ends to 70 and 60.
    assert gap["rows"][0][1:] == ["50.0", "60.0", "20.0", "67", "80"]
    assert gap["rows"][1][1:] == ["10.0", "8.0", "0.0", "100", ""]


def test_what_epochs_miss_never_reads_the_other_test_images(sqlite_conn):
    experiment = trained(sqlite_conn, {"head": HEAD})
    for name in ("metrics SET min_acc = 0, ", "task_metrics SET "):
        sqlite_conn.exec_driver_sql(f"UPDATE {name}acc = 0.01 WHERE cadence = 'epoch'")
    assert report(sqlite_conn, experiment)["summary"][0]["step_missed"] == pytest.approx(2 / 3)


def test_a_series_with_holes_is_not_reported_or_drawn_as_whole(sqlite_conn):
    conn = sqlite_conn
    experiment = trained(conn, {"head": HEAD}, spec=resolved(first_steps=2))

    assert [shown["name"] for shown in report(conn, experiment)["tables"]] == [
        "results",
        "gap",
        "final",
    ]
    assert points(drawn(conn, "accuracy", experiment), "epoch") == [(1,), (2,)] * 3
    assert points(drawn(conn, "boundary", experiment), "update") == [(0,), (1,), (2,)]
    with pytest.raises(SpecError, match="no step series through the whole run"):
        drawn(conn, "accuracy", experiment, cadence="step")


def test_the_boundary_aligns_every_switch_at_zero(conn):
    experiment = trained(conn, {"head": HEAD, "nmc_oracle": ORACLE})

    both = drawn(conn, "boundary", experiment, classifiers=["head"])
    last = drawn(conn, "boundary", experiment, classifiers=["oracle NMC"], task=3)

    # At the first switch -40 -20 -10 0 -60 -20 -10 -10; at the second -45 -15 -5 0 -40 -15 -10 -10.
    changes = [-42.5, -17.5, -7.5, 0, -50, -17.5, -10, -10]
    assert points(both, "update", "mean") == list(zip(range(-3, 5), changes, strict=True))
    assert points(last, "mean")[3:6] == [(0,), (-8,), (0,)]


def test_seeds_with_tasks_of_other_lengths_are_aligned_at_the_switch(sqlite_conn):
    experiment = add_experiment(sqlite_conn)
    for seed, (first, second) in enumerate([(3, 2), (5, 4)]):
        curve = [[[900]] * first, [[100 + 200 * seed, 500], *[[800, 500]] * (second - 1)]]
        add_trained(sqlite_conn, experiment, {"head": curve}, seed=seed)
    for kind in ("accuracy", "steps"):
        found = points(drawn(sqlite_conn, kind, experiment), "task", "update", "mean", "seeds")
        assert found[-4:] == [(2, 1, 20, 2), (2, 2, 80, 2), (2, 3, 80, 2), (2, 4, 80, 2)]


def test_a_sparser_series_is_drawn_at_its_own_updates(sqlite_conn):
    experiment = trained(sqlite_conn, {"head": HEAD}, every=2)
    found = drawn(sqlite_conn, "steps", experiment)
    assert points(found, "update", "mean")[:3] == [(0, 90), (2, 70), (4, 80)]


def test_a_long_series_is_thinned_and_keeps_each_tasks_lowest_point(sqlite_conn):
    curve = [[[900 + n % 7] * task for n in range(2500)] for task in (1, 2, 3)]
    curve[1][1233][0], curve[2][2][0] = 30, 50
    experiment = trained(sqlite_conn, {"head": curve}, epoch_steps=500)

    found = {
        kind: drawn(sqlite_conn, kind, experiment) for kind in ("accuracy", "steps", "boundary")
    }

    for kind in ("accuracy", "steps"):
        dips = [point for point in points(found[kind], "task", "update", "mean") if point[2] < 90]
        assert dips == [(2, 1234, 3), (3, 3, 5)]
    assert [
        update for update, mean in points(found["boundary"], "update", "mean") if mean < -9
    ] == [3, 1234]
    assert max(len(points(found[kind], "mean")) for kind in ("accuracy", "boundary")) <= MOST_POINTS
    assert len(points(drawn(sqlite_conn, "accuracy", experiment, cadence="epoch"), "mean")) == 15
