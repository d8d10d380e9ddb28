"""Steps that are replayed as one graph follow eager ones."""

import gc
from dataclasses import replace

import pytest
import torch

import stabgap
from stabgap.runtime import limit_memory
from stabgap.training import graph
from support.tiny_runs import MLP, events, messages, rows

SETTINGS = {
    "training.batch_size": 8,
    "training.lr": 0.01,
    "training.precision": "fp32",
    "training.deterministic": True,
    "data.augment": "resized_crop",
    "scenario.stop_after_task": 2,
    "evaluation.first_steps": 6,
    "training.epochs": 1,
}
COMPILED = {"training.compile": True}
ONE_TASK = {"scenario.stop_after_task": 1}


def notes(found):
    return [said for said in messages(found) if said.startswith("training.compile")]


def losses(found):
    return [row["value"] for row in rows(found, "losses")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("lucir", {"training.epochs": 2}),
        ("derpp", {"training.precision": "bf16", "training.deterministic": False}),
        ("l2p", {}),  # attention, and Adam
        ("ease", {}),  # dropout
    ],
)
def test_the_losses_agree(device, method, settings):
    replayed, eager = (
        events(method, SETTINGS | settings | more, device=device) for more in (COMPILED, {})
    )
    assert ["replays its step" in note for note in notes(replayed)] == [True, True], notes(replayed)
    assert losses(replayed) == pytest.approx(losses(eager), rel=0.05, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_one_graph_follows_a_falling_rate_through_a_task(device, optimizer, monkeypatch):
    graphs, captured = [], graph._captured
    monkeypatch.setattr(graph, "_captured", lambda r: graphs.append(r.device) or captured(r))
    settings = SETTINGS | MLP | {"training.optimizer": optimizer, "training.lr": 0.003}
    settings |= {"training.epochs": 3, "training.optimizer_state": "keep"}
    replayed, eager = (events(settings=settings | more, device=device) for more in (COMPILED, {}))
    assert len(graphs) == (6 if device == "cpu" else 2)
    assert losses(replayed) == pytest.approx(losses(eager), rel=1e-3)


@pytest.mark.slow
def test_a_number_in_a_tensor_on_the_host_is_read_anew_in_each_epoch(device, own_registry):
    @stabgap.register("fading")
    class Fading(stabgap.Method):
        def phases(self, task):
            self.weight = torch.ones(())
            (phase,) = super().phases(task)
            yield replace(phase, plan=lambda rng: self.weight.div_(2) and phase.plan(rng))

        def loss(self, batch, out):
            return {"ce": super().loss(batch, out)["ce"] * self.weight}

    settings = SETTINGS | MLP | ONE_TASK | {"training.epochs": 3}
    replayed, eager = (events("fading", settings | more, device=device) for more in (COMPILED, {}))
    assert "replays" in notes(replayed)[0]
    assert losses(replayed) == pytest.approx(losses(eager), rel=1e-3)


@pytest.mark.slow
def test_a_step_that_copies_from_the_host_is_not_captured(device, own_registry):
    @stabgap.register("hosted")
    class Hosted(stabgap.Method):
        def before_step(self, batch):
            batch.x = batch.x * torch.rand(1).to(batch.x.device)

    settings = SETTINGS | ONE_TASK
    compiled, eager = (events("hosted", settings | more, device=device) for more in (COMPILED, {}))
    (note,) = notes(compiled)
    assert ("replays" if device == "cpu" else "draws a tensor on the host") in note
    assert losses(compiled) == losses(eager)


@pytest.mark.slow
def test_runs_in_one_process_leave_no_graph_behind(device, whole_memory_afterwards):
    limit_memory(device, 0.9)  # a pretended card counts its memory only under a share
    held = []
    for _ in range(3):
        events(settings=SETTINGS | COMPILED | ONE_TASK, device=device)
        gc.collect()
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[2] <= held[1]
