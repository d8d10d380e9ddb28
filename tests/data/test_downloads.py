"""Fetching and unpacking data sets, from a server on this machine."""

import hashlib
import multiprocessing
import re
import shutil
from pathlib import Path

import pytest
from torchvision import datasets
from typer.testing import CliRunner

import stabgap
from data import miniatures
from stabgap.data.sets.small import Cifar10, FashionMnist
from stabgap_api.cli.main import app
from support.inputs import QUICK, failure, loaded
from support.processes import free_port


def md5(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


def pack(folder, target):
    kind = "zip" if target.suffix == ".zip" else "gztar"
    target.parent.mkdir(parents=True, exist_ok=True)
    made = shutil.make_archive(str(target.parent / "packing"), kind, folder.parent, folder.name)
    return Path(made).rename(target)


@pytest.fixture
def published(host, tmp_path, monkeypatch):
    """Points torchvision at miniatures on `host`, checksums included."""
    source, patch = tmp_path / "source", monkeypatch.setattr
    patch(FashionMnist, "debian_folder", None)
    files = list(miniatures.mnist(host.folder).iterdir())
    for archive in (datasets.MNIST, datasets.FashionMNIST):
        patch(archive, "mirrors", [host.url])
        patch(archive, "resources", [(file.name, md5(file)) for file in files])
    for archive, classes in ((datasets.CIFAR10, 10), (datasets.CIFAR100, 100)):
        folder = miniatures.cifar(source, classes)
        patch(archive, "url", host.url + archive.filename)
        patch(archive, "tgz_md5", md5(pack(folder, host.folder / archive.filename)))
        patch(archive, "meta", archive.meta | {"md5": md5(folder / archive.meta["filename"])})
        for part in ("train_list", "test_list"):
            patch(archive, part, [[name, md5(folder / name)] for name, _ in getattr(archive, part)])
    packed = pack(miniatures.aircraft(source), host.folder / "fgvc-aircraft-2013b.tar.gz")
    patch(datasets.FGVCAircraft, "_URL", host.url + packed.name)
    return host


TRAINING_IMAGES = {"mnist": 30, "fashion_mnist": 30, "cifar10": 50, "cifar100": 100, "aircraft": 8}


@pytest.mark.parametrize("name", TRAINING_IMAGES)
def test_a_missing_set_is_downloaded_and_then_reused(published, tmp_path, name):
    assert len(loaded(tmp_path, {"name": name}).train.labels) == TRAINING_IMAGES[name]
    assert published.asked
    published.asked.clear()
    assert len(loaded(tmp_path, {"name": name}).train.labels) == TRAINING_IMAGES[name]
    assert not published.asked


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_processes_that_ask_together_download_once(published, tmp_path):
    forking = multiprocessing.get_context("fork")  # so that they inherit the patched addresses
    together = forking.Barrier(4)

    def actor():
        together.wait()
        source = Cifar10(Cifar10.Config(name="cifar10")).load(tmp_path / "cifar10")
        assert len(source.train.labels) == 50

    loaded(tmp_path / "alone", {"name": "cifar10"})
    one_download, published.asked = published.asked, []
    actors = [forking.Process(target=actor, daemon=True) for _ in range(4)]
    for process in actors:
        process.start()
    for process in actors:
        process.join()
    assert [process.exitcode for process in actors] == [0] * 4
    assert published.asked == one_download


@pytest.mark.parametrize("name", ["cifar10", "aircraft"])
def test_a_broken_download_leaves_nothing_and_the_next_run_tries_again(published, tmp_path, name):
    (archive,) = published.folder.glob("cifar-10-*" if name == "cifar10" else "fgvc*")
    whole = archive.read_bytes()
    archive.write_bytes(whole[: len(whole) * 3 // 4])
    assert "Downloading failed" in failure(tmp_path, {"name": name})
    assert not list((tmp_path / name).glob("[!.]*"))
    archive.write_bytes(whole)
    assert len(loaded(tmp_path, {"name": name}).train.labels) == TRAINING_IMAGES[name]


def logged(root):
    spec = QUICK | {"data": "cifar10", "scenario.stop_after_task": 1}
    found = stabgap.train(spec, data_root=root)
    return [event.data["message"] for event in found if event.kind == "log"]


def test_the_log_shows_a_downloads_progress_and_that_it_went_on_after_a_break(published, tmp_path):
    published.breaks, size = 1, (published.folder / "cifar-10-python.tar.gz").stat().st_size
    said = "\n".join(logged(tmp_path))
    assert re.search(
        r"\(0%\).*broke off; continuing.*\((49|50)%\).*\(100%\).*Unpacking", said, re.S
    )
    assert published.starts == [0, size // 2]
    assert "Downloading" not in "\n".join(logged(tmp_path))


def test_the_next_run_continues_a_download_that_was_given_up(published, tmp_path):
    published.breaks = 3
    assert "Downloading failed" in failure(tmp_path, {"name": "cifar10"})
    assert len(loaded(tmp_path, {"name": "cifar10"}).train.labels) == 50
    assert len(published.starts) == 4 and published.starts == sorted(set(published.starts))


def test_data_check_shows_the_progress_in_the_terminal(published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.yaml").write_text("data: cifar10")
    shown = CliRunner().invoke(app, ["data", "check", "spec.yaml"])
    assert shown.exit_code == 0 and "MB (100%)" in shown.output


def test_offline_the_message_says_which_files_to_put_where(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.CIFAR10, "url", f"http://127.0.0.1:{free_port()}/cifar.tar.gz")
    message = failure(tmp_path, {"name": "cifar10"})
    assert "put cifar-10-python.tar.gz, its folder cifar-10-batches-py" in message
    assert f"in {tmp_path / 'cifar10'}" in message
    assert "Downloading failed" in message


WANTED = {
    "mnist": "train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz, t10k-images-idx3-ubyte.gz",
    "cifar100": "cifar-100-python.tar.gz",
    "aircraft": "fgvc-aircraft-2013b.tar.gz",
    "cub200": "CUB_200_2011.tgz",
    "tiny_imagenet": "tiny-imagenet-200.zip",
    "imagenet": "ILSVRC2012_img_train.tar",
    "imagenet100": "train/<wnid>/ and val/<wnid>/",
}


@pytest.mark.parametrize("name", WANTED)
def test_without_downloading_a_missing_set_names_its_files(tmp_path, name):
    message = failure(tmp_path, {"name": name, "download": False})
    assert WANTED[name] in message
    assert f"in {tmp_path / name}" in message
    assert not (tmp_path / name).exists()


UNPACKED = {
    "cifar100": (lambda path: miniatures.cifar(path, 100), 100),
    "aircraft": (miniatures.aircraft, 8),
    "cub200": (miniatures.cub, 12),
    "tiny_imagenet": (miniatures.tiny_imagenet, 12),
}


@pytest.mark.parametrize("name", UNPACKED)
def test_an_archive_put_where_the_message_says_is_unpacked(tmp_path, name):
    make, count = UNPACKED[name]
    pack(make(tmp_path / "source"), tmp_path / name / WANTED[name])
    assert len(loaded(tmp_path, {"name": name}).train.labels) == count
