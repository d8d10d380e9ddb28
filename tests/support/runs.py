"""Small runs, and what an undisturbed one stores."""

import hashlib
import tempfile
from collections import defaultdict
from pathlib import Path

import psutil
import safetensors.numpy
from sqlalchemy import select

import stabgap
from stabgap.resolve.catalog import load_plugins
from stabgap.spec.rewrite import with_overrides
from stabgap_service.db.database import rows_of
from stabgap_service.store import files
from stabgap_service.tables import metadata
from support.processes import until
from support.service import PLUGIN

TABLES = ("metrics", "task_metrics", "confusion", "losses", "class_metrics", "scalars")
TABLES += ("switches", "drop_parts")
TINY = {
    "data": {"name": "digits", "train_per_class": 32, "test_per_class": 10},
    "scenario": {"tasks": 3},
    "model": {"backbone": "small", "width": 4},
    "memory": {"per_class": 4},
    "training": {"epochs": 4, "batch_size": 64, "checkpoint_seconds": 0},
    "evaluation": {"first_steps": 0},
    "resources": {"cpus": 1},
}
"""Two steps an epoch, so the fifth step of task 2 is in its third epoch."""


def tiny(*overrides, **sections):
    return with_overrides(TINY, overrides) | sections


class Gate:
    """Holds the run of `spec`, which has augmentation and replay on, in the middle of task 2."""

    def __init__(self, folder, name="gate", **options):
        self.file = Path(folder, name)
        self.file.touch()
        method = {"name": "gated", "gate": str(self.file)} | options
        self.spec = tiny("data.augment=crop_flip", "data.pad=1", method=method)

    def reached(self):
        """The actor's process, once it waits."""
        note = self.file.with_suffix(".pid")
        until(note.exists, "a run at the gate")
        process = psutil.Process(int(note.read_text()))
        note.unlink()
        return process

    def hold(self, service):
        """Submit, and return the run's id and actor once all before the gate is in SQL."""
        run_id = service.submit(self.spec)
        actor = self.reached()
        query = "SELECT 1 FROM artifacts WHERE run_id = :id AND task = 2 AND epoch = 2"
        until(lambda: service.rows(query, id=run_id), "the checkpoint before the gate")
        return run_id, actor

    def open(self):
        self.file.unlink(missing_ok=True)


def undisturbed(spec):
    """The rows and final weights of a run in this process."""
    assert not load_plugins([str(PLUGIN)])
    if isinstance(method := spec.get("method"), dict) and "gate" in method:
        spec = spec | {"method": "gated"}
    rows = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for event in stabgap.train(spec, artifacts=folder, device="cpu"):
            if event.kind in ("evaluation", "losses"):
                for name, more in event.data.items():
                    rows[name] += more
            elif event.kind == "artifact":
                last = Path(folder, event.data["path"])
        return _comparable(rows, last.read_bytes())


def stored(service, run_id):
    query = "SELECT * FROM {} WHERE run_id = :id"
    rows = {name: service.rows(query.format(name), id=run_id) for name in TABLES}
    export = service.client.request("GET", f"/v1/runs/{run_id}/export")
    return _comparable(rows, export.content)


def stored_in(database, run_id):
    """The same, with no service up."""
    with database.read() as conn:
        rows = {
            table.name: rows_of(conn, select(table).where(table.c.run_id == run_id))
            for table in map(metadata.tables.get, TABLES)
        }
        last = files.listed(conn, run_id, "weights")[0]["path"]
    return _comparable(rows, Path(database.artifact_root, last).read_bytes())


def _comparable(rows, weights):
    def plain(row):  # SQLite has no booleans
        return sorted(
            (k, int(v) if k == "task_end" else v) for k, v in row.items() if k != "run_id"
        )

    tensors = safetensors.numpy.load(weights).items()
    hashes = {name: hashlib.sha256(tensor.tobytes()).hexdigest() for name, tensor in tensors}
    return {name: sorted(map(plain, rows[name]), key=str) for name in TABLES} | {"weights": hashes}
