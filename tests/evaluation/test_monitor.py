"""`Monitor.observe`: rows from a user's tensors, and a refusal for each kind of bad input."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import stabgap
from stabgap.evaluation.classifiers.base import Classifier
from stabgap.evaluation.classifiers.nmc import NMC
from stabgap.evaluation.monitor import Monitor
from stabgap.evaluation.score_metrics import Metric
from stabgap.runs.folder import read

TASKS = [[7, 2], [9, 0, 4]]
EVERY = ["head", "nmc", "nmc_oracle", "knn", "sdc", {"name": "ridge", "fit_on": "stored"}]


def given(task, step, tasks=TASKS):
    """What a loop would pass. It depends on the classes' order, and not on their labels."""
    rng, labels = np.random.default_rng(step), np.concatenate(tasks[:task])
    centres = np.random.default_rng(0).normal(size=(5, 6))

    def pair(sizes):
        classes = rng.permutation(np.repeat(np.arange(len(labels)), sizes))
        return centres[classes] + rng.normal(size=(len(classes), 6)), labels[classes]

    test, available = pair(8), pair([6 if c in tasks[task - 1] else 2 for c in labels])
    logits = np.zeros((len(test[1]), 10))
    logits[:, labels % 10] = test[0] @ centres[: len(labels)].T
    arguments = {"step": step, "test": test, "logits": logits, "available": available}
    return arguments | {"seen": pair(6), "before": available[0] + 0.1}


def followed(monitor, tasks=TASKS, change=lambda arguments: arguments):
    found = []
    for task, classes in enumerate(tasks, 1):
        monitor.begin_task(classes)
        for epoch in (1, 2):
            arguments = change(given(task, 10 * task + epoch, tasks))
            found += monitor.observe(**arguments, task_end=epoch == 2)
    return found


def in_second_task(classifiers=EVERY, **options):
    monitor = Monitor(None, classifiers=classifiers, **options)
    followed(monitor, TASKS[:1])
    monitor.begin_task(TASKS[1])
    return monitor


def stored(folder, kind):
    lines = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [line["data"] for line in lines if line["kind"] == kind]


def test_the_head_is_scored_by_the_users_own_labels_among_the_classes_so_far():
    arguments = given(2, 30)
    logits, labels = arguments["logits"], arguments["test"][1]
    right = np.array([7, 2, 9, 0, 4])[logits[:, [7, 2, 9, 0, 4]].argmax(1)] == labels
    logits[:, 1], logits[:, 3] = 1e9, np.nan
    (row,) = in_second_task(["head"]).observe(step=30, test=(None, labels), logits=logits)
    assert (row["task"], row["epoch"], row["step"], row["task_end"]) == (2, 1, 30, False)
    assert 0.3 < row["acc_pooled"] == right.mean() < 1
    old = np.isin(labels, [7, 2])
    assert row["acc"] == pytest.approx((right[old].mean() + right[~old].mean()) / 2)


def test_any_whole_numbers_serve_as_labels():
    usual = followed(Monitor(None, classifiers=EVERY[1:]))
    strange = [[2**62 + 1, -3], [2**62, 10**9, -(2**63)]]

    def without_logits(arguments):
        return arguments | {"logits": None}

    assert followed(Monitor(None, classifiers=EVERY[1:]), strange, without_logits) == usual


def test_tensors_arrays_and_lists_give_the_same_rows_and_are_left_unchanged():
    passed = []

    def as_tensors(arguments):
        x, y = arguments["test"]
        passed.append((torch.tensor(x, dtype=torch.float32, requires_grad=True), x))
        held, held_labels = arguments["available"]
        return arguments | {
            "step": torch.tensor(arguments["step"]),
            "test": (passed[-1][0], torch.tensor(y, dtype=torch.float16)),
            "available": [held.tolist(), held_labels.tolist()],
            "seen": tuple(part[::-1].copy()[::-1] for part in arguments["seen"]),
        }

    usual = followed(Monitor(None, classifiers=EVERY))
    with torch.autocast("cpu", torch.bfloat16):
        assert followed(Monitor(None, classifiers=EVERY), change=as_tensors) == usual
    assert all(tensor.equal(torch.tensor(x, dtype=torch.float32)) for tensor, x in passed)


def test_a_layers_features_come_in_a_mapping():
    def deep(arguments):
        pairs = {name: arguments[name] for name in ("test", "available")}
        return arguments | {name: ({2: x, None: x[:, :1]}, y) for name, (x, y) in pairs.items()}

    at_layer = Monitor(None, classifiers=[{"name": "nmc", "layer": 2}])
    assert followed(at_layer, change=deep) == followed(Monitor(None, classifiers=["nmc"]))


def spoiled(values, value):
    values = values.astype(float)
    values[3] = value
    return values


def without(pair, label):
    return pair[0][pair[1] != label], pair[1][pair[1] != label]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("test", lambda p: (p[0], spoiled(p[1], 5)), "test has the labels 5, which are in no task"),
        ("seen", lambda p: (p[0], spoiled(p[1], -1)), "seen has the labels -1"),
        ("test", lambda p: (p[0], spoiled(p[1], 0.5)), "test's labels hold 0.5"),
        ("test", lambda p: (p[0], spoiled(p[1], np.nan)), "test's labels hold nan"),
        ("test", lambda p: (p[0], p[1].astype(str)), "test's labels are of type"),
        ("test", lambda p: (p[0], np.eye(10)[p[1]]), r"test's labels have the shape \(40, 10\)"),
        ("test", lambda p: p[::-1], "test's labels have the shape"),
        ("test", lambda p: p[0], "test must be a pair"),
        ("test", lambda p: (None, p[1]), "test's features are missing"),
        ("test", lambda p: (p[0][1:], p[1]), "test's features have 39 rows, but there are 40"),
        ("test", lambda p: (p[0][..., None], p[1]), "test's features have the shape"),
        ("test", lambda p: (p[0][:, :4], p[1]), "are 4 wide, but were 6 at the last task's end"),
        ("test", lambda p: (spoiled(p[0], np.nan), p[1]), "test's features hold NaN.* row 3"),
        ("seen", lambda p: (spoiled(p[0], np.inf), p[1]), "seen's features hold NaN or infinity"),
        ("seen", lambda p: (p[0][:, :5], p[1]), "seen's features are 5 wide, but test's are 6"),
        ("seen", lambda p: without(p, 7), "seen has no images of the classes 7"),
        ("seen", lambda p: None, "nmc_oracle needs seen="),
        ("available", lambda p: without(p, 9), "available has no images of the classes 9"),
        ("available", lambda p: without(p, 2), "classes 2, which the classifier knn needs"),
        ("before", lambda x: None, "sdc needs before="),
        ("before", lambda x: x[:, :5], "before's features are 5 wide"),
        ("logits", lambda z: None, "head needs logits= or predictions="),
        ("logits", lambda z: z[1:], "logits have 39 rows"),
        ("logits", lambda z: z[:, :5], "5 columns, and so none for the labels 7, 9"),
        ("logits", lambda z: spoiled(z, np.nan), "logits hold NaN"),
        ("step", lambda _: 11, "step goes back from 12 to 11"),
        ("step", lambda _: 30.5, "step is 30.5"),
        ("step", lambda _: 2**31, "from 0 to 2,147,483,647"),
        ("epoch", lambda _: -1, "epoch is -1"),
        ("task_end", lambda _: "no", "task_end is 'no'"),
    ],
)
def test_bad_input_is_refused_by_name_and_leaves_no_trace(name, spoil, message):
    monitor, good = in_second_task(), given(2, 30) | {"task_end": True}
    with pytest.raises(stabgap.DataError, match=message):
        monitor.observe(**good | {name: spoil(good.get(name))})
    assert monitor.observe(**good) == in_second_task().observe(**good)


def test_a_class_without_test_images_is_refused():
    test = without(given(2, 30)["test"], 2)
    with pytest.raises(stabgap.DataError, match="test has no images of the classes 2;"):
        in_second_task(["nmc"]).observe(**given(2, 30) | {"test": test})


@pytest.mark.parametrize(
    ("classes", "message"),
    [([], "empty"), ([1, 1], "repeats 1"), ([3, 7], "repeats 7"), (5, "shape"), ("12", "shape")],
)
def test_bad_classes_are_refused(classes, message):
    monitor = Monitor(None)
    followed(monitor, TASKS[:1])
    with pytest.raises(stabgap.DataError, match=message):
        monitor.begin_task(classes)
    monitor.begin_task({9, 0, 4})
    assert monitor.observe(**given(2, 30))[0]["task"] == 2


def test_calls_out_of_order_are_refused():
    def refused(message, call, *arguments, **keywords):
        with pytest.raises(stabgap.StabgapError, match=message):
            call(*arguments, **keywords)

    with Monitor(None) as monitor:
        refused("no task has begun", monitor.observe, **given(1, 1))
        monitor.begin_task(torch.tensor(TASKS[0]))
        monitor.observe(**given(1, 1), epoch=3)
        refused("observed already", monitor.observe, **given(1, 1), epoch=3)
        refused("epoch goes back from 3 to 2", monitor.observe, **given(1, 2))
        refused("task 1 has not ended", monitor.begin_task, TASKS[1])
        monitor.observe(**given(1, 1), epoch=4, task_end=True)
        refused("task 1 has had its task_end", monitor.observe, **given(1, 3))
    refused("closed", monitor.begin_task, TASKS[1])


def test_averaged_weights_are_refused_before_a_folder_is_made(tmp_path):
    with pytest.raises(stabgap.SpecError, match="sees no updates"):
        Monitor(tmp_path / "run", classifiers=[{"name": "head", "weights": "ema"}])
    assert not list(tmp_path.iterdir())


def test_the_folder_holds_the_rows_that_were_returned(tmp_path, own_registry):
    @stabgap.register("odd")
    class Odd(Metric):
        def measure(self, scores, labels, features):
            return {"width": features.shape[1], "undefined": float("nan")}

    with Monitor(tmp_path, name="mine", seed=3, classifiers=EVERY, metrics=["odd"]) as monitor:
        returned = followed(monitor)
    assert read(tmp_path).header.seed == 3
    evaluations = stored(tmp_path, "evaluation")
    assert [row for data in evaluations for row in data["metrics"]] == returned
    assert [data["stages"][0]["task"] for data in stored(tmp_path, "stage")] == [1, 2]
    assert stored(tmp_path, "finished") == [{}]
    assert [len(data.get("class_metrics", [])) for data in evaluations] == [0, 2 * 6, 0, 5 * 6]
    head = [row for row in evaluations[-1]["class_metrics"] if row["classifier"] == "head"]
    assert [row["class_name"] for row in head] == ["7", "2", "9", "0", "4"]
    assert np.mean([row["acc"] for row in head]) == pytest.approx(returned[-6]["acc_pooled"])
    scalars = {(row["name"], row["value"]) for row in evaluations[0]["scalars"]}
    assert scalars == {("width", 6), ("undefined", None)}


def test_a_loop_that_breaks_or_forgets_its_last_end_is_told_apart(tmp_path):
    with pytest.raises(ZeroDivisionError), Monitor(tmp_path / "broken") as monitor:
        followed(monitor, change=lambda arguments: 1 / 0)
    assert "ZeroDivisionError" in stored(tmp_path / "broken", "failed")[0]["reason"]
    with pytest.warns(match="task 1 never had task_end"), Monitor(tmp_path / "open") as monitor:
        monitor.begin_task([1])
    assert not stored(tmp_path / "open", "finished")
    Monitor(tmp_path / "empty").close()
    assert not stored(tmp_path / "empty", "finished")


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (lambda x: x, r"faulty gave scores of the shape \(16, 6\).*\(16, 2\)"),
        (lambda x: x[:, :2] * torch.nan, "faulty gave NaN scores"),
        (lambda x: None, "faulty gave a NoneType"),
        (lambda x: x[:0].median(0), "faulty failed in task 1 at step 11: IndexError"),
    ],
)
def test_a_faulty_classifier_is_named(scores, message, own_registry):
    @stabgap.register("faulty")
    class Faulty(Classifier):
        def fit(self, features, labels, classes):
            pass

        def scores(self, features):
            return scores(features)

    with pytest.raises(stabgap.StabgapError, match=message):
        followed(Monitor(None, classifiers=["faulty"]))


def test_a_task_end_that_one_classifier_fails_is_undone_for_all(own_registry):
    faults = []

    @stabgap.register("flaky")
    class Flaky(NMC):
        def end_task(self, *arguments):
            if faults:
                raise faults.pop()

    monitor, good = in_second_task([*EVERY, "flaky"]), given(2, 30) | {"task_end": True}
    faults.append(OSError("no space"))
    with pytest.raises(stabgap.StabgapError, match="flaky failed in task 2 at step 30: OSError"):
        monitor.observe(**good)
    assert monitor.observe(**good)[:-1] == in_second_task().observe(**good)


def test_confusion_keeps_its_zeros_up_to_task_10_only(tmp_path):
    with Monitor(tmp_path, classifiers=["head"]) as monitor:
        for task in range(1, 13):
            monitor.begin_task([task - 1])
            test = (None, np.arange(task))
            monitor.observe(step=task, task_end=True, test=test, logits=np.eye(task))
    cells = [data["confusion"] for data in stored(tmp_path, "evaluation")[-3:]]
    assert [len(table) for table in cells] == [10 * 10, 11, 12]
    assert [sum(cell["images"] for cell in table) for table in cells] == [10, 11, 12]


@pytest.mark.slow
def test_it_imports_no_ray_sql_or_web_server_and_writes_nothing_without_a_folder(tmp_path):
    program = """
import sys
from stabgap.evaluation.monitor import Monitor
with Monitor(None, classifiers=["head"]) as monitor:
    monitor.begin_task([0])
    monitor.observe(step=1, task_end=True, test=(None, [0]), logits=[[1.0]])
print([name for name in ("ray", "sqlalchemy", "fastapi") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"[]\n"
    assert not list(tmp_path.iterdir())
