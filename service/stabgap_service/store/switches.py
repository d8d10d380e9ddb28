"""The rows of `switches` that a run did not send, worked out from its other rows.

A folder of an earlier release has none, and a run that resumes from such a release's checkpoint
lacks those of the task that it was in.
"""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from stabgap.runs.switches import switches_from_rows
from stabgap_service.db.database import insert_rows, rows_of
from stabgap_service.tables import metrics, switches, task_metrics

_SWITCH = ("run_id", "cadence", "classifier", "task")
_DESCRIBED = select(switches.c.task).where(*(switches.c[n] == metrics.c[n] for n in _SWITCH))
_MISSING = select(*metrics.c[_SWITCH]).where(metrics.c.task_end, ~_DESCRIBED.exists())


def fill_missing(conn: Connection, run_id: int, tasks: Sequence[int]) -> None:
    """Add the missing rows of these tasks, which have ended."""
    later = [task for task in tasks if task > 1]
    missing = _MISSING.where(metrics.c.run_id == run_id, metrics.c.task.in_(later))
    for switch in rows_of(conn, missing):
        series = {name: value for name, value in switch.items() if name != "task"}
        both = metrics.c.task.in_([switch["task"] - 1, switch["task"]])
        ends = rows_of(conn, select(metrics).filter_by(**series).where(metrics.c.task_end, both))
        scored = rows_of(conn, select(task_metrics).filter_by(**switch))
        rows = switches_from_rows(ends, scored)
        insert_rows(conn, switches, [{**row, "run_id": run_id} for row in rows])
