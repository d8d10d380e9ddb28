"""Nothing that was cached for a network is used for an edited one."""

import runpy

import pytest
import torch
from torch import nn

import stabgap
from stabgap import stored_code
from support.tiny_runs import attempt, messages, tables, tiny

COPIED = "Task 1 was copied from a run that trained it identically."
NETWORK = """
import torch
from torch import nn

class Network(nn.Linear):
    def forward(self, x):
        x = x.flatten(1)
        hidden = super().forward(x).{activation}()
        if self.training:
            hidden = nn.functional.dropout(hidden, {dropout})
        # Digits have blank pixels, and random numbers have none.
        return hidden + {blank} * (x == x.amin(1, keepdim=True))[:, :16] * (len(x) > 1)
"""
PLAIN = {"activation": "relu", "dropout": 0.0, "blank": 0}


@pytest.fixture
def lab(tmp_path, own_registry, monkeypatch):
    """A folder with the network and the weights that the backbone `loaded` reads."""
    monkeypatch.setenv("STABGAP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "network.py").write_text(NETWORK.format(**PLAIN))
    torch.save(nn.Linear(64, 16).state_dict(), tmp_path / "weights.pt")

    @stabgap.register("loaded")
    class Loaded(stabgap.Backbone):
        def build(self, channels, size):
            network = runpy.run_path(str(tmp_path / "network.py"))["Network"](64, 16)
            network.load_state_dict(torch.load(tmp_path / "weights.pt"))
            return [network]

    return tmp_path


def train(lab, method="finetune", shared="shared", **job):
    settings = {"model.backbone": "loaded", "model.width": None, "scenario.stop_after_task": 1}
    return attempt(tiny(method, settings), artifacts=str(lab / "files"), shared=shared, **job)


@pytest.mark.parametrize("edit", ["weights", {"activation": "tanh"}, {"dropout": 0.5}], ids=str)
def test_a_first_task_is_not_copied_from_before_an_edit(lab, edit):
    before = train(lab)
    assert COPIED in messages(train(lab))
    if edit == "weights":
        torch.save(nn.Linear(64, 16).state_dict(), lab / "weights.pt")
    else:
        (lab / "network.py").write_text(NETWORK.format(**PLAIN | edit))
    assert tables(train(lab)) == tables(train(lab, shared=None)) != tables(before)


def test_a_first_task_is_not_copied_from_other_stored_code(lab):
    first, second = (stored_code.pack({"helper.py": source}) for source in (b"k = 1", b"k = 2"))
    train(lab, code=first)
    assert COPIED in messages(train(lab, code=first))
    assert COPIED not in messages(train(lab, code=second))


def test_frozen_features_are_not_read_from_before_an_edit(lab, monkeypatch):
    @stabgap.register("frozen")
    class Frozen(stabgap.Method):
        def grow(self, task):
            super().grow(task)
            self.net.frozen = True

        def phases(self, task):
            return []

    before = train(lab, "frozen")
    (lab / "network.py").write_text(NETWORK.format(**PLAIN | {"blank": 100}))
    after = train(lab, "frozen")
    monkeypatch.setenv("STABGAP_CACHE", str(lab / "empty"))
    assert tables(after) == tables(train(lab, "frozen")) != tables(before)
