"""Folders of images, as people have them."""

import json
import shutil
import sys
import unicodedata

import pytest

import stabgap
from data.miniatures import class_folders, save, split_folders, tinted, tints_of
from stabgap_api.cli.main import main
from support.inputs import QUICK, failure, last, loaded, names, pixels, resolved, trained

HERE = {"path": ".", "size": 8}


def summary(root, **more):
    """The classes and image counts, once every image is seen to carry its own class's label."""
    data = loaded(root, HERE | more)
    for images in (data.train, data.test):
        assert tints_of(pixels(images)) == images.labels.tolist()
    return data.class_names, len(data.train.labels), len(data.test.labels)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("train", "val"),
        ("Train", "Valid"),
        ("TRAIN", "TEST"),
        ("training", "validation"),
    ],
)
def test_split_folders_are_found_by_any_usual_name(tmp_path, train, test):
    class_folders(tmp_path / train, count=3)
    class_folders(tmp_path / test, count=2)
    assert summary(tmp_path) == (["a", "b"], 6, 4)


@pytest.mark.parametrize("inner", [".", "train"])
def test_without_a_test_folder_a_share_is_held_out(tmp_path, inner):
    class_folders(tmp_path / inner, count=10)
    assert summary(tmp_path) == (["a", "b"], 16, 4)
    assert summary(tmp_path, test_fraction=0.5) == (["a", "b"], 10, 10)


def test_a_class_may_be_called_train(tmp_path):
    class_folders(tmp_path / "flat", ["bus", "train"], count=5)
    assert summary(tmp_path / "flat") == (["bus", "train"], 8, 2)
    assert summary(split_folders(tmp_path / "split", ["bus", "train"])) == (["bus", "train"], 6, 4)


def test_hidden_and_system_files_and_folders_are_passed_over(tmp_path):
    split_folders(tmp_path, noise=9)
    for junk in (".DS_Store", "train/a/._0.png", "train/Thumbs.db", "test/b/desktop.ini"):
        (tmp_path / junk).write_bytes(b"junk")
    for folder in ("__MACOSX", "train/.ipynb_checkpoints", "train/a/@eaDir", "test/$RECYCLE.BIN"):
        save(tmp_path / folder / "0.png", tinted(9))
    assert summary(tmp_path) == (["a", "b"], 6, 4)
    assert loaded(tmp_path, HERE).notes == []


def test_whatever_else_is_ignored_is_mentioned(tmp_path):
    class_folders(split_folders(tmp_path, noise=9) / "eval")
    for name in ("boxes.xml", "more.XML", "README"):
        (tmp_path / "train/a" / name).touch()
    assert loaded(tmp_path, HERE).notes == [
        "Ignored folders that are not train, test or val: eval.",
        "Ignored files that are not images: 2 .xml, 1 without a suffix.",
    ]


def test_suffixes_sizes_and_depths_may_be_mixed(tmp_path):
    split_folders(tmp_path)
    files = ["x.JPG", "x.Jpeg", "x.PNG", "x.bmp", "x.TIF", "x.webp", "x.gif", "deep/er/x y.ppm"]
    for n, name in enumerate(files):
        save(tmp_path / "train/b" / name, tinted(1, (3 + 20 * n, 150 - 20 * n)))
    assert summary(tmp_path) == (["a", "b"], 14, 4)


def test_names_with_spaces_and_accents_match_however_they_are_encoded(tmp_path):
    classes = ["crème brûlée", "hot dog [2]", "寿司"]
    class_folders(tmp_path / "my données/train", classes)
    class_folders(tmp_path / "my données/test", [unicodedata.normalize("NFD", c) for c in classes])
    assert summary(tmp_path, path="my données") == (classes, 9, 9)


def test_links_are_followed_but_never_back_up_the_tree(tmp_path):
    store, root = split_folders(tmp_path / "store"), tmp_path / "linked"
    (root / "train/b").mkdir(parents=True)
    (root / "test").symlink_to(store / "test")
    (root / "train/a").symlink_to(store / "train/a")
    for file in (store / "train/b").iterdir():
        (root / "train/b" / file.name).symlink_to(file)
    (root / "train/b/here").symlink_to(root / "train/b")
    (root / "train/b/up").symlink_to(root / "train")
    (root / "train/b/itself").symlink_to("itself")
    assert summary(root) == (["a", "b"], 6, 4)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(split_folders(tmp_path / "home/photos").parent))
    assert summary(tmp_path / "elsewhere", path="~/photos") == (["a", "b"], 6, 4)


def _empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def _two_pairs_of_splits(root):
    for name in ("train", "test"):
        shutil.copytree(root / name, root / f"old_{name}")
        (root / name).rename(root / f"seg_{name}")


def _nest(root):
    for name in ("train", "test"):
        (root / "inner").mkdir(exist_ok=True)
        (root / name).rename(root / "inner" / name)


AMBIGUOUS = {
    "test lacks the classes b;": lambda root: shutil.rmtree(root / "test/b"),
    "train lacks the classes b,": lambda root: shutil.rmtree(root / "train/b"),
    "test lacks the classes a;": lambda root: (root / "test/a").rename(root / "test/other"),
    "no images in": lambda root: _empty(root / "train/a"),
    "outside any class folder (x.png)": lambda root: save(root / "test/x.png", tinted(0)),
    "name one split; keep one": lambda root: class_folders(root / "Testing"),
    "no train; add it": lambda root: (root / "train").rename(root / "val"),
    "is a broken link": lambda root: (root / "train/d").symlink_to(root / "gone"),
    "look like splits and not classes": _two_pairs_of_splits,
    "point data.path at the folder that holds them, such as": _nest,
    "is not a folder": shutil.rmtree,
}


@pytest.mark.parametrize("words", AMBIGUOUS)
def test_an_ambiguous_layout_is_refused_with_the_cause(tmp_path, words):
    AMBIGUOUS[words](root := split_folders(tmp_path / "set", "abc"))
    assert words in failure(root, HERE)


@pytest.fixture
def damaged(tmp_path):
    split_folders(tmp_path, "abcd", suffix="jpg", size=(64, 64), noise=20)
    whole = (tmp_path / "train/a/0.jpg").read_bytes()
    (tmp_path / "train/a/cut.jpg").write_bytes(whole[: len(whole) * 3 // 4])
    (tmp_path / "train/b/empty.png").touch()
    (tmp_path / "train/c/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "test/d/gone.jpg").symlink_to(tmp_path / "nowhere")
    return ["cut.jpg", "empty.png", "phone.HEIC", "gone.jpg"]


@pytest.mark.parametrize("loading", ["hold", "stream"])
def test_every_unreadable_file_is_named_before_the_first_event(tmp_path, damaged, loading):
    events = stabgap.train(QUICK | {"data": HERE | {"loading": loading}}, data_root=tmp_path)
    with pytest.raises(stabgap.DataError, match=r"4 unreadable files.*skip_unreadable") as caught:
        next(events)
    assert all(name in str(caught.value) for name in damaged)


@pytest.mark.parametrize("loading", ["hold", "stream"])
def test_skipping_unreadable_files_is_counted_and_shifts_no_label(tmp_path, damaged, loading):
    skip = {"skip_unreadable": True, "loading": loading}
    assert summary(tmp_path, **skip) == (list("abcd"), 12, 8)
    events = stabgap.train(QUICK | {"data": HERE | skip}, data_root=tmp_path)
    assert any("Skipped 4 unreadable" in e.data["message"] for e in events if e.kind == "log")


def test_skipping_cannot_empty_a_class(tmp_path):
    for file in split_folders(tmp_path).glob("test/b/*"):
        file.write_bytes(b"")
    message = failure(tmp_path, HERE | {"skip_unreadable": True})
    assert "no test images are left for the classes b" in message
    assert "test/b/0.png" in message


def test_a_path_alone_gets_from_a_folder_to_a_result(tmp_path):
    class_folders(tmp_path / "photos", "abcd", count=5, suffix="jpg", size=(70, 90), noise=20)
    spec = resolved("data: {path: photos}")
    assert (spec.data.size, spec.data.augment, spec.data.pad) == (64, "crop_flip", 8)
    assert (spec.model.backbone, spec.data.mean) == ("resnet18", [0.485, 0.456, 0.406])
    final = last(trained({"data": {"path": "photos"}, "training.epochs": 1}, tmp_path))
    assert (final["task"], final["acc"]) == (2, 1)


def test_a_named_set_reads_class_folders_and_says_when_some_are_missing(tmp_path):
    split_folders(tmp_path / "cifar10", list("abcdef"), size=(32, 32), noise=9)
    data = loaded(tmp_path, {"name": "cifar10"})
    assert names(data, data.test) == sorted("abcdef" * 2)
    assert data.notes == ["This copy of cifar10 has 6 classes, not 10."]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """`stabgap data check` on the folder `tmp_path`: its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "spec.yaml").write_text("data: {path: ., size: 8}")

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["stabgap", "data", "check", "spec.yaml", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        assert not (tmp_path / ".stabgap").exists()
        return ended.value.code, "".join(capsys.readouterr())

    return command


def test_data_check_lists_classes_and_counts_by_task(tmp_path, check):
    split_folders(tmp_path, ["ant", "bee", "cat"], noise=9)
    status, printed = check()
    assert status == 0
    assert "3 classes at 8×8" in printed
    assert "ant, bee" in printed
    assert json.loads(check("--json")[1])[0]["tasks"] == [
        {"task": 1, "classes": ["ant", "bee"], "train": 6, "evaluated": 4},
        {"task": 2, "classes": ["cat"], "train": 3, "evaluated": 2},
    ]


def test_data_check_names_every_problem_file_and_fails_unless_they_are_skipped(tmp_path, check):
    split_folders(tmp_path, noise=9)
    bad = [f"bad{n:02d}.png" for n in range(25)]
    for name in bad:
        (tmp_path / "train/a" / name).touch()
    status, printed = check()
    assert status == 1
    assert all(name in printed.replace("\n", "") for name in bad)
    assert check("--set", "data.skip_unreadable=true")[0] == 0


def test_data_check_has_one_entry_for_variants_that_share_their_data(tmp_path, check):
    split_folders(tmp_path, "abcd", noise=9)
    sweep = "sweep={scenario.tasks: [1, 2], method: [finetune, lwf]}"
    assert [len(one["tasks"]) for one in json.loads(check("--json", "--set", sweep)[1])] == [1, 2]


def test_data_check_finds_what_only_the_files_can_show_in_any_variant(tmp_path, check):
    split_folders(tmp_path, "abcd", noise=9)
    status, printed = check("--set", "sweep={memory.total: [8, 3]}")
    assert status == 1
    assert "3 cannot cover 4 classes" in printed


def test_a_data_root_may_start_with_a_tilde(tmp_path, monkeypatch):
    split_folders(tmp_path / "sets", noise=9)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STABGAP_DATA_ROOT", "~/sets")
    for root in (None, "~/sets"):
        *_, end = stabgap.train(QUICK | {"data": HERE}, data_root=root)
        assert end.kind == "finished"
