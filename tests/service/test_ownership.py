"""A copy of a database never deletes its original's files."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest
from sqlalchemy import update

from stabgap import Client
from stabgap_api.server import serving
from stabgap_service import artifact_store, tables
from stabgap_service.artifact_store import Janitor
from stabgap_service.db.schema import backup, open_database
from stabgap_service.settings import Settings
from support.events import submit
from support.local_pool import LocalPool, dispatch
from support.postgres import programs
from support.runs import tiny

SPEC = tiny("training.epochs=1", "scenario.stop_after_task=1")


def opened(**settings):
    artifact_store.settle(database := open_database(Settings(**settings)))
    return database


def train(database):
    (run_id,) = submit(database, **SPEC)
    assert dispatch(database, LocalPool(random.Random(0)), run_id).status == "succeeded"
    tidy(database)


def tidy(database):
    with database.write() as conn:
        conn.execute(update(tables.sweeps).values(due=0))
    Janitor(database).tidy()


def delete(database, experiment):
    with (
        serving(database.settings, dispatch=False) as service,
        Client(service.url, service.token) as client,
    ):
        client.request("DELETE", f"/v1/experiments/{experiment}")
    tidy(database)


def weights(folder):
    return set(Path(folder).rglob("weights-*"))


@pytest.fixture
def restore(request, tmp_path):
    """Backs a database up, and gives the settings of its copy in another home."""

    def copy(database):
        (home := tmp_path / "other").mkdir()
        backup(database, file := home / "stabgap.db")
        stated = {"home": home, "artifacts": database.artifact_root.rpartition("/")[0]}
        if not database.is_sqlite:
            stated |= request.getfixturevalue("postgres").new_database()
            words = [programs() / "pg_restore", f"--dbname={stated['database_url']}", file]
            subprocess.run(words, check=True)
        return stated

    return copy


def test_a_restored_backup_deletes_only_its_own_files(backend, restore, tmp_path):
    train(original := opened(home=tmp_path / "home", **backend))
    copy = opened(**restore(original))
    train(original)
    assert len(original_files := weights(tmp_path)) == 2

    train(copy)  # under the same id as the original's second
    assert len(weights(tmp_path) - original_files) == 1
    assert copy.ray_namespace != original.ray_namespace
    delete(copy, 1)
    delete(copy, 2)
    assert weights(tmp_path) == original_files

    delete(original, 2)
    assert len(weights(tmp_path)) == 1


def test_a_database_that_moved_can_adopt_its_files(restore, tmp_path):
    train(original := opened(home=tmp_path / "home"))
    artifact_store.adopt(moved := opened(**restore(original)))
    train(moved)
    delete(moved, 1)
    assert len(weights(tmp_path)) == 1
    delete(moved, 2)
    assert not weights(tmp_path)


def test_a_home_that_is_copied_whole_owns_its_own_files(tmp_path):
    train(original := opened(home=tmp_path / "home"))
    original.engine.dispose()
    delete(opened(home=shutil.copytree(tmp_path / "home", tmp_path / "other")), 1)
    assert weights(tmp_path / "home") and not weights(tmp_path / "other")


def test_a_command_that_lacks_the_artifacts_setting_changes_no_owner(restore, tmp_path):
    stated = {"home": tmp_path / "home", "artifacts": str(tmp_path / "store")}
    train(original := opened(**stated))
    copied = restore(original)
    for settings in (stated, copied):
        opened(home=settings["home"])
    delete(opened(**copied), 1)
    assert weights(tmp_path)
    delete(opened(**stated), 1)
    assert not weights(tmp_path)


def test_of_two_copies_in_the_first_format_the_first_to_upgrade_is_the_owner(tmp_path):
    stored = Path(__file__).parents[1] / "formats" / "0001"
    artifacts = shutil.copytree(stored / "artifacts", tmp_path / "artifacts")
    before, databases = weights(artifacts), []
    for name in ("home", "other"):
        (home := tmp_path / name).mkdir()
        shutil.copy(stored / "sqlite.db", home / "stabgap.db")
        databases.append(opened(home=home, artifacts=str(artifacts)))
    delete(databases[1], 1)
    assert weights(artifacts) == before
    delete(databases[0], 1)
    assert len(before - weights(artifacts)) == 2
