"""What is refused in a scenario or online, and what docs/scenarios.md says of it."""

import re
import runpy

import pytest

import stabgap
from stabgap import SpecError, registry
from stabgap.methods.base import supports
from stabgap.resolve.runs import resolve_one, resolve_stored
from stabgap.spec.parse import read
from support.tiny_runs import METHODS, ONLINE, ROOT, SCENARIOS, events, rows, tiny

PAGE = (ROOT / "docs" / "scenarios.md").read_text()
NEEDS = {"class": [], "task": ["task_labels"]}
BALANCED = {"memory.total": 20, "memory.selection": "balanced"}


def able(needs):
    return [name for name in METHODS if supports(registry.find("method", name).component, needs)]


def refusal(method, settings):
    with pytest.raises(SpecError) as caught:
        resolve_one(tiny(method, settings))
    return caught.value.problems[0]


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_method_is_accepted_or_refused_with_those_that_work(scenario, online):
    settings = SCENARIOS[scenario] | (ONLINE if online else {})
    working = able(NEEDS.get(scenario, ["shared_classes"]) + ["online"] * online)
    assert {"finetune", "er"} <= set(working)
    for method in METHODS:
        if method in working:
            spec = resolve_one(tiny(method, settings))
            assert resolve_stored(spec.model_dump(mode="json")) == spec
        else:
            _, text = refusal(method, settings)
            assert text.startswith(f"{method} does not list ")
            assert set(working) <= set(text.partition("; use one of ")[2][:-1].split(", "))
            assert method not in text.partition(";")[2][:-1].replace(",", "").split()


@pytest.mark.parametrize("scenario", ["domain", "homogeneous", "blurry"])
def test_methods_that_set_new_classes_against_old_need_tasks_of_new_classes(scenario):
    for method in ("ssil", "lucir", "aanet", "podnet", "afc", "bic", "wa", "der", "exploit"):
        field, text = refusal(method, SCENARIOS[scenario])
        assert field == "scenario.name" and "tasks that share classes" in text


def test_methods_that_need_a_tasks_end_are_not_online():
    for method in ("lwf", "ewc", "si", "mas", "gem", "icarl", "gdumb", "joint"):
        assert refusal(method, ONLINE)[0] == "training.online"


def test_a_plug_in_inherits_no_support_and_is_told_how_to_declare_it(own_registry):
    stabgap.register("mine")(type("Mine", (registry.find("method", "er").component,), {}))
    assert "does not list 'online' in its `supports`" in refusal("mine", ONLINE)[1]


@pytest.mark.parametrize(
    ("scenario", "settings", "field"),
    [
        ("class", {"scenario.rotations": [0, 90]}, "scenario.rotations"),
        ("task", {"scenario.sizes": [5, 4, 1]}, "scenario.tasks"),
        ("task", {"training.softmax": "new"}, "training.softmax"),
        ("domain", {"scenario.tasks": 3}, "scenario.tasks"),
        ("domain", {"scenario.permutations": 2}, "scenario"),
        ("domain", {"scenario.rotations": [0, 360]}, "scenario"),
        ("domain", {"scenario.stop_after_task": 4}, "scenario.stop_after_task"),
        ("domain", {"data.corruptions": ["blur", "blur"]}, "data.corruptions"),
        ("domain", {"training.head_warmup_epochs": 1}, "training.head_warmup_epochs"),
        ("homogeneous", {"scenario.tasks": 2, "scenario.shares": [0.5, 0.4]}, "scenario"),
        ("homogeneous", {"scenario.cumulative": True, "memory.total": 20}, "memory"),
        ("homogeneous", ONLINE | {"scenario.cumulative": True}, "scenario.cumulative"),
        ("blurry", {"scenario.first_task_classes": 4}, "scenario.first_task_classes"),
        ("blurry", {"scenario.blur": 10}, "scenario.blur"),
        ("class", ONLINE | {"training.epochs": 2}, "training.epochs"),
        ("class", ONLINE | {"training.schedule": "cosine"}, "training.schedule"),
        ("class", ONLINE | {"training.milestones": [1]}, "training.milestones"),
        ("class", ONLINE | {"training.softmax": "new"}, "training.softmax"),
        ("class", ONLINE | BALANCED, "memory"),
        ("class", ONLINE | {"method.name": "er", "memory.selection": "first"}, "memory.selection"),
    ],
)
def test_what_would_be_ignored_or_cannot_work_is_refused(scenario, settings, field):
    assert refusal("finetune", SCENARIOS[scenario] | settings)[0] == field


def test_online_written_as_a_word_sets_the_same_defaults():
    on, off = (resolve_one(read(f"data: digits\ntraining.online: '{w}'")) for w in ("yes", "no"))
    assert (on.training.epochs, on.training.schedule, on.memory.empty) == (1, "constant", True)
    assert off == resolve_one({"data": "digits"})


@pytest.mark.parametrize("setting", ["task_labels", "shared_classes", "online"])
def test_the_page_lists_the_methods_that_work(setting):
    (listed,) = re.findall(rf"^\| `{setting}` \| [^|]+ \| ([^|]+) \|$", PAGE, re.M)
    assert listed.replace("`", "").split() == able([setting])


def test_the_pages_specs_resolve_and_its_refusal_is_real():
    found = [resolve_one(read(text)) for text in re.findall(r"```yaml\n(.*?)```", PAGE, re.S)]
    assert {spec.scenario.name for spec in found} == set(SCENARIOS)
    assert ": ".join(refusal("ewc", ONLINE)) in PAGE


def test_the_pages_plug_in_trains_and_is_recorded(own_registry, tmp_path, monkeypatch):
    file = tmp_path / "dusk.py"
    file.write_text(re.search(r"```python\n(.*?)```", PAGE, re.S)[1])
    runpy.run_path(str(file))
    dusk = {"scenario.name": "dusk", "scenario.sizes": None, "scenario.light": [1, 0.05]}
    found = events("er", dusk | ONLINE)
    bright, dark = rows(found, "task_metrics", classifier="nmc", task=2)
    assert (bright["eval_task"], dark["eval_task"]) == (1, 2) and bright["acc"] > dark["acc"]
    assert "share classes" in refusal("lucir", dusk)[1]
