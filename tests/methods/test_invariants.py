"""What each method promises to freeze, copy or keep, seen in real runs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from evaluation.fitting import scores
from stabgap.errors import DivergedError
from stabgap.methods.gradients import flat
from stabgap.methods.losses import nca
from support.tiny_runs import Run, changed, history, rows, weights

NAIVE = {"model.head": "cosine", "model.head_scale": 24}


def under(prefix, names):
    found = {name for name in names if name.startswith(prefix)}
    assert found, f"nothing is named {prefix}"
    return found


def trained_on(method, settings=None, task=3):
    """The images of every batch in a task's first epoch."""
    run = Run(method, settings).begin(task)
    plan = next(iter(run.method.phases(run.task))).plan(np.random.default_rng(0))
    return run, [draw.indices for draw in plan]


@pytest.mark.parametrize("head", ["linear", "cosine", "lsc"])
def test_growing_the_head_leaves_old_logits_unchanged(head):
    batch, out = (run := Run(settings={"model.head": head}).through(1)).forward()
    grown = run.begin(2).net.eval()(batch.x).logits
    assert grown.shape[1] == 7
    torch.testing.assert_close(grown[:, :4], out.logits, atol=1e-6, rtol=0)


@pytest.mark.parametrize("method", ["joint", "retrain"])
def test_the_upper_bounds_train_on_the_union(method):
    _, plan = trained_on(method)
    assert sorted(np.concatenate(plan)) == list(range(240))


@pytest.mark.parametrize(
    ("method", "settings", "forgets"),
    [
        ("retrain", {"model.head": "cosine"}, True),
        ("gdumb", {}, True),
        ("gdumb", {"method.base_stage": True}, True),
        ("joint", {}, False),
    ],
)
def test_a_restart_does_not_depend_on_the_previous_weights(method, settings, forgets):
    clean, spoilt = (Run(method, settings).through(1) for _ in range(2))
    for tensor in spoilt.net.state_dict().values():
        tensor.add_(1)
    difference = changed(weights(clean.through(2).net), weights(spoilt.through(2).net))
    assert bool(difference) != forgets


def test_retrains_first_stage_is_naives():
    naive, retrain = (Run(method, NAIVE).through(1) for method in ("finetune", "retrain"))
    assert not changed(weights(naive.net), weights(retrain.net))


@pytest.mark.parametrize("method", ["lwf", "ewc"])
def test_strength_zero_is_finetuning(method):
    plain = history("finetune")[1][3, "end"]
    assert not changed(
        plain,
        weights(Run(method, {"method.strength": 0, "memory.per_class": 20}).through(3).method),
    )
    assert changed(plain, weights(Run(method, {"memory.per_class": 20}).through(3).method))


def test_the_teacher_is_the_previous_tasks_network_throughout():
    run, states = history("lwf")
    teacher = {f"net.{name}": value for name, value in run.teacher.state_dict().items()}
    assert teacher.keys() == states[2, "end"].keys()
    assert not changed(teacher, states[2, "end"])


def test_ewcs_fisher_is_the_decayed_squared_gradient_of_whole_batches():
    # One batch holds a whole task, so the order of its images does not matter.
    settings = {"training.batch_size": 96, "method.decay": 0.75, "method.fisher_cap": None}
    run, expected = Run("ewc", settings), 0
    for number in (1, 2):
        x = torch.cat(list(run.through(number).task.images.in_order(run.task.data)))
        logits, backbone = run.net.eval()(x).logits, list(run.net.extractor.parameters())
        slope = flat(torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), backbone))
        expected = 0.75 * expected + 0.25 * slope**2
        torch.testing.assert_close(run.method.fisher, expected, atol=1e-8, rtol=1e-3)
        assert run.method.fisher.min() >= 0 and run.method.fisher.max() > 1e-5
        assert run.method.anchor.equal(flat(backbone))


def test_ewcs_cap_keeps_a_stiff_penalty_from_diverging():
    settings = {"data.augment": "crop_flip", "data.train_per_class": 40, "training.epochs": 4}
    settings |= {"evaluation.every_epochs": 4, "memory.per_class": 20}
    with pytest.raises(DivergedError, match="'ewc'"):
        Run("ewc", settings | {"method.fisher_cap": None}).through(3)
    assert Run("ewc", settings).through(3).method.fisher.max() == 1e-3


def test_ssil_adds_a_fixed_cycled_share_of_replay():
    run, plan = trained_on("ssil", {"memory.per_class": 1, "method.replay_batch_size": 5})
    assert sorted(np.concatenate([batch[:-5] for batch in plan])) == list(run.task.data)
    replayed, times = np.unique([batch[-5:] for batch in plan], return_counts=True)
    assert list(replayed) == sorted(run.task.replay)
    assert times.max() - times.min() <= 1


def test_rescaling_features_does_not_change_nmc():
    generator = torch.Generator().manual_seed(0)
    h, scale = torch.randn(12, 5, generator=generator), torch.arange(1.0, 13)[:, None]
    labels = torch.arange(12) // 4
    torch.testing.assert_close(*(scores("nmc", x, labels, x) for x in (h, h * scale)))


def test_lucir_imprints_new_rows_at_the_old_rows_length():
    run = Run("lucir").begin(2)
    old, new = run.net.head.weights
    for row, label in zip(new, range(4, 7), strict=True):
        h = run.task.features(np.flatnonzero(run.task.images.labels == label))
        mean = (h / h.norm(dim=1, keepdim=True)).mean(0)
        torch.testing.assert_close(row, mean / mean.norm() * old.norm(dim=1).mean())


@pytest.mark.parametrize("method", ["lucir", "aanet", "podnet", "afc"])
def test_old_rows_are_frozen_in_the_main_phase(method):
    _, states = history(method)
    moved = changed(states[2, "end"], states[3, "train"])
    assert under("net.head", moved) == {"net.head.scale"}
    assert under("net.extractor", moved)


def test_a_cosine_head_sees_features_without_the_last_relu():
    assert history("lucir")[0].forward()[1].features.min() < 0
    assert history("finetune")[0].forward()[1].features.min() >= 0


def test_aanet_starts_as_its_base_model():
    batch, base = (run := Run("aanet").through(1)).forward()
    torch.testing.assert_close(run.begin(2).net.features([batch.x]), base.features)


def test_aanet_keeps_its_stable_kernels_and_mixes_in_a_phase_of_its_own():
    _, states = history("aanet")
    kernels = {n: w for n, w in states[1, "end"].items() if w.ndim == 4}
    assert len(kernels) == 4
    for name, kernel in kernels.items():
        assert states[3, "end"][name.replace("stages", "stable")].equal(kernel)
    moved = changed(states[2, "end"], states[3, "train"])
    assert all(under(f"net.extractor.{part}", moved) for part in ("scales", "plastic", "stable"))
    assert changed(states[3, "train"], states[3, "mixing"]) == {"net.extractor.alpha"}


def test_aanet_mixes_on_as_many_images_of_each_new_class_as_of_each_old():
    run = Run("aanet", {"memory.per_class": 4}).begin(2)
    mixing = run.method.phases(run.task)[1]
    labels = run.task.images.labels[
        np.concatenate([draw.indices for draw in mixing.plan(np.random.default_rng(0))])
    ]
    assert ((labels < 4).sum(), (labels >= 4).sum()) == (4 * 4, 3 * 4)


def test_bics_correction_has_a_schedule_of_its_own():
    run = Run("bic", {"training.schedule": "constant", "training.warmup_epochs": 1}).begin(2)
    training = run.method.phases(run.task)[1].training
    assert (training.schedule, training.warmup_epochs, training.weight_decay) == ("cosine", 0, 0)


def test_aanet_can_fix_its_second_branch():
    run = Run("aanet", {"method.plastic": False}).through(2)
    before = weights(run.net.extractor.plastic)
    assert not changed(before, weights(run.through(3).net.extractor.plastic))


@pytest.mark.parametrize("proxies", [1, 3])
def test_the_lsc_head_is_a_soft_maximum_over_proxies(proxies):
    run = Run("podnet", {"model.proxies": proxies}).begin(1)
    _, out = run.forward()
    for label, of_class in enumerate(run.net.head.weights[0].split(proxies)):
        u = torch.stack([2 * F.cosine_similarity(out.features, w[None]) - 2 for w in of_class], 1)
        expected = u[:, 0] if proxies == 1 else (u.exp() * u).sum(1) / u.exp().sum(1)
        torch.testing.assert_close(out.logits[:, label], expected)


@pytest.mark.parametrize("method", ["podnet", "afc"])
def test_the_balanced_finetune_trains_every_proxy_and_nothing_else(method):
    _, states = history(method)
    proxies = {f"net.head.weights.{n}" for n in range(3)}
    assert changed(states[3, "train"], states[3, "balance"]) == proxies
    assert (1, "balance") not in states


@pytest.mark.parametrize(
    ("method", "kept"), [("afc", {"importance"}), ("ewc", {"anchor", "fisher"})]
)
def test_consolidating_changes_no_weight_or_batchnorm_statistic(method, kept):
    _, states = history(method)
    assert changed(states[1, "train"], states[1, "end"]) == kept


def test_afcs_importance_is_each_channels_squared_gradient_with_mean_one():
    run, squares = Run("afc").through(1), [0, 0, 0, 0]
    labels = torch.from_numpy(run.task.images.labels)
    for index in run.task.data[:, None]:
        out = run.net.eval()(next(run.task.images.in_order(index)))
        slopes = torch.autograd.grad(nca(out.logits, labels[index]), out.maps)
        squares = [s + g[0].square().sum((1, 2)) for s, g in zip(squares, slopes, strict=True)]
    stages = run.method.importance.split([8, 16, 32, 32])
    for ours, summed in zip(stages, squares, strict=True):
        torch.testing.assert_close(ours, summed / summed.mean(), rtol=1e-3, atol=1e-5)
        assert ours.min() >= 0 and ours.mean().item() == pytest.approx(1)


@pytest.mark.parametrize("method", ["der", "pder"])
def test_a_new_branch_starts_as_the_last_and_leaves_old_logits_alone(method):
    batch, before = (run := Run(method).through(2)).forward()
    after = run.begin(3).net.eval()(batch.x)
    assert after.features.shape[1] == 3 * 32
    assert after.features[:, 64:].equal(after.features[:, 32:64])
    torch.testing.assert_close(after.logits[:, :7], before.logits)


@pytest.mark.parametrize(("method", "shared"), [("der", 0), ("pder", 3)])
def test_the_trunk_and_old_branches_never_change(method, shared):
    run, states = history(method)
    extractor, first = run.net.extractor, Run(method).through(1).net.extractor.stages
    assert len(extractor.trunk) == shared
    for now, then in zip([*extractor.trunk, *extractor.branches[0]], first, strict=True):
        assert not changed(weights(now), weights(then))
    second = under("net.extractor", states[2, "end"])
    assert second.isdisjoint(changed(states[2, "end"], states[3, "end"]))
    assert changed(states[3, "train"], states[3, "balance"]) == under("net.head", states[3, "end"])
    assert changed(weights(extractor.branches[1]), weights(extractor.branches[2]))


def test_ders_balanced_phase_undersamples_to_the_rarest_class():
    run = Run("der", {"memory.per_class": 5}).begin(2)
    _, balance = run.method.phases(run.task)
    indices = np.concatenate([draw.indices for draw in balance.plan(np.random.default_rng(0))])
    assert np.bincount(run.task.images.labels[indices]).tolist() == [5] * 7


def test_ders_official_head_is_new_at_every_task():
    run = Run("der", {"method.new_head": "reset"}).begin(2)
    assert run.net.head.weights[0][:, 32:].all()


def test_exploit_trains_only_the_newest_rows():
    _, states = history("exploit")
    assert not changed(states[1, "end"], states[3, "end"])
    assert not changed(states[2, "end"], states[3, "end"])
    assert changed(weights(Run("exploit").begin(3).method), states[3, "end"]) == {
        "net.head.weights.2"
    }


def test_gdumb_trains_on_the_first_images_of_each_class_within_its_budget():
    run, plan = trained_on("gdumb", {"memory.total": 35})
    labels = run.task.images.labels
    first = np.concatenate([np.flatnonzero(labels == label)[:3] for label in range(10)])
    assert sorted(np.concatenate(plan)) == sorted(first)
    stages = rows(Run("gdumb", {"memory.total": 35}).through(3).events, "stages")
    assert [row["memory_images"] for row in stages] == [32, 35, 30]


def test_gdumb_can_restart_from_a_base_stage():
    run = Run("gdumb", {"method.base_stage": True}).through(1)
    base = weights(run.net.extractor)
    assert not changed(base, weights(run.begin(3).net.extractor))


def test_bics_second_stage_changes_only_the_newest_pair_on_images_held_out():
    _, states = history("bic")
    assert changed(states[3, "train"], states[3, "bias"]) == {"net.head.corrections.2"}
    assert states[3, "end"]["net.head.corrections.1"].equal(
        states[2, "end"]["net.head.corrections.1"]
    )
    run = Run("bic").begin(3)
    main, held = (
        {i for draw in phase.plan(np.random.default_rng(0)) for i in draw.indices}
        for phase in run.method.phases(run.task)
    )
    assert main.isdisjoint(held) and main | held == set(run.task.with_replay)
    assert np.bincount(run.task.images.labels[list(held)]).tolist() == [2] * 10
    assert run.teacher.head.corrections[1].equal(run.net.head.corrections[1])


def test_bics_correction_is_in_the_heads_scores():
    run = Run("bic").begin(2)
    batch, before = run.forward()
    run.net.head.corrections[1].data = torch.tensor([2.0, -1])
    expected = torch.cat([before.logits[:, :4], 2 * before.logits[:, 4:] - 1], 1)
    torch.testing.assert_close(run.net(batch.x).logits, expected)


@pytest.mark.parametrize(("method", "settings"), [("wa", {}), ("der", {"method.debias": "align"})])
def test_aligning_equalises_the_mean_norms(method, settings):
    *old, new = Run(method, settings).through(3).net.head.weights
    torch.testing.assert_close(new.norm(dim=1).mean(), torch.cat(old).norm(dim=1).mean())


def test_aligning_leaves_old_rows_alone():
    _, states = history("wa")
    assert changed(states[3, "train"], states[3, "end"]) == {"net.head.weights.2"}


def test_wa_can_keep_the_head_nonnegative():
    assert torch.cat(list(history("wa")[0].net.head.weights)).min() < 0
    clamped = Run("wa", {"method.nonnegative": True}).through(2)
    assert torch.cat(list(clamped.net.head.weights)).min() == 0


def test_er_doubles_each_batch_from_a_reservoir_that_fills_step_by_step():
    steps = []

    def watch(run, phase, optimiser, batch):
        steps.append((batch.parts["stream"], len(batch.y), len(run.memory.indices)))

    Run("er", {"memory.total": 100}, watch).through(2)
    offered = np.cumsum([fresh for fresh, _, _ in steps])
    assert [held for _, _, held in steps] == [0, *np.minimum(offered[:-1], 100)]
    assert [whole / fresh for fresh, whole, _ in steps] == [1] + [2] * (len(steps) - 1)


def test_derpp_stores_the_logits_of_the_moment_and_never_changes_them():
    stored, seen = {}, []

    def watch(run, phase, optimiser, batch):
        offer, method = batch.offer, run.method
        stored.update(zip(offer.slots, seen[-1][offer.positions], strict=True))
        for slot, logits in stored.items():
            assert method.logits[slot][method.covered[slot] > 0].equal(logits)

    run = Run("derpp", {"memory.total": 20, "model.head_classes": "seen"}, watch)
    run.net.register_forward_hook(lambda _, __, out: seen.append(out.logits.detach()))
    run.through(3)
    assert {len(logits) for logits in stored.values()} == {4, 7, 10}
