"""Checks of the disks, the database and the artifact store."""

import os
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import fsspec
from pydantic import SecretStr
from sqlalchemy import exc

import stabgap_migrations
from stabgap.connection import SQLITE_FILE
from stabgap_service.db.database import Database
from stabgap_service.db.faults import describe_fault
from stabgap_service.db.schema import revision
from stabgap_service.dispatch.scratch import scratch_base
from stabgap_service.doctor.findings import Finding, gigabytes
from stabgap_service.settings import Settings

_FULL_BYTES, _TIGHT_BYTES = 100 << 20, 5 << 30


def disks(settings: Settings) -> Iterator[Finding]:
    from stabgap.data.cache import cache_folder

    yield _room("STABGAP_HOME", settings.home)
    yield _room("STABGAP_CACHE", cache_folder().absolute())
    yield _room("TMPDIR", scratch_base())
    if not settings.data_root.is_dir():
        text = f"{settings.data_root} is not a folder, so a relative data.path finds nothing here"
        yield Finding("warning", f"{text}; mend STABGAP_DATA_ROOT.")


def database(settings: Settings) -> Iterator[Finding]:
    if not settings.database_url:  # stated, so that looking does not make the home folder
        usual = SecretStr(f"sqlite:///{settings.home / SQLITE_FILE}")
        settings = settings.model_copy(update={"database_url": usual})
    opened = Database(settings)  # which refuses an old SQLite, and a network file system
    name = f"SQLite {sqlite3.sqlite_version}, {opened.file}" if opened.is_sqlite else "PostgreSQL"
    found, ours = None, stabgap_migrations.HEAD
    if opened.is_sqlite and opened.file.parent != settings.home:
        yield _room("STABGAP_DATABASE_URL", opened.file.parent)
    try:
        if not opened.is_sqlite or opened.file.exists():
            with opened.read() as conn:
                found = revision(conn)
    except exc.DBAPIError as error:
        yield Finding("stop", f"{describe_fault(error)}; check STABGAP_DATABASE_URL.")
        return
    finally:
        opened.engine.dispose()
    if found and found > ours:
        yield Finding("stop", f"{name}, is at revision {found}, past {ours}; upgrade stabgap.")
    elif found == ours:
        yield Finding("ok", f"{name}, is at revision {found}.")
    else:
        yield Finding("ok", f"{name}, will be {'upgraded' if found else 'set up'} at first use.")


def artifacts(settings: Settings) -> Iterator[Finding]:
    place = settings.artifacts or str(settings.home / "artifacts")
    if "://" not in place:
        yield _room("STABGAP_ARTIFACTS", Path(place))
        return
    try:
        fs, root = fsspec.url_to_fs(place)
        probe = f"{root.rstrip('/')}/.doctor-{secrets.token_hex(8)}"
        fs.pipe_file(probe, b"stabgap doctor")
        fs.rm_file(probe)
    except Exception as error:  # each kind of store has errors of its own
        fix = "check STABGAP_ARTIFACTS, the store's keys, and that its package is installed."
        yield Finding("stop", f"cannot write to {place} ({error}); {fix}")
    else:
        yield Finding("ok", f"{place} takes and deletes a file.")


def _room(setting: str, place: Path) -> Finding:
    there = next(path for path in (place, *place.parents) if os.path.lexists(path))
    move = f"or set {setting} to another place."
    if not (there.is_dir() and os.access(there, os.W_OK)):
        return Finding("stop", f"cannot write to {place}; make {there} a writable folder, {move}")
    free = shutil.disk_usage(there).free
    said = f"{place} has {gigabytes(free)} free"
    if free < _TIGHT_BYTES:
        return Finding("stop" if free < _FULL_BYTES else "warning", f"{said}; make room, {move}")
    return Finding("ok", f"{said}.")
