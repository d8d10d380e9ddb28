"""A Monitor and an exported model, in the scenarios that are not `class`."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import stabgap
from stabgap import DataError, Monitor, SpecError
from support.tiny_runs import MLP, SCENARIOS, Run, artifacts, events, rows

ENTRIES = ["head", "nmc", "nmc_oracle", "sdc", {"name": "ridge", "fit_on": "stored"}]
SETTINGS = MLP | {"evaluation.classifiers": ENTRIES, "evaluation.every_epochs": 100}


class Plain(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.extractor, self.head = deepcopy(net.extractor), deepcopy(net.head)

    def forward(self, x):
        return self.head(self.extractor(x)[0])


def loader(images, indices, *tasks):
    x = torch.cat(list(images.in_order(indices)))
    return [(x, images.labels[indices], *(numbers[indices] for numbers in tasks))]


@pytest.mark.parametrize("scenario", ["task", "domain", "homogeneous"])
def test_a_monitor_makes_the_loops_rows(scenario):
    run = Run(settings=SCENARIOS[scenario] | SETTINGS | {"memory.per_class": 3})
    monitor, data = Monitor(None, classifiers=ENTRIES, scenario=scenario), run.data
    train_tasks = [data.train_tasks] * (scenario != "task")
    test_tasks = [data.test_tasks] * (scenario == "domain")
    for number in (1, 2, 3):
        held = run.memory.indices
        task = run.through(number).task
        ours = rows(run.events, "metrics", task=number)
        trained, tested = (
            np.unique(np.concatenate([*map(of, range(1, number + 1))]))
            for of in (data.train_of, data.test_of)
        )
        monitor.begin_task(np.unique(data.train.labels[task.data]))
        theirs = monitor.observe_model(
            Plain(run.net),
            head="head",
            **{key: ours[0][key] for key in ("step", "epoch", "task_end")},
            test=loader(data.test, tested, *test_tasks),
            available=loader(data.train, np.union1d(task.data, held), *train_tasks),
            seen=loader(data.train, trained, *train_tasks),
        )
        # It is never shown a task before that task's training.
        assert theirs == [row | {"phase": "train", "fwt": None} for row in ours]


def sample(labels, tasks):
    return torch.eye(3)[labels], labels, tasks


WHOLE = sample([0, 1, 0, 1], [1, 1, 2, 2])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"test": WHOLE[:2]}, r"\(features, labels, tasks\) in the domain scenario"),
        ({"test": (*WHOLE[:2], [1, 2])}, "2 tasks for 4 labels"),
        ({"test": sample([0, 1, 0, 1], [0, 0, 1, 1])}, "count tasks from 1"),
        ({"test": sample([0, 1], [2, 2])}, "no images of task 1"),
        ({"seen": sample([0, 0, 1], [1, 2, 2])}, "classes 1 in task 1"),
        ({"available": sample([0, 1, 0], [1, 1, 2])}, "classes 1 in task 2"),
    ],
)
def test_images_without_their_right_tasks_are_refused(given, words):
    monitor = Monitor(None, classifiers=["nmc", "nmc_oracle"], scenario="domain")
    names = ("test", "available", "seen")
    monitor.begin_task([0, 1])
    monitor.observe(step=1, task_end=True, **dict.fromkeys(names, sample([0, 1], [1, 1])))
    monitor.begin_task([0, 1])
    with pytest.raises(DataError, match=words):
        monitor.observe(step=2, **dict.fromkeys(names, WHOLE) | given)
    assert [row["acc"] for row in monitor.observe(step=2, **dict.fromkeys(names, WHOLE))] == [1, 1]


def test_a_monitor_refuses_a_scenario_that_it_lacks():
    with pytest.raises(SpecError, match="no scenario 'blurry'"):
        Monitor(None, scenario="blurry")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_an_exported_model_scores_as_its_run_did(scenario, tmp_path):
    settings = SCENARIOS[scenario] | MLP
    found = events(settings=settings, artifacts=tmp_path)
    model = stabgap.load(tmp_path / artifacts(found, "weights")[-1]["path"])
    data = Run(settings=SCENARIOS["homogeneous"] | MLP).data  # every class, and not rotated
    pixels, names = data.test._host, np.array(data.class_names)[data.test.labels]
    told = {"task": 1} if scenario == "task" else {}
    first = np.isin(names, [row["name"] for row in rows(found, "classes", task=1)])
    if scenario == "blurry":
        dealt = Run(settings=settings).data
        first = np.isin(names, np.array(dealt.class_names)[dealt.test.labels[dealt.test_of(1)]])
    for name in ("head", "nmc"):
        *_, row = rows(found, "task_metrics", classifier=name, eval_task=1)
        right = np.array(model.predict(pixels[first], name, **told)) == names[first]
        assert right.mean() == pytest.approx(row["acc"])
    for wrong in (None, 0, 4, True) if told else (1,):
        with pytest.raises(ValueError, match=f"task={wrong}"):
            model.predict(pixels, task=wrong)
