"""Random sweeps, halving, choosing the best, and what an experiment gains later."""

import json
import random
import statistics

import pytest
from sqlalchemy import update

from stabgap import SpecError
from stabgap.spec.expand import expand
from stabgap.spec.rewrite import narrowed, with_overrides
from stabgap_service import tables
from stabgap_service.store import halving, jobs
from support.events import FAILED, LEADER, claim, evaluation, rows, send, started, submit
from support.runs import tiny

RANGES = {"training.lr": {"log_range": [1e-4, 1.0]}, "memory.per_class": {"range": [1, 4]}}
VALIDATED = ("data.validation=0.2", "evaluation.split=validation", "training.epochs=1")
PAUSED = ("finished", {"paused": True})


def points(sweep, **tuning):
    return [variant.overrides["sweep"] for variant in expand({"sweep": sweep, "tuning": tuning})[0]]


def test_draws_are_seeded_within_their_ranges_and_even_on_their_scale():
    many = points(RANGES, trials=400)
    rates = [point["training.lr"] for point in many]
    assert len(many) == 400 and min(rates) >= 1e-4 and max(rates) <= 1
    assert 0.005 < statistics.median(rates) < 0.02
    assert {point["memory.per_class"] for point in many} == {1, 2, 3, 4}
    assert points(RANGES, trials=5) == many[:5] != points(RANGES, trials=5, seed=1)
    wider = points(RANGES | {"training.momentum": [0, 0.9]}, trials=5)
    assert [point["training.lr"] for point in wider] == rates[:5]
    assert len(points({"method": ["er", "lwf"]}, trials=9)) == 2
    assert len(points({"training.momentum": {"range": [0.999, 0.9999]}}, trials=30)) == 30


@pytest.mark.parametrize(
    ("values", "tuning", "words"),
    [
        ({"range": [0, 1]}, {}, "tuning.trials"),
        ({"log_range": [0, 1]}, {"trials": 2}, "above 0"),
        ({"range": [2, 1]}, {"trials": 2}, "the lower"),
        ({"range": [1]}, {"trials": 2}, "at least 2"),
        ([1], {"trails": 2}, "did you mean trials"),
    ],
)
def test_a_bad_range_says_why(values, tuning, words):
    with pytest.raises(SpecError, match=words):
        points({"training.lr": values}, **tuning)


def test_overrides_reach_tuning_and_a_narrowed_spec_gives_the_same_settings():
    variants = {"a": {"method": "lwf", "sweep": {"method.strength": [1, 2]}}, "b": None}
    spec = {"data": "digits", "variants": variants, "sweep": RANGES, "tuning": {"trials": 9}}
    found, _ = expand(with_overrides(spec, ["tuning.trials=3", "training.epochs=2"]))
    assert len(found) == 6
    chosen = [found[1], found[5]]
    again, _ = expand(
        narrowed(spec | {"training.epochs": 2}, [variant.overrides for variant in chosen])
    )
    assert [(v.label, v.settings) for v in again] == [(o.label, o.settings) for o in chosen]


@pytest.mark.parametrize("order", range(3))
def test_who_goes_on_does_not_depend_on_the_order_of_arrival(database, order):
    spec = tiny(*VALIDATED, sweep={"training.lr": [1, 2, 3, 4]}, seeds=[0, 1])
    ids = submit(database, **spec, tuning={"halve_after": [1, 2]})
    # The first variant's good seed does not make up for its failed one; the next two tie.
    accuracies = dict(zip(ids, [0.9, 0.5, 0.25, 0.8, None, 0.5, 0.75, 0.8], strict=True))
    for run in random.Random(order).sample(ids, len(ids)):
        assert {row.until_task for row in rows(database, tables.runs)} == {1}
        ending = FAILED if accuracies[run] is None else PAUSED
        send(database, claim(database, run), [started(), evaluation(1), ending])
        with database.write() as conn:
            scored = update(tables.metrics).filter_by(run_id=run)
            conn.execute(scored.values(acc=accuracies[run], task_end=True))
            halving.advance(conn, 1)

    found = [(row.status, row.reason_code, row.until_task) for row in rows(database, tables.runs)]
    halved, going = ("halved", "halved", None), ("queued", None, 2)
    assert found == [halved, going, halved, going, ("failed", "error", 1), going, halved, going]
    with database.write() as conn:  # alone at its comparison, the failed seed would go on
        assert jobs.retry(conn, ~halving.STOPPED) == 0


def test_halving_ranks_each_method_by_its_predictor(database):
    variants = {"replay": {}, "means": {"evaluation.predictor": "nmc"}}
    ids = submit(database, **tiny(*VALIDATED, variants=variants), tuning={"halve_after": [1]})
    for run, scored in zip(ids, [("head", 0.5), ("nmc", 0.6)], strict=True):
        send(database, claim(database, run), [started(), evaluation(1), PAUSED])
        with database.write() as conn:
            row = update(tables.metrics).filter_by(run_id=run)
            conn.execute(row.values(classifier=scored[0], acc=scored[1], task_end=True))
            halving.advance(conn, 1)
    assert [row.status for row in rows(database, tables.runs)] == ["halved", "queued"]


def test_a_paused_run_that_is_cancelled_and_retried_starts_again(database):
    (run,) = submit(database, **tiny(*VALIDATED), tuning={"halve_after": [1]})
    send(database, claim(database, run), [started(), evaluation(1), PAUSED])
    with database.write() as conn:
        assert halving.waiting(conn) == [1]
        jobs.cancel(conn, tables.runs, tables.runs.c.id == run)
        jobs.retry(conn, tables.runs.c.id == run)
        assert halving.waiting(conn) == []
    assert claim(database, run, LEADER)


@pytest.mark.slow
def test_halving_keeps_rows_exact_and_the_winner_is_trained_for_the_test_split(sqlite_service):
    service, client = sqlite_service, sqlite_service.client
    spec = tiny(*VALIDATED, "resources.cpus=1", sweep={"training.lr": [1e-6, 0.03, 1e-5, 0.1]})
    whole = service.finish(spec)
    cut = service.finish(spec | {"tuning": {"halve_after": [1, 2], "classifier": "nmc"}})
    assert (cut["status"], cut["counts"]["succeeded"]) == ("succeeded", 1)
    stopped = [run for run in cut["runs"] if run["status"] == "halved"]
    assert sorted(client.metrics(run).task.max() for run in stopped) == [1, 1, 2]
    watched = service.cli("watch", cut["id"])
    assert watched.returncode == 0 and "halving stopped 3 runs" in watched.stdout
    assert client.report(cut).label.nunique() == 1

    retried = service.http.post(f"/v1/experiments/{cut['id']}/retry").json()
    assert retried["counts"]["halved"] == 3
    service.http.post(f"/v1/runs/{stopped[0]['id']}/retry").raise_for_status()
    for run, twin in zip(client.wait(cut)["runs"], whole["runs"], strict=True):
        if run["status"] == "succeeded":
            halving_rows, twin_rows = (
                client.metrics(one).drop(columns="run_id") for one in (run, twin)
            )
            assert halving_rows.equals(twin_rows)

    heads = client.report(whole, classifier="head")
    best = json.loads(client.report(whole, best=True, format="json"))
    (label,) = {row["label"] for row in best["summary"]}
    assert label == heads.label[heads.acc_mean.idxmax()] and "flatter" in str(best["warnings"])
    final = client.wait(client.rerun(whole, "seeds=[5, 6]", best=True))
    assert [(r["variant"], r["split"]) for r in final["runs"]] == [(label, "test")] * 2
    assert "must not choose" in service.cli("report", final["id"], "--best").stderr
    with pytest.raises(SpecError, match="must not choose"):
        client.rerun(final, best=True)
    with pytest.raises(SpecError, match="must not be done on test data"):
        client.check(tiny(tuning={"halve_after": [1]}))


def test_added_variants_get_the_sweep_and_seeds_and_are_in_a_rerun(service):
    spec = tiny("resources.cpus=99", sweep={"memory.per_class": [1, 2]}, seeds=[0, 1])
    made = service.client.submit(spec)
    added = service.cli("variants", made["id"], "{lwf: {method: lwf}}", "--json")
    again = service.client.rerun(made)
    service.client.cancel(made), service.client.cancel(again)

    runs = [(run["variant"], run["seed"]) for run in json.loads(added.stdout)["runs"]]
    assert runs[4:] == [(f"lwf memory.per_class={n}", seed) for seed in (0, 1) for n in (1, 2)]
    assert sorted((run["variant"], run["seed"]) for run in again["runs"]) == sorted(runs)
    path = f"/v1/experiments/{made['id']}/variants"
    assert service.http.post(path, json={"variants": {"lwf": {}}}).status_code == 409
    assert service.http.post(path, json={"variants": {"x": {"method": "no"}}}).status_code == 422


def test_a_dry_run_estimates_from_similar_runs_and_says_which(sqlite_service):
    client, spec = sqlite_service.client, tiny("training.epochs=1", "training.batch_size=23")
    assert client.check(spec)["estimate"]["runs"] == 0
    (run,) = sqlite_service.finish(spec)["runs"]
    longer = with_overrides(spec, ["training.epochs=4", "keep_weights=last", "seeds=[0, 1]"])
    found = client.check(longer | {"sweep": {"training.batch_size": [23, 24]}})["estimate"]
    last = next(client.pages(f"/v1/runs/{run['id']}/artifacts"))
    assert (found["runs"], found["like_runs"], found["bytes"]) == (
        2,
        [run["id"]],
        2 * last["bytes"],
    )
    assert found["seconds"] == pytest.approx(8 * run["work_seconds"])
    said = sqlite_service.cli("submit", "-", "--dry-run", input=json.dumps(longer)).stdout
    assert f"Going by the similar run {run['id']}, they take about" in said
