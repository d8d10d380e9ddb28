"""A stored run as a run folder's header and lines, rebuilt from its rows."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, takewhile
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID, uuid5

from sqlalchemy import ColumnElement, Connection, Row, Table, func, select

from stabgap.runs import events
from stabgap.runs.events import Event
from stabgap.runs.schema import RunHeader, encode, split
from stabgap.spec.rewrite import with_variants
from stabgap_service import tables
from stabgap_service.db.database import now, rows_of
from stabgap_service.store import files, stream
from stabgap_service.store.ingest import FACTS
from stabgap_service.tables import FAILED, HALVED, SUCCEEDED, attempts, experiments, runs, service

_NAMESPACE = UUID("6f0c5e0e-3f0b-4a53-9a55-1d6d0f3c7b21")
"""This must never change, or a bundle that was imported before would be stored twice."""


def run_uuid(conn: Connection, run: Row[*tuple[Any, ...]]) -> UUID:
    """Return what identifies a run in every folder and database."""
    return UUID(run.uuid) if run.uuid else uuid5(_NAMESPACE, _origin(conn, run))


def experiment_key(conn: Connection, experiment: Row[*tuple[Any, ...]]) -> str:
    """Return what identifies an experiment in every folder and database."""
    return experiment.import_key or f"database:{_origin(conn, experiment)}"


def _origin(conn: Connection, row: Row[*tuple[Any, ...]]) -> str:
    # The time tells apart the rows of a database's copies, which share its id.
    return f"{conn.scalar(select(service.c.database_id))}/{row.id}/{row.created_at.isoformat()}"


class Bundle:
    def __init__(self, conn: Connection, run_id: int, *, weights: bool) -> None:
        self.conn, self.run = conn, conn.execute(select(runs).where(runs.c.id == run_id)).one()
        self.weights = files.weights_files(conn, run_id) if weights else []
        self._listed_keys: dict[Table, list[ColumnElement[bool]]] = {}

    def header(self) -> RunHeader:
        conn, run = self.conn, self.run
        experiment = conn.execute(select(experiments).filter_by(id=run.experiment_id)).one()
        earlier = (runs.c.experiment_id == experiment.id, runs.c.id < run.id)
        return RunHeader.new(
            uuid=run_uuid(conn, run),
            created_at=run.created_at,
            experiment=experiment_key(conn, experiment),
            name=experiment.name,
            tags=experiment.tags,
            notes=experiment.notes,
            variant=run.variant,
            seed=run.seed,
            index=conn.execute(select(func.count()).where(*earlier)).scalar_one(),
            spec=run.spec,
            posted=with_variants(experiment.spec, experiment.added_variants),
            spec_format=experiment.spec_format,
            overrides=run.overrides,
            until_task=run.until_task,
        )

    def lines(self) -> Iterator[bytes]:
        """Yield the events' lines. Each attempt starts from nothing, and the last has all rows."""
        run = self.run
        # An ended run always gives the same lines, so that importing them again adds nothing.
        until: datetime = run.finished_at or self.conn.execute(select(now())).scalar_one()
        classes = self._rows(tables.run_classes, events.ClassRow)
        tried = select(attempts).where(attempts.c.run_id == run.id, attempts.c.node.is_not(None))
        started = rows_of(self.conn, tried.order_by(attempts.c.number))
        for attempt in started:
            facts = {key: attempt[key] for key in FACTS} | {"checkpoint": None, "classes": classes}
            yield encode(attempt["started_at"], Event("started", facts))
        for event in chain(self._logs(), self._results() if started else (), self._ending()):
            for part in split(event):
                yield encode(until, part)

    def _logs(self) -> Iterator[Event]:
        cursor = 0
        while found := stream.after(self.conn, self.run.id, cursor, 1000, ["log"]):
            yield from (Event("log", event["data"]) for event in found)
            cursor = found[-1]["id"]

    def _results(self) -> Iterator[Event]:
        last_tasks = (
            self.conn.scalar(select(func.max(table.c.task)).where(table.c.run_id == self.run.id))
            for table in (tables.metrics, tables.losses, tables.scalars, tables.stages)
        )
        for task in range(1, max(last or 0 for last in last_tasks) + 1):
            yield from self._task(task)
        for file in self.weights:
            data = {k: v for k, v in file.items() if k in events.ArtifactData.__annotations__}
            yield Event("artifact", data | {"path": PurePosixPath(file["path"]).name})
        yield from self._analyses()

    def _task(self, task: int) -> Iterator[Event]:
        def of(table: Table, shape: type) -> list[dict[str, Any]]:
            return self._rows(table, shape, table.c.task == task, *self._before_task(table))

        scalars = of(tables.scalars, events.ScalarRow)
        logged = [row for row in scalars if row["classifier"] is None]
        if (losses := of(tables.losses, events.LossRow)) or logged:
            yield Event("losses", {"losses": losses, "scalars": logged})
        moments: dict[tuple[int, int], dict[str, Any]] = defaultdict(
            lambda: defaultdict(list, metrics=[], task_metrics=[], confusion=[])
        )
        for name, rows in {
            "metrics": sorted(of(tables.metrics, events.MetricsRow), key=self._place),
            "task_metrics": of(tables.task_metrics, events.TaskMetricsRow),
            "scalars": [row for row in scalars if row["classifier"] is not None],
            "drop_parts": of(tables.drop_parts, events.DropPartRow),
        }.items():
            for row in rows:
                moments[row["step"], row["epoch"]][name].append(row)
        evaluations = [moments[moment] for moment in sorted(moments)]
        if evaluations:
            evaluations[-1]["confusion"] = of(tables.confusion, events.ConfusionRow)
            evaluations[-1]["class_metrics"] = of(tables.class_metrics, events.ClassMetricsRow)
            evaluations[-1]["switches"] = of(tables.switches, events.SwitchRow)
        yield from (Event("evaluation", data) for data in evaluations)
        if ended := of(tables.stages, events.StageRow):
            yield Event("stage", {"stages": ended})

    def _before_task(self, table: Table) -> list[ColumnElement[bool]]:
        """List the run's values of the key's columns between `run_id` and `task`.

        Without them the database would read all the run's rows to find each task's.
        """
        if table not in self._listed_keys:
            self._listed_keys[table] = []
            for column in takewhile(lambda c: c.name != "task", list(table.primary_key)[1:]):
                values = select(column).distinct().where(table.c.run_id == self.run.id)
                self._listed_keys[table].append(column.in_(self.conn.scalars(values).all()))
        return self._listed_keys[table]

    def _place(self, row: dict[str, Any]) -> int:
        """Return the place that the run's spec gave a row's classifier."""
        return int((self.run.latest or {}).get(row["classifier"], {}).get("place", 0))

    def _analyses(self) -> Iterator[Event]:
        # CKA against another run stays behind, since a folder holds one run.
        alone = self._rows(tables.cka, events.CkaRow, tables.cka.c.reference_run_id == self.run.id)
        data = {
            "probes": self._rows(tables.probes, events.ProbeRow),
            "cka": [row | {"reference_run_id": None} for row in alone],
            "tsne": self._rows(tables.tsne, events.TsneRow),
        }
        if any(data.values()):
            data["stages"] = self._rows(tables.stages, events.AnalysisTimeRow)
            yield Event("analysis", data)

    def _ending(self) -> Iterator[Event]:
        run = self.run
        if run.status == SUCCEEDED:
            yield Event("finished", {})
        elif run.status == FAILED:
            yield Event("failed", {"reason": run.reason, "traceback": run.traceback or ""})
        elif run.status == HALVED:
            # How to retry it is left out, since an imported run cannot be retried.
            yield Event("halved", {"reason": run.reason.partition("; `")[0]})

    def _rows(self, table: Table, shape: type, *where: ColumnElement[bool]) -> list[dict[str, Any]]:
        query = select(*(table.c[name] for name in shape.__annotations__))
        query = query.where(table.c.run_id == self.run.id, *where)
        return rows_of(self.conn, query.order_by(*(table.primary_key or table.c)))
