"""Ray away, of another version, and growing from no nodes."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from faults.checks import finishes_whole
from stabgap_workers.node import joined_node
from support.cluster import Cluster
from support.processes import until
from support.runs import tiny

pytestmark = pytest.mark.slow
FAKE_HEAD = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"


def test_the_api_outlives_the_head_and_the_run_resumes_on_a_new_cluster(start_service, gate):
    with closing(Cluster()) as cluster:
        service = start_service(environment=cluster.secret, ray_address=cluster.address)

        def says_unreachable():
            ready, state = (service.http.get(path) for path in ("/readyz", "/v1/cluster"))
            said = "unreachable" in ready.text and "unreachable" in state.json()["reason"]
            return ready.status_code == 503 and said

        until(says_unreachable)
        cluster.start_head()
        cluster.add_worker()
        run_id, _ = gate.hold(service)
        cluster.head.kill()
        until(says_unreachable)
        assert len(service.client.metrics(run_id)) == 3 * (4 + 2)
        later = service.submit(tiny())

        cluster.kill()
        cluster.start_head()
        cluster.add_worker()
        finishes_whole(service, run_id, gate, ["lost", "succeeded"])
        assert service.ended(later)["status"] == "succeeded"


def test_nodes_that_join_at_once_on_one_machine_share_no_sockets():
    with closing(Cluster()) as cluster, ThreadPoolExecutor() as pool:
        cluster.start_head()

        def join(name):
            (scratch := cluster.folder / name).mkdir()
            with joined_node(scratch, cluster.address, ["--num-cpus=0"], cluster.env) as node:
                joined = node.is_up() and (scratch / "session_latest/sockets/raylet").exists()
                node.stop()
            return joined

        assert list(pool.map(join, "ab")) == [True, True]


def test_another_version_of_ray_is_named(start_service, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif '--head' in sys.argv:\n    import ray\n    ray.__version__ = '2.0.0'\n"
    )
    with closing(Cluster({"PYTHONPATH": str(tmp_path)})) as cluster:
        cluster.start_head()
        service = start_service(environment=cluster.secret, ray_address=cluster.address)
        until(lambda: "2.0.0" in service.http.get("/readyz").text, "the reason")
        assert "version" in service.http.get("/v1/cluster").json()["reason"].lower()
        assert service.client.run(service.submit(tiny()))["status"] == "queued"


def test_the_autoscaler_goes_from_no_nodes_and_back(start_service, gate, tmp_path):
    provider = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    node = {"resources": {"CPU": 1, "GPU": 1, "object_store_memory": 80 << 20}, "node_config": {}}
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 0.05,
        "provider": {"type": "external", "module": provider, "head_node_id": FAKE_HEAD}
        | dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "launch_multiple"], True)
        | {"disable_launch_config_check": True},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": node | {"min_workers": 0, "max_workers": 2},
        },
    }
    steps = ("initialization", "setup", "head_setup", "worker_setup")
    steps += ("head_start_ray", "worker_start_ray")
    config |= {f"{step}_commands": [] for step in steps}
    config |= {"auth": {}, "file_mounts": {}, "cluster_synced_files": []}
    environment = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    environment |= {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD}
    environment |= {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD}
    with closing(Cluster(environment)) as cluster:
        config["provider"]["gcs_address"] = cluster.address
        (tmp_path / "scaling.yaml").write_text(json.dumps(config))
        cluster.start_head(f"--autoscaling-config={tmp_path}/scaling.yaml")
        service = start_service(
            environment=cluster.secret, ray_address=cluster.address, idle_seconds=1, fake_gpus=True
        )

        def gpus():
            return service.http.get("/v1/cluster").json()["resources"]["gpus"]

        assert service.ready() and gpus() == 0
        gate.spec["resources"]["gpus"] = 1
        experiment = service.client.submit(gate.spec | {"seeds": [0, 1, 2]})
        until(lambda: service.client.experiment(experiment)["counts"]["running"] == 2, "two nodes")
        assert gpus() == 2
        gate.open()
        assert service.client.wait(experiment, timeout=300)["status"] == "succeeded"
        until(lambda: gpus() == 0 and service.http.get("/readyz").is_success, "no nodes")
