"""What each released format stored still opens whole."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from sklearn.datasets import load_digits

import stabgap
import stabgap_migrations
from formats.contents import contents
from run_folders.commands import Site
from stabgap_service.db.schema import open_database
from stabgap_service.settings import Settings
from support.postgres import programs

FORMATS = sorted(folder.parent for folder in Path(__file__).parent.glob("????/artifacts"))


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def stored(request):
    return request.param


def restore(stored, backend, tmp_path):
    """The settings for a copy."""
    artifacts = {"artifacts": str(shutil.copytree(stored / "artifacts", tmp_path / "artifacts"))}
    if not backend:
        copy = shutil.copy(stored / "sqlite.db", tmp_path)
        return artifacts | {"database_url": f"sqlite:///{copy}"}
    words = ["--no-owner", f"--dbname={backend['database_url']}", stored / "postgresql.dump"]
    subprocess.run([programs() / "pg_restore", *words], check=True)
    return artifacts | backend


@pytest.fixture
def restored(stored, backend, tmp_path):
    return restore(stored, backend, tmp_path)


def test_the_present_format_is_stored():
    assert FORMATS[-1].name == stabgap_migrations.HEAD


def test_every_row_is_kept(stored, restored, tmp_path):
    database = open_database(Settings(home=tmp_path, **restored))
    expected = json.loads((stored / f"{database.url.get_backend_name()}.json").read_text())
    assert all(table["rows"] for table in expected.values())
    assert contents(database, like=expected) == expected


def test_an_export_still_predicts(stored):
    model = stabgap.load(next(stored.glob("artifacts/*/run-1/*/weights-task2*")))
    digits = load_digits()
    seen = digits.target < 7
    images = (digits.images[seen] * 255 / 16).round().astype("uint8")
    assert (model.predict(images, classifier="nmc") == digits.target[seen].astype(str)).mean() > 0.5


@pytest.mark.slow
def test_a_checkpoint_still_resumes_and_weights_are_still_analysed(restored, start_service):
    service = start_service(**restored)
    assert service.cli("retry", 2).returncode == 0
    assert service.ended(2)["status"] == "succeeded"
    assert "Resumed from epoch 2 of task 2." in service.logs(2)
    assert len(service.client.metrics(2)) == 3 * 3 * 4
    assert service.cli("analyze", 1).returncode == 0
    assert service.cli("report", 1, 2).returncode == 0


@pytest.mark.parametrize("name", ["0001", "0002", "0002-states"])
def test_a_bundle_of_an_upgraded_experiment_is_imported_whole(name, tmp_path):
    settings = restore(Path(__file__).with_name(name), {}, tmp_path)
    with Site(tmp_path / "home", **settings) as site, Site(tmp_path / "other") as other:
        site.cli("bundle", 1, "--out", tmp_path / "bundle")
        other.cli("import", tmp_path / "bundle")
        for run in site.client.experiment(1)["runs"]:
            assert other.tables(run["id"]) == site.tables(run["id"])
