"""A spec that release 0.1 stored keeps its meaning. That release made specs-0002.db."""

import shutil
from pathlib import Path

import pytest

from stabgap import Client, SpecError
from stabgap.resolve.runs import resolve_stored
from stabgap.spec.keys import flatten
from stabgap.spec.rewrite import narrowed
from stabgap_service.settings import Settings
from support.local_api import api

# A new run reads files by today's rules, and takes its name from the old experiment.
MAY_DIFFER = {"name", "data.keep_overlap", "data.legacy_reading"}


@pytest.fixture
def client(tmp_path):
    shutil.copy(Path(__file__).with_name("specs-0002.db"), tmp_path / "stabgap.db")
    settings = Settings(home=tmp_path)
    with api(settings) as http, Client(str(http.base_url), settings.access_token()) as connected:
        yield connected


def settings_by_variant(client, experiment):
    found = {}
    for run in client.experiment(experiment)["runs"]:
        spec = resolve_stored(client.run(run)["spec"]).model_dump(mode="json")
        found[run["variant"]] = {k: v for k, v in flatten(spec).items() if k not in MAY_DIFFER}
    return found


@pytest.mark.parametrize("experiment", range(1, 13))
def test_a_rerun_has_the_same_variants_with_the_same_settings(client, experiment):
    again = client.rerun(experiment)
    assert settings_by_variant(client, again) == settings_by_variant(client, experiment)


def test_the_stored_runs_keep_the_defaults_and_the_replaced_sections_of_their_release(client):
    found = settings_by_variant(client, client.rerun(1))
    assert [found[name]["training.epochs"] for name in "abc"] == [10, 3, 3]
    assert (found["c"]["memory.per_class"], found["c"]["training.softmax"]) == (20, "seen")


def test_a_stored_subset_keeps_its_order_under_todays_name(client):
    found = settings_by_variant(client, client.rerun(7))
    assert [settings["data.subset"] for settings in found.values()] == ["icarl", "lucir", "cmc"]


def test_a_sweep_stays_a_sweep_where_its_points_had_one_memory(client):
    spec = client.request("GET", "/v1/experiments/3/spec").json()
    assert spec["sweep"] == {"method": ["finetune", "lwf", "ewc"]}


def test_one_point_of_a_sweep_that_was_written_out_can_be_trained_again(client):
    spec = client.request("GET", "/v1/experiments/4/spec").json()
    (run,) = client.check(narrowed(spec, [{"name": None, "sweep": {"method": "derpp"}}]))["runs"]
    assert (run["variant"], run["spec"]["memory"]["total"]) == ("method=derpp", 500)


def test_a_rerun_that_would_halve_other_groups_is_refused(client):
    with pytest.raises(SpecError, match="same groups for halving"):
        client.rerun(13)


def test_an_added_variant_is_read_by_todays_rules_and_the_old_ones_keep_theirs(client):
    added = {"lwf": {"method": "lwf", "training": {"lr": 0.1}}}
    client.request("POST", "/v1/experiments/10/variants", json={"variants": added})
    found = settings_by_variant(client, 10)
    assert (found["lwf"]["training.epochs"], found["lwf"]["memory.total"]) == (2, 0)
    assert (found["si"]["training.epochs"], found["si"]["memory.per_class"]) == (10, 20)
    assert settings_by_variant(client, client.rerun(10)) == found
