"""A report's opening sentences and the figure `why`, on rows that the tests choose."""

import random
import re

import pytest
from sqlalchemy import delete, update

from results.shown import column, drawn, pivoted, points, report, table, texts
from results.written import add_experiment, add_parts, add_trained, resolved
from stabgap.errors import SpecError
from stabgap_service import tables
from stabgap_service.results.render import markdown

# Old accuracy falls from 90 to 30 and ends at 80; then from 80 to 40, and ends at 79.
HEAD = [
    [[500], [900]],
    [[500, 400], [300, 600], [600, 700], [800, 800]],
    [[600, 200, 300], [700, 600, 600], [700, 700, 800], [780, 800, 1000]],
]
FLAT = [[[900]] * 2, [[900, 900]] * 4, [[940, 900, 900]] * 4]
TROUGHS = {2: {"step": 4, "start": 2}, 3: {"step": 7, "start": 6}}
REPAIR = [
    {"head": 0.4, "competition": 0.15, "features": 0.05},
    {"head": 0.3, "competition": 0.07, "features": 0.03},
]
CAUSE = [{"weights": 0.5, "statistics": -0.1, "old_rows": 0.0, "new_classes": n} for n in (0.2, 0)]


def explained(conn, experiment, curves=None, repair=REPAIR, cause=(), evaluation=(), **run):
    curves = curves or {"head": HEAD, "nmc_oracle": FLAT}
    stated = {"classifiers": list(curves), "first_steps": "auto"} | dict(evaluation)
    run.setdefault("spec", resolved(**stated))
    number = add_trained(conn, experiment, curves, **run)
    for view, switches in {"repair": repair, "cause": cause}.items():
        for (task, at), parts in zip(TROUGHS.items(), switches, strict=False):
            add_parts(conn, number, view, parts, task, **at)
    return number


def told(conn, **options):
    explained(conn, experiment := add_experiment(conn), **options)
    return report(conn, experiment)["verdict"].split("\n")


def test_the_parts_are_those_at_each_switchs_lowest_point(conn):
    experiment = add_experiment(conn)
    run = explained(conn, experiment, cause=CAUSE, evaluation={"explain": True})
    add_parts(
        conn, run, "repair", {"head": 0.0, "competition": 0.0, "features": 0.4}, 2, 3, start=2
    )

    found = report(conn, experiment)

    assert found["verdict"].split("\n") == [
        "At a task switch, accuracy on old tasks falls from 85.0% to 35.0% in 2 updates, and is "
        "79.5% when the new task ends. That is a mean over 2 switches and 1 seed.",
        "What would bring it back (the view repair): of those 50.0 points, 35.0 come back when the "
        "classifier is refitted, 11.0 are the price of more classes and 4.0 are gone from the "
        "features.",
        "Which change did it (the view cause): in those 50.0 points, 50.0 are due to the "
        "backbone's weights and 10.0 to the new classes' competition, less 10.0 won back by the "
        "normalisation statistics.",
    ]
    assert [shown["name"] for shown in found["tables"]] == ["results", "gap", "final"]
    assert table(found, "gap")["rows"] == [
        ["head", "85.0", "35.0", "79.5", "50.0", "50.0", "1"],
        ["oracle NMC", "90.0", "90.0", "91.0", "0.0", "–", "1"],
    ]
    assert found["warnings"] == []
    assert markdown(found).split("\n\n")[1:4] == found["verdict"].split("\n")
    asked = pivoted(conn, experiment, metrics="repair,recovery_steps", classifiers=["head"])
    assert asked["tables"][0]["rows"][0][2:] == ["35.0", "11.0", "–", "4.0", "4"]


def test_the_printed_parts_add_up_to_the_printed_fall(sqlite_conn):
    rng = random.Random(0)
    for _ in range(15):
        before, lowest = rng.randrange(500, 1000), rng.randrange(400)
        parts = {"head": rng.uniform(-0.2, 0.6), "competition": rng.uniform(-0.1, 0.1)}
        parts |= {"statistics": (before - lowest) / 1000 - sum(parts.values()), "features": 0.0}
        curves = {"head": [[[before]] * 2, [[999, 1], [lowest, 1]]]}

        fall, repair, _ = told(sqlite_conn, curves=curves, repair=[parts])

        start, end, _ = (float(n) for n in re.findall(r"([\d.]+)%", fall))
        lost, _, won = repair.partition(", less ")
        total, *losses = map(float, re.findall(r"\d+\.\d", lost))
        gains = map(float, re.findall(r"\d+\.\d", won))
        assert start - end == pytest.approx(total) == sum(losses) - sum(gains)
        assert "none are gone from the features" in repair


def test_a_seed_that_does_not_fall_counts_with_no_parts(sqlite_conn):
    experiment = add_experiment(sqlite_conn)
    explained(sqlite_conn, experiment)
    explained(sqlite_conn, experiment, {"head": FLAT, "nmc_oracle": FLAT}, repair=(), seed=1)

    fall, repair, more = report(sqlite_conn, experiment)["verdict"].split("\n")

    assert fall.endswith("2 seeds, whose falls have a standard deviation of 35.4 points.")
    assert "of those 25.0 points, 17.5 come back" in repair
    assert more.startswith("Setting evaluation.explain: true would")


def test_no_fall_is_said_and_not_explained(sqlite_conn):
    assert told(sqlite_conn, curves={"head": FLAT}, repair=()) == [
        "At a task switch, accuracy on old tasks does not fall from 90.0%, and is 91.0% when the "
        "new task ends. That is a mean over 2 switches and 1 seed."
    ]


def test_a_fall_that_was_seen_only_at_epochs_says_so(sqlite_conn):
    fall, _ = told(sqlite_conn, repair=(), evaluation={"first_steps": 0})
    assert "falls from 85.0% to 47.5%, and is" in fall
    assert fall.endswith("It was evaluated every epoch, so a deeper fall may have been missed.")


def test_switches_before_the_first_watched_task_are_left_out(sqlite_conn):
    fall, repair, _ = told(sqlite_conn, evaluation={"from_task": 3})
    assert "from 80.0% to 40.0% in 1 update," in fall and fall.endswith("is 1 switch and 1 seed.")
    assert "of those 40.0 points, 30.0 come back" in repair


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"curves": {"head": HEAD}, "repair": ()}, "would need nmc_oracle among"),
        ({"repair": ()}, "The runs stored no parts"),
        ({"evaluation": {"explain": True}}, "as when its backbone grows"),
        ({"curves": {"head": HEAD}, "repair": (), "spec": {}}, "that takes features"),
    ],
)
def test_a_missing_view_has_its_reason(sqlite_conn, options, words):
    assert words in told(sqlite_conn, **options)[-1]


def test_parts_that_only_some_seeds_have_are_not_set_against_the_fall_of_all(sqlite_conn):
    experiment = add_experiment(sqlite_conn)
    explained(sqlite_conn, experiment)
    explained(sqlite_conn, experiment, repair=REPAIR[:1], seed=1)
    assert report(sqlite_conn, experiment)["verdict"].endswith("only some of the runs have it.")


def test_a_method_is_spoken_of_and_ranked_by_its_predictor(sqlite_conn):
    conn, experiment = sqlite_conn, add_experiment(sqlite_conn)
    gentle = [HEAD[0], [[800, 900]] * 4, [[800, 900, 1000]] * 4]
    curves = {"head": HEAD, "nme": gentle}
    explained(conn, experiment, variant="replay", split="validation")
    options = {"evaluation": {"predictor": "nme"}, "split": "validation"}
    explained(conn, experiment, curves, variant="icarl", **options)

    both, alone = report(conn, experiment), report(conn, experiment, variants=["icarl"])

    assert "50.0 points in replay and by 5.0 points in icarl (under NME)." in both["verdict"]
    assert [row[:3] for row in table(both, "results")["rows"]] == [
        ["replay", "head", "86.0"],
        ["icarl", "NME", "90.0"],
    ]
    assert [row["classifier"] for row in both["summary"] if row["predictor"]] == ["head", "nme"]
    assert "on old tasks under NME falls from 87.5% to 82.5%" in alone["verdict"]
    assert "of the head's fall of 50.0 points, 35.0 come back" in alone["verdict"]
    best = report(conn, experiment, best=True)
    assert [stated["name"] for stated in best["best"]] == ["icarl"]
    assert best["verdict"].startswith(
        "Of 2 variants, the best is icarl, by the final validation ACC of the classifier head for "
        "replay, and of the classifier NME for icarl.\n"
    )
    against = report(conn, experiment, against="replay")["tables"][-1]
    assert against["rows"][0][:3] == ["icarl", "NME − head", "+4.0"]


def test_several_variants_get_their_falls_and_largest_parts(sqlite_conn):
    conn, experiment = sqlite_conn, add_experiment(sqlite_conn)
    gone = [{"head": 0.1, "competition": 0.0, "features": left} for left in (0.5, 0.3)]
    explained(conn, experiment, cause=CAUSE, variant="a", evaluation={"explain": True})
    explained(conn, experiment, repair=gone, variant="b", evaluation={"explain": True})

    falls, repair, cause, missing = report(conn, experiment)["verdict"].split("\n")

    assert "falls by 50.0 points in a and by 50.0 points in b." in falls
    assert repair.endswith(
        "in a (35.0 points), the largest part of the head's fall comes back when the classifier "
        "is refitted; in b (40.0 points), it is gone from the features."
    )
    assert cause.endswith("is due to the backbone's weights.")
    assert missing.startswith("In b, there is no view cause")

    for n in range(5):
        explained(conn, experiment, {"head": FLAT}, repair=(), variant=f"flat{n}")
    many = report(conn, experiment)
    assert "0.0 points in flat0 at least and by 50.0 points in a at most" in many["verdict"]
    assert len(column(table(many, "gap"), "drop")) == 7


def test_why_stacks_the_parts_by_update_with_negative_ones_below_zero(conn):
    experiment = add_experiment(conn)
    run = explained(conn, experiment, cause=CAUSE)
    late = {"weights": 0.1, "statistics": 0.05, "old_rows": -0.05, "new_classes": 0.0}
    add_parts(conn, run, "cause", late, 2, 6, start=2)

    figure = drawn(conn, "why", experiment, view="cause", task=2)

    assert dict(points(figure, "update", "total")) == {0: 0, 2: 60, 4: 10}
    edges = points(figure, "update", "lost_from", "lost_to", "won_from", "won_to")
    assert [edge[1:] for edge in edges if edge[0] == 2] == [
        (0, 50, 0, 0),
        (50, 50, 0, -10),
        (50, 70, -10, -10),
        (70, 70, -10, -10),
    ]
    assert figure["usermeta"]["views"] == ["repair", "cause"]
    assert "normalisation statistics" in texts(figure)
    with pytest.raises(SpecError, match="the accuracy figure has no view"):
        drawn(conn, "accuracy", experiment, view="cause")
    conn.execute(delete(tables.drop_parts).filter_by(view="cause"))
    assert "evaluation.explain" in drawn(conn, "why", experiment, view="cause")["usermeta"]["empty"]


def test_why_draws_the_view_cause_where_that_is_the_only_one(conn):
    experiment = add_experiment(conn)
    explained(conn, experiment, cause=CAUSE)
    conn.execute(delete(tables.drop_parts).filter_by(view="repair"))
    assert "new classes' competition" in texts(drawn(conn, "why", experiment))


def test_unevenly_spaced_evaluations_are_drawn_at_their_updates(sqlite_conn):
    experiment, curve = add_experiment(sqlite_conn), [[[100], [200], [900]]]
    add_trained(sqlite_conn, experiment, {"head": curve}, epoch_steps=1, spec={})
    for name in (tables.metrics, tables.task_metrics):
        sqlite_conn.execute(update(name).filter_by(step=3).values(step=20))
    for cadence in ("epoch", "step"):
        found = drawn(sqlite_conn, "accuracy", experiment, cadence=cadence)
        assert points(found, "x") == [(0.05,), (0.1,), (1,)]
