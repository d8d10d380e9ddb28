"""Every method learns two tasks in bf16."""

import pytest

from support.tiny_runs import METHODS, events, rows

SETTINGS = {
    "training.precision": "bf16",
    "training.epochs": 4,
    "scenario.stop_after_task": 2,
    "evaluation.every_epochs": 4,
}
OWN = {
    "exploit": {"model.head_scale": 5},  # its own suits hundreds of classes, and not four
    "simplecil": {"method.train_first_task": True},
    # With no memory, the first task's means go stale as these two change the features.
    "l2p": {"evaluation.classifiers": [{"name": "nmc", "fit_on": "seen"}]},
    "pass": {"evaluation.classifiers": [{"name": "nmc", "fit_on": "seen"}]},
}


@pytest.mark.parametrize("method", METHODS)
def test_it_learns(device, method):
    found = events(method, SETTINGS | OWN.get(method, {}), device=device)
    started, last = found[0].data, rows(found, "metrics", classifier="nmc")[-1]
    assert (started["precision"], started["device"] == "cpu") == ("bf16", device == "cpu")
    assert last["task"] == 2 and last["acc"] > 0.5
    # Random features of digits would pass that too.
    first_task = [row["value"] for row in rows(found, "losses", task=1)]
    assert first_task[-1] < first_task[0]
