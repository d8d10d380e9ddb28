"""Tokens, limits and errors, over real HTTP."""

import json
import re

import httpx
import pytest

from support.runs import tiny

OPEN = {"/healthz", "/readyz"}


def operations(service):
    for path, methods in service.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            yield method.upper(), path, re.sub(r"{\w+}", "999999", path.replace("{kind}", "ltb"))


def count(service):
    return service.rows("SELECT count(*) AS n FROM experiments")[0]["n"]


@pytest.mark.parametrize(
    "header", [None, "Bearer wrong", "Bearer", "Basic YTpi", "Bearer é".encode()]
)
def test_every_route_refuses_a_missing_or_wrong_token(sqlite_service, header):
    guarded = [found for found in operations(sqlite_service) if found[1] not in OPEN]
    assert len(guarded) > 20
    headers = {"Authorization": header} if header else {}
    with httpx.Client(base_url=sqlite_service.url, headers=headers, trust_env=False) as stranger:
        for method, _, path in guarded:
            assert stranger.request(method, path).status_code == 401, (method, path)


def test_the_read_token_only_reads(sqlite_service):
    headers = {"Authorization": f"Bearer {sqlite_service.read_token}"}
    for method, name, path in operations(sqlite_service):
        status = sqlite_service.http.request(method, path, headers=headers).status_code
        changes = method != "GET" and name != "/v1/sql"
        assert status != 401
        assert (status == 403) == (changes or name == "/v1/tokens"), (method, path)


BOMB = "a: &a [x, x]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ("data: digits\ntrainig: {}", "trainig", "did you mean training?"),
        ("extends: demo\nmethod: lwff", "method.name", "did you mean lwf?"),
        ("extends: lab.yaml", "extends", "cannot read your files"),
        ("data: digits\nmethod: lwff", "method.name", "did you mean lwf?"),
        ("data: digits\nscenario: {tasks: 11}", "scenario.tasks", "10"),
        ("data: digits\nmemory: {total: 20, per_class: 2}", "memory", "per_class"),
        ("data: digits\nmemory: {total: 5}", "memory.total", "10 or more"),
        ("data: digits\nsweep: {memory.totl: [20]}", "memory.totl", "did you mean total?"),
        ("data: digits\ntraining: {lr: .nan}", "training.lr", "finite"),
        ("data: mnist\nmethod: pder\nmodel: lenet", "", "stages"),
        ('{"data": "digits", "name": "a\\u0000b"}', "name", ""),
        ("data: [unclosed", "", "line"),
        ("", "", ""),
        ("[" * 5000 + "]" * 5000, "", "16"),
        (BOMB, "", "200,000"),
        (json.dumps({"data": "digits", "seeds": list(range(10_001))}), "seeds", "at most 10000"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_spec_is_a_problem_document_and_stores_nothing(sqlite_service, body, field, words):
    before = count(sqlite_service)
    answer = sqlite_service.http.post("/v1/experiments", content=body)
    assert (answer.status_code, answer.headers["content-type"]) == (422, "application/problem+json")
    problem = answer.json()
    assert field in problem["errors"][0]["field"]
    assert words in problem["detail"]
    assert count(sqlite_service) == before


def test_a_large_body_is_refused_with_or_without_a_length(sqlite_service):
    large = b"#" * (2 << 20)
    for content in (large, iter([large])):
        assert sqlite_service.http.post("/v1/experiments", content=content).status_code == 413


def test_a_dry_run_resolves_and_stores_nothing(sqlite_service):
    before = count(sqlite_service)
    body = "Data: Digits\r\nMethod: LwF\r\ntraining: {lr: 1e-3}\r\nseed: 3\r\n".encode("utf-16")
    (run,) = sqlite_service.http.post("/v1/experiments?dry_run=true", content=body).json()["runs"]
    assert (run["seed"], run["spec"]["method"]["name"], run["spec"]["training"]["lr"]) == (
        3,
        "lwf",
        1e-3,
    )
    assert count(sqlite_service) == before


def test_pages_cover_a_list_once_and_search_takes_text_literally(service):
    name = "100%_'; --"
    experiment = service.client.submit(tiny("resources.cpus=99", seeds=[0, 1, 2, 3, 4], name=name))
    service.client.cancel(experiment)
    paged = service.client.pages("/v1/runs", experiment_id=experiment["id"], limit=2)
    assert [run["id"] for run in paged] == [run["id"] for run in experiment["runs"]]
    assert [e["name"] for e in service.client.pages("/v1/experiments", search="%_'")] == [name]
    assert service.http.get("/v1/runs?limit=1001").status_code == 422


def test_search_finds_an_id_a_method_or_a_data_set(service):
    def found(search):
        return [
            experiment["id"]
            for experiment in service.client.pages("/v1/experiments", search=search)
        ]

    experiment = service.client.submit(tiny("resources.cpus=99", method="podnet", name="searched"))
    service.client.cancel(experiment)
    number = experiment["id"]
    assert found(f"#{number}") == [number]
    assert all(number in found(search) for search in (str(number), "PODnet", "digit"))
    assert number not in found("icarl")


def test_health_the_cluster_and_prometheus(service):
    service.ready()
    assert service.http.get("/v1/cluster").json()["resources"]["cpus"] == 2
    exposed = service.http.get("/metrics").text
    assert "stabgap_ready 1.0" in exposed
    assert 'stabgap_runs{status="queued"}' in exposed
    assert 'route="/v1/cluster"' in exposed
    assert "stabgap_gpus_held_out 0.0" in exposed
    (warning,) = service.client.check(tiny("resources.gpus=1"))["warnings"]
    assert "the cluster has no GPU" in warning


def test_logs_are_json_and_nothing_holds_a_secret(service):
    (run,) = service.finish(tiny())["runs"]
    log = service.log.read_text()
    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    finished = next(line for line in lines if line.get("run_id") == run["id"])
    assert set(finished) == {"time", "level", "logger", "message", "run_id", "attempt"}
    tables = [
        service.rows(f"SELECT * FROM {name}") for name in ("runs", "attempts", "events", "service")
    ]
    for secret in filter(None, [service.token, service.read_token, service.database.url.password]):
        assert secret not in log + str(tables) + service.http.get("/v1/cluster").text
