"""Store what this release writes, for every later one to open: each database, and its files."""

import json
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import stabgap_migrations
from formats.contents import contents
from stabgap_service.db.schema import backup
from support.postgres import Postgres, programs
from support.processes import until
from support.runs import Gate, tiny
from support.service import Service


def fill(service):
    """A succeeded run with every analysis, and one cancelled in the middle of task 2."""
    first = tiny(
        "evaluation.first_steps=auto",
        "scenario.stop_after_task=2",
        "evaluation.metrics=[ece]",
        analysis=["probe", "tsne"],
    )
    assert service.finish(first | {"tags": ["é"]})["status"] == "succeeded"
    assert service.cli("analyze", 1, "-a", "cka").returncode == 0
    gate = Gate(service.folder)
    gate.spec["method"]["gate"] = "gate"
    stateful = [{"name": "head", "weights": "ema", "label": "ema"}, "nmc", "sdc"]
    gate.spec["evaluation"] = {"classifiers": stateful, "first_steps": 0}
    gate.hold(service)
    service.client.cancel(2)
    until(lambda: not service.rows("SELECT * FROM sweeps"))


def store(kind, stated, target):
    with tempfile.TemporaryDirectory() as folder, closing(Service(folder, **stated)) as service:
        fill(service.start())
        service.stop()
        with service.database.write() as conn:
            conn.exec_driver_sql("UPDATE service SET nodes = NULL")
        if kind == "sqlite":
            backup(service.database, target / "sqlite.db")
        else:
            options = ["--format=custom", "--no-owner", "--no-acl", f"--file={target}/{kind}.dump"]
            subprocess.run([programs() / "pg_dump", *options, stated["database_url"]], check=True)
        (target / f"{kind}.json").write_text(
            json.dumps(contents(service.database), indent=1) + "\n"
        )
        shutil.copytree(service.home / "artifacts", target / "artifacts", dirs_exist_ok=True)


if __name__ == "__main__":
    (target := Path(__file__).with_name(stabgap_migrations.HEAD)).mkdir()
    store("sqlite", {}, target)
    with closing(Postgres()) as server:
        store("postgresql", server.new_database(), target)
