"""The sweep figure reads a variant's settings as data, never from its label."""

import pytest
from sqlalchemy import insert

from results.shown import drawn, points
from results.written import add_experiment, add_run
from stabgap.spec.expand import expand
from stabgap.spec.keys import as_text
from stabgap_service import tables


@pytest.fixture(params=["with overrides", "stored without"])
def posted(conn, request):
    def store(document, name="test"):
        experiment = add_experiment(conn, name, document)
        for variant in expand(document)[0]:
            overrides = variant.overrides if request.param == "with overrides" else None
            run = add_run(
                conn, experiment, {"head": {}}, variant=variant.label, overrides=overrides
            )
            for key, value in variant.settings.items():
                row = {"run_id": run, "key": key, "value": as_text(value)}
                number = value if isinstance(value, int | float) else None
                conn.execute(insert(tables.run_params), row | {"number": number})
        return experiment

    return store


def test_lines_join_the_variants_that_differ_only_in_the_key(conn, posted):
    experiment = posted({"sweep": {"training.epochs": [1, 2], "method": ["lwf", "ewc"]}})

    first, section = (drawn(conn, "sweep", experiment, key=key) for key in (None, "method"))

    assert first["usermeta"]["swept"] == ["training.epochs", "method"]
    assert points(first, "variant", "value") == [
        (f"method={method}", epochs) for epochs in (1, 2) for method in ("lwf", "ewc")
    ]
    assert points(section, "variant", "value") == [
        (f"training.epochs={epochs}", method) for epochs in (1, 2) for method in ("lwf", "ewc")
    ]


def test_a_name_that_looks_like_a_setting_is_only_a_name(conn, posted):
    document = {"variants": {"lr=high": {}, "b priority=9": {}}, "sweep": {"priority": [1, 2]}}
    figure = drawn(conn, "sweep", posted(document))
    assert figure["usermeta"]["swept"] == ["priority"]
    assert points(figure, "variant", "value") == [
        (name, value) for name in ("lr=high", "b priority=9") for value in (1, 2)
    ]


def test_lines_of_several_experiments_bear_their_names(conn, posted):
    one = posted({"sweep": {"priority": [1]}}, "one")
    other = posted({"variants": {"a": {}}, "sweep": {"priority": [2]}}, "other")
    assert points(drawn(conn, "sweep", one, other), "variant") == [("one",), ("other / a",)]
