"""/openapi.json says what the routes answer, well enough to generate a client."""

import shutil
from pathlib import Path

from jsonschema import Draft202012Validator

from stabgap import stored_code
from stabgap_service.settings import Settings
from support.folders import monitored
from support.local_api import api
from support.runs import tiny

JSON = "application/json"


def closed(schema):
    """The same schema, refusing any key that it neither declares nor says that it allows."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if schema.get("type") == "object" else {}
    return strict | {key: closed(value) for key, value in schema.items()}


class Checked:
    """Sends requests, and holds each answer to the schema of its route and status."""

    def __init__(self, http):
        self.http, self.seen = http, set()
        self.document = closed(http.get("/openapi.json").json())

    def __call__(self, method, route, number=None, **options):
        path = route.format(id=number, uuid=number, kind="accuracy")
        answer = self.http.request(method, path, **options)
        declared = self.document["paths"][route][method.lower()]["responses"]
        status = str(answer.status_code)
        content = (declared.get(status) or declared[f"{status[0]}XX"])["content"]
        schema = content[answer.headers["content-type"]]["schema"]
        Draft202012Validator(schema | {"components": self.document["components"]}).validate(
            answer.json()
        )
        if answer.is_success:
            self.seen.add((method, route))
        return answer.json()

    def read(self, experiment):
        for tail in ("", "/results", "/report", "/settings", "/spec"):
            self("GET", "/v1/experiments/{id}" + tail, experiment["id"])
        for run in self("GET", "/v1/runs", params={"experiment_id": experiment["id"]})["items"][:2]:
            for tail in ("", "/metrics", "/scalars", "/class_metrics", "/logs", "/artifacts"):
                self("GET", "/v1/runs/{id}" + tail, run["id"], params={"limit": 20})
            for tail in ("/switches", "/drop_parts"):
                self("GET", "/v1/runs/{id}" + tail, run["id"], params={"limit": 20})


def answers(document):
    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            for status, response in operation["responses"].items():
                if status.startswith("2") and status != "204":
                    yield (method.upper(), route), response.get("content", {})


def test_every_answer_has_a_media_type_and_all_json_a_model(tmp_path):
    with api(Settings(home=tmp_path)) as http:
        found = list(answers(http.get("/openapi.json").json()))
    assert len(found) > 25
    assert [route for route, content in found if not content] == []
    assert [
        r for r, content in found if JSON in content and "$ref" not in content[JSON]["schema"]
    ] == []


def test_real_answers_fit_their_models_with_no_undeclared_key(service, study, tmp_path):
    ask = Checked(service.ready().http)
    ask.read(study)
    for route in ("/v1/experiments", "/v1/catalog", "/v1/recipes", "/v1/me", "/healthz", "/readyz"):
        ask("GET", route)
    ask("GET", "/v1/figures", params={"experiment": study["id"]})
    ask("GET", "/v1/figures/{kind}", params={"experiment": study["id"]})
    ask("POST", "/v1/sql", json={"query": "SELECT * FROM runs LIMIT 3"})

    spec = tiny("training.epochs=1", "scenario.tasks=2", "evaluation.metrics=[ece]")
    measured = service.finish(spec)
    ask.read(measured)
    run = measured["runs"][0]["id"]
    assert ask("GET", "/v1/runs/{id}/scalars", run)["items"]
    ask("POST", "/v1/runs/{id}/analyses", run, json={"analysis": ["probe"]})
    ask("POST", "/v1/runs/{id}/cancel", run)

    imported = ask("POST", "/v1/imports", content=monitored(tmp_path / "own"))
    ask.read({"id": imported["experiment_id"]})
    ask("GET", "/v1/imports/{uuid}", service.client.run(imported["run_id"])["uuid"])

    ask("PATCH", "/v1/experiments/{id}", imported["experiment_id"], json={"notes": "mine"})
    ask("POST", "/v1/experiments/{id}/prune", imported["experiment_id"], json={"keep": "none"})
    ask("POST", "/v1/code", content=stored_code.pack({"a.py": b""}))
    ask("POST", "/v1/tokens", json={"name": "checked"})
    assert ask("GET", "/v1/tokens")["items"] and ask("GET", "/v1/disk")["items"]

    unfit = tiny("resources.cpus=99")
    ask("POST", "/v1/experiments", json=unfit, params={"dry_run": True})
    waiting = ask("POST", "/v1/experiments", json=unfit)
    assert ask("GET", "/v1/cluster")["queue"]
    ask("POST", "/v1/experiments/{id}/variants", waiting["id"], json={"variants": {"more": {}}})
    for action in ("seeds", "retry", "cancel"):
        ask("POST", "/v1/experiments/{id}/" + action, waiting["id"], json={"seeds": [1]})
    for action in ("retry", "cancel"):
        ask("POST", "/v1/runs/{id}/" + action, waiting["runs"][0]["id"])
    assert ask("POST", "/v1/experiments", json={"dtaa": 1})["status"] == 422
    assert ask("GET", "/v1/runs/{id}", 999_999)["status"] == 404

    assert ask.seen == {route for route, content in answers(ask.document) if JSON in content}


def test_the_first_releases_rows_fit_the_models_too(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "formats/0001/sqlite.db", tmp_path / "stabgap.db")
    with api(Settings(home=tmp_path)) as http:
        ask = Checked(http)
        for experiment in ask("GET", "/v1/experiments")["items"]:
            ask.read(experiment)
    assert ("GET", "/v1/runs/{id}/metrics") in ask.seen
