"""`Method.log`: which row a value goes to, whatever happens to the run."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import stabgap
from stabgap.methods.base import MOST_NAMES, FirstTask, Logbook
from stabgap.testing import check_method
from support.tiny_runs import artifacts, attempt, events, messages, rows, tiny

TWO_TASKS = {"scenario.stop_after_task": 2, "evaluation.classifiers": ["head"]}


class Talks(stabgap.Method):
    first_task = FirstTask("cross-entropy, after an uncounted epoch")

    def grow(self, task):
        super().grow(task)
        self.log("hooks", 1)

    def begin_task(self, task):
        self.log("hooks", 2.0)

    def phases(self, task):
        self.log("hooks", np.float32(6))
        extra = task.phase(self.trainable(task), name="extra", epochs=1)
        return [replace(extra, counted=False), task.phase(self.trainable(task))]

    def loss(self, batch, out):
        terms = super().loss(batch, out)
        self.log("ce", terms["ce"])
        return terms

    def after_backward(self, batch, out):
        self.log("slope", self.net.head.weights[-1].grad.norm())

    def end_task(self, task):
        self.log("ended", task.number)


@pytest.fixture(autouse=True)
def talks(own_registry):
    stabgap.register("talks")(Talks)


def logged(found, **where):
    return rows(found, "scalars", classifier=None, **where)


def test_an_epochs_mean_is_stored_once_beside_its_losses():
    found = events("talks", TWO_TASKS)
    assert [(row["epoch"], row["step"], row["name"]) for row in logged(found, task=1)] == [
        *((1, 3, name) for name in ("hooks", "ce", "slope")),
        *((2, 6, name) for name in ("ce", "slope", "ended")),
    ]
    assert [row["value"] for row in logged(found, name="hooks")] == [3, 3]
    assert [row["value"] for row in logged(found, name="ended")] == [1, 2]
    means = [row["value"] for row in logged(found, name="ce", epoch=2)]
    assert means == pytest.approx([row["value"] for row in rows(found, "losses", epoch=2)])


def test_a_resume_and_a_copied_first_task_give_the_same_scalars(tmp_path):
    spec = tiny("talks", TWO_TASKS | {"training.checkpoint_seconds": 0})
    whole = attempt(spec, artifacts=str(tmp_path), shared="shared")
    for at in artifacts(whole, "checkpoint"):
        resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[at["path"]])
        # The service keeps the rows up to the checkpoint's epoch.
        kept = [r for r in logged(whole) if (r["task"], r["epoch"]) <= (at["task"], at["epoch"])]
        assert kept + logged(resumed) == logged(whole)
    copied = attempt(spec, artifacts=str(tmp_path), shared="shared")
    assert any("copied" in message for message in messages(copied))
    assert logged(copied) == logged(whole)


def test_a_task_without_epochs_logs_at_epoch_0_and_a_silent_method_adds_nothing():
    stabgap.register("idle")(type("Idle", (Talks,), {"phases": lambda self, task: []}))
    found = logged(events("idle", TWO_TASKS), task=2)
    assert [(row["epoch"], row["name"], row["value"]) for row in found] == [
        (0, "hooks", 1.5),
        (0, "ended", 2),
    ]
    silent = [event for event in events("finetune", TWO_TASKS) if event.kind == "losses"]
    assert [list(event.data) for event in silent] == [["losses"]] * 4


@pytest.mark.slow
def test_a_method_that_logs_passes_the_checks():
    check_method("talks", {"model.width": 8})


def test_logging_reads_no_value_and_keeps_no_graph_or_alias():
    Logbook().add("elsewhere", torch.ones(1, 1, device="meta"))
    book, weight = Logbook(), torch.ones((), dtype=torch.float64, requires_grad=True)
    book.add("weight", weight)
    with torch.no_grad():
        weight += 2
    book.add("weight", weight)
    book.add("share", torch.tensor(True))
    book.add("share", np.array([False]))
    book.add("broken", float("inf"))
    assert book.take_means() == {"weight": 2, "share": 0.5, "broken": None}
    assert book.take_means() == {}


@pytest.mark.parametrize("name", ["", " ", "a\nb", "a\0", "\ud800", "x" * 101, 3, ["a"]], ids=ascii)
def test_a_bad_name_is_refused(name):
    with pytest.raises(stabgap.StabgapError, match="1 to 100 printable characters"):
        Logbook().add(name, 1)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (torch.ones(2, 3), r"shape \(2, 3\)"),
        (np.ones(0), r"shape \(0,\)"),
        (torch.tensor(1j), "complex"),
        ("1.5", "'1.5'"),
        (None, "None"),
    ],
)
def test_a_bad_value_is_refused(value, shown):
    with pytest.raises(stabgap.StabgapError, match=f"'drift'.*{shown}.*one real number"):
        Logbook().add("drift", value)


def test_the_names_of_a_run_are_bounded_across_resumes():
    book, resumed = Logbook(), Logbook()
    for n in range(MOST_NAMES):
        book.add(f"step {n}", n)
    book.take_means()
    resumed.load_state_dict(book.state_dict())
    resumed.add("step 0", 1)
    with pytest.raises(stabgap.StabgapError, match="at most 1,000 names"):
        resumed.add("one more", 1)
