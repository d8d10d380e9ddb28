"""Runs in a database with no Ray behind it, and events as an actor would send them."""

from sqlalchemy import select

from stabgap.evaluation.metrics import COLUMNS
from stabgap_service import tables
from stabgap_service.store import jobs, leader
from stabgap_service.store.ingest import ingest
from stabgap_service.submission import Submissions

LEADER = "leader"


def submit(database, **spec):
    """The ids of the new runs."""
    number = Submissions(database, confined=False).submit({"data": "digits"} | spec, None)
    new = select(tables.runs.c.id).where(tables.runs.c.experiment_id == number)
    with database.write() as conn:
        leader.hold(conn, LEADER, 3600, take_over=True)
        return list(conn.scalars(new.order_by(tables.runs.c.id)))


def claim(database, run_id, holder=LEADER):
    with database.write() as conn:
        return jobs.claim(conn, holder, tables.runs, run_id, f"actor-{run_id}", 1)


def send(database, held, events, first=1, holder=LEADER):
    numbered = [(number, *event) for number, event in enumerate(events, first)]
    with database.write() as conn:
        return ingest(conn, holder, held, numbered, database.settings)


def rows(database, table, **equal):
    query = select(table).where(*(table.c[key] == value for key, value in equal.items()))
    with database.read() as conn:
        return conn.execute(query.order_by(*table.primary_key)).all()


def started(checkpoint=None):
    facts = {"node": "n", "device": "cpu", "threads": 1, "versions": {}, "plugins": {}}
    return "started", facts | {"checkpoint": checkpoint, "classes": [{"task": 1, "name": "a"}]}


def evaluation(epoch, acc=0.5):
    key = {"cadence": "epoch", "classifier": "head", "task": 1, "epoch": epoch, "step": epoch}
    row = key | dict.fromkeys(COLUMNS) | {"phase": "main", "task_end": False, "acc": acc}
    return "evaluation", {"metrics": [row]}


def checkpoint(epoch, attempt=1):
    where = {"task": 1, "epoch": epoch, "task_end": False}
    return "artifact", {"kind": "checkpoint", "path": f"{attempt}/{epoch}", "bytes": 1} | where


FINISHED = ("finished", {})
FAILED = ("failed", {"reason": "a bug", "traceback": "here", "retry": False})
