"""What the methods for pretrained transformers, FeTrIL and PASS promise."""

import runpy
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import stabgap
from stabgap import heartbeat, registry
from stabgap.methods import inflora
from stabgap.methods.ranpac import STRENGTHS
from stabgap.nets.adapters.vit import vit_of
from stabgap.resolve.runs import resolve_one
from support import minute
from support.tiny_runs import ROOT, Run, artifacts, changed, events, history, rows, tiny, weights

ALL = list(minute.SETTINGS)
PROMPTS = ["l2p", "dualprompt", "coda_prompt"]
VIT = "net.extractor.stages.0."
UNADAPTED = {"method.adapter_width": None}
SMALL = {"model.backbone": "small"}


def images_of(run):
    return torch.cat(list(run.data.test.in_order(np.arange(0, 100, 7))))


def moved_in_task_3(method, prefix):
    states = history(method)[1]
    moved = changed(states[2, "end"], states[3, "end"])
    return {name.removeprefix(prefix) for name in moved if name.startswith(prefix)}


def train_features(run):
    everything = np.arange(len(run.data.train.labels))
    return run.task.features(everything), torch.from_numpy(run.data.train.labels)


@pytest.mark.parametrize("method", ALL)
def test_a_prediction_depends_on_neither_its_batch_nor_the_task_at_hand(method):
    run = history(method)[0]
    x, net = images_of(run), deepcopy(run.net).eval()  # a copy knows no method and no task
    assert_close(
        torch.cat([net(one).logits for one in x.split(1)]), net(x).logits, atol=1e-4, rtol=0
    )
    assert not len(run.memory.indices)


@pytest.mark.parametrize("method", ["simplecil", "aper", "ranpac", "ease", *PROMPTS])
def test_the_transformer_stays_bit_identical(method):
    start, end = weights(Run(method).method), history(method)[1][3, "end"]
    assert any(name.startswith(VIT) for name in start)
    assert not any(name.startswith(VIT) for name in changed(start, end))


@pytest.mark.parametrize("method", [name for name in ALL if name not in ("slca", "pass")])
def test_what_is_said_to_be_frozen_never_changes(method):
    run = Run(method).begin(2) if method == "fetril" else Run(method).begin(1)
    promised = [weight.clone() for weight in run.net.frozen_weights()]
    final = history(method)[0].net.state_dict().values()
    assert len(promised) > 20
    assert all(any(tensor.equal(weight) for tensor in final) for weight in promised)


@pytest.mark.parametrize("method", ["aper", *PROMPTS])
def test_plain_features_that_are_given_spare_a_pass_and_change_nothing(method):
    net = deepcopy(history(method)[0].net).eval()
    x, passes = images_of(history(method)[0]).expand(-1, 3, -1, -1), []
    plain, usual = net.extractor.plain()(x)[0], net.embed(x)[0]
    vit_of(net).patch_embed.register_forward_hook(lambda *_: passes.append(1))
    assert_close(net.embed(x, plain)[0], usual)
    assert len(passes) == 1


@pytest.mark.parametrize("method", ALL)
def test_it_is_analysed_and_exported(method, tmp_path):
    settings = {"analysis": ["probe", "cka"], "scenario.stop_after_task": 2, "training.epochs": 1}
    settings |= {"data.train_per_class": 6, "evaluation.classifiers": ["head", "nmc"]}
    found = events(method, settings, artifacts=tmp_path)
    assert {row["task"] for table in ("probes", "cka") for row in rows(found, table)} == {1, 2}
    model = stabgap.load(
        next(tmp_path.rglob(artifacts(found, "weights")[-1]["path"].split("/")[-1]))
    )
    test = Run(method, settings).data.test
    seen = test.of_classes(range(7))
    pixels = torch.cat(list(test.in_order(seen))).mul(0.376).add(0.305).mul(255).round().byte()
    for classifier in ("head", "nmc"):
        right = model.scores(pixels[:, 0], classifier).argmax(1) == test.labels[seen]
        row = rows(found, "metrics", classifier=classifier)[-1]
        assert right.mean() == pytest.approx(row["acc_pooled"])


@pytest.mark.parametrize("method", ["simplecil", "aper"])
def test_the_rows_are_the_raw_class_means(method):
    run = history(method)[0]
    features, labels = train_features(run)
    means = torch.stack([features[labels == label].mean(0) for label in range(10)])
    assert_close(torch.cat(list(run.net.head.weights)), means)


def test_simplecil_trains_a_first_task_only_without_pretrained_weights():
    spec = resolve_one({"method": "simplecil", "data": "digits", "model": "timm/test_vit"})
    assert (spec.model.pretrained, spec.method.train_first_task) == (True, False)
    assert resolve_one({"method": "simplecil", "data": "digits"}).method.train_first_task
    run = Run("simplecil", SMALL | {"method.train_first_task": True}).through(3)
    assert {row["task"] for row in rows(run.events, "losses")} == {1}


def test_the_released_simplecil_plug_in_wins_over_the_built_in(own_registry, caplog):
    assert registry.find("method", "simplecil").file is None
    example = runpy.run_path(str(ROOT / "examples" / "simplecil.py"))["SimpleCIL"]
    assert registry.find("method", "simplecil").component is example
    assert "the method simplecil is the plug-in SimpleCIL, which hides the built-in" in caplog.text


def test_aper_adapts_once_and_then_reads_both_halves():
    run, states = history("aper")
    assert not states[1, "train"]["net.head.weights.0"][:, 32:].any()
    assert not moved_in_task_3("aper", "net.extractor.")
    x = images_of(run).expand(-1, 3, -1, -1)
    adapted, plain = run.net.features([x]).chunk(2, 1)
    assert_close(plain, vit_of(run.net)(x))
    assert not torch.allclose(adapted, plain, atol=1e-4)


@pytest.mark.parametrize("projection", [64, None])
def test_ranpac_with_a_fixed_strength_is_one_ridge_fit_on_all_the_data(projection):
    run = Run("ranpac", {"method.strength": 3, "method.projection": projection}).through(3)
    features, labels = train_features(run)
    phi = ((features @ run.net.head.projection).relu() if projection else features).double()
    ridge = torch.linalg.inv(phi.T @ phi + 3 * torch.eye(phi.shape[1])) @ phi.T
    expected = phi @ ridge @ F.one_hot(labels).double()
    assert_close(run.net.head(features), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("projection", [40, 200], ids=["more images", "more features"])
def test_ranpac_chooses_the_strength_that_predicts_the_last_fifth_best(projection):
    run = Run("ranpac", UNADAPTED | {"method.projection": projection}).begin(1)
    features = run.task.features(order := np.random.default_rng(0).permutation(run.task.data))
    labels = torch.from_numpy(run.data.train.labels[order])
    phi, y = run.net.head.expand(features).double(), F.one_hot(labels).double()

    def error(strength):
        gram = phi[:76].T @ phi[:76] + strength * torch.eye(projection)
        return (phi[76:] @ torch.linalg.solve(gram, phi[:76].T @ y[:76]) - y[76:]).square().sum()

    assert run.method.best_strength(features, labels) == min(STRENGTHS, key=error)


def test_ranpac_is_scored_by_its_cosine_head_while_it_adapts():
    run = Run("ranpac").begin(1)
    _, out = run.forward()
    assert out.logits.equal(run.net.head.interim(out.features))
    assert not moved_in_task_3("ranpac", "net.extractor.")
    assert len(rows(history("ranpac")[0].events, "scalars", name="strength")) == 3


def test_l2p_gives_each_image_its_nearest_prompts_and_pulls_their_keys():
    run = Run("l2p").begin(2)
    (batch, out), pool = run.forward(), run.net.extractor.prompter
    queries = vit_of(run.net)(batch.x.expand(-1, 3, -1, -1))
    cosines = torch.stack([F.cosine_similarity(query, pool.keys) for query in queries])
    best = cosines.argsort(1, descending=True)[:, :2]
    assert len(best.unique(dim=0)) > 1
    assert pool(queries).tokens.equal(pool.prompts[best, 0])
    assert_close(run.method.loss(batch, out)["pull"], -cosines.gather(1, best).sum(1).mean())


def test_dualprompt_trains_the_tasks_own_prefixes_and_tests_with_the_nearest_keys():
    run = Run("dualprompt").begin(2)
    (batch, out), prompter = run.forward(), run.method.prompter
    assert prompter.experts[1].equal(prompter.experts[0])
    pull = -F.cosine_similarity(out.maps[1], prompter.keys[1]).mean()
    assert_close(run.method.loss(batch, out)["pull"], pull)
    assert moved_in_task_3("dualprompt", "net.extractor.prompter.") == {"general"}
    prompter = deepcopy(history("dualprompt")[0].method.prompter)
    queries, experts = torch.cat(list(prompter.keys)), torch.cat(list(prompter.experts))
    general, chosen = prompter.eval()(queries).prefixes
    assert general.equal(prompter.general.expand(3, -1, -1, -1)) and chosen.equal(experts)
    assert prompter.train()(queries).prefixes[1].equal(experts[[2, 2, 2]])
    assert not experts[2].equal(experts[1])


def test_codas_prefix_is_the_sum_of_components_weighted_by_cosines():
    prompter, queries = history("coda_prompt")[0].method.prompter, torch.randn(3, 32)
    prompts, keys, attentions = (torch.cat(parts, 1) for parts in prompter.parts())
    for block, prefix in enumerate(prompter(queries).prefixes):
        each = zip(prompts[block], keys[block], attentions[block], strict=True)
        terms = [F.cosine_similarity(queries * a, k).view(3, 1, 1, 1) * p for p, k, a in each]
        assert len(terms) == 6
        assert_close(prefix, sum(terms))


def test_codas_new_components_start_orthonormal_and_the_old_never_change():
    for old, new in Run("coda_prompt").begin(2).method.prompter.parts():
        products = new.flatten(2) @ torch.cat([old, new], 1).flatten(2).mT
        assert_close(products, torch.eye(4)[2:].expand(2, -1, -1))
    assert not moved_in_task_3("coda_prompt", "net.extractor.")
    first, trained = Run("coda_prompt").begin(1), history("coda_prompt")[1][1, "end"]
    assert len([n for n in changed(weights(first.method), trained) if "prompter" in n]) == 3


def test_slca_trains_the_same_without_alignment_and_from_a_new_last_norm():
    run = Run("slca", {"evaluation.classifiers": ["head"]})
    vit_of(run.net).norm.weight.data.mul_(3)
    assert not changed(weights(run.through(3).method), history("slca")[1][3, "end"])
    assert moved_in_task_3("slca", VIT) >= {"cls_token", "blocks.1.mlp.fc1.weight"}
    last = {row["classifier"]: row["acc"] for row in rows(history("slca")[0].events, "metrics")}
    assert last["aligned"] > last["head"]


def test_inflora_starts_a_task_unchanged_and_clear_of_earlier_tasks_inputs():
    batch, before = (run := Run("inflora").through(1)).forward()
    for adapter, used in zip(run.begin(2).method.adapters, run.method.used, strict=True):
        a = adapter.down / 2
        assert used.trace() > 0.99
        assert_close(a @ used, torch.zeros_like(a))
        assert_close(a @ a.T, torch.eye(2) / 3)
        adapter.after_update()
    assert run.net.features([batch.x]).equal(before.features)


def test_inflora_protects_just_enough_and_moves_only_keys_and_values_by_its_rank():
    run, states = history("inflora")
    for used, moment in zip(run.method.used.double(), run.method.moments(run.task), strict=True):
        assert_close(used @ used, used, atol=1e-5, rtol=0)
        assert 0.95 + 0.05 * 2 / 3 <= (used @ moment).square().sum() / moment.square().sum() < 1
    first = Run("inflora").through(1)
    energies = torch.linalg.svdvals(first.method.moments(first.task)[0]).square()
    needed = int((energies.cumsum(0) < 0.95 * energies.sum()).sum()) + 1
    assert first.method.used[0].trace().item() == pytest.approx(needed)
    assert moved_in_task_3("inflora", VIT) == {f"blocks.{n}.attn.qkv.weight" for n in (0, 1)}
    name = f"{VIT}blocks.0.attn.qkv.weight"
    change = states[3, "end"][name] - states[2, "end"][name]
    assert not change[:32].any() and torch.linalg.matrix_rank(change, rtol=1e-3) == 2


def test_fetrils_pseudo_features_have_the_old_mean_and_the_nearest_new_class_spread():
    run = Run("fetril", {"training.batch_size": 72}).begin(2)  # one batch holds the task
    batch, out = run.forward()
    run.method.before_step(batch)
    (pseudo, old), (features, labels) = run.method.pseudo_features(batch, out), train_features(run)
    means = torch.stack([features[labels == label].mean(0) for label in range(7)])
    for label in range(4):
        nearest = 4 + F.cosine_similarity(means[label], means[4:]).argmax()
        assert_close(pseudo[old == label].mean(0), means[label])
        assert_close(pseudo[old == label].T.cov(), features[labels == nearest].T.cov())
    assert not moved_in_task_3("fetril", "net.extractor.")
    assert "weights.0" in moved_in_task_3("fetril", "net.head.")


def test_pass_has_the_papers_loss_and_finite_gradients_while_it_equals_its_teacher():
    run = Run("pass", {"method.distillation": 10, "method.prototypes": 10}).begin(2)
    (batch, _), method, net = run.forward(), run.method, run.net
    x, y = batch.x, batch.y
    method.before_step(batch)
    assert batch.x.equal(torch.cat([x.rot90(k, (2, 3)) for k in range(4)]))
    out = net(batch.x)
    out.teacher = run.teacher(batch.x)
    assert_close(out.teacher.features, out.features)
    out.teacher.features = out.features.detach()  # the teacher rounds differently

    def as_published(features, labels):
        logits = torch.cat(
            [net.head(features)[..., None], method.turned(features).view(-1, 7, 3)], 2
        )
        return F.cross_entropy(logits.flatten(1) / 0.1, labels)

    noisy, old = batch.note
    terms = method.loss(batch, out)
    assert_close(terms["ce"], as_published(out.features, torch.cat([4 * y + k for k in range(4)])))
    assert_close(terms["prototypes"], 10 * as_published(noisy, 4 * old))
    assert terms["kd"] == 0
    slopes = torch.autograd.grad(sum(terms.values()), list(method.parameters()))
    assert all(slope.isfinite().all() for slope in slopes)
    out.teacher.features = out.features + 0.5
    assert method.loss(batch, out)["kd"].item() == pytest.approx(10 * 0.5 * (128 * 32) ** 0.5)

    features, labels = train_features(run)
    radius = (
        torch.stack([features[labels == c].T.cov().trace() / 32 for c in range(4)]).mean().sqrt()
    )
    means = torch.stack([features[labels == label].mean(0) for label in range(4)])
    assert (len(old), set(old.tolist())) == (32, {0, 1, 2, 3})
    assert (noisy - means[old]).std().item() == pytest.approx(radius.item(), rel=0.1)


@pytest.mark.parametrize("method", ["slca", "pass"])
def test_the_papers_milestones_go_with_its_schedule(method):
    assert resolve_one(tiny(method)).training.milestones
    assert resolve_one(tiny(method, {"training.schedule": "cosine"})).training.milestones is None


@pytest.mark.parametrize(
    ("method", "settings", "field"),
    [
        *((name, SMALL, "model.backbone") for name in minute.TRANSFORMER if name != "simplecil"),
        ("dualprompt", {"method.expert_blocks": 2}, "model.backbone"),
        ("coda_prompt", {"method.blocks": 3}, "model.backbone"),
        ("coda_prompt", {"method.components": 11}, "method.components"),
        ("l2p", {"method.chosen": 5}, "method"),
        ("inflora", {"method.rank": 33}, "method.rank"),
        ("inflora", {"training.backbone_lr_factor": 0.1}, "training.backbone_lr_factor"),
        ("simplecil", {"model.head": "linear"}, "model.head"),
        ("aper", {"training.head_warmup_epochs": 1}, "training.head_warmup_epochs"),
        (
            "ranpac",
            {"evaluation.classifiers": [{"name": "head", "weights": "ema"}]},
            "evaluation.classifiers.head.weights",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(method, settings, field):
    with pytest.raises(stabgap.SpecError) as refusal:
        resolve_one(tiny(method, settings))
    assert refusal.value.problems[0][0] == field


@pytest.mark.parametrize(
    ("method", "settings"), [("ranpac", UNADAPTED), ("slca", {"method.reset_norm": False})]
)
def test_without_its_transformer_part_it_takes_any_backbone(method, settings):
    assert events(method, SMALL | settings | {"scenario.stop_after_task": 2})[-1].kind == "finished"


def test_codas_components_may_fill_the_transformers_width():
    settings = {"method.components": 16, "scenario.stop_after_task": 2}
    assert resolve_one(tiny("coda_prompt", settings)).method.components == 16


def test_infloras_directions_avoid_the_used_ones_even_where_nothing_is_left():
    used = torch.diag(torch.tensor([1.0, 1, 0, 0]))
    directions, _ = inflora._unused(used, torch.diag(torch.tensor([3.0, 2, 1, 0])).double())
    assert not (used.double() @ directions).any()


def test_ranpac_stores_its_projection_once():
    net = Run("ranpac").begin(1).net
    assert any(weight.equal(net.head.projection) for weight in net.frozen_weights())


def test_ranpac_raises_a_strength_that_rounding_would_swallow_and_shows_that_it_works():
    run = Run("ranpac", UNADAPTED | {"method.strength": 1e-300}).through(1)
    (logged,) = rows(run.events, "scalars", name="strength")
    gram = run.method.sums.both[:, : run.net.head.width]
    assert logged["value"] == pytest.approx(2**-52 * float(gram.trace()), abs=0)
    features, beats = train_features(run)[0], heartbeat.count()
    run.method.best_strength(features, torch.zeros(len(features), dtype=torch.int64))
    assert heartbeat.count() > beats
