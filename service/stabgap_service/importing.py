"""Storing a run folder: its weights in the artifact store, and then its rows, all or nothing."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from sqlalchemy import Connection, delete

from stabgap.runs.folder import History, read
from stabgap_service import artifact_store
from stabgap_service.db.database import Database
from stabgap_service.errors import SetupError
from stabgap_service.store import files, imports, tokens
from stabgap_service.store.imports import ImportOutcome, ImportPlan
from stabgap_service.tables import sweeps

_ABANDONED_SECONDS = 24 * 3600


def import_folder(
    database: Database, folder: Path, *, weights: bool, holder: tokens.Holder
) -> tuple[int, ImportOutcome]:
    """Return the run's id and what was done. The folder may lack weights that were sent before."""
    history = read(folder)
    with database.read() as conn:
        planned = imports.plan(conn, history, weights=weights)
    if planned.run_id and planned.changes_nothing:
        return planned.run_id, planned.outcome
    sources = [
        history.verify(file)
        for file in history.state.weights_files
        if weights and file["path"] not in planned.stored and file["path"] not in planned.pruned
    ]
    with _Staging(database, sources) as staging, database.write() as conn:
        imports.lock_experiment(conn, history, holder)
        planned = imports.plan(conn, history, weights=weights)  # another import may have won
        if planned.run_id and planned.changes_nothing:
            return planned.run_id, planned.outcome
        return _store(conn, history, planned, staging), planned.outcome


def _store(conn: Connection, history: History, planned: ImportPlan, staging: "_Staging") -> int:
    run_id = imports.add_run(conn, history, planned)
    wanted = {file["path"] for file in history.state.weights_files}
    kept = {name: path for name, path in planned.stored.items() if name in wanted}
    new = {name: staging.place(run_id, name) for name in staging.names if name not in kept}
    imports.add_events(conn, history, run_id, kept | new, planned.pruned)
    unwanted = [path for name, path in planned.stored.items() if name not in kept]
    files.sweep_later(conn, [(run_id, path) for path in unwanted])
    staging.move(conn, list(new.values()))
    return run_id


class _Staging:
    """Files are copied ahead of the transaction, which then only has to rename them."""

    def __init__(self, database: Database, sources: list[Path]) -> None:
        self.database, self.sources = database, sources
        self.names = [file.name for file in sources]
        self.fs, self.root = artifact_store.connect(database)
        self.folder = f"{database.own_folder}import-{secrets.token_hex(8)}"

    def __enter__(self) -> "_Staging":
        if not self.sources:
            return self
        with self.database.write() as conn:  # in case this process dies
            files.sweep_later(conn, [(0, self.folder)], _ABANDONED_SECONDS)
        try:
            with _storing():
                self.fs.makedirs(f"{self.root}/{self.folder}", exist_ok=True)
                for file in self.sources:
                    self.fs.put_file(str(file), f"{self.root}/{self.folder}/{file.name}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self.sources:
            with suppress(OSError):  # an object store has no folder left once its files are moved
                self.fs.rm(f"{self.root}/{self.folder}", recursive=True)

    def place(self, run_id: int, name: str) -> str:
        return f"{self.database.own_folder}{files.run_folder(run_id)}/{name}"

    def move(self, conn: Connection, paths: list[str]) -> None:
        if not self.database.is_sqlite:  # an object store renames by copying, which can be slow
            conn.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        for path in map(PurePosixPath, paths):
            with _storing():
                self.fs.makedirs(f"{self.root}/{path.parent}", exist_ok=True)
                self.fs.mv(f"{self.root}/{self.folder}/{path.name}", f"{self.root}/{path}")
        conn.execute(delete(sweeps).where(sweeps.c.path == self.folder))


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"the artifact store cannot be written: {error}") from None
