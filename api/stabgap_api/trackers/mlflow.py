"""An MLflow tracking store or server."""

from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from stabgap.spec.keys import as_text
from stabgap_api.trackers.copying import Run, Series

_KEY = "stabgap.run"
_ENDINGS = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
_LONGEST_PARAMETER = 6000


class Tracker:
    def __init__(self, place: str | None) -> None:
        self._client = MlflowClient(place)

    def held(self, run: Run) -> Mapping[str, int]:
        own = self._run_id(run)
        names = self._client.get_run(own).data.metrics
        return {name: len(self._client.get_metric_history(own, name)) for name in names}

    def add(self, run: Run, series: Series) -> None:
        # MLflow drops a point that equals another in time, update and value.
        start = int(1000 * run.created_at.timestamp())
        points = [
            Metric(name, point.value, start + point.place, point.update)
            for name, own in series.items()
            for point in own
        ]
        settings = [Param(k, as_text(v)[:_LONGEST_PARAMETER]) for k, v in run.settings.items()]
        self._client.log_batch(own := self._run_id(run), points, settings)
        self._client.update_run(own, _ENDINGS.get(run.status, "RUNNING"))

    def _run_id(self, run: Run) -> str:
        client = self._client
        found = client.get_experiment_by_name(run.experiment)
        experiment = found.experiment_id if found else client.create_experiment(run.experiment)
        same = client.search_runs([experiment], f"tags.`{_KEY}` = '{run.key}'")
        own = same[0] if same else client.create_run(experiment, None, {_KEY: run.key}, run.name)
        return str(own.info.run_id)
