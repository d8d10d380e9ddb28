"""The Cluster page in Chromium, on what a dispatcher would have reported."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from results.pages import card
from stabgap import Client
from stabgap_service.store import leader
from support.events import LEADER
from support.runs import tiny
from support.site import Site

pytestmark = pytest.mark.slow
HELD = {"gpu": "3", "reason": "the GPU failed (<b>ECC</b>)", "found_at": "2025-01-01T12:00:00Z"}
NODE = {"id": "a" * 56, "host": "gpu07", "cpus": 64, "gpus": 8, "cpus_used": 0, "gpus_used": 0}


def test_it_and_the_command_name_a_held_out_gpu_and_whose_run_waits(visit, tmp_path):
    with closing(Site(tmp_path, trains=False)) as site:
        token = site.start().http.post("/v1/tokens", json={"name": "vision"}).json()["token"]
        with Client(site.url, token) as client:
            client.submit(tiny(name="ablation"))
        with site.database.write() as conn:
            leader.hold(conn, LEADER, 3600, take_over=True)
            leader.report(conn, LEADER, [NODE | {"held_out": [HELD]}], None)

        page = visit(site, "#/cluster")
        for text in ("gpu07", "The GPU failed (<b>ECC</b>)"):
            expect(card(page, "GPUs held out")).to_contain_text(text)
        expect(card(page, "Nodes")).to_contain_text("1 held out")
        for text in ("ablation", "vision"):
            expect(card(page, "Next in the queue")).to_contain_text(text)
        page.close()  # or it would go on asking a service that has stopped

        said = site.cli("cluster").stdout
        assert all(
            text in said for text in ("GPU 3 of gpu07", HELD["reason"], "ablation", "vision")
        )
