"""Every method learns two tasks in bf16, and those that take gradients in fp16 too."""

import pytest

from support.tiny_runs import METHODS, events, rows

SETTINGS = {
    "training.epochs": 4,
    "scenario.stop_after_task": 2,
    "evaluation.every_epochs": 4,
}
IN_FP16 = ("ewc", "agem", "afc", "inflora")
OWN = {
    "exploit": {"model.head_scale": 5},  # its own suits hundreds of classes, and not four
    "simplecil": {"method.train_first_task": True},
    # With no memory, the first task's means go stale as these two change the features.
    "l2p": {"evaluation.classifiers": [{"name": "nmc", "fit_on": "seen"}]},
    "pass": {"evaluation.classifiers": [{"name": "nmc", "fit_on": "seen"}]},
}


@pytest.mark.parametrize(
    ("method", "precision"),
    [(method, "bf16") for method in METHODS] + [(method, "fp16") for method in IN_FP16],
)
def test_it_learns(device, method, precision):
    settings = SETTINGS | OWN.get(method, {}) | {"training.precision": precision}
    found = events(method, settings, device=device)
    started, last = found[0].data, rows(found, "metrics", classifier="nmc")[-1]
    assert (started["precision"], started["device"] == "cpu") == (precision, device == "cpu")
    assert last["task"] == 2 and last["acc"] > 0.5
    # Random features of digits would pass that too.
    first_task = [row["value"] for row in rows(found, "losses", task=1)]
    assert first_task[-1] < first_task[0]
