"""The terminal's lists of runs."""

import httpx
import pytest

from stabgap_api.cli import progress
from stabgap_service.reasons import Code


def run(*labels, **more):
    """Its `latest` is out of order, as PostgreSQL may return it."""
    latest = {
        label: {"acc": (place + 1) / 10, "place": place}
        for place, label in reversed(list(enumerate(labels)))
    }
    row = {"id": 1, "variant": "default", "seed": 0, "status": "succeeded", "latest": latest}
    row |= dict.fromkeys(("reason", "reason_code", "progress", "analysis_error"))
    return row | {"imported": False, "predictor": next(iter(labels), None)} | more


def test_a_run_is_listed_with_its_predictors_accuracy_and_drop():
    by_nmc = run("head", "nmc", predictor="nmc")
    by_nmc["latest"]["nmc"]["drop"] = 0.05
    header, rows = progress.run_table([by_nmc, run("knn", imported=True), run()])
    assert header[4:] == ["classifier", "ACC", "drop", ""]
    assert [row[4:] for row in rows] == [
        ["NMC", "20.0", "5.0", ""],
        ["knn", "10.0", "", "imported"],
        ["", "", "", ""],
    ]


def test_a_run_stored_without_places_keeps_the_papers_order():
    old = run(latest={label: {} for label in ("nmc", "head", "nmc_oracle")})
    assert list(progress.latest(old)) == ["head", "NMC", "oracle NMC"]


def test_a_failed_analysis_is_told():
    assert progress.where(run(analysis_error="no memory")) == "an analysis failed: no memory"


class Answers:
    """A service whose run is queued for one reason, and then has succeeded."""

    def __init__(self, why):
        self.why, self.runs = why, iter([run(status="queued", **why), run("knn")])

    def request(self, method, path, params):
        return httpx.Response(200, json=self.why if path == "/v1/cluster" else next(self.runs))


@pytest.mark.parametrize(
    ("code", "told"), [(Code.NO_FREE_SLOT, 1), (Code.NO_DISPATCHER, 1), (Code.FITS_NO_NODE, 2)]
)
def test_the_code_and_not_the_wording_decides_what_is_news(code, told, capsys):
    """The reason is both the run's and the cluster's; each of two codes silences one of them."""
    progress.watch(Answers({"reason": "waiting for a GPU", "reason_code": code}), "/v1/runs/1")
    printed = capsys.readouterr().out
    assert printed.count("waiting for a GPU") == told
    assert printed.endswith("run 1 (default, seed 0): succeeded; ACC knn 10.0\n")
