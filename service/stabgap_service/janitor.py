"""Deleting artifact files that nothing names."""

import logging
import threading
from contextlib import suppress

import fsspec
from sqlalchemy import delete, select

from stabgap_service.db.database import Database, clock
from stabgap_service.store import files
from stabgap_service.tables import QUEUED, RUNNING, runs, sweeps

log = logging.getLogger("stabgap.janitor")
_PAUSE_SECONDS = 2


class Janitor:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._shared_may_exist = True

    def work(self, stop: threading.Event) -> None:
        while not stop.wait(_PAUSE_SECONDS):
            self.tidy()
        self.tidy()

    def tidy(self) -> None:
        try:
            self._sweep_due()
        except Exception as error:  # the work stays listed for the next round
            log.warning("cannot sweep artifacts: %s", error)

    def sweep(self, run_id: int, path: str) -> None:
        fs, root = fsspec.url_to_fs(self.database.artifact_root, use_listings_cache=False)
        present = fs.find(f"{root}/{path}")
        with self.database.read() as conn:
            named = {f"{root}/{row['path']}" for row in files.listed(conn, run_id)}
        for file in set(present) - named:
            with suppress(FileNotFoundError):
                fs.rm_file(file)
        if not named & set(present) and fs.isdir(f"{root}/{path}"):
            with suppress(FileNotFoundError):
                fs.rm(f"{root}/{path}", recursive=True)

    def _sweep_due(self) -> None:
        with self.database.read() as conn:
            due = conn.execute(select(sweeps).where(sweeps.c.due <= clock()).limit(1000)).all()
            active = conn.scalar(
                select(runs.c.id).where(runs.c.status.in_([QUEUED, RUNNING])).limit(1)
            )
        for row in due:
            self.sweep(row.run_id, row.path)
        if due:
            with self.database.write() as conn:
                conn.execute(delete(sweeps).where(sweeps.c.id.in_([row.id for row in due])))
        # Shared first tasks are only a cache, and an idle service has no use for one.
        if not active and (due or self._shared_may_exist):
            self.sweep(0, files.SHARED_FOLDER)
        self._shared_may_exist = bool(active)
