"""The parts of a fall add up, and follow the CPU's."""

from collections import defaultdict

import pytest

from support.tiny_runs import events, rows

SETTINGS = {"scenario.stop_after_task": 2, "evaluation.explain": True, "training.epochs": 3}


def explained(device, precision):
    """At the second task's end: each view's parts, the head's fall, and the gradients' norms."""
    found = events(settings=SETTINGS | {"training.precision": precision}, device=device)
    views = defaultdict(dict)
    for row in rows(found, "drop_parts", task=2, epoch=3, cadence="epoch"):
        views[row["view"]][row["part"]] = row["value"]
    switch = rows(found, "switches", classifier="head", cadence="epoch")[-1]
    norms = [rows(found, "scalars", name=f"grad_norm_{of}")[-1]["value"] for of in ("old", "new")]
    return views, switch["before"] - switch["after"], norms


@pytest.mark.parametrize(("precision", "within"), [("fp32", 0.06), ("bf16", 0.15), ("fp16", 0.15)])
def test_they_do(device, precision, within):
    views, fall, norms = explained(device, precision)
    cpu_views, _, cpu_norms = explained("cpu", "fp32")
    assert norms == pytest.approx(cpu_norms, rel=2 * within)
    assert views.keys() == {"repair", "cause"}
    for view, parts in views.items():
        assert sum(parts.values()) == pytest.approx(fall)
        assert "statistics" in parts and parts == pytest.approx(cpu_views[view], abs=within)
