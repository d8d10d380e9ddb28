"""The figures that stand for a run in a list, chosen as a report chooses them.

A report reads only succeeded runs, and all of their rows. Lists are polled while runs train, so
they read much less.
"""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, Text, case, exists, func, select

from stabgap_service.results.classifiers import deciding_classifier, entries, shown_names
from stabgap_service.results.reading import of_runs
from stabgap_service.store import schemas
from stabgap_service.store.experiments import tuning_classifier
from stabgap_service.tables import experiments, metrics, runs, switches

_HAS_STEP_SERIES = exists().where(
    metrics.c.run_id == runs.c.id, metrics.c.cadence == "step", ~metrics.c.task_end
)
# As text, since an imported run's spec may hold anything.
_SETTINGS = select(
    runs.c.id,
    runs.c.spec["evaluation", "predictor"].as_string().cast(Text),
    runs.c.spec["evaluation", "from_task"].as_string().cast(Text),
    case((_HAS_STEP_SERIES, "step"), else_="epoch"),
)


def with_scores(conn: Connection, found: Sequence[schemas.RunRow]) -> list[schemas.ListedRun]:
    """Give each run its `predictor`, and each classifier in its `latest` a `name` and `drop`."""
    listed: dict[int, schemas.ListedRun] = {run["id"]: {**run, "predictor": None} for run in found}
    scored = [run["id"] for run in found if run["latest"]]
    tuned_by = _tuning_classifiers(conn, {listed[run_id]["experiment_id"] for run_id in scored})
    by_window = defaultdict[tuple[str, int], list[int]](list)
    for run_id, predictor, stated_task, series in of_runs(conn, _SETTINGS, runs.c.id, scored):
        run = listed[run_id]
        latest = run["latest"] or {}
        run["predictor"] = _deciding(latest, predictor, tuned_by[run["experiment_id"]])
        for label, name in shown_names(latest).items():
            latest[label]["name"] = name
        from_task = int(stated_task) if stated_task and stated_task.isdecimal() else 1
        by_window[series, from_task].append(run_id)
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


def _deciding(
    latest: dict[str, schemas.Latest], predictor: str | None, tuned_by: str | None
) -> str:
    """Return the deciding classifier or, while that has not been scored, the first that has."""
    labels = sorted(latest, key=lambda label: (latest[label].get("place", 0), label))
    wanted = deciding_classifier(entries(labels), predictor, tuned_by)
    return wanted if wanted in latest else labels[0]
