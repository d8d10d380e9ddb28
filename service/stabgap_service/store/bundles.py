"""A stored run as a run folder's header and lines, rebuilt from its rows."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, func, select

from stabgap import rows
from stabgap.run_folder import Header
from stabgap.run_folder.header import FORMAT
from stabgap.run_folder.lines import encode
from stabgap_service import tables
from stabgap_service.db.database import now
from stabgap_service.db.rows import rows_of
from stabgap_service.store import files, origins, stream
from stabgap_service.store.ingest import FACTS
from stabgap_service.tables import FAILED, SUCCEEDED, attempts, experiments, runs

_Tables = dict[str, list[dict[str, Any]]]
_Event = tuple[str, dict[str, Any]]


class Bundle:
    def __init__(self, conn: Connection, run_id: int, *, weights: bool) -> None:
        self.conn, self.run = conn, conn.execute(select(runs).where(runs.c.id == run_id)).one()
        self.weights = files.weights_files(conn, run_id) if weights else []

    def header(self) -> Header:
        conn, run = self.conn, self.run
        database = origins.database_id(conn)
        parent = conn.execute(select(experiments).filter_by(id=run.experiment_id)).one()
        earlier = (runs.c.experiment_id == parent.id, runs.c.id < run.id)
        return Header(
            format=FORMAT,
            uuid=run.uuid or origins.run_uuid(database, run.id, run.created_at),
            created_at=run.created_at,
            experiment=parent.import_key
            or origins.experiment_key(database, parent.id, parent.created_at),
            name=parent.name,
            variant=run.variant,
            seed=run.seed,
            index=conn.execute(select(func.count()).where(*earlier)).scalar_one(),
            spec=run.spec,
            posted=parent.spec,
            overrides=run.overrides,
        )

    def lines(self) -> Iterator[bytes]:
        """Every attempt starts from nothing, and the last one gives all the rows."""
        run = self.run
        # An ended run always gives the same lines, so that importing them again adds nothing.
        until: datetime = run.finished_at or self.conn.execute(select(now())).scalar_one()
        classes = self._rows(tables.run_classes, rows.ClassRow)
        tried = select(attempts).where(attempts.c.run_id == run.id, attempts.c.node.is_not(None))
        started = rows_of(self.conn, tried.order_by(attempts.c.number))
        for attempt in started:
            facts = {key: attempt[key] for key in FACTS} | {"checkpoint": None, "classes": classes}
            yield encode(attempt["started_at"], "started", facts)
        for kind, data in chain(self._logs(), self._results() if started else (), self._ending()):
            yield encode(until, kind, data)

    def _logs(self) -> Iterator[_Event]:
        cursor = 0
        while found := stream.after(self.conn, self.run.id, cursor, 1000, ["log"]):
            yield from (("log", event["data"]) for event in found)
            cursor = found[-1]["id"]

    def _results(self) -> Iterator[_Event]:
        last = (
            self.conn.scalar(select(func.max(table.c.task)).where(table.c.run_id == self.run.id))
            for table in (tables.metrics, tables.losses, tables.scalars, tables.stages)
        )
        for task in range(1, max(own or 0 for own in last) + 1):
            yield from self._task(task)
        for own in self.weights:
            data = {k: v for k, v in own.items() if k in rows.ArtifactData.__annotations__}
            yield "artifact", data | {"path": PurePosixPath(own["path"]).name}
        yield from self._analyses()

    def _task(self, task: int) -> Iterator[_Event]:
        def of(table: Table, shape: type) -> list[dict[str, Any]]:
            return self._rows(table, shape, table.c.task == task)

        scalars = of(tables.scalars, rows.ScalarRow)
        logged = [row for row in scalars if row["classifier"] is None]
        if (losses := of(tables.losses, rows.LossRow)) or logged:
            yield "losses", {"losses": losses, "scalars": logged}
        moments: dict[tuple[int, int], _Tables] = defaultdict(
            lambda: {"metrics": [], "task_metrics": [], "confusion": [], "scalars": []}
        )
        for name, own in {
            "metrics": sorted(of(tables.metrics, rows.MetricsRow), key=self._place),
            "task_metrics": of(tables.task_metrics, rows.TaskMetricsRow),
            "scalars": [row for row in scalars if row["classifier"] is not None],
        }.items():
            for row in own:
                moments[row["step"], row["epoch"]][name].append(row)
        evaluations = [moments[moment] for moment in sorted(moments)]
        if evaluations:
            evaluations[-1]["confusion"] = of(tables.confusion, rows.ConfusionRow)
            evaluations[-1]["class_metrics"] = of(tables.class_metrics, rows.ClassMetricsRow)
        yield from (("evaluation", data) for data in evaluations)
        if ended := of(tables.stages, rows.StageRow):
            yield "stage", {"stages": ended}

    def _place(self, row: dict[str, Any]) -> int:
        """Classifiers keep the order that the run's spec gave them."""
        return int((self.run.latest or {}).get(row["classifier"], {}).get("place", 0))

    def _analyses(self) -> Iterator[_Event]:
        """CKA against another run stays behind, since a folder holds one run."""
        alone = self._rows(tables.cka, rows.CkaRow, tables.cka.c.reference_run_id == self.run.id)
        data = {
            "probes": self._rows(tables.probes, rows.ProbeRow),
            "cka": [row | {"reference_run_id": None} for row in alone],
            "tsne": self._rows(tables.tsne, rows.TsneRow),
        }
        if any(data.values()):
            yield "analysis", data | {"stages": self._rows(tables.stages, rows.AnalysisTimeRow)}

    def _ending(self) -> Iterator[_Event]:
        if self.run.status == SUCCEEDED:
            yield "finished", {}
        elif self.run.status == FAILED:
            yield "failed", {"reason": self.run.reason, "traceback": self.run.traceback or ""}

    def _rows(self, table: Table, shape: type, *where: ColumnElement[bool]) -> list[dict[str, Any]]:
        query = select(*(table.c[name] for name in shape.__annotations__))
        query = query.where(table.c.run_id == self.run.id, *where)
        return rows_of(self.conn, query.order_by(*(table.primary_key or table.c)))
