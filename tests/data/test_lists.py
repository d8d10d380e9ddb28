"""Lists of files and labels, as people and spreadsheets save them."""

import pytest

from data.miniatures import save, tinted, tints_of, write_lines
from support.inputs import failure, loaded, names, pixels, resolved

CLASSES = ["ash", "hot dog", "crème"]
ROWS = [(f"images/{n} x.png", CLASSES[n % 3]) for n in range(15)]
LIST = {"path": "labels.csv", "size": 8}


@pytest.fixture
def root(tmp_path):
    for n, (file, _) in enumerate(ROWS):
        save(tmp_path / file, tinted(n % 3, (8, 8), 9, n))
    return tmp_path


def text(rows=ROWS, header=("file", "label"), part=",", end="\n"):
    return "".join(part.join(row) + end for row in ([header] if header else []) + list(rows))


def read(root, content, **options):
    (root / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    data = loaded(root, LIST | options)
    return data.class_names, [
        (names(data, images), pixels(images).tolist()) for images in (data.train, data.test)
    ]


def test_every_image_has_its_rows_label(root):
    (root / "labels.csv").write_text(text())
    data = loaded(root, LIST)
    assert (data.class_names, data.notes) == (sorted(CLASSES), [])
    for images, count in ((data.train, 12), (data.test, 3)):
        assert [CLASSES[n] for n in tints_of(pixels(images))] == names(data, images)
        assert len(images.labels) == count


def test_in_a_folder_the_one_list_that_names_no_split_is_for_training(root):
    folder = {"name": "image_list", "path": ".", "size": 8}
    for name in ("labels.csv", "sample_submission.csv"):
        (root / name).write_text(text())
    data = loaded(root, folder)
    assert data.content == loaded(root, LIST).content
    assert data.notes == ["Ignored lists that are not train, test or val: sample_submission.csv."]
    (root / "more.csv").write_text(text())
    assert "point it at one" in failure(root, folder)


SAVED = {
    "semicolons": text(part=";"),
    "tabs": text(part="\t"),
    "bars": text(part="|"),
    "a space after each comma": text(part=", "),
    "spaces alone": text(header=None, part=" "),
    "a byte-order mark": "\ufeff" + text(),
    "a byte-order mark and no header": "\ufeff" + text(header=None),
    "Windows' line ends": text(end="\r\n"),
    "an old Mac's line ends": text(end="\r"),
    "no last line end": text().rstrip(),
    "capital headings": text(header=("File Name", "LABEL")),
    "headings of its images": text(header=("Bild", "Art"), part=";"),
    "empty rows": "\n" + text(end="\n,\n\n"),
    "empty columns": text(end=",,\n"),
    "a title": "Trees of the park\n\n" + text(),
    "a title with the separator": "Trees; 2019, checked;\n;\n" + text(part=";"),
    "Excel's line that names the separator": "sep=;\n" + text(part=";"),
    "quotes": text([(f'"{a}"', f'"{b}"') for a, b in ROWS], ('"file"', '"label"')),
    "the label first": text([row[::-1] for row in ROWS], ("label", "file")),
    "pandas' index": text([(str(n), *row) for n, row in enumerate(ROWS)], ("", "file", "label")),
    "a column of remarks": text([(*row, '"a, b"') for row in ROWS], ("file", "label", "remark")),
    "sorted otherwise": text(ROWS[::-1]),
    "two lists joined": text(ROWS[:7]) + text(ROWS[7:]),
    "a repeated row": text([*ROWS, ROWS[0]]),
    "spaces around labels": text([(a, f" {b}\u00a0") for a, b in ROWS]),
    "decomposed accents": text([*ROWS[:2], (ROWS[2][0], "cre\u0300me"), *ROWS[3:]]),
    "backslashes": text([(a.replace("/", "\\"), b) for a, b in ROWS]),
    "bare names": text([(a.removeprefix("images/"), b) for a, b in ROWS]),
    "names without suffixes": text([(a[7:-4], b) for a, b in ROWS], ("id", "label")),
    "capital suffixes": text([(a.replace("png", "PNG"), b) for a, b in ROWS]),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_list_gives_the_clean_lists_images_however_it_was_saved(root, how):
    assert read(root, SAVED[how]) == read(root, text())


def with_label(label):
    return text([*ROWS[:3], (ROWS[3][0], label), *ROWS[4:]])


REFUSED = {
    "is not UTF-8 text": text().encode("cp1252"),
    "save it as CSV in UTF-8": text(part="\t").encode("utf-16"),
    "line 5: the label is missing ('')": with_label(""),
    "line 5: the label is missing ('#N/A')": with_label("#N/A"),
    "line 5: 3 cells for 2 columns": with_label("ash,elm"),
    "line 5: '1 2' is several labels": with_label("1 2"),
    "quotation mark left open": with_label('"ash'),
    "'ash' and 'Ash', which differ only in letter case": with_label("Ash"),
    "'ash' and 'ash.', which look alike": with_label("ash."),
    "'ash' and '\uff41sh', which look alike": with_label("\uff41sh"),
    "'ash' and 'ash\\u200b', which look alike": with_label("ash\u200b"),
    "line 5: '\\x1b[1mash' holds a control character": with_label("\x1b[1mash"),
    "'1' and '1.0', which look alike": text([(ROWS[0][0], "1"), (ROWS[1][0], "1.0"), *ROWS[2:]]),
    "more than one label": text([*ROWS, (ROWS[0][0], "crème")]),
    "'Total' is not an image file": text([*ROWS, ("Total", "15")]),
    "set data.label_column": text([(*row, "x") for row in ROWS], ("file", "genus", "kind")),
    "1 unreadable files": text([*ROWS, ("images/gone.png", "ash")]),
    "none of the files in": text([("other-" + a.replace("/", ""), b) for a, b in ROWS]),
    "lists no image files": "file,label\n",
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_doubtful_list_is_refused_with_the_cause(root, words):
    content = REFUSED[words]
    (root / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert words in failure(root, LIST)


def test_the_settings_that_the_messages_name_settle_the_doubt(root):
    clean = read(root, text())
    assert read(root, with_label("Ash"), match_case=False) == clean
    dotted = text([(a, b.replace("crème", "ash.")) for a, b in ROWS])
    assert read(root, dotted, match_case=True)[0] == ["ash", "ash.", "hot dog"]
    two = text([(a, "x", b) for a, b in ROWS], ("file", "genus", "kind"))
    assert read(root, two, label_column="Kind") == clean
    assert loaded(root, LIST | {"label_column": "kind"}).notes == [
        "Ignored columns of labels.csv: genus."
    ]


@pytest.mark.parametrize("form", ["{:.1f}", "{:.2E}", "{:.18e}", "{:03}"])
def test_numbers_are_sorted_by_value_however_a_spreadsheet_wrote_them(root, form):
    rows = [
        (a, (form if n > 7 else "{}").format([10, 2, 0][n % 3])) for n, (a, _) in enumerate(ROWS)
    ]
    assert read(root, text(rows))[0] == ["0", "2", "10"]


@pytest.mark.parametrize("classes", [["A", "A+", "A-"], [".5", "1.5", "5"], ["1000", "1E3", "2"]])
def test_labels_that_differ_in_a_sign_that_matters_are_classes_of_their_own(root, classes):
    assert read(root, text([(a, classes[n % 3]) for n, (a, _) in enumerate(ROWS)]))[0] == classes


def test_a_split_column_and_a_list_for_each_split_are_the_same(root):
    marked = [(*row, "Train" if n < 9 else "test") for n, row in enumerate(ROWS)]
    classes, splits = read(root, text(marked, ("file", "label", "split")))
    assert [len(labels) for labels, _ in splits] == [9, 6]
    (root / "labels.csv").unlink()
    write_lines(root / "train.txt", map(" ".join, ROWS[:9]))
    write_lines(root / "test.txt", map(" ".join, ROWS[9:]))
    data = loaded(root, {"path": str(root), "size": 8})
    assert data.class_names == classes
    assert [
        (names(data, images), pixels(images).tolist()) for images in (data.train, data.test)
    ] == splits


def test_each_list_keeps_to_its_own_splits_folder(tmp_path):
    for split, first in (("train", 0), ("test", 2)):
        for n in range(4):
            save(tmp_path / f"{split}_images/{n}.png", tinted(first + n % 2, (8, 8)))
        write_lines(
            tmp_path / f"{split}.csv", ["image_id,label", *(f"{n}.png,{n % 2}" for n in range(4))]
        )
    assert resolved({"data.path": str(tmp_path)}).data.name == "image_list"
    data = loaded(tmp_path, {"path": str(tmp_path), "size": 8})
    assert [tints_of(pixels(images)) for images in (data.train, data.test)] == [
        [0, 0, 1, 1],
        [2, 2, 3, 3],
    ]


def test_a_test_list_without_labels_is_left_out_with_a_note(root):
    (root / "train.csv").write_text(text())
    write_lines(root / "test.csv", ["file", ROWS[0][0]])
    data = loaded(root, {"path": str(root), "size": 8})
    assert len(data.test.labels) == 3
    assert data.notes == [f"Ignored {root / 'test.csv'}, which has no labels."]
