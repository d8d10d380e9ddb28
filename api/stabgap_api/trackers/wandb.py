"""Copying to Weights & Biases, online or offline."""

import json
import os
import secrets
import shutil
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import wandb

from stabgap.atomic import replacing
from stabgap.formats.upgrade import wandb_record
from stabgap_api.trackers.copying import Curves, HeldCurve, TrackedRun


class WandbTracker:
    """An offline run cannot be asked what it holds, so a file beside W&B's keeps a record."""

    def __init__(self, project: str | None) -> None:
        self._project = project or os.environ.get("WANDB_PROJECT") or "stabgap"
        self._root = Path(os.environ.get("WANDB_DIR", "."), "wandb")
        self._records = self.lock_folder = self._root / "stabgap" / self._project

    def held(self, run: TrackedRun) -> Mapping[str, HeldCurve]:
        return {name: HeldCurve(*held) for name, held in self._record(run)["curves"].items()}

    def add(self, run: TrackedRun, curves: Curves, start: Mapping[str, int]) -> None:
        rows: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
        for name, curve in curves.items():
            for update, alike in groupby(curve[start[name] :], lambda point: point[0]):
                for repeat, (_, value) in enumerate(alike):
                    rows[update, repeat][name] = value
        if not rows:
            return
        # This machine's load and files have nothing to do with the run.
        settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, silent=True)
        with wandb.init(
            project=self._project,
            id=self._record(run)["id"],
            name=run.name,
            group=run.experiment,
            config=run.settings,
            resume="allow",
            settings=settings,
        ) as target:
            target.define_metric("*", step_metric="update")
            for (update, _), values in sorted(rows.items()):
                target.log(values | {"update": update})
            record = {"id": target.id, "online_path": None if target.offline else target.path}
        self._save(run, record | {"curves": {name: HeldCurve.of(curves[name]) for name in curves}})

    def remove(self, run: TrackedRun) -> None:
        record = self._record(run)
        for folder in self._root.glob(f"offline-run-*-{record['id']}"):
            shutil.rmtree(folder)
        # W&B never gives a deleted run's id to another.
        self._save(run, {"id": f"{run.key}-{secrets.token_hex(4)}", "curves": {}})
        if path := record.get("online_path"):
            wandb.Api().run(path).delete()

    def _record(self, run: TrackedRun) -> dict[str, Any]:
        file = self._records / f"{run.key}.json"
        if not file.exists():
            return {"id": run.key, "curves": {}}
        return wandb_record(json.loads(file.read_text()), run.key)

    def _save(self, run: TrackedRun, record: dict[str, Any]) -> None:
        with replacing(self._records / f"{run.key}.json") as draft:
            draft.write_text(json.dumps(record))
