"""docker-compose.yml's own commands and environment, as local processes."""

import json
import os
import re
import secrets
import shutil
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import stabgap
from support.cluster import RAY, Cluster
from support.processes import clean_environment, free_port, kill_all, marked, until
from support.runs import tiny

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SECRETS = re.findall(r"^(\w+)=$", (ROOT / ".env.example").read_text(), re.MULTILINE)


@pytest.fixture
def compose(need):
    program = need(shutil.which("docker-compose"), "docker-compose")

    def config(values):
        words = ["--env-file", os.devnull, "--profile", "gpu", "config", "--format", "json"]
        options = {"env": clean_environment() | values, "capture_output": True, "text": True}
        return subprocess.run([program, *words], cwd=ROOT, **options)

    return config


def test_no_secret_has_a_default_and_only_the_api_is_published(compose):
    given = dict.fromkeys(SECRETS, "x")
    assert len(given) == 4
    for name in given:
        refused = compose(given | {name: ""})
        assert refused.returncode and name in refused.stderr
    services = json.loads(compose(given).stdout)["services"]
    assert [name for name, described in services.items() if "ports" in described] == ["api"]
    assert [name for name, described in services.items() if "healthcheck" not in described] == [
        "migrate"
    ]
    assert "container_name" not in services["worker"]  # which would forbid --scale
    for name in ("worker", "gpu-worker", "ray-head"):
        assert not any("postgres" in value for value in services[name]["environment"].values())
    assert re.search(r"^USER (?!root)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


def test_the_services_run_an_experiment(compose, postgres, tmp_path):
    given = {name: secrets.token_hex(16) for name in SECRETS}
    given["STABGAP_DB_PASSWORD"] = postgres.password
    text, port, mark = compose(given).stdout, free_port(), secrets.token_hex(8)
    database = postgres.new_database()["database_url"].partition("@")[2]
    with ExitStack() as stack:
        # Lends its port, and the variables that keep Ray on loopback.
        ray = stack.enter_context(closing(Cluster()))
        stack.callback(kill_all, lambda: marked(mark))
        here = {"postgres:5432/stabgap": database, "ray-head:6379": ray.address}
        here |= {"=6379": f"={ray.port}", "0.0.0.0": "127.0.0.1", '"8000"': f'"{port}"'}
        here |= {":8000/": f":{port}/", '"/srv/': f'"{tmp_path}/'}
        for written, local in here.items():
            assert written in text
            text = text.replace(written, local)
        services = json.loads(text)["services"]

        def start(name, *wrapper, words=None):
            described = services[name]
            env = ray.env | described["environment"] | {"STABGAP_TEST_MARK": mark}
            program, *words = words or described["command"]
            command = [*wrapper, *(RAY if program == "ray" else [program]), *words]
            log = stack.enter_context((tmp_path / f"{name}.log").open("a"))
            return subprocess.Popen(command, env=env, cwd=tmp_path, stdout=log, stderr=log)

        def healthy(name):
            check = services[name]["healthcheck"]["test"][1:]
            until(lambda: start(name, words=check).wait() == 0, f"{name} to be healthy")

        assert start("migrate").wait() == 0, (tmp_path / "migrate.log").read_text()
        start("ray-head")
        healthy("ray-head")
        start("worker")
        healthy("worker")
        # Alone in its PID namespace it sees no raylet, as in a container.
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        start("api", "unshare", *as_root, "--pid", "--fork", "--mount-proc", "--kill-child")
        healthy("api")

        client = stack.enter_context(stabgap.Client(f"127.0.0.1:{port}", given["STABGAP_TOKEN"]))
        assert client.wait(client.submit(tiny()), timeout=400)["status"] == "succeeded"
        assert len(client.sql("SELECT * FROM summary")) == 3
        nodes = client.request("GET", "/v1/cluster").json()["nodes"]
        assert sorted(node["cpus"] > 0 for node in nodes) == [False, False, True]
        assert list((tmp_path / "artifacts").rglob("weights-task3*"))
