"""The figures that stand for a run in a list, chosen as a report chooses them.

A report reads only succeeded runs, and all of their rows. Lists are polled while runs train, so
they read much less.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, case, exists, func, select

from stabgap_service.results.classifiers import deciding_classifier, entries, shown_names
from stabgap_service.results.reading import of_runs
from stabgap_service.store import schemas
from stabgap_service.store.experiments import tuning_classifier
from stabgap_service.tables import experiments, metrics, runs, switches

_HAS_STEP_SERIES = exists().where(
    metrics.c.run_id == runs.c.id, metrics.c.cadence == "step", ~metrics.c.task_end
)
_SETTINGS = select(
    runs.c.id,
    runs.c.experiment_id,
    runs.c.spec["evaluation"],
    case((_HAS_STEP_SERIES, "step"), else_="epoch"),
)


def with_scores(conn: Connection, found: Sequence[schemas.RunRow]) -> list[schemas.ListedRun]:
    """Give each run its `predictor`, and each classifier in its `latest` a `name` and `drop`."""
    listed: dict[int, schemas.ListedRun] = {run["id"]: {**run, "predictor": None} for run in found}
    scored = [run["id"] for run in found if run["latest"]]
    tuned_by = _tuning_classifiers(conn, {listed[run_id]["experiment_id"] for run_id in scored})
    by_window: dict[tuple[str, int], list[int]] = {}
    for run_id, experiment_id, stated, series in of_runs(conn, _SETTINGS, runs.c.id, scored):
        run, evaluation = listed[run_id], stated if isinstance(stated, dict) else {}
        latest = run["latest"] or {}
        run["predictor"] = _predictor(latest, evaluation, tuned_by[experiment_id])
        for label, name in shown_names(latest).items():
            latest[label]["name"] = name
        by_window.setdefault((series, evaluation.get("from_task", 1)), []).append(run_id)
    switch = switches.c
    drops = select(switch.run_id, switch.classifier, func.avg(switch.before - switch.lowest))
    for (series, from_task), ids in by_window.items():
        query = drops.where(switch.cadence == series, switch.task >= from_task)
        query = query.group_by(switch.run_id, switch.classifier)
        for run_id, label, drop in of_runs(conn, query, switch.run_id, ids):
            if scores := (listed[run_id]["latest"] or {}).get(label):
                scores["drop"] = drop
    return list(listed.values())


def _tuning_classifiers(conn: Connection, ids: set[int]) -> dict[int, str | None]:
    query = select(experiments.c.id, experiments.c.spec)
    posted = of_runs(conn, query, experiments.c.id, list(ids))
    return {experiment_id: tuning_classifier(spec) for experiment_id, spec in posted}


def _predictor(
    latest: dict[str, schemas.Latest], evaluation: dict[str, Any], tuned_by: str | None
) -> str:
    """Return the deciding classifier or, while that has not been scored, the first that has."""
    listed = entries(evaluation.get("classifiers"))
    label = deciding_classifier(listed, evaluation.get("predictor"), tuned_by)
    if label in latest:
        return label
    return min(latest, key=lambda other: (latest[other].get("place", 0), other))
