"""`MonitorPlugin` in real Avalanche."""

import json
import pickle
import re
import sys
from copy import deepcopy
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Subset

from run_folders.commands import Site, events_of
from stabgap import StabgapError
from stabgap.evaluation.monitor import Monitor
from stabgap.runs.folder import read

pytestmark = pytest.mark.slow
SETS = ("test", "available", "seen")
KINDS = ["Naive", "Replay", "DER", "ER_ACE", "GDumb", "ICaRL", "AGEM", "Cumulative"]
KINDS += ["CWRStar", "FeatureReplay"]


def table(folder, name, cadence="epoch"):
    found = (event for event in events_of(folder) if event["kind"] == "evaluation")
    rows = [row for event in found for row in event["data"][name]]
    return [row for row in rows if row["cadence"] == cadence]


def head_accuracies(folder, task, epoch):
    at = {"classifier": "head", "task": task, "epoch": epoch}
    return [row["acc"] for row in table(folder, "task_metrics") if at.items() <= row.items()]


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_the_same_and_the_head_scores_as_in_avalanche(lab, kind, tmp_path):
    bench, states = lab.benchmark(), []
    plugin = lab.MonitorPlugin(tmp_path, bench.test_stream)
    for added in ([], [plugin]):
        strategy = lab.strategy(kind, *added)
        strategy.train(bench.train_stream)
        states.append(deepcopy(strategy.model.state_dict()) | {"random": torch.get_rng_state()})
    torch.testing.assert_close(*states, rtol=0, atol=0)

    if kind == "ICaRL":  # Avalanche scores its class means, and `head` the layer that it trains
        strategy.model.eval_classifier = strategy.model.train_classifier
    assert head_accuracies(tmp_path, 3, 2) == pytest.approx(
        lab.accuracies(strategy, bench.test_stream)
    )
    assert [(r["task"], r["epoch"], r["task_end"], r["classifier"]) for r in plugin.rows] == [
        (task, epoch, epoch == 2, classifier)
        for task in (1, 2, 3)
        for epoch in (1, 2)
        for classifier in ("head", "nmc", "nmc_oracle")
    ]
    assert plugin.rows[-1]["step"] == strategy.clock.train_iterations
    assert plugin.rows == table(tmp_path, "metrics")
    switch = next(row["step"] for row in plugin.rows if row["task_end"])
    steps = [row["step"] for row in table(tmp_path, "metrics", "step") if row["task"] == 2]
    assert len(steps) == 3 * len({*steps}) and steps[0] == switch + 1
    history = read(tmp_path)
    assert len(history.switches) == 2 * 3 * 2
    assert history.finished and history.header.variant == kind


def test_every_epoch_scores_as_avalanches_periodic_evaluation(lab, tmp_path):
    bench = lab.benchmark()
    plugin = lab.MonitorPlugin(tmp_path, bench.test_stream)
    strategy = lab.strategy("Replay", plugin, eval_every=1, train_epochs=3)
    for task, experience in enumerate(bench.train_stream, 1):
        assert task == 1 or not read(tmp_path).finished
        strategy.train(experience, eval_streams=[bench.test_stream[:task]])
        logged = strategy.evaluator.get_all_metrics()
        by_task = [logged[key][1][-3:] for key in sorted(logged)]
        for epoch, accuracies in enumerate(zip(*by_task, strict=True), 1):
            assert head_accuracies(tmp_path, task, epoch) == pytest.approx(accuracies)


def pairs(dataset):
    return [(x, int(y)) for x, y, *_ in (dataset[n] for n in range(len(dataset)))]


def of_tensors(images, labels):
    return [
        (x, int(y))
        for xs, ys in zip(images, labels, strict=True)
        for x, y in zip(xs, ys, strict=True)
    ]


MEMORIES = {
    "Naive": lambda s: [],
    "FeatureReplay": lambda s: [],
    "Replay": lambda s: pairs(s.plugins[0].storage_policy.buffer.eval()),
    "GDumb": lambda s: pairs(s.plugins[0].storage_policy.buffer.eval()),
    "DER": lambda s: pairs(s.storage_policy.buffer.eval()),
    "ER_ACE": lambda s: pairs(s.storage_policy.buffer.eval()),
    "MER": lambda s: pairs(s.buffer.storage_policy.buffer.eval()),
    "AGEM": lambda s: pairs(s.plugins[0].buffers[0].eval()),
    "ICaRL": lambda s: of_tensors(s.plugins[0].x_memory, s.plugins[0].y_memory),
    "Cumulative": lambda s: pairs(s.dataset.eval()),
}


def image_set(items):
    return sorted((label, image.tolist()) for image, label in items)


@pytest.fixture
def given(monkeypatch):
    """The images of each epoch's evaluation, on their way through the real Monitor."""
    calls, observe = [], Monitor.observe_model

    def record(self, model, **arguments):
        if "cadence" not in arguments:
            calls.append({k: of_tensors(*zip(*arguments[k], strict=True)) for k in SETS})
        return observe(self, model, **arguments)

    monkeypatch.setattr(Monitor, "observe_model", record)
    return calls


@pytest.mark.parametrize("kind", MEMORIES)
def test_classifiers_get_each_image_once_and_unaugmented(lab, kind, given):
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Identity(), nn.Linear(64, 6)

        def forward(self, x):
            return self.head(self.body(x))

    bench = lab.benchmark()
    strategy = lab.strategy(kind, lab.MonitorPlugin(None, bench.test_stream), model=Bare)
    strategy.train(bench.train_stream[0])
    memory = MEMORIES[kind](strategy)
    strategy.train(bench.train_stream[1])
    if kind in ("ER_ACE", "GDumb"):  # these make room before they train
        memory = [pair for pair in MEMORIES[kind](strategy) if pair[1] in lab.TASKS[0]]
    assert bool(memory) == (kind not in ("Naive", "FeatureReplay"))

    def of(split, classes):
        return [pair for pair in pairs(lab.digits(split)) if pair[1] in classes]

    assert len(given) == 4
    for call in given[2:]:
        assert image_set(call["test"]) == image_set(of("test", lab.ORDER[:4]))
        assert image_set(call["seen"]) == image_set(of("train", lab.ORDER[:4]))
        assert image_set(call["available"]) == image_set(of("train", lab.TASKS[1]) + memory)


@pytest.mark.parametrize(("kind", "size"), [("GEM", 12), ("GSS_greedy", 24)])
def test_buffers_of_tensors_are_found(lab, kind, size):
    strategy = lab.strategy(kind, train_epochs=1, train_mb_size=12)
    strategy.train(lab.benchmark(train_transform=None).train_stream[0])
    found = image_set(pairs(lab.memory_of(strategy)))
    first = image_set(pair for pair in pairs(lab.digits("train")) if pair[1] in lab.TASKS[0])
    assert len(found) == size and all(image in first for image in found)


def test_a_memory_of_ones_own_is_asked_for_and_used(lab):
    bench, everything = lab.benchmark(), Subset(lab.digits("train"), range(240))
    idle = type("Mine", (lab.plugins.SupervisedPlugin,), {})()
    with pytest.raises(StabgapError, match=r"no replay buffer in Mine.*memory="):
        lab.strategy("Naive", idle, lab.MonitorPlugin(None, bench.test_stream)).train(
            bench.train_stream[:2]
        )
    without_nmc = lab.MonitorPlugin(None, bench.test_stream, classifiers=["head", "nmc_oracle"])
    lab.strategy("Naive", idle, without_nmc).train(bench.train_stream[:2])
    assert {row["task"] for row in without_nmc.rows} == {1, 2}
    second = lab.plugins.ReplayPlugin(12)
    with pytest.raises(StabgapError, match=r"2 replay buffers.*memory="):
        lab.strategy("DER", second, lab.MonitorPlugin(None, bench.test_stream)).train(
            bench.train_stream
        )
    plugin = lab.MonitorPlugin(None, bench.test_stream, memory=lambda _: everything)
    lab.strategy("Naive", idle, plugin).train(bench.train_stream)
    assert [row["acc"] for row in plugin.rows[1::3]] == [row["acc"] for row in plugin.rows[2::3]]


def test_an_early_stop_ends_the_task_with_the_weights_that_it_left(lab):
    bench = lab.benchmark()
    with lab.MonitorPlugin(None, bench.test_stream, classifiers=["head"]) as plugin:
        strategy = lab.strategy("Naive", plugin, lab.StopsEarly(), train_epochs=9)
        strategy.train(bench.train_stream[0])
    [evaluated] = lab.accuracies(strategy, bench.test_stream[0])
    assert [(row["epoch"], row["step"], row["task_end"]) for row in plugin.rows] == [
        (1, 3, False),
        (2, 6, False),
        (3, 6, True),
    ]
    assert plugin.rows[1]["acc"] > plugin.rows[2]["acc"] == pytest.approx(evaluated)


def test_a_resnet_by_layer_on_the_newer_kind_of_benchmark(lab):
    avalanche, splits = lab.avalanche, {}
    for split in ("train", "test"):
        x, y = (tensor[:30] for tensor in lab.digits(split).tensors)
        images = torch.utils.data.TensorDataset(x.repeat(1, 48), y)
        targets = avalanche.benchmarks.utils.DataAttribute(y.tolist(), "targets")
        splits[split] = avalanche.benchmarks.AvalancheDataset(images, data_attributes=[targets])
    bench = avalanche.benchmarks.class_incremental_benchmark(splits, num_experiences=2, seed=0)
    entries = ["head", "sdc", {"name": "nmc_oracle", "layer": 2, "label": "second"}]
    plugin = lab.MonitorPlugin(
        None, bench.test_stream, classifiers=entries, layers=["layer1", "layer2"]
    )
    model = lambda: avalanche.models.SlimResNet18(6, nf=4)  # noqa: E731
    lab.strategy("Naive", plugin, model=model, train_epochs=1).train(bench.train_stream)
    assert [row["classifier"] for row in plugin.rows] == ["head", "sdc", "second"] * 2


def test_runs_are_imported_as_one_experiment_with_a_report_and_figures(lab, tmp_path):
    bench, ends = lab.benchmark(), {}
    for kind in ("Naive", "Replay"):
        plugin = lab.MonitorPlugin(tmp_path / "runs" / kind, bench.test_stream, name="digits")
        lab.strategy(kind, plugin).train(bench.train_stream)
        ends |= {(kind, row["classifier"]): row["acc"] for row in plugin.rows}
    with Site(tmp_path / "home") as site:
        answers = json.loads(site.cli("import", tmp_path / "runs", "--json"))
        assert [answer["status"] for answer in answers] == ["succeeded"] * 2
        stored = site.rows("SELECT variant, classifier, acc FROM results")
        assert {(row["variant"], row["classifier"]): row["acc"] for row in stored} == ends
        report = site.cli("report", 1)
        assert all(word in report for word in ("digits (experiment 1)", "Naive", "Replay"))
        for kind in ("gap", "confusion", "boundary"):
            figure = site.client.request("GET", f"/v1/figures/{kind}", params={"experiment": 1})
            assert figure.json()["datasets"]["rows"]


def test_what_would_be_mismeasured_is_refused_by_name_and_leaves_no_folder(lab, tmp_path):
    bench, models, folder = lab.benchmark(), lab.avalanche.models, tmp_path / "run"
    online = lab.avalanche.benchmarks.scenarios.split_online_stream(bench.train_stream, 10)
    domains = lab.benchmark(class_ids_from_zero_in_each_exp=True, task_labels=True)
    tasks = lab.benchmark(task_labels=True)

    def train(kind, *added, stream=bench.train_stream, tests=bench.test_stream, **options):
        lab.strategy(kind, *added, lab.MonitorPlugin(folder, tests), **options).train(stream)

    def slda():
        plugins = [lab.MonitorPlugin(folder, bench.test_stream)]
        lab.avalanche.training.StreamingLDA(
            slda_model=nn.Identity(), criterion=None, input_size=64, num_classes=6, plugins=plugins
        ).train(bench.train_stream)

    refused = {
        "MTSimpleMLP is a multi-task": lambda: train(
            "Naive", stream=tasks.train_stream, model=lambda: models.MTSimpleMLP(64, 8)
        ),
        "online stream": lambda: train("DER", stream=online),
        "test_stream repeats the classes 0, 1": lambda: train("Naive", tests=domains.test_stream),
        "no images of the classes 0, 3": lambda: train("Naive", tests=bench.test_stream[1:]),
        "test_stream gives a NCScenario": lambda: train("Naive", tests=bench),
        "JointTraining trains all": lambda: train("JointTraining"),
        "BiCPlugin can change predictions": lambda: train("BiC"),
        "Rerouting can change predictions": lambda: train("Naive", lab.Rerouting()),
        "StreamingLDA predicts by its own": slda,
    }
    for message, attempt in refused.items():
        with pytest.raises(StabgapError, match=message):
            attempt()
        assert not folder.exists()


def test_a_run_that_repeats_classes_fails_and_keeps_its_rows(lab, tmp_path):
    bench = lab.benchmark()
    plugin = lab.MonitorPlugin(tmp_path, bench.test_stream)
    with pytest.raises(StabgapError, match="repeats the classes 0, 3"), plugin:
        lab.strategy("Naive", plugin).train([bench.train_stream[0]] * 2)
    assert "repeats" in read(tmp_path).failure["reason"]
    assert len(table(tmp_path, "metrics")) == 6
    with pytest.raises(StabgapError, match="trained 0 experiences, and this MonitorPlugin has"):
        lab.strategy("Naive", plugin).train(bench.train_stream[1])


def test_a_strategy_can_be_pickled_but_its_copy_does_not_measure(lab, tmp_path):
    bench = lab.benchmark()
    plugin = lab.MonitorPlugin(tmp_path, bench.test_stream)
    strategy = lab.strategy("Naive", plugin)
    strategy.train(bench.train_stream[0])
    with pickle.loads(pickle.dumps(plugin)) as copy, pytest.raises(StabgapError, match="resume"):
        lab.strategy("Naive", copy).train(bench.train_stream[1])
    strategy.train(bench.train_stream[1:])
    assert read(tmp_path).finished


def test_the_manuals_example_runs(lab, tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs" / "monitor.md"
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)[-1], {})
    assert read(tmp_path / "runs" / "replay-0").finished


def test_without_avalanche_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "avalanche", None)
    monkeypatch.delitem(sys.modules, "stabgap.integrations.avalanche", raising=False)
    with pytest.raises(ImportError, match=re.escape("[avalanche]")):
        import_module("stabgap.integrations.avalanche")
