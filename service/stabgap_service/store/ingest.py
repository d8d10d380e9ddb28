"""Storing an actor's events in SQL, each exactly once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    and_,
    delete,
    func,
    or_,
    select,
    true,
    update,
)

from stabgap.runs.events import ClassRow, Event, RollbackData, StartedData, typed
from stabgap.training.job import must_change_precision
from stabgap_service import tables
from stabgap_service.db.database import insert_rows
from stabgap_service.reasons import Code, Reason, columns
from stabgap_service.settings import Settings
from stabgap_service.store import adding, files, jobs, stream, switches
from stabgap_service.store.jobs import Claim, ClaimLostError
from stabgap_service.tables import attempts, run_classes, runs, stages
from stabgap_workers.actor import NumberedEvent

_BY_EPOCH = (tables.metrics, tables.task_metrics, tables.losses, tables.scalars, tables.drop_parts)
_BY_TASK = (tables.confusion, tables.class_metrics, tables.switches, stages)
_ANALYSES = (tables.probes, tables.cka, tables.tsne)
_ANALYSIS_KEYS = {
    "probes": ["task"],
    "cka": ["task", "reference_run_id", "reference_task"],
    "tsne": [],
}
"""The columns by which a repeated analysis finds the rows that it replaces."""
_TRAINING = {table.name: table for table in (*_BY_EPOCH, *_BY_TASK)}
_LATEST = ("acc", "sg", "sg_points", "min_acc_in_task", "ltb")
FACTS = [name for name in StartedData.__annotations__ if name in attempts.c]
"""What a `started` event says of its attempt."""
_EVENTS_AT_ONCE, _ROWS_AT_ONCE = 500, 50_000


def ingest(
    conn: Connection, holder: str, held: Claim, events: Sequence[NumberedEvent], settings: Settings
) -> tuple[int, bool]:
    """Store what is new. Return the last stored event's number, and whether the attempt ended."""
    job = held.table.c
    # This takes the row lock. A guard on the inserts alone would let a stale attempt's rows
    # through on PostgreSQL.
    lock = update(held.table).where(held.held_by(holder)).values(last_event=job.last_event)
    stored = conn.scalar(lock.returning(job.last_event))
    if stored is None:
        raise ClaimLostError
    batch, ending = _EventBatch(conn, held.run_id, held.attempt, trains=held.table is runs), None
    for number, kind, data in events:
        if number != stored + 1:  # seen before, or ahead of one that will come again
            continue
        stored = number
        if kind in ("finished", "failed") or (kind == "started" and _is_unlike(conn, held, data)):
            ending = (kind, data)
            break
        batch.add(kind, data)
    batch.flush()
    conn.execute(update(held.table).where(job.id == held.id).values(last_event=stored, **batch.job))
    match ending:
        case ("started", _):
            why = (
                "another seed of its variant began in another precision; this starts again in that"
            )
            jobs.interrupt(conn, holder, held, why)
        case ("finished", {"paused": True}):
            jobs.pause(conn, holder, held)
        case ("finished", _):
            jobs.succeed(conn, holder, held)
        case ("failed", {"retry": True, "reason": reason}):
            jobs.lose(conn, holder, held, reason, settings)
        case ("failed", data):
            jobs.fail(conn, holder, held, data["reason"], data["traceback"])
    return stored, ending is not None


def _is_unlike(conn: Connection, held: Claim, started: Mapping[str, Any]) -> bool:
    """Tell whether a seed that started at the same time has settled on another precision."""
    if held.table is not runs:
        return False
    return must_change_precision(started.get("precision"), jobs.kept_precision(conn, held.run_id))


def store_events(conn: Connection, run_id: int, attempt: int, events: Iterable[Event]) -> None:
    """Store one attempt's events of a run that no actor holds. Its status is the caller's."""
    batch = _EventBatch(conn, run_id, attempt, trains=True)
    for event in events:
        batch.add(event.kind, event.data)
        waiting_rows = sum(map(len, batch.rows.values()))
        if len(batch.stream) >= _EVENTS_AT_ONCE or waiting_rows >= _ROWS_AT_ONCE:
            batch.flush()
    batch.flush()
    if batch.job:
        conn.execute(update(runs).where(runs.c.id == run_id).values(batch.job))


class _EventBatch:
    """Gathers the rows of many events, to insert them with one statement for each table."""

    def __init__(self, conn: Connection, run_id: int, attempt: int, *, trains: bool) -> None:
        self.conn, self.run_id, self.attempt, self.trains = conn, run_id, attempt, trains
        self.job: dict[str, Any] = {}
        """New values for the job's row."""
        self.rows: dict[Table, list[dict[str, Any]]] = defaultdict(list)
        self.stream: list[stream.Item] = []

    def add(self, kind: str, data: Any) -> None:
        """Take an event, whose data has the shape that `events.DATA` gives for its kind."""
        match kind:
            case "progress":
                self.job["progress"] = data
                return
            case "started":
                if not self.trains:
                    return
                self.flush()
                self._started(data)
            case "settings":
                adding.set_command_settings(self.conn, self.run_id, data["spec"])
            case "classes":
                self._add_classes(data["classes"])
            case "evaluation" | "losses" | "stage":
                for name, rows in data.items():
                    self.rows[_TRAINING[name]] += [row | {"run_id": self.run_id} for row in rows]
                if scored := [row for row in data.get("metrics", ()) if row["cadence"] == "epoch"]:
                    self.job["latest"] = {
                        # JSONB and JavaScript both reorder keys.
                        row["classifier"]: {key: row.get(key) for key in _LATEST} | {"place": n}
                        for n, row in enumerate(scored)
                    }
            case "analysis":
                self.flush()
                self._analysis(data)
            case "artifact" | "trained":
                files.apply(self.conn, self.run_id, Event(kind, data))
                if data.get("kind") == "checkpoint":
                    self.job["failures"] = 0
            case "waiting":
                self.job |= columns(data["reason"] and Reason(Code.STORAGE, data["reason"]))
        self.stream.append((kind, data))

    def flush(self) -> None:
        for table, rows in self.rows.items():
            if rows:
                insert_rows(self.conn, table, rows)
        if ended := [row["task"] for row in self.rows.get(stages, ())]:
            switches.fill_missing(self.conn, self.run_id, ended)
        stream.append(self.conn, self.run_id, self.stream)
        self.rows.clear()
        self.stream.clear()

    def _started(self, data: StartedData) -> None:
        conn, run_id = self.conn, self.run_id
        facts = {key: data.get(key) for key in FACTS}
        this = (attempts.c.run_id == run_id, attempts.c.number == self.attempt)
        conn.execute(update(attempts).where(*this).values(facts))
        conn.execute(delete(run_classes).where(run_classes.c.run_id == run_id))
        self._add_classes(data["classes"])
        if self.attempt > 1:
            self._roll_back(files.apply(conn, run_id, typed("started", data)).resume_point)

    def _add_classes(self, classes: list[ClassRow]) -> None:
        """Label classes in the order in which they come."""
        count = select(func.count()).where(run_classes.c.run_id == self.run_id)
        labelled = enumerate(classes, self.conn.execute(count).scalar_one())
        rows = [{**row, "run_id": self.run_id, "label": n} for n, row in labelled]
        insert_rows(self.conn, run_classes, rows)

    def _roll_back(self, at: RollbackData) -> None:
        """Delete the rows that were stored after the checkpoint that this attempt loaded."""
        conn, run_id = self.conn, self.run_id
        for table in (*_BY_EPOCH, *_BY_TASK, *_ANALYSES):
            task = table.c.task
            if table in _BY_EPOCH:
                later = or_(task > at["task"], and_(task == at["task"], _later_in_task(table, at)))
            elif table in _BY_TASK:
                later = task > at["task"] if at["task_end"] else task >= at["task"]
            else:  # analyses follow the last checkpoint
                later = true()
            conn.execute(delete(table).where(table.c.run_id == run_id, later))
        self.stream.append(("rollback", at))

    def _analysis(self, data: dict[str, list[dict[str, Any]]]) -> None:
        conn, run_id = self.conn, self.run_id
        for table in _ANALYSES:
            rows = [row | {"run_id": run_id} for row in data.get(table.name, ())]
            if not rows:
                continue
            if table is tables.cka:
                rows = [r | {"reference_run_id": r["reference_run_id"] or run_id} for r in rows]
            if not self.trains:  # it may have run before, and no rollback has deleted those rows
                same = {key: rows[0][key] for key in ("run_id", *_ANALYSIS_KEYS[table.name])}
                conn.execute(delete(table).filter_by(**same))
            insert_rows(conn, table, rows)
        for row in data["stages"]:
            spent = stages.c.analysis_seconds + row["analysis_seconds"]
            this = (stages.c.run_id == run_id, stages.c.task == row["task"])
            conn.execute(update(stages).where(*this).values(analysis_seconds=spent))


def _later_in_task(table: Table, at: RollbackData) -> ColumnElement[bool]:
    if at.get("step") is None:
        return table.c.epoch > at["epoch"]
    # Inside an epoch, all but the step series so far belongs to that epoch's end.
    unfinished = table.c.epoch >= at["epoch"]
    if table is tables.losses:
        return unfinished
    return and_(unfinished, or_(table.c.cadence != "step", table.c.step > at["step"]))
