"""Successive halving: at stated tasks' ends, only a sweep's better variants go on.

Nothing is decided until all of a group have arrived, so timing cannot change who goes on.
"""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

from sqlalchemy import Connection, Row, exists, select, update

from stabgap.spec.expand import groups_of, tuning_of
from stabgap.spec.tuning import Tuning
from stabgap_service.results.classifiers import deciding_classifier, entries
from stabgap_service.store import jobs
from stabgap_service.tables import (
    CANCELLED,
    FAILED,
    HALVED,
    PAUSED,
    SUCCEEDED,
    experiments,
    metrics,
    runs,
)

_Run = Row[*tuple[Any, ...]]


def enter(conn: Connection, experiment_id: int, tuning: Tuning) -> None:
    """Fix a new experiment's groups, and tell its runs where they are first compared."""
    if not tuning.halve_after:
        return
    query = select(runs.c.id, runs.c.overrides).where(runs.c.experiment_id == experiment_id)
    entrants = conn.execute(query).all()
    members: dict[str, list[int]] = defaultdict(list)
    for run, group in zip(entrants, groups_of([run.overrides for run in entrants]), strict=True):
        members[group or ""].append(run.id)
    for group, run_ids in members.items():
        entry = {"halving_group": group, "until_task": tuning.next_stop()}
        conn.execute(update(runs).where(runs.c.id.in_(run_ids)).values(entry))


def waiting(conn: Connection) -> list[int]:
    """The experiments that have a paused run."""
    return list(
        conn.scalars(select(runs.c.experiment_id).where(runs.c.status == PAUSED).distinct())
    )


def advance(conn: Connection, experiment_id: int) -> None:
    own = runs.c
    columns = own.id, own.variant, own.overrides, own.status, own.until_task
    classifiers = own.spec["evaluation", "classifiers"].label("classifiers")
    query = select(*columns, classifiers, (runs.c.status == PAUSED).label("paused")).where(
        own.until_task.is_not(None)
    )
    found = conn.execute(query.where(own.experiment_id == experiment_id).order_by(own.id)).all()
    rungs: dict[tuple[str | None, int], list[_Run]] = defaultdict(list)
    for group, run in zip(groups_of([run.overrides for run in found]), found, strict=True):
        if run.status not in (SUCCEEDED, CANCELLED):
            rungs[group, run.until_task].append(run)
    posted = conn.scalar(select(experiments.c.spec).filter_by(id=experiment_id))
    for (_, task), members in rungs.items():
        if all(run.paused or run.status == FAILED for run in members):
            _decide(conn, members, task, tuning_of(posted))


def _decide(conn: Connection, members: list[_Run], task: int, tuning: Tuning) -> None:
    by_variant: dict[str, list[_Run]] = defaultdict(list)
    for run in members:
        by_variant[run.variant].append(run)
    alive = [own for own in by_variant.values() if any(run.paused for run in own)]
    scored = [(fmean(_accuracy(conn, run, task, tuning) for run in own), own) for own in alive]
    scored.sort(key=lambda pair: -pair[0])  # stable, so the earlier variant wins a tie
    kept = math.ceil(round(tuning.keep * len(scored), 9))
    for place, (accuracy, own) in enumerate(scored, 1):
        ids = [run.id for run in own]
        if place <= kept:
            jobs.go_on(conn, ids, tuning.next_stop(task))
        else:
            standing = f"its validation ACC of {accuracy:.1%} came {place} of {len(scored)}"
            why = f"stopped after task {task}, where {standing}; `retry --run` continues it"
            jobs.halve(conn, ids, why)


def _accuracy(conn: Connection, run: _Run, task: int, tuning: Tuning) -> float:
    """A seed that failed counts as 0, since the others alone would flatter its variant."""
    if not run.paused:
        return 0
    label = deciding_classifier(entries(run.classifiers), tuning.classifier)
    key = {"run_id": run.id, "task": task, "classifier": label, "cadence": "epoch"}
    return conn.scalar(select(metrics.c.acc).filter_by(task_end=True, **key)) or 0


_sibling = runs.alias()
STOPPED = (runs.c.status == HALVED) | (
    runs.c.until_task.is_not(None)
    & exists().where(
        _sibling.c.experiment_id == runs.c.experiment_id,
        _sibling.c.variant == runs.c.variant,
        _sibling.c.status == HALVED,
    )
)
"""Runs that were halved, and those that had failed when the rest of their variant was."""
