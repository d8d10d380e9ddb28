import json
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from stabgap import Client, ServiceError, SpecError
from stabgap.local_server import recorded_url
from support.processes import free_port, until
from support.runs import Gate, tiny


def answered_by(handler):
    client = Client("http://127.0.0.1:1", "token")
    client._http = httpx.Client(base_url=client.url, transport=httpx.MockTransport(handler))
    return client


def test_results_metrics_and_sql_are_data_frames(service, study):
    client, run = service.client, study["runs"][0]
    results, metrics = client.results(study), client.metrics(run)
    queried = client.sql(f"SELECT classifier, acc FROM results WHERE run_id = {run['id']}")

    assert len(results) == 6 * 3
    assert len(metrics) == len(service.rows(f"SELECT 1 FROM metrics WHERE run_id = {run['id']}"))
    last = metrics.query("cadence == 'epoch' and task == 3 and task_end")
    for frame in (results[results.run_id == run["id"]], last):
        assert dict(frame[["classifier", "acc"]].values) == dict(queried.values)
    assert client.run(results.run_id[0])["id"] == run["id"]  # a NumPy integer is an id too


def test_reports_and_figures_come_as_a_frame_text_and_a_file(sqlite_service, sqlite_swept):
    client, asked = sqlite_service.client, {"rows": "memory.per_class", "metrics": ["acc", "sg"]}
    means = client.results(sqlite_swept).query("classifier == 'head'").groupby("variant").acc.mean()

    pivot, whole = client.report(sqlite_swept, **asked), client.report(sqlite_swept["id"])

    assert list(pivot["memory.per_class"]) == [1, 4]
    assert list(pivot.acc_mean) == pytest.approx(list(means))
    assert list(whole.query("classifier == 'head'").acc_mean) == list(pivot.acc_mean)
    source = client.report(sqlite_swept, format="latex", **asked)
    assert all(f"{100 * mean:.1f} $\\pm$" in source for mean in means)
    assert source.count(r"\textbf") == pivot.acc_best.sum() + pivot.sg_best.sum()
    figure = client.figure(run=sqlite_swept["runs"][0], kind="matrix", classifier="nmc")
    assert b"Tested on task" in figure
    with pytest.raises(SpecError, match="did you mean classifier"):
        client.report(sqlite_swept, classifiers=["head"])


def test_following_yields_rows_before_the_run_ends_and_each_row_once(sqlite_service, tmp_path):
    client, gate = sqlite_service.client, Gate(tmp_path)
    experiment = client.submit(gate.spec)
    run, rows = experiment["runs"][0], []
    try:
        for event in client.follow(run):
            if event.kind == "evaluation":
                rows += event.data["metrics"]
            if rows and gate.file.exists():
                with pytest.raises(TimeoutError, match="has not ended"):
                    client.wait(experiment, timeout=0)
                gate.open()
    finally:
        gate.open()

    assert client.wait(experiment)["status"] == "succeeded"
    assert [row["acc"] for row in rows] == list(client.metrics(run).acc)


def test_following_resumes_where_a_connection_broke():
    cursors = []

    def handler(request):
        cursors.append(request.headers["Last-Event-ID"])
        if len(cursors) == 2:
            raise httpx.ConnectError("restarting")
        n = len(cursors)
        stream = f": ping\n\nid: {n}\nevent: log\ndata: {json.dumps({'n': n})}\n\n"
        stream += ": ping\n\n" + "event: end\ndata: {}\n\n" * (n == 3)
        return httpx.Response(200, text=stream, headers={"Content-Type": "text/event-stream"})

    assert [event.data["n"] for event in answered_by(handler).follow(1)] == [1, 3]
    assert cursors == ["0", "1", "1"]


def test_following_a_login_page_is_an_error():
    with pytest.raises(ServiceError, match="sent no events"):
        next(answered_by(lambda _: httpx.Response(200, html="Sign in")).follow(1))


def test_waiting_keeps_its_timeout_while_the_service_is_away():
    with pytest.raises(TimeoutError):
        answered_by(lambda _: httpx.Response(502)).wait(1, timeout=0)


def test_waiting_outlasts_a_restart():
    away = httpx.Response(503, json={"detail": "away"}, headers={"Retry-After": "2"})
    answers, asked = iter([httpx.Response(503), away]), []

    def handler(request):
        asked.append(request.url.query)
        return next(answers, httpx.Response(200, json={"status": "failed"}))

    assert answered_by(handler).wait(1) == {"status": "failed"}
    assert asked == [b"with_runs=false"] * 3 + [b""]


def test_waiting_asks_seldom_until_a_run_nears_its_end(monkeypatch):
    clock, asked = [0.0], []
    faster = SimpleNamespace(monotonic=lambda: sum(clock), sleep=clock.append)
    monkeypatch.setattr("stabgap.client.time", faster)

    def handler(request):
        asked.append(now := sum(clock))
        run = {"progress": {"seconds_left": 600 - now}}
        status = "running" if now < 600 else "succeeded"
        return httpx.Response(200, json={"status": status, "items": [run]})

    assert answered_by(handler).wait(1)["status"] == "succeeded"
    assert len(set(asked)) < 150 and asked[-1] <= 600.25 and max(clock) == 5
    clock[:] = [0.0]
    with pytest.raises(TimeoutError):
        answered_by(handler).wait(1, timeout=12)
    assert sum(clock) == pytest.approx(12)


def test_waiting_ends_at_once_on_a_lasting_fault():
    answers = iter([httpx.Response(503, json={"detail": "damaged"})])
    with pytest.raises(ServiceError, match="damaged"):
        answered_by(lambda _: next(answers)).wait(1)


def test_a_request_is_sent_again_while_the_service_is_busy_but_not_for_ever():
    def busy(seconds):
        return httpx.Response(429, json={"detail": "busy"}, headers={"Retry-After": seconds})

    answer = httpx.Response(200, json={"columns": ["a"], "rows": [[1]], "truncated": False})
    answers = iter([busy("0"), busy("0"), answer, busy("3600"), busy("0")])
    client = answered_by(lambda _: next(answers))
    assert list(client.sql("…").a) == [1]
    for content in (b"whole", iter([b"spent once it is sent"])):
        with pytest.raises(ServiceError, match="busy") as refusal:
            client.request("POST", "/v1/sql", content=content)
        assert refusal.value.status == 429


def test_a_run_with_no_scalars_gives_a_frame_with_their_columns():
    client = answered_by(lambda _: httpx.Response(200, json={"items": [], "next": None}))
    assert client.scalars(1).query("name == 'ece'").value.empty


def test_a_download_comes_in_pieces_or_fails_as_any_request_does():
    answers = iter([httpx.Response(200, content=iter([b"a", b"b"])), httpx.Response(404)])
    client = answered_by(lambda _: next(answers))
    assert list(client.download("/file")) == [b"a", b"b"]
    with pytest.raises(ServiceError, match="404"):
        list(client.download("/file"))


def test_a_spec_may_be_text_or_a_file_and_a_key_makes_a_repeat_harmless(sqlite_service, tmp_path):
    client, spec = sqlite_service.client, "data: digits\nresources: {cpus: 4096}"
    (tmp_path / "spec.yaml").write_text(spec)
    first = client.submit(spec, idempotency_key=str(tmp_path)[-200:])
    again = client.submit(tmp_path / "spec.yaml", idempotency_key=str(tmp_path)[-200:])
    assert client.cancel(first)["status"] == "cancelled"
    assert again["id"] == first["id"]


def test_refusals_are_errors_that_name_the_cause(sqlite_service):
    client = sqlite_service.client
    with pytest.raises(SpecError, match="did you mean") as bad:
        client.submit({"data": "digits", "training": {"epoch": 1}})
    assert bad.value.problems[0][0] == "training.epoch"
    with pytest.raises(SpecError, match="no such table"):
        client.sql("SELECT * FROM nothing_here")
    for call in (client.wait, client.results, lambda number: next(client.follow(number))):
        with pytest.raises(ServiceError, match="999999") as missing:
            call(999_999)
        assert missing.value.status == 404
    with Client(sqlite_service.url, "wrong") as other, pytest.raises(ServiceError, match="token"):
        other.experiment(1)
    with Client(f"127.0.0.1:{free_port()}") as away, pytest.raises(ServiceError, match="running"):
        away.experiment(1)


@pytest.mark.slow
def test_with_no_service_it_starts_one_for_as_long_as_it_is_open(monkeypatch, tmp_path):
    monkeypatch.setenv("STABGAP_HOME", str(tmp_path))
    with Client() as client:
        assert client.wait(client.submit(tiny()), timeout=500)["status"] == "succeeded"
        assert recorded_url() == client.url
    assert recorded_url() is None

    abandoning = "import os, stabgap; client = stabgap.Client(); "
    abandoning += "print(client.experiment(1)['status'], flush=True); os._exit(0)"
    said = subprocess.run([sys.executable, "-c", abandoning], stdout=subprocess.PIPE, text=True)
    assert said.stdout == "succeeded\n"
    until(lambda: recorded_url() is None, "its service to end")

    monkeypatch.setenv("STABGAP_CPUS", "many")
    with pytest.raises(ServiceError, match=r"none could be started.*STABGAP_CPUS"):
        Client()


def test_it_finds_the_service_of_the_home_folder(sqlite_service, monkeypatch):
    monkeypatch.setenv("STABGAP_HOME", str(sqlite_service.home))
    monkeypatch.setenv("STABGAP_TOKEN", sqlite_service.token)
    with Client() as found:
        assert found.url == sqlite_service.url
        assert found.sql("SELECT 1 AS one").one[0] == 1


def test_a_download_outlasts_a_busy_service():
    busy = httpx.Response(429, json={"detail": "busy"}, headers={"Retry-After": "0"})
    answers = iter([busy, httpx.Response(200, content=b"whole")])
    assert b"".join(answered_by(lambda _: next(answers)).download("/v1/any")) == b"whole"
