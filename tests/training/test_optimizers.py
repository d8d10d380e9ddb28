"""Optimisers as plug-ins, SAM, their state at a switch, and what hooks can read of the loop."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from pydantic import Field

import stabgap
from stabgap.resolve.catalog import describe, plugin_digests
from stabgap.resolve.runs import resolve_one, resolve_stored
from stabgap.testing import check_method
from stabgap.training.checkpoint import pack, unpack
from stabgap.training.trainer import Pause
from support.tiny_runs import MLP, ONLINE, Run, changed, tiny, weights

pytestmark = pytest.mark.usefixtures("own_registry")
KEEP = {"training.optimizer_state": "keep"}
PLAIN_SGD = {"training.momentum": 0, "training.weight_decay": 0, "training.schedule": "constant"}


def resolved(optimizer, method="finetune"):
    return resolve_one(tiny(method, {"training.optimizer": optimizer})).training.optimizer


def register(**hooks):
    stabgap.register("mine")(type("Mine", (stabgap.Method,), hooks))


def assert_every_resume_is_exact(method, settings, tasks=2):
    """Resume from each pause between epochs, and from each task's end."""
    whole, checkpoints = Run(method, settings), []
    for number in range(1, tasks + 1):
        for item in whole.train(number):
            if isinstance(item, Pause):
                checkpoints.append(pack(*whole.state_dict()))
        whole.close()
        checkpoints.append(pack(*whole.state_dict()))
    for checkpoint in checkpoints[:-1]:
        run = Run(method, settings)
        run.load_state_dict(*unpack(checkpoint, "the checkpoint"))
        run.ended = run.place.task - (not run.place.ended)
        assert not changed(weights(run.through(tasks).method), weights(whole.method))


def test_a_resolved_spec_has_every_option_and_resolves_to_itself():
    assert resolved("AdamW") == resolved({"name": "adamw", "beta1": 0.9}) == "adamw"
    assert resolved("SAM") == {"name": "sam", "rho": 0.05, "base": "sgd"}
    assert resolved("sam", "l2p")["base"] == "adam"
    spec = resolve_one(tiny(settings={"training.optimizer": {"name": "adam", "beta1": 0}}))
    assert resolve_stored(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"training.optimizer": "nestorov"}, "training.optimizer: .*did you mean nesterov"),
        ({"training.optimizer": {"rho": 1}}, "names no optimizer"),
        ({"training.optimizer": {"name": "sam", "rho": 0}}, "training.optimizer.rho: 0 is not"),
        ({"training.optimizer": {"name": "sgd", "rho": 1}}, "training.optimizer.rho: unknown key"),
        (ONLINE | {"training.optimizer_state": "reset"}, "reset cannot go with training.online"),
        (ONLINE | {"training.shrink": 0.5}, "0.5 cannot go with training.online"),
    ],
)
def test_a_bad_optimiser_is_refused(settings, message):
    with pytest.raises(stabgap.SpecError, match=message):
        resolve_one(tiny(settings=settings))


def test_a_stored_run_without_the_new_fields_keeps_its_meaning():
    def stored(method, settings):
        spec = resolve_one(tiny(method, settings)).model_dump(mode="json")
        del spec["training"]["optimizer_state"], spec["training"]["seed_by"]
        del spec["data"]["keep_overlap"]
        return resolve_stored(spec).training

    assert stored("finetune", ONLINE).optimizer_state == "keep"
    assert (stored("der", {}).optimizer_state, stored("der", {}).seed_by) == ("reset", "phase")


def test_sam_steps_by_the_gradient_uphill_and_moves_the_statistics_once():
    batches, sam = [], {"training.optimizer": {"name": "sam", "rho": 0.5}, "training.epochs": 1}
    ours = Run("finetune", PLAIN_SGD | sam, lambda *step: batches.append(step[-1])).through(1)
    net = Run("finetune", PLAIN_SGD).begin(1).net

    def gradient(of, batch):
        return torch.autograd.grad(F.cross_entropy(of(batch.x).logits, batch.y), of.parameters())

    for batch in batches:
        first, uphill = gradient(net, batch), deepcopy(net)
        length = sum(g.square().sum() for g in first).sqrt()
        for weight, g in zip(uphill.parameters(), first, strict=True):
            weight.data += 0.5 * g / length
        for weight, g in zip(net.parameters(), gradient(uphill, batch), strict=True):
            weight.data -= 0.05 * g
    assert ours.net.extractor.stages[0].bn1.num_batches_tracked == len(batches) == 3
    torch.testing.assert_close(weights(ours.net), weights(net), atol=1e-5, rtol=1e-4)


def test_sam_moves_the_factors_of_lora_uphill():
    def after_one_task(rho):
        optimizer = {"name": "sam", "rho": rho, "base": "sgd"} if rho else "sgd"
        run = Run("inflora", {"training.optimizer": optimizer, "model.head_init": "random"})
        # With the head frozen, only the factors can make the second gradient differ.
        run.method.trainable = lambda task: [adapter.up for adapter in run.method.adapters]
        adapter = run.through(1).method.adapters[0]
        assert adapter.weight[adapter.rows].equal(adapter.base + adapter.change())
        return adapter.up.detach()

    plain = after_one_task(0)
    torch.testing.assert_close(after_one_task(1e-7), plain, atol=1e-6, rtol=1e-3)
    assert (after_one_task(1) - plain).norm() > 0.02 * plain.norm()


def test_sam_with_a_kept_state_passes_the_shared_checks():
    sam = {"training.optimizer": {"name": "sam", "base": "nesterov"}, "model.width": 8}
    check_method("lwf", KEEP | sam | {"training.micro_batch_size": 16, "training.lr": 0.02})


class Counting(torch.optim.Optimizer):
    """Keeps each kind of state that optimisers outside torch do."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for weight in group["params"]:
                state = self.state[weight]
                state["step"] = state.get("step", 0.5) + 1
                state["norms"] = state.get("norms", 0) + weight.grad.norm().expand(2)
                size = group["lr"] * group["gain"] / (group["steps"] + state["step"])
                weight -= size * weight.grad / state["norms"][0]


def test_a_plugin_is_listed_hashed_scheduled_and_resumed_exactly():
    @stabgap.register("counting")
    class Plugin(stabgap.Optimizer):
        class Config(stabgap.Optimizer.Config):
            gain: float = Field(2, gt=0)

        def build(self, groups):
            return Counting(groups, {"gain": self.config.gain})

    settings, rates = MLP | KEEP | {"training.optimizer": "counting"}, set()
    run = Run(
        settings=settings, watch=lambda run, *_: rates.add(run.task.optimizer.defaults["gain"])
    )
    assert run.spec.training.optimizer == {"name": "counting", "gain": 2}
    assert "optimizer counting" in plugin_digests(run.spec)
    assert "counting" in [entry["name"] for entry in describe()["optimizers"]]
    assert run.through(1).task.optimizer.param_groups[0]["lr"] == pytest.approx(0.025)
    assert rates == {2}
    assert_every_resume_is_exact("finetune", settings)


def test_a_state_that_no_checkpoint_can_hold_is_explained():
    run = Run(settings=MLP)
    next(item for item in run.train(1) if isinstance(item, Pause))
    run.task.optimizer.state[run.net.head.weights[0]]["history"] = [1]
    with pytest.raises(stabgap.StabgapError, match="sgd keeps a list as 'history'"):
        run.state_dict()


def test_a_kept_state_is_one_optimiser_through_all_tasks():
    steps, adam = [], MLP | {"training.optimizer": "adam", "training.schedule": "constant"}
    adam |= {"training.lr": 0.01, "training.head_warmup_epochs": 1}

    def watch(run, phase, optimizer, batch):
        state = optimizer.inner.state.get(run.net.head.weights[0], {})
        steps.extend([int(state["step"])] if phase.counted else [])

    Run(settings=adam | KEEP, watch=watch).through(3)
    assert steps == list(range(1, len(steps) + 1))
    steps.clear()
    Run(settings=adam, watch=watch).through(3)
    assert steps.count(1) == 3


def test_a_kept_state_resumes_exactly_where_the_network_grows_and_phases_differ():
    def phases(self, task):
        yield task.phase(self.net.extractor.parameters(), name="body", epochs=1)
        yield task.phase(self.net.head.parameters(), name="head", optimizer="adam", lr=0.01)

    register(phases=phases)
    assert_every_resume_is_exact("mine", MLP | KEEP)
    assert_every_resume_is_exact("der", MLP | KEEP | {"training.shrink": 0.5})


def test_hooks_read_the_optimiser_the_rate_the_epoch_and_the_step():
    read = []

    def before_step(self, batch):
        task = self.task
        assert task.optimizer.param_groups[-1]["lr"] == task.lr
        read.append((task.number, task.epoch, task.step, round(task.lr, 6)))

    def end_task(self, task):
        assert task.optimizer.state[self.net.head.weights[0]]["momentum_buffer"].any()

    register(before_step=before_step, end_task=end_task)
    Run("mine", MLP | {"memory.total": 0}).through(2)
    in_a_task = [(1 + step // 3, step, [0.05, 0.025][step // 3]) for step in range(6)]
    assert read == [(task, *place) for task in (1, 2) for place in in_a_task]


def test_a_method_with_two_views_a_second_pass_and_a_ramp_passes_the_shared_checks():
    def loss(self, batch, out):
        drift = F.mse_loss(self.second_pass(batch.views[1]).features, out.features)
        ramp = min(1, self.task.step / 10) * self.task.lr / self.task.epoch
        return stabgap.Method.loss(self, batch, out) | {"drift": ramp * drift}

    def phases(self, task):
        phase = task.phase(self.trainable(task))
        yield replace(phase, plan=lambda rng: phase.plan(task.rng("order", task.step)))

    register(batch_views=2, loss=loss, phases=phases)
    settings = {"data.augment": "crop_flip", "data.pad": 1, "model.width": 8}
    batches = []
    run = Run("mine", settings, lambda *step: batches.append(step[-1])).through(1)
    assert run.net.extractor.stages[0].bn1.num_batches_tracked == len(batches)
    assert all(b.views[0] is b.x and not b.views[1].equal(b.x) for b in batches)
    draws = [stabgap.Draw(run.task.data[:8])] * 2
    one, two = ([b.x for b in run.task.batches(draws, "a", views=n)] for n in (1, 2))
    torch.testing.assert_close(one, two, atol=0, rtol=0)
    check_method("mine", {"model.width": 8})


def test_shrink_and_perturb_changes_what_a_later_task_trains_and_nothing_frozen():
    def trainable(self, task):
        return self.all_but(self.net.head.older())

    def phases(self, task):
        yield task.phase(self.trainable(task), lr=0.05 * task.first, epochs=1)

    register(trainable=trainable, phases=phases)
    run = Run("mine", MLP | {"training.shrink": 0.5, "training.perturb": 0.01}).through(1)
    before = weights(run.net)
    assert not changed(before, weights(Run("mine", MLP).through(1).net))
    after = weights(run.through(2).net)
    assert not any(name.startswith("head.") for name in changed(before, after))
    name = "extractor.stages.0.1.weight"
    noise = after[name] - 0.5 * before[name]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.01), abs=6e-4)
