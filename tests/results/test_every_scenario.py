"""A real run of each scenario, through its analyses to its report and figures."""

import pytest

from results.shown import drawn, report, table, texts
from run_folders.commands import Site, command, write_spec
from stabgap_service.results.figures.kinds import KINDS, offer
from stabgap_service.results.figures.subject import choose
from support.tiny_runs import SCENARIOS, tiny

WATCHED = {
    "analysis": ["probe", "cka", "tsne"],
    "analysis_options.tsne_images": 4,
    "evaluation.every_steps": 1,
    "evaluation.metrics": ["loss"],
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_what_has_a_meaning_there_is_reported_and_drawn(scenario, tmp_path):
    spec = write_spec(tmp_path, tiny(settings=SCENARIOS[scenario] | WATCHED))
    command("train", spec, "--out", tmp_path / "runs")
    with Site(tmp_path / "home") as site:
        site.imported(tmp_path / "runs")
        with site.database.read() as conn:
            header = table(report(conn, 1), "final")["header"]
            figures = {kind: drawn(conn, kind, 1) for kind in KINDS}
            offered = offer(choose(conn, [1], None, []))["figures"]
        probed = site.rows("SELECT DISTINCT task FROM probes ORDER BY task")

    classes_compete = scenario in ("class", "blurry")
    assert {"ACC", "SG"} <= set(header) and ("LTB" in header) == classes_compete
    empty = {kind for kind, figure in figures.items() if not figure["datasets"]["rows"]}
    assert empty == {"layers", "sweep", *(() if classes_compete else ("ltb", "confusion"))}
    assert {figure["kind"] for figure in offered if figure["needs"]} == empty
    assert [row["task"] for row in probed] == [1, 2, 3]
    assert "NMC" in texts(figures["boundary"])
