"""The probe, CKA, t-SNE and the cost of each stage."""

from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from stabgap import DataError, registry
from stabgap.evaluation.analysis.cka import MiniBatchCka, compare, gram, unbiased_hsic
from stabgap.evaluation.analysis.probe import probe
from stabgap.nets.net import Net
from stabgap.resolve.runs import resolve_one
from stabgap.training.analyses import _as_seen_by
from stabgap.training.checkpoint import TensorFiles
from support.tiny_runs import (
    CPU,
    Run,
    artifacts,
    attempt,
    events,
    full_batch_cka,
    rows,
    tables,
    tiny,
)

LAYERS = [f"{kind}{n}" for n in (1, 2, 3, 4) for kind in ("conv", "bn")]
RESNET = {"model.backbone": "resnet18", "model.width": None}
FEW = {"analysis_options.tsne_images": 4}


@cache
def analysed(method):
    return events(method, {"analysis": ["probe", "cka"]})


def in_batches(x, y, size=256):
    cka = MiniBatchCka()
    for a, b in zip(x.split(size), y.split(size), strict=True):
        cka.add(gram(a), gram(b))
    return cka.value()


@pytest.fixture
def pair():
    torch.manual_seed(0)
    x = torch.randn(2048, 12) + 3
    return x, (x @ torch.randn(12, 9) + 2 * torch.randn(2048, 9)).relu()


def test_minibatch_cka_agrees_with_the_full_batch_on_a_large_sample(pair):
    assert 0.2 < full_batch_cka(*pair) < 0.8
    assert in_batches(*pair) == pytest.approx(full_batch_cka(*pair), abs=0.01)


def test_cka_ignores_permuting_rotating_scaling_and_shifting(pair):
    x, y = pair
    assert in_batches(x, x) == pytest.approx(1, abs=1e-9)
    rotation = torch.linalg.qr(torch.randn(12, 12)).Q
    for same in (x[:, torch.randperm(12)], x @ rotation, 7 * x, x + 100):
        assert in_batches(same, y) == pytest.approx(in_batches(x, y), abs=1e-5)
    assert in_batches(x, y[torch.randperm(len(y))]) == pytest.approx(0, abs=0.01)
    assert in_batches(x, torch.ones_like(y)) is None


def test_hsic_is_the_published_formula(pair):
    x, y = (h[:9].double() for h in pair)
    k, m, one = (x @ x.T).fill_diagonal_(0), (y @ y.T).fill_diagonal_(0), torch.ones(9).double()
    total = (k @ m).trace() + (one @ k @ one) * (one @ m @ one) / 56 - 2 * (one @ k @ m @ one) / 7
    hsic = unbiased_hsic(gram(x).fill_diagonal_(0), gram(y).fill_diagonal_(0))
    assert hsic.item() == pytest.approx(total.item() / 54, rel=1e-4)


@pytest.mark.parametrize("method", ["finetune", "lucir", "pder"])
def test_the_probe_is_within_a_point_of_scikit_learn(method):
    run = Run(method, {"data.train_per_class": 60, "data.test_per_class": None}).through(2)
    data, sets = run.data, []
    for images in (data.train, data.test):
        h = run.net.features(images.in_order(images.of_classes(range(10))))
        sets.append((h / h.norm(dim=1, keepdim=True) if method == "lucir" else h, images.labels))
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5000)).fit(*sets[0])
    whole, *by_task = probe(run.spec, data, run.net, 2)
    assert whole["acc"] == pytest.approx(pipeline.score(*sets[1]), abs=0.01)
    assert [row["eval_task"] for row in (whole, *by_task)] == [0, 1, 2, 3]
    assert by_task[2]["acc"] > 0.5  # a future task


@pytest.mark.parametrize("recipe", ["cached", "paper"])
def test_exploit_has_cka_one_and_no_change_in_the_probe(recipe):
    options = {"analysis_options.probe_recipe": recipe, "analysis_options.probe_epochs": 20}
    found = events("exploit", options | {"analysis": ["probe", "cka"], "data.augment": "crop_flip"})
    assert [row["cka"] for row in rows(found, "cka")] == pytest.approx([1] * 24, abs=1e-9)
    first, *later = (row["acc"] for row in rows(found, "probes", eval_task=0))
    assert later == [first, first] and first > 0.2


def test_finetuning_moves_away_from_the_first_stage():
    last = rows(analysed("finetune"), "cka", task=3)
    assert [(row["layer_index"], row["layer"]) for row in last] == list(enumerate(LAYERS, 1))
    assert {(row["branch"], row["reference_task"]) for row in last} == {("1", 1)}
    assert last[-1]["cka"] < last[0]["cka"] < 1


@pytest.mark.parametrize(("method", "shared"), [("der", 0), ("pder", 6)])
def test_cka_is_by_branch_for_growing_networks(method, shared):
    for branch in "123":
        of_branch = rows(analysed(method), "cka", task=3, branch=branch)
        assert [row["layer"] for row in of_branch] == LAYERS
        same = [row["layer"] for row in of_branch if row["cka"] > 1 - 1e-9]
        assert same == (LAYERS if branch == "1" else LAYERS[:shared])


def test_cka_covers_both_of_aanets_branches_and_their_mixture():
    layers = {}
    for row in rows(analysed("aanet"), "cka", task=3):
        layers.setdefault(row["branch"], []).append(row["layer"])
    assert layers == {"stable": LAYERS, "plastic": LAYERS, "fused": LAYERS[1::2]}


def test_cka_sees_every_convolution_batchnorm_and_block_of_resnet18():
    run = Run(settings=RESNET).begin(1)
    test = run.data.test
    found = compare(run.spec, {1: run.net}, run.net, (test, test), test.of_classes(range(1)))[1]
    assert len({row["layer"] for row in found}) == len(found) == 20 + 20 + 8
    with pytest.raises(DataError, match="four or more"):
        compare(run.spec, {1: run.net}, run.net, (test, test), test.of_classes(range(1))[:3])


def test_cka_runs_in_batches_of_the_stated_size():
    run, sizes = Run(settings={"analysis_options.cka_batch_size": 16}).begin(1), []
    run.net.extractor.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    test = run.data.test
    nets = {1: run.net, 2: deepcopy(run.net), 3: deepcopy(run.net)}
    compare(run.spec, nets, run.net, (test, test), test.of_classes(range(4)))
    assert sizes == [16] * 3 * 2 * 10  # each network once, two whole batches, ten passes


def test_cka_is_the_same_whether_or_not_the_tasks_fit_in_memory_together(monkeypatch):
    together = rows(analysed("der"), "cka")
    monkeypatch.setattr("stabgap.training.analyses._HELD_BYTES", 0)
    assert rows(events("der", {"analysis": ["cka"]}), "cka") == together


@pytest.mark.parametrize(
    ("method", "settings", "gmacs"),
    [
        ("der", {}, 10.88),
        ("pder", {"method.branch_point": 2}, 7.98),
        ("pder", {"method.branch_point": 3}, 5.92),
        ("pder", {"method.branch_point": 4}, 3.87),
    ],
)
def test_gmacs_of_six_branches_at_224_pixels_are_the_papers(method, settings, gmacs):
    spec = resolve_one(tiny(method, RESNET | settings))
    net = Net(spec.model, 3, (224, 224), torch.device("meta"))
    grown = registry.find("method", method).component(spec.method, net)
    for number in range(1, 7):
        grown.enter(spec, [2] * 6, number)
    assert net.cost()[1] == pytest.approx(gmacs, abs=0.005)


def test_parameters_are_counted_as_torchvision_has_them_whatever_is_computed():
    net = Net(resolve_one(tiny(settings=RESNET)).model, 3, (32, 32), CPU)
    net.head.grow(1000, CPU)
    assert net.cost()[0] == 11_689_512


def test_each_stage_reports_its_size_and_times():
    stages = rows(analysed("der"), "stages")
    trained, timed = stages[:3], stages[3:]
    assert [row["gmacs"] / trained[0]["gmacs"] for row in trained] == pytest.approx([1, 2, 3])
    assert [row["memory_images"] for row in trained] == [80, 140, 200]
    assert all({"parameters", "train_seconds", "eval_seconds"} <= row.keys() for row in trained)
    assert [sorted(row) for row in timed] == [["analysis_seconds", "task"]] * 3


def test_tsne_embeds_the_same_images_of_the_last_task_through_two_stages():
    found = events("der", FEW | {"analysis": ["tsne"], "analysis_options.tsne_classes": 2})
    first, last = (rows(found, "tsne", task=task) for task in (1, 3))
    assert len(first) + len(last) == len(rows(found, "tsne")) == 16
    assert [row["image"] for row in first] == [row["image"] for row in last]
    names = {row["class_name"] for row in first}
    assert len(names) == 2 and names < {"7", "8", "9"}
    assert len({(row["x"], row["y"]) for row in first + last}) == 16


def test_instruments_leave_the_weights_and_epoch_rows_unchanged(tmp_path):
    instruments = FEW | {"analysis": ["probe", "cka", "tsne"], "evaluation.first_steps": 4}
    plain, watched = (events("lucir", more, artifacts=tmp_path) for more in ({}, instruments))
    for table, listed in tables(watched).items():
        assert [row for row in listed if row.get("cadence") != "step"] == rows(plain, table)
    files = TensorFiles(str(tmp_path))
    one, other = (files.read(artifacts(f, "weights")[-1]["path"])[0] for f in (plain, watched))
    torch.testing.assert_close(one, other, atol=0, rtol=0)


def later(folder, method, found, **analysis):
    stored = {file["task"]: file["path"] for file in artifacts(found, "weights")}
    return attempt(tiny(method), artifacts=str(folder), weights=stored, analysis=analysis)


def test_an_analysis_made_later_gives_the_same_rows_without_training(tmp_path):
    found = later(tmp_path, "der", events("der", artifacts=tmp_path), kinds=["probe", "cka"])
    assert not rows(found, "losses")
    for table in ("probes", "cka"):
        assert rows(found, table) == rows(analysed("der"), table)


def test_cka_between_two_runs(tmp_path):
    finetune, lwf = (events(method, artifacts=tmp_path) for method in ("finetune", "lwf"))
    reference = {"run_id": 7, "task": 1, "path": artifacts(lwf, "weights")[0]["path"]}
    found = later(tmp_path, "finetune", finetune, kinds=["cka"], reference=reference)
    # The two first stages are the same network.
    expected = [row | {"reference_run_id": 7} for row in rows(analysed("finetune"), "cka")]
    assert rows(found, "cka") == expected
    reference |= {"task": 3, "path": artifacts(lwf, "weights")[2]["path"]}
    found = later(tmp_path, "finetune", finetune, kinds=["cka"], reference=reference)
    assert all(row["cka"] < 1 for row in rows(found, "cka", reference_task=3, layer="bn4", task=3))
    assert len(rows(found, "cka", reference_task=3)) == 24


@pytest.mark.parametrize(
    "looks", [{"interpolation": "bicubic"}, {"mean": [0.1]}, {"std": [2.0]}, {"size": 16}], ids=str
)
def test_cka_gives_the_other_run_the_images_as_it_was_trained_on_them(looks):
    run, restyled = (
        Run(settings={f"data.{key}": value for key, value in ({"size": 12} | more).items()})
        for more in ({}, looks)
    )
    seen = _as_seen_by(restyled.spec, run.spec, run.data, Path())
    usual, expected, given = (
        next(data.test.in_order(np.arange(4))) for data in (run.data, restyled.data, seen)
    )
    assert torch.equal(given, expected) and not torch.equal(given, usual)
