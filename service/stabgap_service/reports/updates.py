"""Where a whole step series ends, and what its evaluations at epochs' ends alone would show."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from sqlalchemy import Connection, and_, case, func, literal_column, select

from stabgap.metrics import COLUMNS
from stabgap_service.reports.reading import in_batches, of_runs
from stabgap_service.tables import metrics, task_metrics

_LEAST_FALL = 0.01
_Series = tuple[int, str]
"""A run and a classifier."""


def last_rows(
    conn: Connection, ids: list[int]
) -> Iterator[tuple[int, str, int, dict[str, float | None]]]:
    """Each run and classifier, its last task, and its values, with `fall` and `fall_by_epoch`."""
    own = metrics.c
    query = select(own.run_id, own.classifier, own.task, *(own[name] for name in COLUMNS))
    # `task_end` stands bare, since SQLite would not match `task_end = 1` with its partial index.
    query = query.where(own.cadence == "step", literal_column("task_end")).order_by(own.task)
    last = {(run, label): rest for run, label, *rest in of_runs(conn, query, own.run_id, ids)}
    by_epoch = _by_epoch(conn, ids)
    for series, (task, *stored) in last.items():
        values = dict(zip(COLUMNS, stored, strict=True)) | {"fall": None, "fall_by_epoch": None}
        if (old := by_epoch.get(series)) and values["min_acc"] is not None:
            learned, lowest = (fmean(column) for column in zip(*old, strict=True))
            values |= {"fall": learned - values["min_acc"], "fall_by_epoch": learned - lowest}
        yield *series, task, values


def missed(fall: float | None, by_epoch: float | None) -> float | None:
    """All of it, where epochs' ends show no fall."""
    if fall is None or by_epoch is None or fall < _LEAST_FALL:
        return None
    return 1 - max(by_epoch, 0) / fall


def _by_epoch(conn: Connection, ids: list[int]) -> dict[_Series, list[tuple[float, float]]]:
    """Each old task's accuracy at its own end, and its lowest at a later epoch's end.

    Both are from the step series, since the epoch series scores other images.
    """
    found, own, each = defaultdict(list), metrics.c, task_metrics.c
    keys = ("run_id", "cadence", "classifier", "task", "epoch")
    for batch in in_batches(ids):
        ends = (
            select(
                *(own[key] for key in keys),
                func.max(own.step).label("step"),
                func.count(case((own.task_end, 1))).label("task_ends"),
            )
            .where(own.run_id.in_(batch), own.cadence == "step")
            .group_by(*(own[key] for key in keys))
            .subquery()
        )
        at_its_end = and_(each.task == each.eval_task, ends.c.task_ends > 0)
        learned = func.min(case((at_its_end, each.acc)))
        lowest = func.min(case((each.task > each.eval_task, each.acc)))
        query = select(each.run_id, each.classifier, learned, lowest)
        query = query.join_from(
            ends, task_metrics, and_(*(each[key] == ends.c[key] for key in (*keys, "step")))
        ).group_by(each.run_id, each.classifier, each.eval_task)
        for run, label, *pair in conn.execute(query):
            if None not in pair:
                found[run, label].append((pair[0], pair[1]))
    return found
