"""Which variants halving stops."""

import re
from itertools import permutations
from pathlib import Path

import pytest

import stabgap
from stabgap.spec.rewrite import with_overrides
from stabgap_service import tables
from stabgap_service.store import halving, jobs
from support.events import FAILED, claim, evaluation, rows, send, started, submit
from support.runs import tiny

VALIDATED = ("data.validation=0.2", "evaluation.split=validation", "training.epochs=1")
PAUSED = ("finished", {"paused": True})


def arrive(database, run_id, task=1, ending=PAUSED, **accuracies):
    """Let a run end a task with these classifiers' accuracies, and let halving look."""
    (row,) = evaluation(1)[1]["metrics"]
    at_end = row | {"task": task, "task_end": True}
    scores = [at_end | {"classifier": label, "acc": acc} for label, acc in accuracies.items()]
    send(
        database, claim(database, run_id), [started(), ("evaluation", {"metrics": scores}), ending]
    )
    with database.write() as conn:
        for experiment_id in halving.waiting(conn):
            halving.advance(conn, experiment_id)


def stopped(database):
    return [run.variant for run in rows(database, tables.runs) if run.reason_code == "halved"]


@pytest.mark.parametrize(("tuning", "loser"), [({}, "b"), ({"classifier": "head"}, "a")])
def test_halving_ranks_by_the_first_classifier_unless_one_is_named(database, tuning, loser):
    spec = tiny(*VALIDATED, "evaluation.classifiers=[nmc, head]", variants={"a": {}, "b": {}})
    a, b = submit(database, **spec, tuning={"halve_after": [1]} | tuning)
    arrive(database, a, head=0.2, nmc=1.0)  # an evaluation lists the head first
    arrive(database, b, head=0.9, nmc=0.3)
    assert stopped(database) == [loser]


def test_groups_do_not_depend_on_who_has_finished(database):
    variants = {"swept": {"sweep": {"training.lr": [0.1, 0.2]}}, "lwf": {}, "ewc": {}}
    spec = tiny(*VALIDATED, variants=variants, tuning={"halve_after": [1]})
    for order in permutations([[0, 1], [2], [3]]):
        run_ids = submit(database, **spec)
        for place in (place for together in order for place in together):
            arrive(database, run_ids[place], head=0.9 - place / 10)
    assert stopped(database) == ["swept training.lr=0.2"] * 6


def test_variants_on_different_data_do_not_compete(database):
    sweep = {"scenario.tasks": [2, 5], "data.augment": ["none", "crop_flip"]}
    run_ids = submit(database, **tiny(*VALIDATED, sweep=sweep, tuning={"halve_after": [1]}))
    for run_id, acc in zip(run_ids, [0.5, 0.6, 0.9, 0.8], strict=True):
        arrive(database, run_id, head=acc)
    losers = ["scenario.tasks=2 data.augment=none", "scenario.tasks=5 data.augment=crop_flip"]
    assert stopped(database) == losers


def test_a_comparison_waits_for_a_retried_run_that_has_fallen_behind(database):
    spec = tiny(*VALIDATED, variants={"a": {}, "b": {}}, tuning={"halve_after": [1, 2]})
    a, b = submit(database, **spec)
    arrive(database, a, head=0.5)
    arrive(database, b, ending=FAILED, head=0.9)
    with database.write() as conn:
        jobs.retry(conn, tables.runs.c.id == b)
    arrive(database, a, task=2, head=0.5)
    arrive(database, b, head=0.9)
    arrive(database, b, task=2, head=0.9)
    assert stopped(database) == ["a"]


def test_the_advice_on_training_with_the_validation_images_works():
    page = (Path(__file__).parents[2] / "docs" / "tuning.md").read_text()
    (advice,) = re.findall(r"--set (data\.validation=\w+)", page)

    def training_images(*overrides):
        spec = with_overrides({"data": "digits", "model": "small"}, overrides)
        classes = next(e for e in stabgap.train(spec) if e.kind == "started").data["classes"]
        return sum(row["train_images"] for row in classes)

    final = (*VALIDATED, "evaluation.split=test")  # as `rerun --best` sets it
    assert training_images(*final) < training_images(*final, advice) == training_images()
