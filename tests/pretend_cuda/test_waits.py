"""How often the host waits for the device. Each wait leaves a GPU idle."""

import pytest
import torch

from stabgap import registry
from stabgap.evaluation.analysis.probe import logistic_scores
from stabgap.evaluation.classifiers.base import FitData, Fitter
from stabgap.evaluation.entries import classifier_entries
from support.tiny_runs import Run, events

FITTED = [e.name for e in registry.entries("classifier") if e.file is None and e.name != "head"]
WAITS_IN_AN_UPDATE = dict.fromkeys(("lwf", "derpp", "er_ace", "mir", "agem", "si", "l2p"), 0) | {
    "gem": 2
}
"""GEM solves its small quadratic programme on the host."""


def examples(classes, device):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(6 * classes) % classes
    centres = torch.rand(classes, 16, generator=generator)
    return (centres[labels] + torch.rand(len(labels), 16, generator=generator)).to(device), labels


def test_the_card_counts_each_kind_of_wait(card):
    x = torch.ones(3, device="cuda")
    x.sum().to("cpu", non_blocking=True)
    assert not card.waits
    for waiting in (x.sum().item, x.cpu, x.nonzero, lambda: x[x > 0], lambda: x[[0, 1]]):
        card.waits.clear()
        waiting()
        assert card.waits == {"elsewhere": 1}


@pytest.mark.parametrize("method", WAITS_IN_AN_UPDATE)
def test_an_update_does_not_wait(card, method):
    def watch(run, phase, *_):
        place = run.place.task, run.place.epochs_run
        totals.setdefault(place, []).append(card.waits.copy())

    totals = {}
    settings = {"data.train_per_class": 8, "data.test_per_class": 2, "data.augment": "crop_flip"}
    settings |= {"training.epochs": 1, "training.batch_size": 8}
    Run(method, settings, watch, card.device).through(2)
    between = [seen[-1] - seen[-2] for seen in totals.values() if len(seen) > 1]
    assert between and max(w.total() for w in between) == WAITS_IN_AN_UPDATE[method], between


@pytest.mark.parametrize("name", FITTED)
def test_a_classifier_waits_a_few_times_however_many_classes_there_are(card, name):
    features, labels = examples(30, card.device)
    options = {"aligned": {"epochs": 1}, "slda": {"covariance": "streaming"}}.get(name, {})
    fitter = Fitter(*classifier_entries([{"name": name} | options]))
    card.waits.clear()
    fitter.fit(FitData(features, labels, 30))
    fitter.scores(features)
    assert card.waits.total() <= 10, card.waits


def test_the_probe_waits_once_in_ten_of_its_500_steps(card):
    features, labels = examples(30, card.device)
    labels = labels.to(card.device)
    card.waits.clear()
    logistic_scores(features, labels, 30, features)
    assert card.waits.total() <= 52, card.waits


def test_a_frozen_backbone_waits_for_no_piece_layer_or_tensor(card, tmp_path, monkeypatch):
    """Moving the weights to the device is left out, since it has nothing else to do then."""
    monkeypatch.setenv("STABGAP_CACHE", str(tmp_path / "cache"))
    events("simplecil", device="cuda", artifacts=tmp_path)
    del card.waits["nets/net.py __init__"]
    assert card.waits.total() <= 60, card.waits


def test_evaluating_after_every_update_adds_no_wait_for_each(card):
    settings = {"evaluation.every_steps": 1, "scenario.stop_after_task": 2, "training.epochs": 1}
    settings |= {"data.train_per_class": 8}
    totals = []
    for batch_size in (16, 8):
        card.waits.clear()
        events(settings=settings | {"training.batch_size": batch_size}, device="cuda")
        totals.append(card.waits.copy())
    assert totals[0] == totals[1]
