import os
import subprocess

import pytest

from support.processes import BIN, free_port
from support.runs import tiny

pytestmark = pytest.mark.slow


def test_schemathesis_finds_no_server_error(start_service, backend, tmp_path):
    service = start_service(**backend)
    spec = tiny("evaluation.first_steps=2", analysis=["probe"], seeds=[0, 1])
    assert service.finish(spec)["status"] == "succeeded"
    # Generated specs are to be checked and stored, not trained.
    service.stop()
    service.env["STABGAP_RAY_ADDRESS"] = f"127.0.0.1:{free_port()}"
    service.start()
    command = [BIN / "schemathesis", "run", f"{service.url}/openapi.json", "--seed=0", "-n", "25"]
    command += ["-H", f"Authorization: Bearer {service.token}", "--checks=not_a_server_error"]
    command += ["--phases=examples,coverage,fuzzing", "--request-timeout=120"]
    command += ["--suppress-health-check=all"]
    # A stream ends only with its run, so streams come before anything is queued, and deleting
    # comes last. /readyz answers 503 without Ray, as it should.
    events = "/v1/runs/{id}/events"
    middle = [f"--exclude-path={events}", "--exclude-path=/readyz", "--exclude-method=DELETE"]
    rounds = ([f"--include-path={events}"], middle, ["--include-method=DELETE"])
    # It knows no archives, so /v1/imports and /v1/code get arbitrary bytes.
    (tmp_path / "tar_hook.py").write_text(
        "import schemathesis\n"
        "schemathesis.serializer.alias('application/x-tar', 'application/octet-stream')\n"
        "schemathesis.serializer.alias('application/zip', 'application/octet-stream')\n"
    )
    options = {"cwd": tmp_path, "env": os.environ | {"SCHEMATHESIS_HOOKS": "tar_hook"}}
    for chosen in rounds:
        done = subprocess.run([*command, *chosen], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout[-6000:]
    assert '"level": "error"' not in service.log.read_text()
