"""What holds for every method."""

import json

import pytest

from methods import curves
from stabgap import SpecError, registry
from stabgap.methods import gem
from stabgap.methods.base import supports
from stabgap.resolve.runs import resolve_one
from stabgap.testing import check_method
from support.tiny_runs import METHODS, SHORT_PHASES, TINY, history, rows, tiny

NEEDING = {
    "task_labels": [{"scenario.name": "task"}],
    "shared_classes": [
        {"scenario.name": "domain", "scenario.rotations": [0, 10, 20]},
        {"scenario.name": "homogeneous", "data.train_per_class": 90},
        {"scenario.name": "blurry"},
    ],
    "online": [{"training.online": True}],
}
PREDICTORS = {"icarl": ["nme"], "slca": ["aligned"]}
CLAIMED = [
    pytest.param(method, setting, marks=pytest.mark.slow)
    for method in METHODS
    for need, settings in NEEDING.items()
    if supports(registry.find("method", method).component, [need])
    for setting in settings
]


@pytest.mark.parametrize(("method", "setting"), [*((m, {}) for m in METHODS), *CLAIMED], ids=str)
def test_it_passes_the_shared_checks(method, setting, monkeypatch):
    # GEM's solver is the one wait that a step may make, and the meta device has no values for it.
    solve = gem.solve
    monkeypatch.setattr(gem, "solve", lambda p, m: p[:, 0] if p.is_meta else solve(p, m))
    settings = {"model.width": TINY["model.width"]} | SHORT_PHASES.get(method, {}) | setting
    check_method(method, {key: value for key, value in settings.items() if value is not None})


@pytest.mark.parametrize("method", METHODS)
def test_its_loss_curve_is_the_stored_one(method):
    stored, found = json.loads(curves.FILE.read_text())[method], curves.curve(method)
    assert found.keys() == stored.keys()
    # Another processor rounds differently, and thirty steps magnify that.
    assert found == {
        term: pytest.approx(value, rel=0.02, abs=2e-3) for term, value in stored.items()
    }


@pytest.mark.parametrize("method", METHODS)
def test_the_usual_classifiers_score_every_task(method):
    ends = rows(history(method)[0].events, "metrics", task_end=True)
    names = ["head", "nmc", "nmc_oracle", *PREDICTORS.get(method, ())]
    assert [(row["task"], row["classifier"]) for row in ends] == [
        (task, name) for task in (1, 2, 3) for name in names
    ]


def test_a_method_brings_its_defaults_and_the_spec_wins():
    usual = resolve_one(tiny("lucir"))
    assert (usual.model.head, usual.memory.selection) == ("cosine", "herding")
    assert (usual.memory.per_class, usual.method.strength) == (20, 5)
    stated = resolve_one(tiny("lucir", {"memory.selection": "random", "memory.total": 50}))
    assert (stated.memory.selection, stated.memory.per_class) == ("random", None)


@pytest.mark.parametrize(
    ("method", "settings", "field"),
    [
        (
            "pder",
            {"model.backbone": "lenet", "model.width": None, "data.size": 16},
            "model.backbone",
        ),
        ("pder", {"model.backbone": "resnet32", "model.width": None}, "method.branch_point"),
        ("icarl", {"memory.total": 0}, "memory"),
        ("lucir", {"model.head": "linear"}, "model.head"),
        ("joint", {"memory.total": 100}, "memory"),
        ("derpp", {"memory.selection": "herding"}, "memory.selection"),
        ("bic", {"memory.selection": "reservoir", "memory.total": 50}, "memory.selection"),
        ("gdumb", {"memory.selection": "herding"}, "memory.selection"),
        ("ssil", {"scenario.sizes": [8, 1, 1]}, "scenario.tasks"),
        ("finetune", {"scenario.sizes": [1, 9]}, "scenario.tasks"),
        ("lwf", {"method.strength": -1}, "method.strength"),
        ("er", {"method.stream_weight": 1.5}, "method.stream_weight"),
        ("mir", {"method.candidates": 31}, "method.candidates"),
        ("agem", {"memory.total": 0}, "memory"),
        ("gem", {"memory.total": 0}, "memory"),
        ("sgm", {"model.head": "lsc"}, "model.head"),
        ("sgm", {"training.backbone_lr_factor": 0.1}, "training.backbone_lr_factor"),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(method, settings, field):
    with pytest.raises(SpecError) as refusal:
        resolve_one(tiny(method, settings))
    assert refusal.value.problems[0][0] == field
