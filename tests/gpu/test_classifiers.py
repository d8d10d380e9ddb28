"""Every classifier, a layer and EMA weights score as on the CPU."""

import pytest

from stabgap import registry
from support.tiny_runs import events, rows

NAMES = [entry.name for entry in registry.entries("classifier") if entry.file is None]
OTHERS = {
    "layer": {"name": "nmc", "layer": 2},
    "ema": {"name": "nmc", "weights": "ema"},
    "stored": {"name": "nmc", "fit_on": "stored"},
    "streaming": {"name": "slda", "covariance": "streaming"},
}
SHORT = {"scenario.stop_after_task": 2, "training.deterministic": True}
QUICKER = {"logistic": {"iterations": 20}, "aligned": {"epochs": 1}}
EVERYTHING = SHORT | {
    "evaluation.classifiers": [
        *({"name": name} | QUICKER.get(name, {}) for name in NAMES),
        *(entry | {"label": label} for label, entry in OTHERS.items()),
    ],
    "evaluation.every_epochs": 2,
    "evaluation.metrics": [e.name for e in registry.entries("metric") if e.file is None],
    "evaluation.ema_decay": 0.5,
    "evaluation.first_steps": 1,
    "evaluation.explain": True,
}


def final(found):
    ends = rows(found, "metrics", task=2, task_end=True, cadence="epoch")
    return {row["classifier"]: row["acc"] for row in ends}


def test_in_float32_each_follows_the_cpu(device):
    settings = EVERYTHING | {"training.precision": "fp32"}
    here, on_cpu = (events(settings=settings, device=name) for name in (device, "cpu"))
    assert final(here).keys() == {*NAMES, *OTHERS}
    assert final(here) == pytest.approx(final(on_cpu), abs=0.08)
    gpu_losses, cpu_losses = (
        rows(found, "scalars", classifier="head", name="loss") for found in (here, on_cpu)
    )
    assert gpu_losses[-1]["value"] == pytest.approx(cpu_losses[-1]["value"], rel=0.05)


def test_in_bf16_each_is_mostly_right_and_none_changes_the_training(device):
    bf16 = {"training.precision": "bf16"}
    watched, plain = (
        events(settings=settings | bf16, device=device) for settings in (EVERYTHING, SHORT)
    )
    assert [name for name, acc in final(watched).items() if acc < 0.5] == []
    assert rows(watched, "losses") == rows(plain, "losses")
