"""A report on several experiments compares their settings and code, variant with variant."""

import pytest
from sqlalchemy import update

from results.shown import drawn, points, report
from results.written import add_curve, add_variants, listing, with_rate
from stabgap_api.cli.output import print_report
from stabgap_service import tables
from stabgap_service.results.render import markdown

SAME = "Among the runs compared, the recorded settings are the same."


def differing(conn, *ids, **options):
    """Return the tables by name, each with its header first, and the notes."""
    found = report(conn, *ids, **options)["what_differs"]
    return {t["name"]: [t["header"], *t["rows"]] for t in found["tables"]}, found["notes"]


def add_rates(conn, name, plugins=None, **rates):
    specs = {variant: with_rate(rate) for variant, rate in rates.items()}
    return add_variants(conn, name, specs, plugins=plugins)


def test_a_value_that_moves_to_another_variant_is_a_difference(conn, capsys):
    first = add_rates(conn, "first", replay=0.1, lwf=0.1, ewc=0.01)
    second = add_rates(conn, "second", replay=0.1, lwf=0.01, ewc=0.01)

    shown, notes = differing(conn, first, second)
    assert shown == {
        "setting": [
            ["setting", "variants", "first", "second"],
            ["training.lr", "lwf", "0.1", "0.01"],
        ]
    }
    assert SAME not in notes
    assert SAME in differing(conn, first, second, variants=["replay", "ewc"])[1]
    assert report(conn, first)["what_differs"] is None

    found = report(conn, first, second)
    assert "| training.lr | lwf | 0.1 | 0.01 |" in markdown(found)
    print_report(found)
    assert "training.lr lwf 0.1 0.01" in " ".join(capsys.readouterr().out.split())


def test_a_variant_with_no_partner_is_named_and_not_compared(sqlite_conn):
    first = add_rates(sqlite_conn, "first", replay=0.1)
    second = add_rates(sqlite_conn, "second", replay=0.1, lwf=0.5)
    shown, notes = differing(sqlite_conn, first, second)
    assert shown == {}
    assert notes[:2] == [
        "Not compared, for want of a variant of the same name: second / lwf.",
        SAME,
    ]


def test_experiments_that_share_no_name_are_compared_as_wholes(sqlite_conn):
    first = add_rates(sqlite_conn, "first", {"method mine": "aaa"}, slow=0.01, fast=1.0)
    second = add_rates(sqlite_conn, "second", {"method mine": "bbb"}, default=0.1)
    shown, (note,) = differing(sqlite_conn, first, second)
    assert shown == {
        "setting": [["setting", "first", "second"], ["training.lr", "0.01, 1", "0.1"]],
        "code": [["code", "first", "second"], ["method mine", "aaa", "bbb"]],
    }
    assert "first / slow and first / fast" in note and "taken together" in note


def test_what_an_imported_run_did_not_record_is_no_difference(sqlite_conn):
    conn, remembering = sqlite_conn, with_rate(0.1) | {"memory": {"total": 20}}
    first = add_rates(conn, "first", default=0.1)
    second = add_variants(conn, "second", {"default": remembering})
    mine = add_variants(conn, "mine", {"default": listing("head")}, imported=True)

    shown, notes = differing(conn, second, mine)
    assert [row[0] for row in shown["setting"][1:]] == ["evaluation.classifiers"]
    assert notes == [
        "Left out: the settings that only one experiment has (6).",
        "The packages and plug-ins cannot be compared, since too few runs recorded them.",
    ]
    shown, _ = differing(conn, first, second, mine)
    assert shown["setting"][2] == ["memory.total", "not set", "20", "–"]


def test_the_options_of_different_methods_are_not_listed(sqlite_conn):
    methods = {"first": {"name": "ewc", "strength": 5}, "second": {"name": "lwf", "temperature": 2}}
    specs = {name: {"default": with_rate(0.1) | {"method": m}} for name, m in methods.items()}
    ids = [add_variants(sqlite_conn, name, variants) for name, variants in specs.items()]
    shown, notes = differing(sqlite_conn, *ids)
    assert shown["setting"][1:] == [["method.name", "ewc", "lwf"]]
    assert notes[0] == "Left out: the settings that only one experiment has (2)."


@pytest.mark.parametrize("name", ["first", "renamed", "second"])
def test_a_variants_key_names_it_whatever_its_experiment_is_called(sqlite_conn, name):
    conn = sqlite_conn
    first, second = (add_rates(conn, n, replay=0.1, lwf=0.1) for n in ("first", "second"))
    for run in range(1, 5):
        add_curve(conn, run, [0.5, 0.7])
    keys = list(report(conn, first, second)["variants"])
    assert keys == ["1/replay", "1/lwf", "2/replay", "2/lwf"]
    conn.execute(update(tables.experiments).filter_by(id=first).values(name=name))

    found = report(conn, first, second, variants=keys[1:3], against=keys[1])
    (pair,) = found["differences"]
    assert found["variants"] == {"1/lwf": pair["second"], "2/replay": pair["first"]}
    assert pair["second"].startswith(name)
    figure = drawn(conn, "accuracy", first, second, variants=keys[1:2])
    assert set(points(figure, "variant")) == {(pair["second"],)}
