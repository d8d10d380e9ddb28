"""Parquet files in Hugging Face's layout."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.miniatures import split_folders, write_lines
from support.inputs import QUICK, failure, loaded, trained

CLASSES = ["a", "b", "c", "d"]


@pytest.fixture
def files(tmp_path, cache):
    split_folders(tmp_path / "folders", CLASSES, 4, 2, noise=60)
    return {split: sorted(tmp_path.glob(f"folders/{split}/*/*")) for split in ("train", "test")}


def write(file, images, names=CLASSES, **columns):
    columns = columns or {"label": [CLASSES.index(image.parent.name) for image in images]}
    table = pa.table(
        {"img": [{"bytes": image.read_bytes(), "path": None} for image in images]} | columns
    )
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), file)


def hub(tmp_path, files):
    folder = tmp_path / "hub/data"
    write(folder / "train-00000-of-00002.parquet", files["train"][:7])
    write(folder / "train-00001-of-00002.parquet", files["train"][7:])
    write(folder / "test-00000-of-00001.parquet", files["test"])
    return {"path": str(folder.parent), "size": 16}


def test_folders_a_list_and_parquet_give_the_same_rows(tmp_path, files):
    for split, paths in files.items():
        write_lines(tmp_path / f"lists/{split}.csv", (f"{f},{f.parent.name}" for f in paths[::-1]))
    hub(tmp_path, files)
    folders, listed, parquet = (
        trained(QUICK | {"data": {"path": path, "size": 16}}, tmp_path)
        for path in ("folders", "lists", "hub")
    )
    assert folders["losses"] and folders == listed == parquet


def test_the_stated_names_keep_their_order_and_like_ones_stay_apart(tmp_path, files):
    write(tmp_path / "one.parquet", files["train"], ["z", "crane", "a", "crane"])
    data = loaded(tmp_path, {"path": "one.parquet"})
    assert data.class_names == ["z", "crane (1)", "a", "crane (3)"]


def test_withheld_test_labels_are_left_out_with_a_note(tmp_path, files):
    data = hub(tmp_path, files)
    write(tmp_path / "hub/data/test-00000-of-00001.parquet", files["test"], label=[-1] * 8)
    found = loaded(tmp_path, data)
    assert len(found.test.labels) == 4
    assert "which has no labels" in found.notes[0]


def test_a_changed_file_is_unpacked_again(tmp_path, files):
    write(tmp_path / "one.parquet", files["train"])
    before = loaded(tmp_path, {"path": "one.parquet"}).content
    write(tmp_path / "one.parquet", files["train"][:-1] + files["test"][-1:])
    assert loaded(tmp_path, {"path": "one.parquet"}).content != before


BAD = {
    "is one of 2 files, and 1 are there": lambda file, _: file.unlink(),
    "git lfs pull": lambda file, _: file.write_text("version 1"),
    "holds lists (multi-label)": lambda file, paths: write(
        file, paths, label=[[0, 1]] * len(paths)
    ),
    "row 0: label is 9": lambda file, paths: write(file, paths, label=[9] * len(paths)),
    "set data.label_column": lambda file, paths: write(
        file, paths, a=[0] * len(paths), b=[1] * len(paths)
    ),
    "holds image files' bytes": lambda file, _: pq.write_table(pa.table({"label": [0]}), file),
}


@pytest.mark.parametrize("words", BAD)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, files, words):
    data = hub(tmp_path, files)
    BAD[words](tmp_path / "hub/data/train-00001-of-00002.parquet", files["train"][7:])
    assert words in failure(tmp_path, data)
