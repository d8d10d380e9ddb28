"""Arrays and tables of numbers."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits

import stabgap
from stabgap.data.readers import reader_for
from stabgap.data.task_stream import prepare
from stabgap.resolve.runs import resolve_one
from support.encoders import write_csv
from support.inputs import CPU, last, names, refusal, trained

X = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32) * [1, 1000, 0.001]
X = X.astype(np.float32)
Y = ["a", "b", "c", "d"] * 6
HEADER = ["f1", "f2", "f3", "label"]
ROWS = [[*map(float, x), y] for x, y in zip(X, Y, strict=True)]


def load(file, **data):
    spec = {"data": {"path": file.name, **data}, "model": "none", "scenario": {"tasks": 2}}
    return prepare(resolve_one(spec, file.parent), file.parent, CPU)


def values(inputs):
    return torch.cat(list(inputs.in_order(np.arange(len(inputs.labels))))).numpy()


def everything(data):
    """Each row with its label, whichever split it is in."""
    sides = [zip(values(s).tolist(), names(data, s), strict=True) for s in (data.train, data.test)]
    return sorted([*x, y] for side in sides for x, y in side)


def failure(file, **data):
    with pytest.raises(stabgap.DataError) as caught:
        load(file, **data)
    return str(caught.value)


def parquet(file, **columns):
    pq.write_table(pa.table(columns), file)
    return file


def test_digits_give_the_same_rows_as_a_csv_file_as_parquet_and_as_an_array(tmp_path):
    x, y = load_digits(return_X_y=True)
    header = [*(f"p{n}" for n in range(64)), "label"]
    write_csv(tmp_path / "set.csv", header, np.column_stack([x, y]).astype(int).tolist())
    parquet(tmp_path / "wide.parquet", **dict(zip(header, [*x.T, y], strict=True)))
    parquet(tmp_path / "lists.parquet", embedding=x.tolist(), label=y)
    np.savez(tmp_path / "set.npz", x=x, y=y)
    spec = {"model": {"hidden": 64}, "training": {"epochs": 3, "batch_size": 32}}
    first, *others = (
        trained(spec | {"data": {"path": name}}, tmp_path)
        for name in ("set.csv", "wide.parquet", "lists.parquet", "set.npz")
    )
    assert all(rows == first for rows in others)
    assert last(first, "nmc_oracle")["acc"] > 0.8


FORMS = {
    "semicolons": lambda f: write_csv(f, HEADER, ROWS, delimiter=";"),
    "a title and empty rows": lambda f: write_csv(f, ["My table"], [[], HEADER, *ROWS, [""] * 4]),
    "pandas' index": lambda f: write_csv(f, ["", *HEADER], [[n, *r] for n, r in enumerate(ROWS)]),
    "an id and the label again": lambda f: write_csv(
        f, ["ID", *HEADER, "label_id"], [[n, *row, n % 4] for n, row in enumerate(ROWS)]
    ),
    "coordinates": lambda f: write_csv(f, ["x", "y", "z", "class"], ROWS),
    "printed lists": lambda f: write_csv(
        f, ["name", "embedding", "label"], [["n", str(row[:3]), row[3]] for row in ROWS]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_read_as_people_save_it_and_its_floats_stay_as_they_are(tmp_path, form):
    assert everything(load(FORMS[form](tmp_path / "set.csv"))) == sorted(ROWS)


def test_json_lines_and_a_folder_of_arrays_are_read_too(tmp_path):
    lines = [json.dumps({"vector": row[:3], "label": row[3]}) for row in ROWS]
    (tmp_path / "set.jsonl").write_text("\n".join(lines))
    (tmp_path / "set").mkdir()
    np.save(tmp_path / "set/features.npy", X)
    np.save(tmp_path / "set/labels.npy", Y)
    for name in ("set.jsonl", "set"):
        assert everything(load(tmp_path / name)) == sorted(ROWS)


def test_a_file_without_a_header_or_with_decimal_commas_is_read_only_when_told(tmp_path):
    bare = write_csv(tmp_path / "bare.csv", None, ROWS)
    assert "as in `column 1`" in failure(bare, name="vectors")
    assert everything(load(bare, label_column="column 4")) == sorted(ROWS)
    rows = [[str(cell).replace(".", ",") for cell in row] for row in ROWS]
    commas = write_csv(tmp_path / "commas.csv", HEADER, rows, delimiter=";")
    assert "set data.decimal_comma" in failure(commas)
    assert everything(load(commas, decimal_comma=True)) == sorted(ROWS)


def test_the_order_of_the_columns_changes_no_row_and_no_prediction(tmp_path):
    found = []
    for name, order in (("plain", [0, 1, 2, 3]), ("moved", [2, 0, 1, 3])):
        rows = [[row[n] for n in order] for row in ROWS]
        file = write_csv(tmp_path / f"{name}.csv", [HEADER[n] for n in order], rows)
        spec = {"data": {"path": str(file)}, "model.hidden": 8, "training.epochs": 2}
        events = list(stabgap.train(spec, artifacts=tmp_path / name))
        model = stabgap.load(max((tmp_path / name).rglob("weights-task*")))
        scores = [event.data for event in events if event.kind in ("evaluation", "losses")]
        found.append((scores, model.predict([row[:3] for row in rows])))
    assert found[0] == found[1]
    assert len(set(found[0][1])) > 1


def test_a_test_file_may_have_its_columns_in_another_order(tmp_path):
    write_csv(tmp_path / "set/train.csv", HEADER, ROWS[:16])
    write_csv(tmp_path / "set/test.csv", HEADER[::-1], [row[::-1] for row in ROWS[16:]])
    data = load(tmp_path / "set")
    assert (len(data.test.labels), everything(data)) == (8, sorted(ROWS))


@pytest.mark.parametrize(
    ("cell", "said"),
    [("", "missing"), ("NaN", "missing"), ("tall", "'tall' is not"), ("1e99", "'1e99' is not")],
)
def test_a_bad_cell_is_named_by_line_and_column(tmp_path, cell, said):
    rows = [*ROWS[:5], [1, cell, 3, "a"], *ROWS[5:]]
    message = failure(write_csv(tmp_path / "set.csv", HEADER, rows))
    assert "set.csv, line 7, column f2: " in message and said in message


def test_a_bad_cell_of_parquet_or_of_an_array_is_named_by_row_and_column(tmp_path):
    column, file = X[:, 0].tolist(), tmp_path / "set.parquet"
    holed = [*column[:5], None, *column[6:]]
    assert "row 5, column f2: the number is missing" in failure(
        parquet(file, f1=column, f2=holed, label=Y)
    )
    ragged = [[1.0, 2.0]] * 3 + [[1.0], [1.0, 2.0, 3.0]] + [[1.0, 2.0]] * 19
    assert "row 3, column v: 1 numbers, where the first row has 2" in failure(
        parquet(file, v=ragged, label=Y)
    )
    x = X.copy()
    x[7, 2] = np.nan
    np.savez(tmp_path / "set.npz", x=x, y=Y)
    assert "in x, row 7, column 2" in failure(tmp_path / "set.npz")


def test_a_column_of_words_must_be_left_out_by_name(tmp_path):
    file = write_csv(tmp_path / "set.csv", ["site", *HEADER], [["north", *row] for row in ROWS])
    assert "line 2, column site: 'north' is not a finite number" in failure(file)
    assert everything(load(file, ignore_columns="site")) == sorted(ROWS)
    assert load(file, feature_columns=["f3", "f1"]).train.shape == (2,)


def test_a_regression_target_is_no_class(tmp_path):
    file = write_csv(tmp_path / "set.csv", ["f1", "f2", "target"], [row[:3] for row in ROWS])
    assert "is a fraction and not a class" in failure(file)


def test_columns_are_standardised_by_the_first_tasks_training_rows_alone(tmp_path):
    def prepared(x):
        np.savez(tmp_path / "set.npz", x_train=x, y_train=Y, x_test=x[:8] + 1, y_test=Y[:8])
        spec = {"data": {"path": "set.npz"}, "scenario": {"tasks": 2}}
        return prepare(resolve_one(spec, tmp_path), tmp_path, CPU)

    in_first = np.isin(Y, ["a", "b"])
    data, shifted = prepared(X), prepared(np.where(in_first[:, None], X, 5 * X + 100))
    first = values(data.train)[data.train_of(1)]
    np.testing.assert_allclose([first.mean(0), first.std(0)], [[0] * 3, [1] * 3], atol=1e-5)
    assert shifted.train.describe() == data.train.describe() == data.test.describe()
    expected = (X[0] + 1 - X[in_first].mean(0)) / X[in_first].std(0)
    np.testing.assert_allclose(values(data.test)[0], expected, rtol=1e-4)


def test_a_row_that_is_tested_is_not_trained_on(tmp_path):
    np.savez(tmp_path / "set.npz", x_train=X, y_train=Y, x_test=X[:4], y_test=Y[:4])
    data = load(tmp_path / "set.npz")
    assert len(data.train.labels) == 20
    assert data.notes == ["Left out 4 training examples that are also test or validation examples."]


def test_ranpac_works_on_the_given_features(tmp_path):
    x, y = load_digits(return_X_y=True)
    np.savez(tmp_path / "set.npz", x=x, y=y)
    spec = {"data": {"path": "set.npz"}, "method": {"name": "ranpac", "projection": 300}}
    assert resolve_one(spec, tmp_path).model.backbone == "none"
    assert last(trained(spec, tmp_path), "head")["acc"] > 0.96


def test_features_that_were_reshaped_into_pixels_are_not_quantised_in_silence(tmp_path):
    x, y = load_breast_cancer(return_X_y=True)
    spec = resolve_one({"data": {"name": "npz", "path": "set.npz"}, "scenario": {"tasks": 1}})
    np.savez(tmp_path / "set.npz", x=(x / x.max()).reshape(-1, 5, 6), y=y)
    with pytest.raises(stabgap.DataError, match=r"do not look like pixels.*N × d"):
        prepare(spec, tmp_path, CPU)
    np.savez(tmp_path / "set.npz", x=np.random.default_rng(0).random((len(y), 5, 6)), y=y)
    assert "are rounded to 256 levels" in prepare(spec, tmp_path, CPU).notes[0]


def test_a_list_of_ids_beside_images_is_still_a_list_of_images(tmp_path):
    file = write_csv(tmp_path / "set/l.csv", ["id", "age", "label"], [[7, 30, "a"], [8, 40, "b"]])
    assert resolve_one({"data": {"path": str(file)}}).data.name == "vectors"
    (tmp_path / "set/images").mkdir()
    (tmp_path / "set/images/7.png").touch()
    assert resolve_one({"data": {"path": str(file)}}).data.name == "image_list"
    for first, reader in ((7, "image_list"), (9, "text")):
        write_csv(file, ["id", "text", "label"], [[first, "a cat", "a"]])
        assert reader_for(str(file)) == reader
    write_csv(file, ["file", "box", "label"], [["/elsewhere/7.png", "[1, 2, 3, 4]", "a"]])
    assert resolve_one({"data": {"path": str(file)}}).data.name == "image_list"


@pytest.mark.parametrize(
    ("field", "sections"),
    [
        ("data.augment", {"data.augment": "crop_flip"}),
        ("model.backbone", {"model": "resnet18"}),
        ("method.name", {"method": "pass"}),
        ("method.cutmix", {"method": {"name": "gdumb", "cutmix": 0.5}}),
        ("scenario.rotations", {"scenario": {"name": "domain", "rotations": [0, 90]}}),
    ],
)
def test_what_needs_pixels_is_refused_at_submission(field, sections):
    found, message = refusal({"data": {"name": "vectors", "path": "set.csv"}} | sections)
    assert found == field and "vectors" in message
