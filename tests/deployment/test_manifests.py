"""The Dockerfile, the compose file and KubeRay's manifest agree with each other and the code."""

import re
from importlib.metadata import version
from pathlib import Path

import yaml

import stabgap

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
CLUSTER, API, _ = yaml.safe_load_all((ROOT / "deploy" / "kuberay.yaml").read_text())
HEAD, WORKER = CLUSTER["spec"]["headGroupSpec"], *CLUSTER["spec"]["workerGroupSpecs"]


def test_the_images_pg_dump_can_dump_the_compose_files_server():
    server = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["postgres"]
    (client,) = re.findall(r"postgresql-client-(\d+)", DOCKERFILE)
    assert int(client) >= int(server["image"].removeprefix("postgres:"))


def test_the_kuberay_example_names_the_tested_ray_and_this_release():
    assert (CLUSTER["kind"], CLUSTER["spec"]["rayVersion"]) == ("RayCluster", version("ray"))
    pods = [owner["template"]["spec"] for owner in (HEAD, WORKER, API["spec"])]
    containers = [
        container for pod in pods for container in pod["containers"] + pod.get("initContainers", [])
    ]
    assert {container["image"] for container in containers} == {f"stabgap:{stabgap.__version__}"}


def test_a_workers_init_container_gets_the_token_and_its_user_the_volume():
    pod = WORKER["template"]["spec"]
    assert {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN"} <= {e["name"] for e in pod["containers"][0]["env"]}
    assert f"\nUSER {pod['securityContext']['fsGroup']}\n" in DOCKERFILE
