"""What an actor is told when it starts a job."""

from sqlalchemy import Connection, select

from stabgap.training.job import Job
from stabgap_service.db.database import Database
from stabgap_service.store import code, files
from stabgap_service.store.jobs import Claim, of_its_experiment
from stabgap_service.store.queue import Request
from stabgap_service.tables import analyses, runs


def state(conn: Connection, held: Claim) -> tuple[Request, int] | None:
    """A running job's request and last stored event; None if it has just ended."""
    own = held.table.c
    query = select(own.cpus, own.cpus_auto, own.gpus, own.threads, own.last_event)
    row = conn.execute(query.where(own.id == held.id, own.fence == held.fence)).first()
    return row and (Request(*row[:4]), row.last_event)


def code_of(conn: Connection, held: Claim) -> str | None:
    query = select(of_its_experiment(runs, "code")).where(runs.c.id == held.run_id)
    digest: str | None = conn.scalar(query)
    return digest


def describe(conn: Connection, database: Database, held: Claim) -> Job:
    settings, own = database.settings, held.table.c
    spec = conn.execute(select(runs.c.spec).where(runs.c.id == held.run_id)).scalar_one()
    row = conn.execute(select(held.table).where(own.id == held.id)).one()
    analysis = None
    if held.table is analyses:
        spec = spec | {"analysis_options": row.options}
        analysis = {"kinds": row.kinds, "reference": None}
        if other := row.reference_run_id:
            path = files.weights(conn, other)[row.reference_task]
            analysis["reference"] = {"run_id": other, "task": row.reference_task, "path": path}
    return Job(
        spec,
        data_root=str(settings.data_root),
        artifacts=database.artifact_root,
        folder=database.own_folder + files.attempt_folder(held.run_id, held.attempt),
        checkpoints=[row["path"] for row in files.listed(conn, held.run_id, "checkpoint")],
        weights=files.weights(conn, held.run_id),
        analysis=analysis,
        until_task=row.until_task if held.table is runs else None,
        plugins=settings.plugin_names,
        code=code.archive(conn, digest) if (digest := code_of(conn, held)) else None,
        threads=row.threads,
        patient=True,
        shared=database.own_folder + files.SHARED_FOLDER if settings.share_first_task else None,
    )
