"""Expensive requests take turns, and leave the other routes free."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import HTTPException

from stabgap_api.rest.concurrency import MOST_WAITING, ConcurrencyLimit
from stabgap_service.errors import ConflictError
from stabgap_service.settings import Settings
from support.local_api import api
from support.processes import until


@pytest.mark.parametrize(
    ("work", "method", "path", "at_once"),
    [
        ("stabgap_api.rest.reports.run_query", "POST", "/v1/sql", 4),
        ("stabgap_api.rest.reports.choose", "GET", "/v1/figures/gap?run=1", 4),
        ("stabgap_api.rest.reports.build_report", "GET", "/v1/experiments/1/report", 4),
        ("stabgap_service.submission.Submissions.plan", "POST", "/v1/experiments", 2),
    ],
    ids=["sql", "figure", "report", "submit"],
)
def test_a_crowd_is_refused_past_the_limit_while_other_routes_answer(
    tmp_path, monkeypatch, work, method, path, at_once
):
    release, begun, excess = threading.Event(), [], 5

    def slow(*_, **__):  # work that lasts as long as the test needs, as no real query does
        begun.append(1)
        release.wait()
        raise ConflictError("done")

    monkeypatch.setattr(work, slow)
    crowd = at_once + MOST_WAITING + excess
    with api(Settings(home=tmp_path, sql_seconds=600)) as http, ThreadPoolExecutor(crowd) as pool:
        try:
            sent = [
                pool.submit(http.request, method, path, json={"query": "SELECT 1"})
                for _ in range(crowd)
            ]
            until(lambda: sum(one.done() for one in sent) >= excess, "the refusals")
            refused = [one.result() for one in sent if one.done()]
            assert http.get("/v1/experiments").json()["items"] == []
            assert len(begun) == at_once
        finally:
            release.set()
        statuses = sorted(one.result().status_code for one in sent)
    assert statuses == [409] * (crowd - excess) + [429] * excess
    assert refused[0].headers["Retry-After"] == "2"
    assert f"takes {at_once} " in refused[0].json()["detail"]


def test_a_request_that_gets_no_turn_in_time_is_refused_and_leaves_no_trace():
    async def scene():
        limit = ConcurrencyLimit("queries", 1, wait_seconds=0)
        async with limit.turn():
            for _ in range(MOST_WAITING + 1):
                with pytest.raises(HTTPException, match=r"429.*no turn in 0 s"):
                    await limit.turn().__aenter__()
        async with limit.turn():
            return "free again"

    assert asyncio.run(scene()) == "free again"
