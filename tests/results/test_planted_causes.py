"""Real runs in which one cause of the fall was planted, which the report must name."""

import re
from dataclasses import replace
from typing import Literal

import pytest

import stabgap
from results.shown import drawn, points, report
from run_folders.commands import Site, command, write_spec
from stabgap import registry

SPEC = {
    "data": {"name": "digits", "train_per_class": 48, "test_per_class": 20},
    "memory": {"per_class": 2},
    "scenario": {"tasks": 2},
    "training": {"first_task_epochs": 8, "epochs": 2, "batch_size": 32, "lr": 0.05},
    "evaluation": {"explain": True},
    "variants": {
        "head": {"method": {"name": "planted", "fault": "head"}, "model.width": 8},
        "statistics": {
            "method": {"name": "planted", "fault": "statistics"},
            "scenario": {"name": "domain", "corruptions": ["none", "contrast"]},
            "data.severity": 5,
            "model.width": 8,
        },
        "rate": {
            "method": {"name": "planted", "fault": "rate"},
            "scenario": {"name": "homogeneous"},
            # Statistics would lag behind such weights, and so be a second cause.
            "model": {"backbone": "mlp", "hidden": 32},
        },
    },
}


class Planted(stabgap.Method):
    """Learns the first task as usual, and the second with one fault."""

    supports = ("shared_classes",)

    class Config(stabgap.Method.Config):
        fault: Literal["head", "statistics", "rate"]

    def phases(self, task):
        backbone = list(self.net.extractor.parameters())
        if task.first:
            yield from super().phases(task)
        elif self.config.fault == "head":
            yield task.phase(list(self.net.head.parameters()), lr=0.3)
        elif self.config.fault == "statistics":  # the backbone is in train mode, with no gradient
            phase = task.phase(backbone, weight_decay=0)
            yield replace(phase, loss=lambda batch, out: {"none": 0 * out.logits.sum()})
        else:
            yield task.phase(backbone, lr=3, schedule="constant")


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_entries", {k: dict(v) for k, v in registry._entries.items()})
        stabgap.register("planted")(Planted)
        printed = command("train", write_spec(folder, SPEC), "--out", folder / "runs")
    with Site(folder / "home") as site:
        site.cli("import", folder / "runs")
        with site.database.read() as conn:
            yield conn, site, printed


def told(planted, variant):
    fall, repair, cause = report(planted[0], 1, variants=[variant])["verdict"].split("\n")
    before, lowest = map(float, re.search(r"from (\S+)% to (\S+)%", fall).groups())
    assert before - lowest > 10
    return repair, cause


def test_a_biased_head_on_a_frozen_backbone(planted):
    repair, cause = told(planted, "head")
    assert re.search(r"points, \S+ come back when the classifier is refitted", repair)
    assert "none are gone from the features" in repair and "statistics" not in repair
    assert re.search(r"points, \S+ are due to the new classes' competition", cause)
    assert "weights" not in cause and "statistics" not in cause


def test_statistics_that_drift_under_frozen_weights(planted):
    repair, cause = told(planted, "statistics")
    assert "come back with fresh normalisation statistics" in repair
    assert "none are gone from the features" in repair
    assert re.search(r"of those (\S+) points, \1 are due to the normalisation statistics\.$", cause)


def test_a_backbone_wrecked_by_a_high_rate(planted):
    repair, cause = told(planted, "rate")
    assert re.search(r"points, \S+ are gone from the features", repair)
    assert re.search(r"of those (\S+) points, \1 are due to the backbone's weights\.$", cause)


def test_the_report_the_figure_and_the_command_agree_with_the_rows(planted):
    conn, site, printed = planted
    found = report(conn, 1)
    query = """SELECT variant, before - lowest AS fall, lowest_step FROM switches
               JOIN runs ON id = run_id WHERE cadence = 'step' AND classifier = 'head'"""

    assert all(paragraph in printed for paragraph in found["verdict"].split("\n"))
    heads = {row["variant"]: row for row in found["summary"] if row["classifier"] == "head"}
    for switch in site.rows(query):
        row, fall = heads[switch["variant"]], pytest.approx(switch["fall"], abs=1e-6)
        assert row["drop_mean"] == fall
        for view in ("repair", "cause"):
            parts = [row[key] for key in row if key.startswith(view) and key.endswith("_mean")]
            assert len(parts) == 4 and sum(parts) == fall
            figure = drawn(conn, "why", 1, variants=[switch["variant"]], view=view)
            totals = dict(points(figure, "update", "total"))
            assert max(totals.values()) / 100 == totals[switch["lowest_step"]] / 100 == fall
