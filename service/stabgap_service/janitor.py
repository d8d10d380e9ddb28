"""Deleting artifact files that nothing names, and shared first tasks that have had their day."""

import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import product

from sqlalchemy import delete, select

from stabgap_service import artifact_store, ownership
from stabgap_service.db.database import Database, clock
from stabgap_service.store import files
from stabgap_service.tables import ACTIVE, runs, sweeps

PAUSE_SECONDS = 2
_SWEEPS_AT_ONCE = 1000
_SHARED_SECONDS = 30


class Janitor:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._shared_may_exist = True
        self._shared_due = 0.0

    def tidy(self) -> None:
        """What fails stays listed for the next round."""
        with self.database.read() as conn:
            listed = select(sweeps).where(sweeps.c.due <= clock()).order_by(sweeps.c.due)
            due = conn.execute(listed.limit(_SWEEPS_AT_ONCE)).all()
            active = conn.scalar(select(runs.c.id).where(runs.c.status.in_(ACTIVE)).limit(1))
        done, failure = [], None
        for row in due:
            try:
                self.sweep(row.run_id, row.path)
                done.append(row.id)
            except PermissionError as error:  # one such file must not keep all the others
                failure = error
        if done:
            with self.database.write() as conn:
                conn.execute(delete(sweeps).where(sweeps.c.id.in_(done)))
        # Shared first tasks are only a cache, and an idle service has no use for one.
        if not active and (due or self._shared_may_exist):
            self.sweep(0, files.SHARED_FOLDER)
        elif active and time.monotonic() >= self._shared_due:
            self._trim_shared()
            self._shared_due = time.monotonic() + _SHARED_SECONDS
        self._shared_may_exist = bool(active)
        if failure:
            raise failure

    def sweep(self, run_id: int, path: str) -> None:
        fs, root = artifact_store.connect(self.database)
        with self.database.read() as conn:
            places = [f"{root}/{own}" for own in ownership.deletable(conn, path)]
        for place in places:
            present = set(fs.find(place))
            with self.database.read() as conn:
                named = {f"{root}/{row['path']}" for row in files.listed(conn, run_id)}
            for file in present - named:
                with suppress(FileNotFoundError):
                    fs.rm_file(file)
            if not named & present and fs.isdir(place):
                with suppress(FileNotFoundError):
                    fs.rm(place, recursive=True)

    def sweep_deleted(self, run_ids: Iterable[int]) -> None:
        """Quicker, for runs whose rows are gone, so that nothing can name their files."""
        fs, root = artifact_store.connect(self.database)
        with self.database.read() as conn:
            own, _ = ownership.folders(conn)
        for folder, run_id in product(own, run_ids):
            with suppress(FileNotFoundError):
                fs.rm(f"{root}/{folder}{files.run_folder(run_id)}", recursive=True)

    def _trim_shared(self) -> None:
        fs, root = artifact_store.connect(self.database)
        room = self.database.settings.shared_bytes
        with suppress(FileNotFoundError):  # a file was renamed as we looked
            found = fs.find(f"{root}/{self.database.own_folder}{files.SHARED_FOLDER}", detail=True)
            whole = [name for name in found if name.endswith(".safetensors")]
            for name in sorted(whole, key=fs.modified, reverse=True):
                if (room := room - found[name]["size"]) < 0:
                    fs.rm_file(name)
