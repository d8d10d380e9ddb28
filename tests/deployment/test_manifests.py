"""The Dockerfile, the compose file and KubeRay's manifest agree with each other and the code."""

import re
from importlib.metadata import version
from pathlib import Path

import yaml
from packaging.requirements import Requirement

import stabgap
from stabgap.data.cache import cache_folder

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


def test_a_workers_caches_are_on_a_volume_that_outlives_it(monkeypatch):
    for name in ("STABGAP_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", re.search(r"^WORKDIR (.*)", DOCKERFILE, re.MULTILINE)[1])
    pod = WORKER["template"]["spec"]
    mounts = {mount["mountPath"]: mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
    claims = {volume["name"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume}
    assert mounts[str(cache_folder().parent)] in claims


def test_the_constraints_allow_torchs_build_for_another_cuda():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {pin.name: pin for pin in map(Requirement, (x for x in lines if x[0] != "#"))}
    assert not [name for name in pins if name.startswith(("cuda-", "nvidia-"))]
    for name in ("torch", "torchvision"):
        (pinned,) = pins[name].specifier
        assert f"{pinned.version}+cu126" in pins[name].specifier
