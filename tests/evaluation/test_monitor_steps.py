"""A Monitor's step series, predictions, scores and names, and going on from a checkpoint."""

import io
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import stabgap
from evaluation.test_monitor import EVERY, TASKS, followed, given, in_second_task, stored
from stabgap.evaluation.monitor import Monitor
from stabgap.runs.folder import read

FEW = {"step_test_per_class": 3, "step_train_per_class": 2}
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def table(folder, name):
    return [row for data in stored(folder, "evaluation") for row in data.get(name, [])]


def at(task, step):
    """The same examples in the same order at every step, under weights that change."""
    rng, labels = np.random.default_rng(step), np.concatenate(TASKS[:task])
    y = np.repeat(labels, 8)
    x, train = (np.eye(10)[y] + rng.normal(0, 0.7, (len(y), 10)) for _ in range(2))
    pair = (train, y)
    return {"step": step, "test": (x, y), "logits": x, "available": pair, "seen": pair}


def calls(epochs=2, updates=3):
    """Each call of a loop that cannot tell an epoch's last update, as a function of the Monitor."""

    def when_due(task, step, monitor):
        if monitor.is_due(step):
            monitor.observe(**at(task, step), before=at(task, 0)["seen"][0], cadence="step")

    def ended(task, step, last, monitor):
        monitor.observe(**at(task, step), before=at(task, 0)["seen"][0], task_end=last)

    step = 0
    for task, classes in enumerate(TASKS, 1):
        yield partial(Monitor.begin_task, classes=classes)
        for epoch in range(1, epochs + 1):
            for step in range(step + 1, step + updates + 1):  # noqa: B020
                yield partial(when_due, task, step)
            yield partial(ended, task, step, epoch == epochs)


def test_the_step_series_has_each_due_update_and_each_epoch_once(tmp_path):
    with Monitor(tmp_path, step_series=FEW) as monitor:
        for call in calls():
            call(monitor)
    head = [row for row in table(tmp_path, "metrics") if row["classifier"] == "head"]
    steps = [row for row in head if row["cadence"] == "step"]
    assert [row["step"] for row in head if row["cadence"] == "epoch"] == [3, 6, 9, 12]
    assert [(row["step"], row["epoch"], row["task_end"]) for row in steps] == [
        *[(3, 1, False), (6, 2, True), (7, 1, False), (8, 1, False)],
        *[(9, 1, False), (10, 2, False), (12, 2, True)],
    ]

    def old_accuracy(task, step):
        (x, y), known = at(task, step)["test"], np.concatenate(TASKS[:task])
        return (known[x[:, known].argmax(1)] == y).reshape(-1, 8)[:2, :3].mean()

    curve = [old_accuracy(1, 6), *(old_accuracy(2, step) for step in (7, 8, 9, 10, 12))]
    (switch,) = (
        row
        for row in read(tmp_path).switches
        if (row["classifier"], row["cadence"]) == ("head", "step")
    )
    found = [switch[key] for key in ("before", "lowest", "after")]
    assert found == pytest.approx([curve[0], min(curve), curve[-1]])
    for step, accuracy in zip((7, 8, 9, 10, 12), curve[1:], strict=True):
        parts = [
            p for p in read(tmp_path).drop_parts if (p["cadence"], p["step"]) == ("step", step)
        ]
        assert [part["part"] for part in parts] == ["head", "competition", "features"]
        assert sum(part["value"] for part in parts) == pytest.approx(curve[0] - accuracy)


def test_a_replaced_step_leaves_no_trace_and_the_epoch_series_is_as_without_steps():
    def ended(step_series, earlier=None):
        events = []
        monitor = Monitor(None, step_series=step_series, on_event=events.append)
        monitor.begin_task(TASKS[0])
        monitor.observe(**at(1, 1), task_end=True)
        monitor.begin_task(TASKS[1])
        if earlier:
            monitor.observe(**earlier, cadence="step")
            assert not monitor.is_due(2)
        return monitor.observe(**at(2, 2), task_end=True), events

    wrecked = at(2, 2) | {"logits": -at(2, 2)["logits"]}
    assert ended(FEW, wrecked) == ended(FEW)
    assert ended(FEW)[0] == ended(False)[0]


def test_a_step_series_must_be_asked_for_and_keep_its_examples():
    with pytest.raises(stabgap.StabgapError, match="step_series=True"):
        in_second_task().is_due(13)
    with pytest.raises(stabgap.SpecError, match="did you mean every_steps"):
        Monitor(None, step_series={"every_step": 1})
    with pytest.raises(stabgap.DataError, match=r"the first 3 of each class's.*unshuffled"):
        followed(Monitor(None, step_series=FEW))


def test_predictions_give_the_logits_rows_but_for_task_aware_accuracy():
    arguments, known = given(2, 30), np.concatenate(TASKS)
    predicted = known[arguments["logits"][:, known].argmax(1)]
    usual = in_second_task().observe(**arguments)
    found = in_second_task().observe(**arguments | {"logits": None}, predictions=predicted)
    assert found == [usual[0] | {"acc_task_aware": None}, *usual[1:]]


def test_a_prediction_of_a_later_class_is_wrong_and_belongs_to_no_task(tmp_path):
    with Monitor(tmp_path, classifiers=["head"]) as monitor:
        for task, predicted in enumerate(([0], [5, 1])):
            monitor.begin_task([task])
            test = (None, range(task + 1))
            (row,) = monitor.observe(step=task, test=test, predictions=predicted, task_end=True)
    assert (row["acc"], row["ltb"]) == (0.5, 0)
    assert [cell["images"] for cell in table(tmp_path, "confusion")] == [1, 0, 0, 0, 1]


def test_a_classifier_that_a_task_end_leaves_out_stays_out():
    monitor, arguments = in_second_task(), given(2, 30)
    labels = arguments["test"][1]
    head = {"test": (None, labels), "logits": arguments["logits"], "only": ["head"]}
    assert monitor.observe(step=30, **head) == in_second_task().observe(**arguments)[:1]
    assert len(monitor.observe(**given(2, 31))) == len(EVERY)
    monitor.observe(step=32, **head, task_end=True)
    monitor.begin_task([1])
    (row,) = monitor.observe(step=33, test=(None, [*labels, 1]), predictions=[*labels, 1])
    assert row["acc"] == 1


@pytest.mark.parametrize("class_names", [NAMES, None])
def test_labels_may_be_text(class_names, tmp_path):
    def named(arguments):
        for name in ("test", "available", "seen"):
            features, labels = arguments[name]
            arguments[name] = features, [NAMES[label] for label in labels]
        if class_names is None:  # the columns follow the order in which the classes were begun
            begun = np.concatenate(TASKS[: arguments["step"] // 10])
            arguments["logits"] = arguments["logits"][:, begun]
        return arguments

    rows = []
    with Monitor(tmp_path, classifiers=EVERY, class_names=class_names) as monitor:
        for task, classes in enumerate(TASKS, 1):
            monitor.begin_task(NAMES[label] for label in classes)
            for epoch in (1, 2):
                arguments = named(given(task, 10 * task + epoch))
                rows += monitor.observe(**arguments, task_end=epoch == 2)
    assert rows == followed(Monitor(None, classifiers=EVERY))
    assert table(tmp_path, "class_metrics")[0]["class_name"] == "seven"


def test_text_that_could_be_misread_names_class_names():
    monitor = Monitor(None, classifiers=["head"])
    monitor.begin_task(["cat", "dog"])
    for labels, logits in ((["cat", "dog"], np.eye(2, 3)), ([0, 1], np.eye(2))):
        with pytest.raises(stabgap.DataError, match="class_names="):
            monitor.observe(step=1, test=(None, labels), logits=logits)


def test_several_columns_for_each_class_are_found_or_said():
    def observed(sizes, **options):
        monitor = Monitor(None, classifiers=["head"], **options)
        for step, (first, count) in enumerate(zip([0, *sizes], sizes, strict=False)):
            monitor.begin_task(range(first, count))
            test, logits = (None, range(count)), np.eye(4 * count)[::4]
            (row,) = monitor.observe(step=step, test=test, logits=logits, task_end=True)
        return row["acc"]

    for sizes in ([5], [1, 2]):  # by which columns the classes raise, and by how the head grows
        with pytest.raises(stabgap.DataError, match="columns_per_class=4"):
            observed(sizes)
        assert observed(sizes, columns_per_class=4) == 1


def test_scores_of_any_kind_get_switches_and_minima(tmp_path):
    with Monitor(tmp_path) as monitor:
        monitor.begin_task()
        monitor.observe_scores(step=10, scores=[0.8], task_end=True)
        monitor.begin_task()
        for bad, message in (([80, 10], "percent"), ([0.5], "task 2"), ([np.nan, 0], "nan")):
            with pytest.raises(stabgap.DataError, match=message):
                monitor.observe_scores(step=11, scores=bad)
        monitor.observe_scores(step=12, scores=torch.tensor([0.25, 0.5]), losses=[3, 1])
        (row,) = monitor.observe_scores(step=20, scores=[0.75, 0.5], task_end=True)
    assert (row["classifier"], row["acc"], row["min_acc"]) == ("head", 0.625, 0.25)
    (switch,) = read(tmp_path).switches
    found = [switch[key] for key in ("before", "lowest", "after", "lowest_step", "recovery_steps")]
    assert found == [0.8, 0.25, 0.75, 2, 10]
    assert monitor.switches == [switch] and monitor.scalars == table(tmp_path, "scalars")
    losses = {row["name"]: row["value"] for row in monitor.scalars}
    assert losses == {"loss_task_1": 3, "loss_task_2": 1, "loss": 2}
    assert read(tmp_path).finished


def through_a_file(state):
    torch.save({"monitor": state}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["monitor"]


def events(folder):
    lines = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [(line["kind"], line["data"]) for line in lines]


def test_the_stored_example_of_a_state_still_resumes(tmp_path):
    """The example is the folder and the state after the first nine calls. Never make it again."""
    example, every = Path(__file__).parent / "monitor-state-1", [*calls(updates=2)]
    with Monitor(tmp_path / "whole", step_series=FEW) as monitor:
        for call in every:
            call(monitor)
    shutil.copytree(example / "run", tmp_path / "cut")
    state = torch.load(example / "state.pt", weights_only=True)
    with Monitor(tmp_path / "cut", step_series=FEW, resume=state) as monitor:
        for call in every[9:]:
            call(monitor)
    for name in ("metrics", "switches", "drop_parts"):
        expected = [pytest.approx(row) for row in table(tmp_path / "whole", name)]
        assert table(tmp_path / "cut", name) == expected != []


def test_a_run_resumed_at_any_call_writes_the_same_events(tmp_path):
    new, every = partial(Monitor, classifiers=EVERY, step_series=FEW), [*calls(updates=2)]
    with new(tmp_path / "whole") as monitor:
        for call in every:
            call(monitor)
    state = None
    for n, call in enumerate(every):
        with pytest.raises(MemoryError), new(tmp_path / "cut", resume=state) as monitor:
            call(monitor)
            state = through_a_file(monitor.state_dict())
            for lost in every[n + 1 : n + 3]:
                lost(monitor)
            raise MemoryError
    with new(tmp_path / "cut", resume=state) as monitor:
        assert monitor.drop_parts == read(tmp_path / "whole").drop_parts != []
    assert events(tmp_path / "cut") == events(tmp_path / "whole")


def test_a_state_that_does_not_fit_is_refused_and_deletes_nothing(tmp_path):
    with Monitor(tmp_path / "run") as monitor, Monitor(tmp_path / "other"):
        early = monitor.state_dict()
        followed(monitor)
        last = monitor.state_dict()
    written = events(tmp_path / "run")
    for folder, options, message in (
        ("run", {"resume": early}, "has finished"),
        ("run", {"resume": last, "seed": 1}, "seed is 0, and not 1"),
        ("run", {"resume": {"model": 1}}, "not a Monitor's state"),
        ("other", {"resume": last}, "holds another run"),
        ("none", {"resume": last}, "holds no run"),
    ):
        with pytest.raises(stabgap.StabgapError, match=message):
            Monitor(tmp_path / folder, **options)
    assert events(tmp_path / "run") == written
    with Monitor(tmp_path / "run", resume=last) as monitor:  # a finished run may gain a task
        assert monitor.task == 2
        monitor.begin_task([1])
        monitor.observe(
            step=40,
            test=(None, [7, 2, 9, 0, 4, 1]),
            only=["head"],
            predictions=[1] * 6,
            task_end=True,
        )
    assert read(tmp_path / "run").tasks_ended == 3
