"""Weighted ER, ER-ACE and MIR."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

import stabgap
from stabgap.methods.er import ER
from stabgap.resolve.runs import resolve_one, resolve_stored
from support.tiny_runs import Run, changed, history, rows, tiny, weights

SHORT = {"training.epochs": 1}


def second_task(method, settings=None):
    """A batch of 32 new images, then exemplars."""
    run = Run(method, SHORT | (settings or {})).begin(2)
    return run, *run.forward()


@pytest.mark.parametrize(
    ("method", "settings", "stream", "replay"),
    [("er", {"method.stream_weight": 0.3}, 0.3, 0.7), ("mir", {"method.candidates": 32}, 1, 1)],
)
def test_stream_and_replay_have_their_weights(method, settings, stream, replay):
    run, batch, out = second_task(method, settings)
    each = F.cross_entropy(out.logits, batch.y, reduction="none")
    expected = {"ce": stream * each[:32].mean(), "replay": replay * each[32:].mean()}
    assert len(each) == 64
    torch.testing.assert_close(run.method.loss(batch, out), expected)


def test_the_weight_also_scales_a_step_without_exemplars():
    run = Run("er", {"method.stream_weight": 0.3}).begin(1)
    batch, out = run.forward()
    expected = {"ce": 0.3 * F.cross_entropy(out.logits, batch.y)}
    torch.testing.assert_close(run.method.loss(batch, out), expected)


def test_a_spec_stored_without_the_weight_has_one_loss_on_the_whole_batch():
    spec = resolve_one(tiny("er"))
    stored = spec.model_dump(mode="json") | {"method": {"name": "er"}}
    assert resolve_stored(stored) == spec
    run, batch, out = second_task("er")
    assert run.method.loss(batch, out) == {"ce": F.cross_entropy(out.logits, batch.y)}


def test_a_subclass_of_er_needs_no_weight(own_registry):
    @stabgap.register("own_replay")
    class OwnReplay(ER):
        class Config(stabgap.Method.Config):
            stream_weight: str = "means something else"

    assert not changed(history("er")[1][1, "end"], weights(Run("own_replay").through(1).method))


def test_er_aces_stream_gives_no_gradient_to_classes_outside_its_batch():
    run, batch, out = second_task("er_ace")
    batch.y[:32].clamp_(max=5)
    terms = run.method.loss(batch, out)
    (slope,) = torch.autograd.grad(terms["ce"], out.logits)
    assert slope.any(0).nonzero().flatten().tolist() == [4, 5]
    expected = {
        "ce": F.cross_entropy(out.logits[:32, 4:6], batch.y[:32] - 4),
        "replay": F.cross_entropy(out.logits[32:], batch.y[32:]),
    }
    torch.testing.assert_close(terms, expected)
    assert (run.spec.model.head, run.net.head.scale) == ("cosine", 10)


def test_er_ace_can_average_its_terms_under_a_linear_head():
    settings = {"method.stream_weight": 0.5, "model.head": "linear"}
    run, batch, out = second_task("er_ace", settings)
    expected = F.cross_entropy(out.logits[32:], batch.y[32:]) / 2
    torch.testing.assert_close(run.method.loss(batch, out)["replay"], expected)
    assert run.spec.model.head_scale is None


def test_er_aces_stream_has_no_loss_on_a_batch_of_one_class():
    run, batch, out = second_task("er_ace")
    batch.y[:32] = 5
    assert run.method.loss(batch, out)["ce"] == 0


def test_mir_replays_what_a_real_step_would_hurt_most_and_changes_nothing():
    run, batch, _ = second_task("mir", {"training.backbone_lr_factor": 0.5})
    x, y, stepped = batch.x, batch.y, deepcopy(run.net).train()
    assert len(y) == 32 + 96
    parts = [(stepped.extractor, 0.025), (stepped.head, 0.05)]
    sgd = torch.optim.SGD([{"params": part.parameters(), "lr": lr} for part, lr in parts])
    F.cross_entropy(stepped(x[:32]).logits, y[:32]).backward()
    sgd.step()
    for moved, real in zip(stepped.buffers(), run.net.buffers(), strict=True):
        moved.copy_(real)
    before, after = (
        F.cross_entropy(net.eval()(x[32:]).logits, y[32:], reduction="none")
        for net in (run.net, stepped)
    )
    kept = [*range(32), *(32 + (after - before).argsort(descending=True)[:32]).tolist()]

    state = weights(run.method.train())
    run.method.before_step(batch)
    assert batch.x.equal(x[kept]) and batch.y.equal(y[kept])
    assert not changed(state, weights(run.method))
    assert all(p.grad is None for p in run.method.parameters())
    assert all(module.training for module in run.method.modules())


def test_mir_with_as_many_candidates_as_picks_is_er_at_twice_the_rate():
    plain = {"training.weight_decay": 0, "training.batch_size": 24}
    mir = Run("mir", plain | {"method.candidates": 24, "training.lr": 0.025}).through(1)
    er = Run("er", plain | {"method.stream_weight": 0.5, "training.lr": 0.05}).through(1)
    torch.testing.assert_close(weights(mir.net), weights(er.net))
    assert rows(mir.events, "losses", term="replay")
