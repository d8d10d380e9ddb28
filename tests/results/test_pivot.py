"""A report pivoted by settings."""

import csv
import io

import pytest

from results.shown import pivoted, report
from results.written import add_experiment, add_run, add_settings, resolved
from stabgap.errors import SpecError
from stabgap_api.cli import output
from stabgap_service.results.makeup import makeup_of
from stabgap_service.results.render import markdown, summary_csv
from stabgap_service.results.report import build_report

ASKED = {"rows": "method", "columns": "memory.total", "metrics": "acc, SG"}


def add_variant(conn, experiment, method, total, acc, sg, seeds=(0, 1), lr=0.1):
    spec = resolved() | {"method": {"name": method}, "memory": {"total": total}}
    spec["training"]["lr"] = lr
    for seed in seeds:
        final = {"head": {"acc": acc + seed / 50, "sg": sg}, "nmc_oracle": {"acc": 0.99}}
        fields = {"variant": f"{method} {total} {lr}", "seed": seed, "spec": spec}
        add_settings(conn, add_run(conn, experiment, final, **fields), spec)


def two_experiments(conn):
    one, other = add_experiment(conn, "one"), add_experiment(conn, "other")
    add_variant(conn, one, "lwf", 1000, 0.7, 0.2)
    add_variant(conn, one, "lwf", 200, 0.5, 0.3)
    add_variant(conn, other, "er", 200.0, 0.4, 0.1)
    add_variant(conn, other, "icarl", 1000, 0.8, 0.2, seeds=[0])
    return one, other


def test_the_best_of_each_column_is_marked_in_its_own_direction(conn):
    (table,) = pivoted(conn, *two_experiments(conn), **ASKED)["tables"]

    assert [span["title"] for span in table["spans"]] == ["memory.total", "200", "1000"]
    assert table["header"] == ["method", "ACC", "SG", "ACC", "SG"]
    assert table["rows"] == [
        ["lwf", "51.0 ± 1.4", "30.0 ± 0.0", "71.0 ± 1.4", "20.0 ± 0.0"],
        ["er", "41.0 ± 1.4", "10.0 ± 0.0", "–", "–"],
        ["icarl", "–", "–", "80.0 (n=1)", "20.0 (n=1)"],
    ]
    assert table["best"] == [(0, 1), (1, 2)]  # one seed shows no clear lead
    assert table["title"].startswith("ACC and SG of the classifier head by method and memory.total")


def test_it_is_the_same_in_the_terminal_markdown_and_csv(sqlite_conn, capsys):
    found = pivoted(sqlite_conn, *two_experiments(sqlite_conn), **ASKED)

    output.print_report(found)
    lwf, er, _ = csv.DictReader(io.StringIO(summary_csv(found)))

    assert "er 41.0 ± 1.4 *10.0 ± 0.0 – –" in " ".join(capsys.readouterr().out.split())
    assert "| method | 200: ACC | 200: SG | 1000: ACC | 1000: SG |" in markdown(found)
    assert "| er | 41.0 ± 1.4 | **10.0 ± 0.0** | – | – |" in markdown(found)
    parts = ("mean", "std", "n", "best")
    assert [er[f"memory.total=200 sg_{part}"] for part in parts] == ["0.1", "0.0", "2", "True"]
    assert [er[f"memory.total=1000 sg_{part}"] for part in parts] == ["", "", "0", "False"]
    assert (lwf["method"], lwf["memory.total=200 acc_mean"]) == ("lwf", "0.51")


def test_classifiers_and_experiments_are_keys_too(sqlite_conn):
    conn, ids = sqlite_conn, two_experiments(sqlite_conn)

    (across,) = pivoted(conn, *ids, rows="experiment,memory.total", columns="classifier")["tables"]
    (down,) = pivoted(conn, ids[0], rows="memory.total", classifiers=["head", "oracle NMC"])[
        "tables"
    ]

    assert across["header"] == ["experiment", "memory.total", "head", "oracle NMC"]
    assert [row[:2] for row in across["rows"]] == [
        ["one", "200"],
        ["", "1000"],
        ["other", "200"],
        ["", "1000"],
    ]
    assert [row[:2] for row in down["rows"][:2]] == [["200", "head"], ["", "oracle NMC"]]
    chosen = report(conn, *ids, classifiers=["nmc_oracle"])["summary"]
    assert [row["classifier"] for row in chosen] == ["nmc_oracle"] * 4


def test_settings_that_the_table_hides_are_named(sqlite_conn):
    ids = two_experiments(sqlite_conn)
    add_variant(sqlite_conn, ids[1], "ewc", 200, 0.1, 0.1, lr=0.5)
    assert (
        "The variants also differ in training.lr." in pivoted(sqlite_conn, *ids, **ASKED)["notes"]
    )


def test_what_cannot_be_pivoted_is_refused_with_the_fix(sqlite_conn):
    ids = two_experiments(sqlite_conn)
    for asked, words in [
        ({"rows": "method"}, "2 variants fall in one cell .* differ in memory.total. Add that"),
        ({"rows": "memory.totl"}, "did you mean memory.total"),
        ({"rows": "method", "columns": "method.name"}, "named twice"),
        ({"metrics": "forgeting"}, "did you mean forgetting"),
        ({"metrics": "acc", "classifiers": ["haed"]}, "did you mean head"),
    ]:
        with pytest.raises(SpecError, match=words):
            pivoted(sqlite_conn, *ids, **asked)


def test_a_report_keeps_only_the_variants_that_are_named(conn):
    ids = two_experiments(conn)
    found = build_report(conn, ids, variants=["one / lwf 200 0.1", "icarl 1000 0.1"])
    assert {row["label"] for row in found["summary"]} == {
        "one / lwf 200 0.1",
        "other / icarl 1000 0.1",
    }
    with pytest.raises(SpecError, match="no variant is 'lwf'"):
        build_report(conn, ids, variants=["lwf"])


def test_the_usual_table_names_the_best_variant_under_each_classifier(conn):
    table = report(conn, *two_experiments(conn))["tables"][-1]
    ahead = {(table["header"][c], table["rows"][r][1], r // 2) for r, c in table["ahead"]}
    assert {cell for cell in ahead if cell[1] == "head"} == {("SG", "head", 2)}


def test_an_experiments_makeup_has_each_value_once_and_numbers_alike(conn):
    one, other = (makeup_of(conn, number)["settings"] for number in two_experiments(conn))
    assert (one["memory.total"], other["memory.total"]) == (["1000", "200"], ["200", "1000"])
    assert (one["method.name"], one["seeds"]) == (["lwf"], ["0", "1"])
