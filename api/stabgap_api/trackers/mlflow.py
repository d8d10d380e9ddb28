"""Copying to an MLflow tracking store or server."""

import os
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from stabgap.spec.keys import as_text
from stabgap_api.trackers.copying import Curves, HeldCurve, TrackedRun

_KEY = "stabgap.run"
_ENDINGS = {"succeeded": "FINISHED", "failed": "FAILED"}
_ENDINGS |= dict.fromkeys(("cancelled", "halved", "incomplete"), "KILLED")
_LONGEST_PARAMETER = 6000


class MlflowTracker:
    def __init__(self, uri: str | None) -> None:
        self._uri = uri
        self.lock_folder = Path(tempfile.gettempdir(), f"stabgap-sync-{os.getuid()}")

    @cached_property
    def _client(self) -> MlflowClient:
        """Connect only once the lock is held, since that may create MLflow's tables."""
        return MlflowClient(self._uri)

    def held(self, run: TrackedRun) -> Mapping[str, HeldCurve]:
        run_id, held = self._run_id(run), {}
        for name in self._client.get_run(run_id).data.metrics:
            points = self._client.get_metric_history(run_id, name)
            in_order = sorted(points, key=lambda point: point.timestamp)
            held[name] = HeldCurve.of([(point.step, point.value) for point in in_order])
        return held

    def add(self, run: TrackedRun, curves: Curves, start: Mapping[str, int]) -> None:
        # MLflow drops a point that equals another in time, update and value.
        created_ms = int(1000 * run.created_at.timestamp())
        points = [
            Metric(name, value, created_ms + place, update)
            for name, curve in curves.items()
            for place, (update, value) in enumerate(curve[start[name] :], start[name])
        ]
        settings = [Param(k, as_text(v)[:_LONGEST_PARAMETER]) for k, v in run.settings.items()]
        run_id = self._run_id(run)
        self._client.log_batch(run_id, points, settings)
        self._client.update_run(run_id, _ENDINGS.get(run.status, "RUNNING"))

    def remove(self, run: TrackedRun) -> None:
        self._client.delete_run(self._run_id(run))

    def _run_id(self, run: TrackedRun) -> str:
        client = self._client
        found = client.get_experiment_by_name(run.experiment)
        experiment = found.experiment_id if found else client.create_experiment(run.experiment)
        same = client.search_runs([experiment], f"tags.`{_KEY}` = '{run.key}'")
        copy = same[0] if same else client.create_run(experiment, None, {_KEY: run.key}, run.name)
        return str(copy.info.run_id)
