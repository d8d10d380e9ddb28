"""The default schedule of the step series, and the rows of `switches`."""

import json
from statistics import fmean

import pytest

from stabgap.evaluation.step_schedule import examples_per_class, is_step_due
from stabgap.resolve.runs import resolve_one
from stabgap.runs.switches import switch_row
from stabgap.spec.schema import Evaluation
from stabgap.training.job import Job
from stabgap.training.run import execute
from support.tiny_runs import MLP, ONLINE, ROOT, events, rows

DEFAULT = MLP | {"evaluation.first_steps": "auto"}
SCHEDULE = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192]


def due(task=2, config=None, **keywords):
    config = Evaluation(**(config or {}))
    return [n for n in range(200) if n and is_step_due(config, task, n, **keywords)]


def updates_scored(found, task):
    """The step series' evaluations, counted from the switch."""
    ends = rows(found, "metrics", cadence="epoch", classifier="head", task_end=True)
    switch = [0, *(row["step"] for row in ends)][task - 1]
    scored = rows(found, "metrics", cadence="step", classifier="head", task=task)
    return [row["step"] - switch for row in scored]


def test_it_is_dense_after_a_switch_and_leaves_the_rest_to_the_epochs():
    assert due() == due(task=1, online=True) == SCHEDULE
    assert due(epoch_scored=True) == SCHEDULE[:10]
    assert due(task=1) == due(config={"from_task": 3}) == due(config={"first_steps": 0}) == []
    assert due(config={"first_steps": "auto", "every_steps": 100}) == sorted([*SCHEDULE, 100])


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, ("auto", "auto", "auto")),
        ({"first_steps": "Auto", "every_steps": 9}, ("auto", "auto", "auto")),
        ({"every_steps": 0, "step_train_per_class": None}, ("auto", "auto", None)),
        ({"first_steps": 3}, (3, 50, None)),
        ({"every_steps": 9}, (0, 50, None)),
        ({"first_steps": 0, "step_test_per_class": "auto"}, (0, "auto", None)),
    ],
    ids=str,
)
def test_a_stated_schedule_has_its_own_defaults(stated, expected):
    config = resolve_one({"data": "digits", "evaluation": stated}).evaluation
    assert (config.first_steps, config.step_test_per_class, config.step_train_per_class) == expected


@pytest.mark.parametrize(
    ("groups", "tasks", "expected"),
    [(10, 5, [100, 50]), (100, 10, [50, 50]), (1000, 10, [5, 5]), (1000, 100, [2, 2])],
)
def test_its_examples_are_bounded(groups, tasks, expected):
    found = [examples_per_class(Evaluation(), split, groups, tasks) for split in ("test", "train")]
    assert found == expected


def test_the_epochs_score_its_examples_too_and_never_twice():
    few = {"evaluation.step_test_per_class": 3, "evaluation.step_train_per_class": 4}
    few |= {"training.epochs": 8, "scenario.stop_after_task": 2}
    default = events(settings=DEFAULT | few)
    assert updates_scored(default, 1) == list(range(3, 25, 3))
    assert updates_scored(default, 2) == sorted({*SCHEDULE[:10], *range(5, 41, 5)})
    every = events(settings=MLP | few | {"evaluation.every_steps": 1})

    def accuracies(found):
        scored = rows(found, "task_metrics", cadence="step")
        return {(r["classifier"], r["step"], r["eval_task"], r["acc"]) for r in scored}

    assert accuracies(default) < accuracies(every)


def test_an_online_run_is_scored_through_every_task():
    found = events("er", DEFAULT | ONLINE | {"training.batch_size": 2, "memory.total": 10})
    assert updates_scored(found, 1) == SCHEDULE[:11]
    assert updates_scored(found, 3) == [*SCHEDULE[:10], 36]


def switches_from_accuracies(found):
    for end in rows(found, "metrics", task_end=True):
        key, task = {name: end[name] for name in ("classifier", "cadence")}, end["task"]
        curve = [
            (at["step"], fmean(r["acc"] for r in scored if r["eval_task"] < task))
            for at in rows(found, "metrics", **key)
            if task > 1 and (at["task"] == task or (at["task"] == task - 1 and at["task_end"]))
            for scored in [rows(found, "task_metrics", **key, task=at["task"], step=at["step"])]
        ]
        if curve:
            (switch, before), *later = curve
            later = [(step - switch, accuracy) for step, accuracy in later]
            yield switch_row(*key.values(), task, before, later)


@pytest.mark.parametrize("schedule", [DEFAULT, MLP | {"evaluation.every_steps": 1}], ids=str)
def test_each_switch_has_the_row_that_its_accuracies_give(schedule):
    found = events(settings=schedule | {"memory.per_class": 1})
    switches = rows(found, "switches")
    assert switches == list(switches_from_accuracies(found))
    assert len(switches) == 3 * 2 * 2 and any(row["lowest"] < row["before"] for row in switches)


def test_a_released_checkpoint_gives_a_switch_only_if_it_knows_all_of_it(tmp_path):
    folder = ROOT / "tests/run_folders/format-1/default-seed1"
    spec = json.loads((folder / "stabgap-run.json").read_text())["spec"]
    stored = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    first_end = next(
        row
        for line in stored
        for row in line["data"].get("metrics", [])
        if row["task_end"] and (row["classifier"], row["cadence"]) == ("head", "epoch")
    )

    def resumed(pattern):
        (checkpoint,) = folder.glob(pattern)
        (tmp_path / checkpoint.name).write_bytes(checkpoint.read_bytes())
        return list(execute(Job(spec, artifacts=str(tmp_path), checkpoints=[checkpoint.name])))

    whole = resumed("checkpoint-task1-*")
    (row,) = rows(whole, "switches", classifier="head", cadence="epoch")
    scored = rows(whole, "task_metrics", classifier="head", cadence="epoch", eval_task=1)
    curve = [(at["step"] - first_end["step"], at["acc"]) for at in scored]
    assert row == switch_row("head", "epoch", 2, first_end["acc"], curve)
    # Storage has the earlier evaluations, and fills this row from them.
    part = resumed("checkpoint-task2-epoch1-*")
    assert rows(part, "metrics", task_end=True) and not rows(part, "switches")


def test_a_classifier_of_the_memory_ends_a_task_on_all_its_exemplars_in_both_series():
    listed = {"evaluation.classifiers": [{"name": "nmc", "fit_on": "memory"}]}
    few = {"memory.per_class": 2, "evaluation.step_train_per_class": 2}
    found = events(settings=DEFAULT | listed | few)
    by_step, by_epoch = (
        [row["acc"] for row in rows(found, "metrics", cadence=cadence, task_end=True)]
        for cadence in ("step", "epoch")
    )
    assert by_step == by_epoch
