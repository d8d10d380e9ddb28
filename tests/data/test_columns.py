"""Which column of a list or a Parquet file is read as what, and where a list's files are found."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.miniatures import save, tinted, tints_of, write_lines
from support.inputs import failure, loaded, names, pixels

LIST = {"path": "set/labels.csv", "size": 8}
FOLDER = {"name": "image_list", "path": "set", "size": 8}
PARQUET = {"path": "set.parquet", "size": 8}
LEGACY = {"legacy_reading": True}
"""What a run that release 0.1 stored has."""


def draw(root, files):
    """The nth file has the tint of class n % 4."""
    return [save(root / "set" / file, tinted(n % 4, (8, 8), 9, n)) for n, file in enumerate(files)]


def table(root, file, header, rows):
    """The first cell of a row is its image."""
    draw(root, [row[0] for row in rows])
    write_lines(root / "set" / file, [header, *(",".join(map(str, row)) for row in rows)])


def parquet(root, **columns):
    files = draw(root, [f"{n}.png" for n in range(len(columns["label"]))])
    images = [{"bytes": file.read_bytes(), "path": None} for file in files]
    pq.write_table(pa.table({"image": images, **columns}), root / "set.parquet")


def counts(data):
    return len(data.train.labels), len(data.test.labels)


def assert_labelled_by_tint(data, classes="0123"):
    assert data.class_names == list(classes)
    for images in (data.train, data.test):
        assert [classes[n] for n in tints_of(pixels(images))] == names(data, images)


@pytest.mark.parametrize("other", ["site", "category"])
def test_another_column_of_an_unlabelled_test_list_is_not_its_label(tmp_path, other):
    rows = [(f"a{n}.png", n // 4 % 4, n % 4) for n in range(20)]
    table(tmp_path, "train.csv", f"image,{other},label", rows)
    table(tmp_path, "test.csv", f"image,{other}", [(f"b{n}.png", n // 2) for n in range(8)])
    data = loaded(tmp_path, FOLDER)
    assert counts(data) == (16, 4)
    assert_labelled_by_tint(data)
    assert counts(loaded(tmp_path, FOLDER | LEGACY)) == (20, 8)


def test_a_test_list_with_a_new_heading_is_read_only_if_that_names_labels(tmp_path):
    table(tmp_path, "train.csv", "image,label", [(f"a{n}.png", n % 4) for n in range(20)])
    rows = [(f"b{n}.png", n % 4) for n in range(8)]
    table(tmp_path, "test.csv", "image,site", rows)
    assert "whether the labels are in site; set data.label_column" in failure(tmp_path, FOLDER)
    assert counts(loaded(tmp_path, FOLDER | {"label_column": "label"})) == (16, 4)
    table(tmp_path, "test.csv", "image,class", rows)
    assert counts(loaded(tmp_path, FOLDER)) == (20, 8)


@pytest.mark.parametrize(("heading", "folders"), [("fold", "aaaa"), ("site", "abcd")])
def test_the_only_other_column_is_refused_where_it_has_another_reading(tmp_path, heading, folders):
    rows = [(f"{folders[n % 4]}/{n}.png", n % 5) for n in range(20)]
    table(tmp_path, "labels.csv", f"file,{heading}", rows)
    assert f"labels are in {heading}; set data.label_column" in failure(tmp_path, LIST)
    for setting in ({"label_column": heading}, LEGACY):
        assert loaded(tmp_path, LIST | setting).class_names == list("01234")


def test_the_only_other_column_is_the_labels_if_the_folders_agree(tmp_path):
    rows = [(f"{'abcd'[n % 4]}/{n}.png", n % 4) for n in range(20)]
    table(tmp_path, "labels.csv", "file,Art", rows)
    assert_labelled_by_tint(loaded(tmp_path, LIST))


@pytest.mark.parametrize("form", ["list", "parquet", "npz"])
def test_minus_one_is_a_class_only_if_the_spec_says_so(tmp_path, cache, form):
    labels = [n % 4 if n < 20 else -1 for n in range(25)]
    if form == "list":
        table(tmp_path, "labels.csv", "file,label", [(f"{n}.png", y) for n, y in enumerate(labels)])
    elif form == "parquet":
        parquet(tmp_path, label=labels)
    else:
        images = [tinted(n % 4, (8, 8), 9, n) for n in range(25)]
        np.savez(tmp_path / "set.npz", x=images, y=labels)
    data = {"list": LIST, "parquet": PARQUET, "npz": {"path": "set.npz"}}[form]
    assert "set data.minus_one" in failure(tmp_path, data)
    assert_labelled_by_tint(loaded(tmp_path, data | {"minus_one": "unlabelled"}))
    for setting in ({"minus_one": "class"}, LEGACY):
        assert loaded(tmp_path, data | setting).class_names == ["-1", *"0123"]


def test_codes_that_differ_in_their_leading_zeros_are_not_merged(tmp_path):
    codes = ["01", "001", "02", "002"]
    table(tmp_path, "labels.csv", "file,label", [(f"{n}.png", codes[n % 4]) for n in range(20)])
    assert sorted(loaded(tmp_path, LIST | {"match_case": True}).class_names) == sorted(codes)
    assert "'001' and '01', which look alike" in failure(tmp_path, LIST)
    for setting in ({"match_case": False}, LEGACY | {"match_case": True}):
        assert loaded(tmp_path, LIST | setting).class_names == ["1", "2"]


def test_a_label_that_is_made_of_others_is_not_a_class_of_its_own(tmp_path):
    labels = ["rust", "scab", "scab rust"]
    table(tmp_path, "labels.csv", "file,label", [(f"{n}.png", labels[n % 3]) for n in range(15)])
    assert "'scab rust', which is made of other labels" in failure(tmp_path, LIST)
    for setting in ({"match_case": True}, LEGACY):
        assert loaded(tmp_path, LIST | setting).class_names == labels


@pytest.mark.parametrize("form", ["list", "parquet"])
@pytest.mark.parametrize(
    ("heading", "trained", "held_out"),
    [("is_valid", False, True), ("is_training_image", 1, 0), ("phase", "train", "test")],
)
def test_a_column_that_marks_held_out_images_gives_the_split(
    tmp_path, cache, form, heading, trained, held_out
):
    rows = [(f"{n}.png", n % 4, trained if n < 12 else held_out) for n in range(20)]
    table(tmp_path, "labels.csv", f"path,label,{heading}", rows)
    parquet(tmp_path, label=[row[1] for row in rows], **{heading: [row[2] for row in rows]})
    data = LIST if form == "list" else PARQUET
    assert counts(loaded(tmp_path, data)) == (12, 8)
    for setting in ({"split_column": False}, LEGACY):
        assert counts(loaded(tmp_path, data | setting)) == (16, 4)


def test_splits_as_numbers_or_in_two_columns_are_refused(tmp_path):
    rows = [(f"{n}.png", n % 4, 0 if n < 12 else 2, n >= 12) for n in range(20)]
    table(tmp_path, "labels.csv", "path,label,split", [row[:3] for row in rows])
    assert "line 2: split is '0'; write train, test or val" in failure(tmp_path, LIST)
    table(tmp_path, "labels.csv", "path,label,split,is_test", rows)
    assert "columns split, is_test; set data.split_column" in failure(tmp_path, LIST)
    assert counts(loaded(tmp_path, LIST | {"split_column": "is_test"})) == (12, 8)


@pytest.mark.parametrize("heading", ["split", "phase"])
@pytest.mark.parametrize("form", ["list", "parquet"])
def test_a_test_file_is_not_trained_on_because_an_old_column_says_train(
    tmp_path, cache, form, heading
):
    for split, count in (("train", 20), ("test", 8)):
        if form == "list":
            rows = [(f"{split}{n}.png", n % 4, "train") for n in range(count)]
            table(tmp_path, f"{split}.csv", f"file,label,{heading}", rows)
        else:
            parquet(tmp_path, label=[n % 4 for n in range(count)], **{heading: ["train"] * count})
            (tmp_path / "set.parquet").rename(tmp_path / f"set/{split}.parquet")
    data = FOLDER if form == "list" else FOLDER | {"name": "parquet"}
    if heading == "split":
        assert "split is 'train'; write test, as the file is named," in failure(tmp_path, data)
        data = data | {"split_column": False}
    assert counts(loaded(tmp_path, data)) == (20, 8)


def test_lists_of_the_splits_win_over_folders_that_state_none(tmp_path):
    lists = {
        "l_train": [f"trainval_images/{n % 4}/{n}.png" for n in range(12)],
        "val": [f"trainval_images/{n % 4}/{n}.png" for n in range(12, 16)],
        "test": [f"test/{n}.png" for n in range(8)],
    }
    for name, files in lists.items():
        draw(tmp_path, files)
        write_lines(tmp_path / f"set/{name}.txt", (f"{f} {n % 4}" for n, f in enumerate(files)))
    data = loaded(tmp_path, {"path": str(tmp_path / "set"), "size": 8})
    assert_labelled_by_tint(data)
    assert counts(data) == (12, 8)


def test_of_two_columns_of_files_the_one_headed_as_images_is_read(tmp_path):
    draw(tmp_path, [f"images/{n}.png" for n in range(20)])
    rows = [f"masks/{n}.png,images/{n}.png,{n % 4}" for n in range(20)]
    for n in range(20):
        save(tmp_path / f"set/masks/{n}.png", tinted(9, (8, 8)))
    write_lines(tmp_path / LIST["path"], ["mask_path,image_path,label", *rows])
    assert_labelled_by_tint(loaded(tmp_path, LIST))
    assert set(tints_of(pixels(loaded(tmp_path, LIST | LEGACY).test))) == {9}
    write_lines(tmp_path / LIST["path"], ["mask,photo,label", *rows])
    assert "columns mask, photo; set data.file_column" in failure(tmp_path, LIST)
    assert_labelled_by_tint(loaded(tmp_path, LIST | {"file_column": "photo"}))


def test_a_list_in_a_folder_beside_the_images_finds_them_and_no_other_sets(tmp_path):
    draw(tmp_path, [f"{folder}/{n}.png" for folder in ("images", "other") for n in range(20)])
    rows = (f"{n}.png,{n % 4}" for n in range(20))
    write_lines(tmp_path / "set/split/train.csv", ["filename,label", *rows])
    data = LIST | {"path": "set/split/train.csv"}
    assert_labelled_by_tint(loaded(tmp_path, data))
    (tmp_path / "set/images").rename(tmp_path / "elsewhere")
    assert "none of the files in" in failure(tmp_path, data)


def test_a_list_of_paths_alone_has_its_folders_as_classes(tmp_path):
    files = [f"images/{'abcd'[n % 4]}/{n}.png" for n in range(20)]
    draw(tmp_path, files)
    write_lines(tmp_path / LIST["path"], files)
    assert_labelled_by_tint(loaded(tmp_path, LIST), "abcd")
    files = [f"{'ab'[n % 2]}/{('day', 'night')[n // 10]}/{n}.png" for n in range(20)]
    write_lines(tmp_path / LIST["path"], files)
    assert "has no column of labels" in failure(tmp_path, LIST)


@pytest.mark.parametrize("start", ["/no-such-root/office-home/", "D:\\data\\", "./data/office/"])
def test_paths_from_another_machine_are_found_by_their_ends(tmp_path, start):
    files = [f"images/{'abcd'[n % 4]}/{n // 4}.png" for n in range(20)]
    draw(tmp_path, files)
    write_lines(tmp_path / LIST["path"], (f"{start}{f} {n % 4}" for n, f in enumerate(files)))
    assert_labelled_by_tint(loaded(tmp_path, LIST))
