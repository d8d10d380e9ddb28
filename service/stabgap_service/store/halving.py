"""Successive halving: at the ends of stated tasks, only the better variants of a group go on.

Groups are fixed at submission, and nothing is decided until all of a group have arrived. So timing
cannot change which variants go on.
"""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

from sqlalchemy import Connection, Row, exists, select, update

from stabgap.spec.expand import Tuning, groups_of, tuning_of
from stabgap_service.results.classifiers import deciding_classifier, entries
from stabgap_service.results.conditions import about_data, qualifiers, read_setups
from stabgap_service.store import jobs
from stabgap_service.tables import ACTIVE, FAILED, HALVED, PAUSED, experiments, metrics, runs

_Competitor = Row[*tuple[Any, ...]]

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


def enter(conn: Connection, experiment_id: int, tuning: Tuning) -> None:
    """Fix a new experiment's groups, and tell its runs where they are first compared."""
    if not tuning.halve_after:
        return
    query = select(runs.c.id, runs.c.overrides).where(runs.c.experiment_id == experiment_id)
    entrants = conn.execute(query).all()
    names = groups_of([run.overrides for run in entrants])
    # Accuracies on different data say nothing of which variant is better.
    setups = read_setups(conn, [run.id for run in entrants])
    data_words = qualifiers([about_data(setups[run.id].settings) for run in entrants])
    members: dict[str, list[int]] = defaultdict(list)
    for run, name, words in zip(entrants, names, data_words, strict=True):
        members[f"{name or ''} {words}".strip()].append(run.id)
    for group, run_ids in members.items():
        entry = {"halving_group": group, "until_task": tuning.next_stop()}
        conn.execute(update(runs).where(runs.c.id.in_(run_ids)).values(entry))


def waiting(conn: Connection) -> list[int]:
    """Return the experiments that have a paused run."""
    paused = select(runs.c.experiment_id).where(runs.c.status == PAUSED)
    return list(conn.scalars(paused.distinct()))


def advance(conn: Connection, experiment_id: int) -> None:
    """Compare each group of the experiment whose runs have all arrived at its next task."""
    evaluation = runs.c.spec["evaluation"].label("evaluation")
    query = (
        select(*runs.c["id", "variant", "status", "halving_group", "until_task"], evaluation)
        .where(runs.c.experiment_id == experiment_id, runs.c.until_task.is_not(None))
        .where(runs.c.status.in_([*ACTIVE, FAILED]))
    )
    groups: dict[str, list[_Competitor]] = defaultdict(list)
    for run in conn.execute(query.order_by(runs.c.id)):
        groups[run.halving_group].append(run)
    tuning = tuning_of(conn.scalar(select(experiments.c.spec).filter_by(id=experiment_id)))
    for group in groups.values():
        # The earliest task, so that the others wait for a retried run that has fallen behind.
        task = min((run.until_task for run in group if run.status != FAILED), default=None)
        members = [run for run in group if run.until_task == task]
        if task and all(run.status in (PAUSED, FAILED) for run in members):
            _decide(conn, members, task, tuning)


def _decide(conn: Connection, members: list[_Competitor], task: int, tuning: Tuning) -> None:
    by_variant: dict[str, list[_Competitor]] = defaultdict(list)
    for run in members:
        by_variant[run.variant].append(run)
    scores = {
        variant: fmean(_accuracy(conn, run, task, tuning) for run in seeds)
        for variant, seeds in by_variant.items()
        if any(run.status == PAUSED for run in seeds)
    }
    # The sort is stable, so the earlier variant wins a tie.
    ranking = sorted(scores, key=lambda variant: -scores[variant])
    kept = math.ceil(round(tuning.keep * len(ranking), 9))
    for place, variant in enumerate(ranking, 1):
        run_ids = [run.id for run in by_variant[variant]]
        if place <= kept:
            jobs.go_on(conn, run_ids, tuning.next_stop(task))
        else:
            why = (
                f"stopped after task {task}, where its validation ACC of {scores[variant]:.1%} "
                f"ranked {place} of {len(ranking)}; `stabgap retry --run ID` trains it to the end"
            )
            jobs.halve(conn, run_ids, why)


def _accuracy(conn: Connection, run: _Competitor, task: int, tuning: Tuning) -> float:
    """A seed that failed counts as 0, since the others alone would flatter its variant."""
    if run.status == FAILED:
        return 0
    listed, predictor = entries(run.evaluation.get("classifiers")), run.evaluation.get("predictor")
    label = deciding_classifier(listed, predictor, tuning.classifier)
    key = {"run_id": run.id, "task": task, "classifier": label, "cadence": "epoch"}
    return conn.scalar(select(metrics.c.acc).filter_by(task_end=True, **key)) or 0
