"""Variants, sweeps, seeds, overrides and defaults."""

import json

import pytest

from stabgap import SpecError, registry
from stabgap.resolve.runs import resolve_stored
from stabgap.spec.parse import read
from stabgap.spec.rewrite import with_overrides
from support.encoders import tiny_bert, tiny_hub  # noqa: F401
from support.inputs import refusal, resolved, runs
from support.minute import TRANSFORMER

CROSSED = """
data: digits
training: {epochs: 3, lr: 0.2}
variants:
  replay: {}
  lwf: {method: lwf, training.lr: 0.05, sweep: {method.strength: [1, 3]}}
sweep: {memory.total: [500, 2000]}
seeds: [4, 1]
"""


def overridden(text, *words):
    return runs(with_overrides(read(text), words))


def test_variants_cross_with_the_sweep_and_the_seeds():
    labels = [
        "replay memory.total=500",
        "replay memory.total=2000",
        "lwf method.strength=1 memory.total=500",
        "lwf method.strength=1 memory.total=2000",
        "lwf method.strength=3 memory.total=500",
        "lwf method.strength=3 memory.total=2000",
    ]
    found = runs(CROSSED)
    assert [(run.spec.seed, run.variant) for run in found] == [
        (s, v) for s in (4, 1) for v in labels
    ]
    first, fifth = found[0].spec, found[4].spec
    assert (first.method.name, first.training.lr, first.memory.total) == ("finetune", 0.2, 500)
    assert (fifth.method.strength, fifth.training.lr, fifth.training.epochs) == (3, 0.05, 3)


def test_a_plain_spec_is_one_run():
    (run,) = runs("data: digits")
    assert (run.variant, run.spec.seed, run.spec.method.name) == ("default", 0, "finetune")


def test_a_section_merges_an_empty_one_asks_for_the_defaults_and_a_dotted_key_wins():
    base = {"data": "cifar10", "training": {"epochs": 3, "lr": 0.2}}
    variants = {
        "dotted": {"training.lr": 1},
        "section": {"training": {"lr": 1}},
        "both": {"training.lr": 1, "training": {"lr": 2, "epochs": 7}},
        "defaults": {"training.lr": 1, "training": {}},
    }
    found = runs(base | {"variants": variants})
    assert [run.spec.training.epochs for run in found] == [3, 3, 7, 20]
    assert {run.spec.training.lr for run in found} == {1}


def three_ways(base, change):
    """The spec that a section gives when a variant, a sweep and `--set` state it."""
    ((section, value),) = read(change).items()
    documents = [
        read(base) | {"variants": {"a": {section: value}}},
        read(base) | {"sweep": {section: [value]}},
        with_overrides(read(base), [f"{section}={json.dumps(value)}"]),
    ]
    return [run.spec for document in documents for run in runs(document)]


@pytest.mark.parametrize(
    ("base", "change", "meant"),
    [
        (
            "{data: digits, data.validation: 0.1, evaluation: {split: validation}}",
            "evaluation: {every_epochs: 2}",
            "data: {name: digits, validation: 0.1}\n"
            "evaluation: {split: validation, every_epochs: 2}",
        ),
        (
            "{data: cifar10, model: {backbone: resnet18, pretrained: true}}",
            "model: resnet50",
            "{data: cifar10, model: {backbone: resnet50, pretrained: true}}",
        ),
        (
            "{data: cifar10, model: {backbone: resnet18, stem: cifar}}",
            "model: resnet34",
            "{data: cifar10, model: {backbone: resnet34, stem: cifar}}",
        ),
        (
            "{data: digits, model: {width: 4, head: cosine}}",
            "model: mlp",
            "{data: digits, model: {backbone: mlp, head: cosine}}",
        ),
        (
            "{data: digits, method: {name: lwf, strength: 3}}",
            "method: ewc",
            "{data: digits, method: ewc}",
        ),
        (
            "{data: digits, method: {name: lwf, strength: 3}}",
            "method: LwF",
            "{data: digits, method: {name: lwf, strength: 3}}",
        ),
        (
            "{data: digits, method.strength: 3}",
            "method: ewc",
            "{data: digits, method: {name: ewc, strength: 3}}",
        ),
        (
            "data: {name: imagenet100, path: here, subset: podnet, validation: 0.1}",
            "data: cifar10",
            "data: {name: cifar10, validation: 0.1}",
        ),
        (
            "data: {name: digits, validation: 0.1}",
            "data: {path: photos}",
            "data: {path: photos, validation: 0.1}",
        ),
        (
            "{data: digits, memory: {total: 50, selection: herding}}",
            "memory: {per_class: 2}",
            "{data: digits, memory: {per_class: 2, selection: herding}}",
        ),
        (
            "{data: digits, scenario: {tasks: 3, class_order: icarl}}",
            "scenario: {sizes: [5, 5]}",
            "{data: digits, scenario: {sizes: [5, 5], class_order: icarl}}",
        ),
        (
            "{data: digits, scenario: {tasks: 3, classes: 6}}",
            "scenario: {name: domain, permutations: 2}",
            "{data: digits, scenario: {name: domain, permutations: 2, classes: 6}}",
        ),
        (
            "{data: digits, scenario: {name: blurry, tasks: 3, blur: 0.3}}",
            "scenario: task",
            "{data: digits, scenario: {name: task, tasks: 3}}",
        ),
        (
            "{data: digits, training: {schedule: cosine, epochs: 9}}",
            "training: {milestones: [3]}",
            "{data: digits, training: {schedule: step, milestones: [3], epochs: 9}}",
        ),
    ],
)
def test_a_section_keeps_all_that_it_does_not_displace(base, change, meant):
    assert three_ways(base, change) == [resolved(meant)] * 3


def test_a_section_given_by_set_wins_over_variants_and_sweeps_and_keeps_the_rest():
    text = """
    data: digits
    method: lwf
    variants:
      dotted: {method.strength: 3, training.epochs: 50, training.lr: 0.3}
      section: {method: {name: si, strength: 3}, training: {epochs: 50, lr: 0.3}}
      reset: {training: {}, training.lr: 0.3}
      swept: {sweep: {method.strength: [1, 3], training.epochs: [5, 6], training.lr: [0.3]}}
      sections: {sweep: {method: [si, mas], training: [{epochs: 50, lr: 0.3}]}}
    """
    found = overridden(text, "method=ewc", "training={epochs: 1}")
    meant = resolved("{data: digits, method: ewc, training: {epochs: 1, lr: 0.3}}")
    assert [run.spec for run in found] == [meant] * 5


@pytest.mark.parametrize(
    ("more", "words", "meant"),
    [
        (
            "sweep: {model: [{head: linear}, {head: cosine}]}",
            ["model=mlp"],
            ["model: mlp", "model: {backbone: mlp, head: cosine}"],
        ),
        (
            "sweep: {method: [si, {name: lwf, strength: 3}, {name: ewc, strength: 5}]}",
            ["method=lwf"],
            ["method: lwf", "method: {name: lwf, strength: 3}"],
        ),
        (
            "method: lwf, sweep: {method: [ewc, si], method.strength: [1, 3]}",
            ["method=ewc"],
            ["method: {name: ewc, strength: 1}", "method: {name: ewc, strength: 3}"],
        ),
        (
            "method: lwf, variants: {a: {method: ewc}}, sweep: {method.strength: [1, 3]}",
            ["method=ewc"],
            ["method: {name: ewc, strength: 1}", "method: {name: ewc, strength: 3}"],
        ),
        ("sweep: {method: [lwf], method.strength: [1, 3]}", ["method=ewc"], ["method: ewc"]),
        ("method: lwf", ["method.strength=5", "method=ewc"], ["method: {name: ewc, strength: 5}"]),
        ("", ["data.path=here", "data=cifar10"], ["data.name: cifar10, data.path: here"]),
        (
            "variants: {a: {memory: {per_class: 2, selection: first}}}",
            ["memory.total=30"],
            ["memory: {total: 30, selection: first}"],
        ),
        (
            "sweep: {memory: [{total: 20}, {total: 40}]}",
            ["memory.per_class=3"],
            ["memory.per_class: 3"],
        ),
        (
            "memory.total: 50, variants: {a: {memory: {selection: first}, memory.per_class: 2}}",
            [],
            ["memory: {per_class: 2, selection: first}"],
        ),
    ],
)
def test_set_is_never_lost_and_takes_no_more_from_a_spec_than_it_must(more, words, meant):
    found = overridden(f"{{data: digits, {more}}}", *words)
    assert [run.spec for run in found] == [resolved(f"{{data: digits, {one}}}") for one in meant]


def test_a_variants_own_sweep_replaces_the_shared_values():
    spec = "{data: digits, sweep: {priority: [1, 2]}, variants: {a: , b: {sweep: {priority: [9]}}}}"
    assert [run.variant for run in runs(spec)] == ["a priority=1", "a priority=2", "b priority=9"]


def test_defaults_are_filled_after_expansion():
    spec = {"sweep": {"data": ["mnist", "cifar100"], "method": ["finetune", "lucir"]}}
    seen = [(r.spec.model.backbone, r.spec.model.head, r.spec.data.augment) for r in runs(spec)]
    assert seen == [
        ("lenet", "linear", "none"),
        ("lenet", "cosine", "none"),
        ("resnet18", "linear", "crop_flip"),
        ("resnet18", "cosine", "crop_flip"),
    ]


@pytest.mark.parametrize(
    ("spec", "size"),
    [
        ("data: cifar10", 128),
        ("data: digits", 32),
        ("{data: digits, method: gdumb}", 16),
        ("{data: digits, method: gdumb, training.batch_size: 8}", 8),
    ],
)
def test_the_spec_wins_then_the_method_then_the_data_set(spec, size):
    assert resolved(spec).training.batch_size == size


@pytest.mark.parametrize(
    ("more", "head", "memory"),
    [
        ("method: finetune", "linear", (None, 20, "random")),
        ("method: lucir", "cosine", (None, 20, "herding")),
        ("method: lucir, memory: {total: 50, selection: random}", "cosine", (50, None, "random")),
        ("method: podnet", "lsc", (None, 20, "herding")),
        ("method: podnet, model.head: cosine", "cosine", (None, 20, "herding")),
        ("method: er", "linear", (None, 20, "reservoir")),
        ("method: exploit", "cosine", (0, None, "random")),
        ("method: joint", "linear", (None, "all", "random")),
        ("memory.total: 0", "linear", (0, None, "random")),
    ],
)
def test_a_method_brings_its_head_and_memory_unless_the_spec_states_them(more, head, memory):
    spec = resolved(f"{{data: digits, {more}}}")
    assert spec.model.head == head
    assert (spec.memory.total, spec.memory.per_class, spec.memory.selection) == memory


def test_milestones_alone_select_the_step_schedule():
    assert resolved("{data: digits, training.milestones: [3]}").training.schedule == "step"


@pytest.mark.parametrize(("path", "name"), [("a/b.NPZ", "npz"), ("photos", "image_folder")])
def test_a_path_alone_names_the_data_set(path, name):
    assert resolved({"data": {"path": path}}).data.name == name


NEEDED = {"domain": {"scenario.permutations": 2}} | {
    name: {"model.backbone": "timm/vit_tiny_patch16_224"} for name in TRANSFORMER
}
NEEDED |= {"hf/resnet18": {"data.name": "text"}, "none": {"data.name": "vectors"}}


def _built_ins():
    for kind, field in registry.NAME_FIELDS.items():
        for entry in registry.entries(kind):
            name = entry.name + "resnet18" * entry.name.endswith("/")
            if entry.file is None:
                yield pytest.param({field: name} | NEEDED.get(name, {}), id=name)


@pytest.mark.parametrize("choice", [*_built_ins(), {"model.pretrained": True}])
@pytest.mark.usefixtures("tiny_hub")
def test_a_resolved_spec_is_valid_and_resolves_to_itself(choice):
    spec = resolved({"data.name": "cifar10", "data.path": "x", "seeds": [5]} | choice)
    assert resolved(json.dumps(spec.model_dump(mode="json"))) == spec


def test_set_reads_values_as_a_spec_does():
    words = ("Training.LR=1e-3", "seed=7", "method={name: lwf, strength: 2}", "data.path=a=b")
    (run,) = overridden("{data: digits, seeds: [0, 1], method: ewc, method.decay: 1}", *words)
    spec = run.spec
    assert (spec.training.lr, spec.seed, spec.method.strength) == (0.001, 7, 2)
    assert (spec.data.name, spec.data.path) == ("digits", "a=b")


def test_set_wins_over_variants_and_sweeps():
    text = """
    data: digits
    variants:
      dotted: {training.epochs: 50}
      section: {training: {epochs: 50, lr: 0.3}}
      swept: {sweep: {training.epochs: [50, 60]}}
      sections: {sweep: {training: [{epochs: 50}, {lr: 0.3}]}}
    sweep: {memory.total: [100, 200]}
    """
    found = overridden(text, "training.epochs=1", "memory.total=30")
    assert {(run.spec.training.epochs, run.spec.memory.total) for run in found} == {(1, 30)}
    assert [run.spec.training.lr for run in found] == [0.05, 0.3, 0.05, 0.05, 0.3]


def test_set_can_replace_the_sweep_and_the_variants():
    found = overridden(CROSSED, "variants=", "sweep={priority: [1, 2]}", "seeds=[0]")
    assert [run.variant for run in found] == ["priority=1", "priority=2"]


def test_set_without_a_value_says_how_to_write_one():
    with pytest.raises(SpecError, match="write key=value"):
        overridden("data: digits", "training.lr")


@pytest.mark.parametrize(
    ("more", "field", "words"),
    [
        ("trainig: {}", "trainig", "unknown key; did you mean training?"),
        ("lr: 0.1", "lr", "did you mean training.lr?"),
        ("training: {epoch: 3}", "training.epoch", "unknown key; did you mean epochs?"),
        ("method: {name: lwf, strenght: 1}", "method.strenght", "did you mean strength?"),
        (
            "method: lucid",
            "method.name",
            "no method named 'lucid' is installed; did you mean lucir?",
        ),
        ("data.name: cifar1000", "data.name", "did you mean cifar100?"),
        ("model: resnet81", "model.backbone", "did you mean resnet18?"),
        ("model: timm/vit_tiny_patch16_22", "model.backbone", "did you mean vit_tiny_patch16_224?"),
        ("model: timm/resnet18.a1_in1", "model.backbone", "did you mean resnet18.a1_in1k?"),
        ("model: 'timm/hf-hub:timm/resnet18'", "model.backbone", "timm has no"),
        (
            "scenario.tasks: 11",
            "scenario.tasks",
            "10 classes cannot fill 11 tasks; use 10 or fewer",
        ),
        ("memory: {total: 50, per_class: 5}", "memory", "cannot both be set; remove one"),
        ("memory.total: 9", "memory.total", "9 cannot cover 10 classes; use 10 or more"),
        ("sweep: {memory.totl: [10]}", "memory.totl", "unknown key; did you mean total?"),
        ("sweep: {nothing: [1]}", "nothing", "unknown key"),
        ("sweep: {training.lr: 0.1}", "sweep.training.lr", "maps dotted keys to lists"),
        ("sweep: {training: {lr: [1]}}", "sweep.training", "as in {training.lr: [0.1, 1]}"),
        ("sweep: {training.lr: [1, 1]}", "sweep", "occurs twice; remove the repeat"),
        ("sweep: {training.lr: [1, -1]}", "training.lr", "than 0. (variant training.lr=-1)"),
        ("sweep: {seeds: [0, 1]}", "seeds", "state it once, at the top"),
        ("variants: [lwf]", "variants", "is not a mapping; write {key: value}"),
        ("training.lr: .nan", "training.lr", "not a finite number; give an ordinary one"),
        ("training.lr: NaN", "training.lr", "should be a finite number"),
        ("training.lr: '0,1'", "training.lr", "'0,1' is not allowed: should be a valid number"),
        ("training.epochs: 2.5", "training.epochs", "should be a valid integer"),
        ("training.epochs: true", "training.epochs", "a number, not true or false"),
        ("training.schedule: cos", "training.schedule", "'cosine'"),
        ("training.lr: null", "training.lr", "has no value; give one, or remove the key"),
        ("scenario.class_order: random", "scenario.class_order", "'shuffled' or 'icarl'"),
        ("seeds: [1, 1]", "seeds", "repeated"),
        ("seeds: [true]", "seeds", "a number, not true or false"),
        ("seeds: []", "seeds", "at least 1 item"),
        ("evaluation.classifiers: [nmc, nmc]", "evaluation.classifiers", "list each one once"),
        ("analysis: [cka, cka]", "analysis", "list each one once"),
        ("evaluation.split: validation", "evaluation.split", "set data.validation"),
        ("evaluation.from_task: 6", "evaluation.from_task", "the run has 5 tasks; lower it"),
        ("data.corruptions: [blur]", "data.corruptions", "each task after the first: 4 in all"),
        ("data.mean: [0, 0]", "data.mean", "give one value, or one for each"),
        ("data.size: 32, data.resize: 16", "data", "needs a data.size of 16 or less"),
        ("data.name: npz", "data.path", "say where they are"),
        ("resources.gpus: 2", "resources.gpus", "less than or equal to 1"),
        ("model: lenet", "data.size", "lenet needs 16 pixels or more; set it"),
        ("model: {pretrained: imagenet}", "model.pretrained", "give true, a hub model"),
        ("model: {backbone: small, pretrained: true}", "model.pretrained", "no such weights"),
        ("model: {pretrained: true, stem: cifar}", "model.stem", "fit the imagenet stem"),
        ("model: {head: cosine, head_init: zeros}", "model", "use head_init: random"),
        ("method: pder, model: mobilenet_v2", "model.backbone", "has none; use a ResNet"),
        ("method: pder, model: resnet32", "method.branch_point", "has 3 stages; use 2 to 3"),
        ("method: ssil, memory.total: 0", "memory", "ssil needs exemplars; set memory.per_class"),
        ("method: lucir, model.head: linear", "model.head", "cannot use linear; use cosine"),
        (
            "method: der, memory: {total: 50, selection: reservoir}",
            "memory.selection",
            "lose a class",
        ),
        ("method: er, memory.per_class: all", "memory", "a reservoir has a fixed size"),
    ],
)
def test_bad_input_names_the_field_the_rule_and_the_fix(more, field, words):
    data = "" if "data.name" in more else "data: digits, "
    named, message = refusal(f"{{{data}{more}}}")
    assert named == field
    assert words in message


def test_a_spec_needs_data():
    assert refusal("method: lwf") == (
        "data",
        "name a data set, as in `data: digits`, or give data.path.",
    )


def test_every_bad_field_is_named_at_once():
    with pytest.raises(SpecError) as caught:
        runs("{data: digits, training: {lr: 0, epochs: 0}, memory.selection: best}")
    fields = {field for field, _ in caught.value.problems}
    assert fields == {"training.lr", "training.epochs", "memory.selection"}


def test_a_run_carries_its_variants_overrides_as_data():
    found = runs(
        """
        data: digits
        variants: {"a b=1": {Method: lwf, training: {lr: 1}, sweep: {method.strength: [3]}}}
        sweep: {memory: [{total: 50}]}
        """
    )
    assert found[0].overrides == {
        "name": "a b=1",
        "sweep": {"method.strength": 3, "memory": {"total": 50}},
        "set": {"method.name": "lwf", "training.lr": 1},
    }
    assert runs("data: digits")[0].overrides == {"name": None, "sweep": {}, "set": {}}


def test_a_stored_spec_without_a_softmax_keeps_the_one_that_it_began_with():
    posted = {"data": "digits", "method": "lwf", "memory.total": 0, "training.softmax": "new"}
    stored = resolved(posted).model_dump(mode="json")
    assert resolve_stored(stored) == resolved(posted)
    del stored["training"]["softmax"], stored["data"]["keep_overlap"]
    then = {"training.softmax": "seen", "data.keep_overlap": True}
    assert resolve_stored(stored) == resolved(posted | then)
