"""The service's access to the files that workers write: reading them, and deleting unnamed ones.

A copy of a database must never delete its original's files. So a database remembers its place.
Found in another, it is a copy: the folders that it has written so far become inherited, to be read
but never deleted, and it takes a new folder for its own files.
"""

import io
import logging
import platform
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import BinaryIO

import fsspec
from sqlalchemy import Connection, delete, select, text, update

from stabgap.errors import DataError
from stabgap.local_server import SQLITE_FILE
from stabgap_service.db.database import Database, clock
from stabgap_service.errors import NotFoundError, SetupError
from stabgap_service.store import files
from stabgap_service.tables import ACTIVE, runs, service, sweeps

log = logging.getLogger("stabgap.artifacts")
_ROOT_FOLDER = ""
_POSTGRESQL_PLACE = """
SELECT 'postgresql:' || system_identifier || '/' || oid
FROM pg_control_system(), pg_database WHERE datname = current_database()
"""
PAUSE_SECONDS = 2
_SWEEPS_AT_ONCE = 1000
_SHARED_SECONDS = 30


def connect(database: Database) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system and the root in it, with no cache of listings, as workers write."""
    fs, root = fsspec.url_to_fs(database.artifact_root, use_listings_cache=False)
    return fs, root


def find(database: Database, path: str) -> tuple[int, Callable[[], BinaryIO]]:
    """Return a stored file's size, and a function that opens it."""
    fs, root = connect(database)
    try:
        return fs.size(f"{root}/{path}"), partial(fs.open, f"{root}/{path}")
    except FileNotFoundError:
        raise NotFoundError(
            f"{path} is gone from the artifact store; check STABGAP_ARTIFACTS."
        ) from None
    except OSError as error:
        raise SetupError(f"the artifact store cannot be read: {error}") from None


def assemble(database: Database, path: str) -> tuple[int, Callable[[], BinaryIO]]:
    """Do as `find` does, for the file joined with its run's frozen weights."""
    from stabgap.training.checkpoint import TensorFiles  # it loads torch

    try:
        content = TensorFiles(database.artifact_root).read_whole(path)
    except DataError as error:
        raise NotFoundError(str(error)) from None
    except OSError as error:
        raise SetupError(f"the artifact store cannot be read: {error}") from None
    return len(content), partial(io.BytesIO, content)


def settle(database: Database) -> None:
    """Note the database's place. Call it before any file is written or deleted."""
    with database.read() as conn:
        place, known = _place(conn, database), conn.scalar(select(service.c.place))
        upgraded = known is None and conn.scalar(select(runs.c.id).limit(1)) is not None
    if place == known or (known and _is_self_contained(database)):
        return
    copied = not _first_to_upgrade(database, place) if upgraded else known is not None
    with database.write() as conn:
        if conn.scalar(select(service.c.place).with_for_update()) == place:
            return  # another start was quicker
        owned, inherited = folders(conn)
        if copied:
            owned, inherited = [f"copy-{secrets.token_hex(4)}/"], [*inherited, *owned]
            log.warning(
                "this database was copied or moved, so it will delete none of the files that it "
                "names now; if the original is gone, run `stabgap db adopt`"
            )
        conn.execute(
            update(service).values(place=place, own_folders=owned, inherited_folders=inherited)
        )


def adopt(database: Database) -> None:
    """Take over the inherited folders, once the original database is gone."""
    settle(database)
    with database.write() as conn:
        owned, inherited = folders(conn)
        conn.execute(update(service).values(own_folders=[*inherited, *owned], inherited_folders=[]))


def folders(conn: Connection) -> tuple[list[str], list[str]]:
    """Return the owned and the inherited folders, as prefixes of paths under the root."""
    row = conn.execute(select(service.c.own_folders, service.c.inherited_folders)).one()
    return row.own_folders or [_ROOT_FOLDER], row.inherited_folders or []


def _deletable(conn: Connection, path: str) -> list[str]:
    """Return the places where a run's file or folder may lie within the owned folders."""
    owned, inherited = folders(conn)
    within = max((f for f in (*owned, *inherited) if path.startswith(f)), key=len, default="")
    return [folder + path.removeprefix(within) for folder in owned]


def _place(conn: Connection, database: Database) -> str:
    if not database.is_sqlite:
        return str(conn.scalar(text(_POSTGRESQL_PLACE)))
    return f"{platform.node()}:{database.file.resolve()}"


def _is_self_contained(database: Database) -> bool:
    """A home that holds the database and the artifacts can be moved or copied whole."""
    home, root = database.settings.home.resolve(), database.artifact_root
    usual = database.is_sqlite and database.file.resolve() == home / SQLITE_FILE
    return usual and "://" not in root and Path(root).resolve().is_relative_to(home)


def _first_to_upgrade(database: Database, place: str) -> bool:
    """The first format knew no place, so its copies find out from a note among the files."""
    fs, root = connect(database)
    note = f"{root}/owner"
    try:
        if not fs.exists(root):
            return True
        if not fs.exists(note):
            fs.write_text(note, place)
        return bool(fs.read_text(note) == place)
    except Exception as error:  # each fsspec back end has errors of its own
        log.warning("cannot tell who owns the artifacts: %s", error)
        return False


class Janitor:
    """Deletes the files that no row names, and shared first tasks that are not needed."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._shared_may_exist = True
        self._shared_due = 0.0

    def tidy(self) -> None:
        """Delete what is due. Whatever fails stays listed for the next round."""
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
        fs, root = connect(self.database)
        with self.database.read() as conn:
            places = [f"{root}/{within}" for within in _deletable(conn, path)]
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
        """Delete the whole folders of runs whose rows are gone, so that nothing names a file."""
        fs, root = connect(self.database)
        with self.database.read() as conn:
            owned, _ = folders(conn)
        for folder, run_id in product(owned, run_ids):
            with suppress(FileNotFoundError):
                fs.rm(f"{root}/{folder}{files.run_folder(run_id)}", recursive=True)

    def _trim_shared(self) -> None:
        fs, root = connect(self.database)
        room = self.database.settings.shared_bytes
        with suppress(FileNotFoundError):  # a file was renamed as we looked
            found = fs.find(f"{root}/{self.database.own_folder}{files.SHARED_FOLDER}", detail=True)
            whole = [name for name in found if name.endswith(".safetensors")]
            for name in sorted(whole, key=fs.modified, reverse=True):
                if (room := room - found[name]["size"]) < 0:
                    fs.rm_file(name)
