"""Which artifact files a database may delete, so that a copy never harms its original.

A database remembers its place. Found in another, it is a copy: the folders that it has written
so far become inherited, to be read but never deleted, and it takes a new one for its own files.
"""

import logging
import platform
import secrets
from pathlib import Path

from sqlalchemy import Connection, select, text, update

from stabgap.connection import SQLITE_FILE
from stabgap_service import artifact_store
from stabgap_service.db.database import Database
from stabgap_service.tables import runs, service

log = logging.getLogger("stabgap.ownership")
_ROOT_FOLDER = ""
_POSTGRESQL_PLACE = """
SELECT 'postgresql:' || system_identifier || '/' || oid
FROM pg_control_system(), pg_database WHERE datname = current_database()
"""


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
        own, inherited = folders(conn)
        if copied:
            own, inherited = [f"copy-{secrets.token_hex(4)}/"], [*inherited, *own]
            log.warning(
                "this database was copied or moved, so it will delete none of the files that it "
                "names now; if the original is gone, run `stabgap db adopt`"
            )
        conn.execute(
            update(service).values(place=place, own_folders=own, inherited_folders=inherited)
        )


def adopt(database: Database) -> None:
    settle(database)
    with database.write() as conn:
        own, inherited = folders(conn)
        conn.execute(update(service).values(own_folders=[*inherited, *own], inherited_folders=[]))


def folders(conn: Connection) -> tuple[list[str], list[str]]:
    """The own and the inherited folders, as prefixes of paths under the artifact root."""
    row = conn.execute(select(service.c.own_folders, service.c.inherited_folders)).one()
    return row.own_folders or [_ROOT_FOLDER], row.inherited_folders or []


def deletable(conn: Connection, path: str) -> list[str]:
    """Where a run's file or folder may lie within the database's own folders."""
    own, inherited = folders(conn)
    within = max((f for f in (*own, *inherited) if path.startswith(f)), key=len, default="")
    return [folder + path.removeprefix(within) for folder in own]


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
    fs, root = artifact_store.connect(database)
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
