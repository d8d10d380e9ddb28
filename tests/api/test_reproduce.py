"""`stabgap reproduce`, through a real service, on a miniature of MNIST."""

import json
import statistics

import pytest

from data import miniatures
from stabgap import registry
from stabgap.recipes import recipes
from stabgap.recipes.tables import Cell, checked_against, published_tables
from stabgap.resolve import catalog  # noqa: F401
from stabgap.spec.expand import expand
from stabgap.spec.parse import read

TABLE = "table-seq-mnist"
CELLS = published_tables()[TABLE].cells


def cell_of(method):
    return next(name for name, cell in CELLS.items() if cell.method == method)


@pytest.mark.parametrize(
    ("std", "ours", "verdict"),
    [
        (2.0, 76.0, "matches"),
        (2.0, 75.9, "below"),
        (0.1, 81.5, "matches"),
        (None, 81.6, "above"),
        (2.0, None, "not run"),
    ],
)
def test_a_cell_matches_within_two_deviations_or_a_point_and_a_half(std, ours, verdict):
    assert Cell(method="er", measure="acc", mean=80, std=std).verdict(ours) == verdict


@pytest.mark.parametrize("name", published_tables())
def test_each_cell_is_a_variant_of_its_method_and_each_miss_has_a_cause(name):
    cells = published_tables()[name].cells
    variants = expand(read(recipes()[name].text))[0]
    methods = {v.label: v.settings.get("method.name", "finetune") for v in variants}
    assert methods == {label: cell.method for label, cell in cells.items()}
    missed = [cell for cell in cells.values() if cell.verdict(cell.ours) in ("above", "below")]
    assert all(cell.note for cell in missed)


def test_the_catalog_says_what_each_built_in_method_was_checked_against(sqlite_service):
    methods = sqlite_service.http.get("/v1/catalog").json()["methods"]
    built_in = [entry.name for entry in registry.entries("method") if entry.file is None]
    checked = {method["name"]: method["checked"] for method in methods if not method["plugin"]}
    assert checked == {name: checked_against(name) for name in built_in}
    assert TABLE in checked["finetune"]
    assert "not been checked" in checked_against("no_such_method")


def test_the_tables_are_listed_and_a_wrong_name_is_refused(sqlite_service):
    lines = sqlite_service.cli("reproduce").stdout.splitlines()
    assert any("table-pilot-cifar100" in line and "not reproduced" in line for line in lines)
    assert TABLE in sqlite_service.cli("reproduce", "table-seq-mnis").stderr
    assert "no cell named" in sqlite_service.cli("reproduce", TABLE, "--cell", "nope").stderr


def test_a_table_is_trained_and_each_cell_is_judged_by_its_predictor(sqlite_service, tmp_path):
    miniatures.split_folders(tmp_path, list("0123456789"), 12, 4, size=(28, 28), noise=120)
    plain, icarl = cell_of("finetune"), cell_of("icarl")
    words = ["--set", f"data.path={tmp_path}", "--set", "seeds=[0, 1]", "--json"]
    done = sqlite_service.cli("reproduce", TABLE, "--cell", plain, "--cell", icarl, *words)
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout)
    assert [row["cell"] for row in answer["cells"]] == [plain, icarl]
    for row, classifier in zip(answer["cells"], ("head", "nme"), strict=True):
        stored = sqlite_service.rows(
            "SELECT acc FROM results WHERE experiment_id = :id AND variant = :cell "
            "AND classifier = :classifier",
            id=answer["experiment"],
            cell=row["cell"],
            classifier=classifier,
        )
        mean = 100 * statistics.mean(found["acc"] for found in stored)
        assert (row["ours"], row["seeds"]) == (pytest.approx(mean), 2)
        assert row["published"] == CELLS[row["cell"]].mean
        assert row["verdict"] == CELLS[row["cell"]].verdict(mean)


def test_a_changed_protocol_is_not_judged_and_an_added_variant_is_shown(sqlite_service, tmp_path):
    miniatures.split_folders(tmp_path, list("0123456789"), 4, 2, size=(28, 28), noise=120)
    plain = cell_of("finetune")
    variants = dict.fromkeys(CELLS, False) | {plain: {"training.lr": 0.123}, "mine": {}}
    spec = {"extends": TABLE, "data.path": str(tmp_path), "seeds": [0], "variants": variants}
    number = sqlite_service.client.wait(sqlite_service.client.submit(spec))["id"]
    shown = sqlite_service.cli("reproduce", TABLE, "--experiment", number).stdout
    assert "other settings" in shown and f"{plain}: Changed: training.lr." in shown
    assert "\nmine " in shown and "Of 1 published figures, ours match 0" in shown
