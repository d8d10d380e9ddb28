"""Store runs in every state that format 0002 spelled otherwise. Run it with commit 706ea9f."""

import json
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import stabgap_migrations
from formats.contents import contents
from stabgap_service.db.backups import backup
from support.postgres import Postgres, programs
from support.processes import until
from support.runs import Gate, tiny
from support.service import Service

LOSSES = "SELECT value FROM losses WHERE run_id = 1 ORDER BY task, epoch, term"


def fill(service):
    """Runs 1 to 5 are paused, interrupted, halved, halved and succeeded.

    Run 6 has a CKA against run 5, and run 7 came from a folder that had not ended.
    """
    gate = Gate(service.folder)
    sweep = {"training.lr": [0.1, 1e-6], "method.gate": ["", "gate"]}
    tuned = tiny(
        *("data.validation=0.2", "evaluation.split=validation", "keep_weights=last"),
        method="gated",
        variants={"tuned": {"sweep": sweep}, "plain": {}},
        tuning={"halve_after": [1, 2]},
    )
    service.client.submit(tuned)
    gate.reached()
    service.run_when(1, lambda run: run["reason_code"] == "comparing" and run["attempt"] == 2)
    assert service.ended(5)["status"] == "succeeded"
    service.finish(tiny("scenario.stop_after_task=1", seeds=[1]))
    assert service.cli("analyze", "--run", 6, "--against", 5).returncode == 0

    spec = json.dumps(tiny("scenario.stop_after_task=2", "keep_weights=none"))
    assert service.cli("train", "-", "--out", "out", input=spec).returncode == 0
    (events,) = service.folder.glob("out/**/events.jsonl")
    lines = events.read_text().splitlines(keepends=True)
    events.write_text("".join(lines[: len(lines) // 2]))
    service.cli("import", "out")
    assert service.client.run(7)["reason_code"] == "unfinished"
    until(lambda: not service.rows("SELECT * FROM sweeps"))
    return gate


def store(kind, stated, target):
    with tempfile.TemporaryDirectory() as folder, closing(Service(folder, **stated)) as service:
        gate = fill(service.start())
        service.stop()
        with service.database.write() as conn:
            conn.exec_driver_sql("UPDATE service SET nodes = NULL")
        if kind == "sqlite":
            backup(service.database, target / "sqlite.db")
        else:
            options = ["--format=custom", "--no-owner", "--no-acl", f"--file={target}/{kind}.dump"]
            subprocess.run([programs() / "pg_dump", *options, stated["database_url"]], check=True)
        shutil.copytree(service.home / "artifacts", target / "artifacts", dirs_exist_ok=True)
        tables = contents(service.database)

        gate.open()
        assert service.start().ended(1)["status"] == "succeeded"
        losses = [row["value"] for row in service.rows(LOSSES)]
        expected = {"tables": tables, "losses_of_the_paused_run_at_its_end": losses}
        (target / f"{kind}.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    assert stabgap_migrations.HEAD == "0002"
    (target := Path(__file__).with_name("0002-states")).mkdir()
    store("sqlite", {}, target)
    with closing(Postgres()) as server:
        store("postgresql", server.new_database(), target)
