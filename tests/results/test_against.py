"""Every variant against one, in any measure."""

import numpy as np
import pytest
from scipy import stats
from sqlalchemy import insert, update

from results.shown import column, report
from results.written import add_experiment, add_run, resolved
from run_folders.commands import Site
from stabgap.errors import SpecError
from stabgap_service import tables
from stabgap_service.results.measures import holm
from stabgap_service.results.pivot import Axes

ACC = {
    "base": [0.50, 0.60, 0.55, 0.52],
    "better": [0.61, 0.70, 0.66, 0.60],
    "worse": [0.40, 0.53, 0.44, 0.45],
    "like": [0.52, 0.57, 0.56, 0.50],
}


def study(conn, seeds=4):
    experiment = add_experiment(conn)
    for variant, accuracies in ACC.items():
        for seed, acc in enumerate(accuracies[:seeds]):
            final = {"head": {"acc": acc, "bwt": acc - 1}, "nmc": {"acc": acc**2}}
            run = add_run(conn, experiment, final, variant=variant, seed=seed)
            at = {"run_id": run, "cadence": "epoch", "task": 2, "step": 9, "name": "rank"}
            rows = [at | {"epoch": 1, "value": 0.0}, at | {"epoch": 2, "value": 100 * acc}]
            conn.execute(insert(tables.scalars), rows)
    return experiment


def test_holms_correction_matches_one_worked_by_hand():
    # Sorted, they are multiplied by 4, 3, 2 and 1, and none may be under an earlier one.
    assert holm([0.04, None, 0.01, 0.6, 0.03]) == pytest.approx([0.09, None, 0.04, 0.6, 0.09])
    assert holm([0.7, 0.8]) == [1, 1]


def test_intervals_and_p_values_are_scipys_and_the_sentence_follows_them(conn):
    found = report(conn, study(conn), against="base")

    tests = [stats.ttest_rel(ACC[name], ACC["base"]) for name in ("better", "worse", "like")]
    for test, factor, difference in zip(tests, (3, 2, 1), found["differences"], strict=True):
        shown = [difference["acc"][key] for key in ("low", "high", "p", "p_holm")]
        expected = [*test.confidence_interval(), test.pvalue, factor * test.pvalue]
        assert shown == pytest.approx(expected)
    assert column(found["tables"][-1], "p") == ["0.002", "0.007", "0.703"]
    assert found["verdict"] == (
        "Against base, ACC is higher in better; ACC is lower in worse; 4 seeds are too few to "
        "tell the other difference from chance."
    )


def test_two_seeds_give_an_interval_but_no_test(sqlite_conn):
    found = report(sqlite_conn, study(sqlite_conn, seeds=2), against="base")
    assert found["tables"][-1]["rows"][0] == ["better", "head", "+10.5 [4.1, 16.9]", "–", "2"]
    assert "2 seeds are too few to tell any difference from chance" in found["verdict"]


def test_any_measure_or_scalar_is_compared(conn):
    axes = Axes.asked([], [], ["bwt,rank"])
    found = report(conn, study(conn), against="base", axes=axes, classifiers=["head", "nmc"])

    means, differences = found["tables"]
    assert column(means, "rank")[:2] == ["54.2 ± 4.35"] * 2
    assert differences["header"] == ["variant", "classifier", "BWT", "p", "rank", "p", "n"]
    assert found["differences"][0]["scalars.rank"]["mean"] == pytest.approx(10)
    assert "rank is higher in better under head and better under NMC" in found["verdict"]
    with pytest.raises(SpecError, match="did you mean rank"):
        report(conn, 1, axes=Axes.asked([], [], ["rnak"]))


def test_what_cannot_be_paired_is_left_out_or_refused(sqlite_conn):
    conn, experiment = sqlite_conn, study(sqlite_conn, seeds=1)
    add_run(conn, experiment, {"head": {}}, classes=(1, 1, 2), variant="apart")

    found = report(conn, experiment, against="base")

    assert column(found["tables"][-1], "variant") == ["better", "worse", "like"]
    assert "only those with the same data and tasks are ranked or paired" in found["warnings"][0]
    for options, words in [
        ({"against": "apart"}, "no other variant here has the data"),
        ({"against": "bsae"}, "did you mean base"),
        ({"against": "base", "compare": ["base", "like"]}, "keep one"),
    ]:
        with pytest.raises(SpecError, match=words):
            report(conn, experiment, **options)


@pytest.mark.parametrize(
    ("names", "paired"), [("abcd", True), ("badc", True), ("acbd", False), ("0123", True)]
)
def test_anothers_run_is_paired_where_each_task_has_the_same_classes(sqlite_conn, names, paired):
    conn, experiment, row = sqlite_conn, add_experiment(sqlite_conn), tables.run_classes.c
    ours = resolved() | {"data": {"name": "image_folder", "path": "cifar"}}
    fork = {"data": {"name": "cifar100"}}
    for variant, (spec, order) in {"ours": (ours, "abcd"), "fork": (fork, names)}.items():
        run = add_run(conn, experiment, {"head": {}}, variant=variant, spec=spec)
        for label, name in enumerate(order):
            named = update(tables.run_classes).where(row.run_id == run, row.label == label)
            conn.execute(named.values(name=name))
    if paired:
        assert report(conn, experiment, against="ours")["differences"][0]["acc"]["n"] == 1
    else:
        with pytest.raises(SpecError, match="differ in class_order"):
            report(conn, experiment, compare=["fork", "ours"])


def test_the_command_and_the_client(tmp_path):
    with Site(tmp_path / "home") as site:
        with site.database.write() as conn:
            study(conn)
        printed = site.cli("report", 1, "--against", "base")
        frame = site.client.report(1, against="base", metrics="acc,rank")
    assert "Against base, ACC is higher in better" in printed
    assert set(frame.measure) == {"acc", "sg", "scalars.rank"}
    better = frame.query("first == 'better' and measure == 'acc'").iloc[0]
    assert better["mean"] == pytest.approx(np.mean(ACC["better"]) - np.mean(ACC["base"]))
    assert better.p < better.p_holm < 0.05
