"""A spec that starts from a recipe or another file."""

import pytest
import yaml

from stabgap import SpecError
from stabgap.spec.expand import expand
from stabgap.spec.extends import load, written_out

BASE = """
name: base
data: digits
method: {name: lwf, strength: 3}
memory: {total: 100}
training: {epochs: 2, lr: 0.1}
variants:
  plain: {}
  slow: {training.lr: 0.01, sweep: {training.momentum: [0, 0.9]}}
  bare: {method: finetune, memory: {}}
seeds: [0, 1]
"""


@pytest.fixture
def extend(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)

    def settings(changes):
        (tmp_path / "mine.yaml").write_text(f"extends: base.yaml\n{changes}")
        return {v.label: v.settings for v in expand(load(tmp_path / "mine.yaml"))[0]}

    return settings


def test_a_spec_that_adds_nothing_has_the_same_variants(extend):
    assert extend("") == {v.label: v.settings for v in expand(load(BASE))[0]}


def test_a_new_variant_stands_beside_the_others_on_their_protocol(extend):
    before, after = extend(""), extend("variants: {mine: {method: ewc}}")
    mine = after.pop("mine")
    assert after == before
    assert (mine["method.name"], mine["training.lr"], mine["memory.total"]) == ("ewc", 0.1, 100)
    assert "method.strength" not in mine


def test_the_top_level_merges_and_a_variant_keeps_what_it_states(extend):
    found = extend("training: {lr: 0.5}")
    assert [(s["training.lr"], s["training.epochs"]) for s in found.values()] == [
        (0.5, 2),
        (0.01, 2),
        (0.01, 2),
        (0.5, 2),
    ]


def test_a_variant_of_the_same_name_merges_and_keeps_what_it_had_dropped(extend):
    before = extend("")
    found = extend("variants: {bare: {training.epochs: 7}, slow: {memory: {per_class: 3}}}")
    assert found["bare"] == before["bare"] | {"training.epochs": 7}
    assert "memory.total" not in found["bare"]
    slow = found["slow training.momentum=0"]
    assert (slow["training.lr"], slow["memory.per_class"]) == (0.01, 3)
    assert "memory.total" not in slow


def test_variants_and_sweeps_can_be_left_out(extend):
    assert list(extend("variants: {plain: false, slow: {sweep: {}}}")) == ["slow", "bare"]
    assert list(extend("variants: {}")) == ["default"]


def test_a_recipe_without_variants_stays_beside_the_added_one():
    variants, seeds = expand(load("{Extends: demo, variants: {mine: {method: lwf}}, seed: [3]}"))
    assert ([v.label for v in variants], seeds) == (["default", "mine"], [3])
    assert "method.name" not in variants[0].settings


def test_a_file_is_found_from_the_file_that_names_it(tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/root.json").write_text('{"extends": "demo", "seeds": [4]}')
    (tmp_path / "lab/middle.yaml").write_text("extends: root.json\ntraining.lr: 0.3")
    (tmp_path / "mine.yaml").write_text("extends: lab/middle.yaml\nname: mine")
    document = load(str(tmp_path / "mine.yaml"))
    assert (document["name"], document["seeds"], document["training"]["lr"]) == ("mine", [4], 0.3)
    assert "extends" not in document


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: dem", "no recipe is named 'dem'; did you mean .*demo"),
        ("extends: [demo]", "one recipe's name"),
        ("extends: gone.yaml", "in gone.yaml, cannot read"),
        ("extends: mine.yaml", "in a circle"),
        ("{extends: demo, variants: {er: false}}", "no such variant to leave out"),
        ("{extends: demo, variants: {default: false}}", "every variant is left out"),
    ],
)
def test_what_cannot_be_extended_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(SpecError, match=message):
        load(tmp_path / "mine.yaml")


def test_a_service_extends_recipes_and_never_reads_a_file(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)
    assert written_out({"extends": "demo"})["data"] == {"name": "digits"}
    with pytest.raises(SpecError, match="cannot read your files"):
        written_out({"extends": str(tmp_path / "base.yaml")})


def test_a_spec_that_extends_nothing_is_stored_as_it_was_typed():
    assert load(BASE) == yaml.safe_load(BASE)
