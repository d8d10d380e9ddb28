"""A first task is trained once, and nobody can tell from the rows."""

import pytest

import stabgap
from stabgap.methods.lwf import LwF
from stabgap.training.first_task_cache import first_task_key
from support.minute import TRANSFORMER
from support.tiny_runs import METHODS, SCENARIOS, Run, artifacts, attempt, messages, tables, tiny

COPIED = "Task 1 was copied from a run that trained it identically."
ALONE = ("er", "er_ace", "mir", "derpp", "gdumb", *TRANSFORMER)
TWO_TASKS = {"scenario.stop_after_task": 2, "evaluation.first_steps": 1}


def run(folder, method="finetune", settings=None, shared="shared"):
    return attempt(tiny(method, TWO_TASKS | (settings or {})), artifacts=str(folder), shared=shared)


def key(method="finetune", settings=None):
    run = Run(method, settings)
    return first_task_key(run)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all methods, so that each also meets what the others left."""
    return tmp_path_factory.mktemp("artifacts")


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ALONE])
def test_a_copied_first_task_gives_the_unshared_rows_and_weights(folder, method):
    other = {"memory.total": 30} if method not in ("joint", "retrain", "icarl") else {}
    run(folder, method, other | {"training.head_warmup_epochs": 1})
    copied, unshared = run(folder, method), run(folder, method, shared=None)
    assert COPIED in messages(copied) and COPIED not in messages(unshared)
    assert tables(copied) == tables(unshared)
    assert artifacts(copied, "weights") == artifacts(unshared, "weights")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_it_does_so_in_every_scenario_and_never_across_them(folder, scenario):
    settings = SCENARIOS[scenario] | {"seeds": [5], "evaluation.every_steps": 2}
    assert COPIED not in messages(run(folder, "lwf", settings | {"memory.total": 30}))
    copied, unshared = (
        run(folder, settings=settings, shared=shared) for shared in ("shared", None)
    )
    assert COPIED in messages(copied) and tables(copied) == tables(unshared)
    assert artifacts(copied, "weights") == artifacts(unshared, "weights")


def test_methods_share_with_each_other_where_their_first_tasks_are_the_same():
    groups = {}
    for method in METHODS:
        groups.setdefault(key(method), []).append(method)
    assert groups.pop(None) == sorted(ALONE)
    assert [group for group in groups.values() if len(group) > 1] == [
        ["aanet", "lucir"],
        ["agem", "finetune", "gem", "joint", "lwf", "retrain", "sgm", "ssil", "wa"],
        ["der", "pder"],
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"seeds": [1]},
        {"training.lr": 0.01},
        {"training.precision": "bf16"},
        {"training.compile": True},
        {"model.width": 4},
        {"data.train_per_class": 23},
        {"data.augment": "crop_flip"},
        {"scenario.class_order": "icarl"},
        {"evaluation.first_steps": 1},
        {"method.decay": 0.1},
    ],
    ids=str,
)
def test_what_shapes_the_first_task_changes_its_key(settings):
    assert key("ewc", settings) != key("ewc")
    later = {"method.strength": 1, "name": "other", "training.softmax": "new"}
    assert key("ewc", later) == key("ewc")


def test_an_option_that_acts_in_the_first_task_changes_its_key():
    assert key("wa", {"method.nonnegative": True}) not in (None, key("wa"))


def test_the_memory_changes_the_key_where_a_classifier_is_fitted_on_it():
    assert key("icarl", {"memory.total": 30}) != key("icarl")


def test_other_pixels_or_other_code_change_the_key(monkeypatch):
    usual, run = key(), Run()
    run.data.train._host = 255 - run.data.train._host
    assert first_task_key(run) != usual
    monkeypatch.setattr(
        "stabgap.training.first_task_cache._library_digest", lambda: "another version"
    )
    assert key() != usual


def test_a_plugin_shares_nothing_unless_it_says_so_and_then_only_with_itself(own_registry):
    @stabgap.register("derived")
    class Derived(LwF):
        pass

    @stabgap.register("declares")
    class Declares(stabgap.Method):
        @classmethod
        def first_task_depends_on(cls, spec):
            return LwF.first_task_depends_on(spec)

    assert key("derived") is None
    assert key("declares") == key("declares", {"memory.total": 10})
    assert key("declares") not in (None, key("lwf"))


def test_a_declaration_lists_real_options_and_is_not_inherited(own_registry):
    @stabgap.register("declares")
    class Declares(LwF):
        first_task = stabgap.FirstTask("its own", options=["strength"])

    stabgap.register("derived")(type("Derived", (Declares,), {}))
    assert key("derived") is None
    assert key("declares", {"method.temperature": 3}) == key("declares") is not None
    assert key("declares", {"method.strength": 3}) != key("declares")
    with pytest.raises(stabgap.StabgapError, match="did you mean strength"):
        type("Misspelt", (LwF,), {"first_task": stabgap.FirstTask(options=["strenght"])})


def test_a_damaged_copy_costs_only_time(tmp_path):
    first = run(tmp_path)
    (file,) = (tmp_path / "shared").iterdir()
    file.write_bytes(b"oops")
    second = run(tmp_path)
    assert COPIED not in messages(second)
    assert tables(second) == tables(first)


def test_a_run_does_not_need_the_copy_once_it_has_a_checkpoint(tmp_path):
    saving = {"training.checkpoint_seconds": 0}
    run(tmp_path)
    copied = run(tmp_path, settings=saving)
    for file in (tmp_path / "shared").iterdir():
        file.unlink()
    checkpoint = artifacts(copied, "checkpoint")[0]["path"]
    spec = tiny(settings=TWO_TASKS | saving)
    resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[checkpoint])
    assert artifacts(resumed, "weights") == artifacts(copied, "weights")[1:]
