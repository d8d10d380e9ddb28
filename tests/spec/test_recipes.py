"""The shipped recipes follow the papers' protocols, and run."""

import re

import pytest
from timm.models import VisionTransformer, register_model

import stabgap
from data import miniatures
from stabgap.data.sets.imagenet import CMC_CLASSES
from stabgap.recipes import recipes
from stabgap.resolve.checks import outline
from stabgap.spec.parse import read
from stabgap.spec.rewrite import with_overrides
from support.encoders import sentences, tiny_bert, tiny_hub, write_csv  # noqa: F401
from support.inputs import last, runs, tables

pytestmark = pytest.mark.usefixtures("tiny_hub")
RECIPES = recipes()
GAP = [name for name in RECIPES if name.startswith("gap-")]
PLASTICITY = [name for name in RECIPES if name.startswith("plasticity-")]


def specs(*names):
    return [run.spec for name in names for run in runs(RECIPES[name].text)]


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_is_valid_named_and_described(name):
    assert {spec.name for spec in specs(name)} == {name}
    assert RECIPES[name].text.startswith("# ")


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_states_every_memory_that_is_not_the_methods_definition(name):
    for spec in specs(name):
        if not spec.memory.empty and spec.memory.per_class != "all":
            assert re.search(r"(total|per_class): ", RECIPES[name].text)


def test_the_two_papers_recipes_cover_all_classes_in_the_loss():
    assert {spec.training.softmax for spec in specs(*GAP, *PLASTICITY)} == {"seen"}


def cited(names):
    """`Tables 1 and 2, Figures 8 and 11 to 13` as T1, T2, F8, F11, F12, F13."""
    found = set()
    for name in names:
        lists = re.findall(r"(T)ables? ([^:TF]+)|(F)igures? ([^:T]+)", RECIPES[name].summary)
        for kind, listed in (filter(None, groups) for groups in lists):
            found |= {kind + item for item in re.findall(r"\b(?:\d+|[A-E])\b", listed)}
            for low, high in re.findall(r"(\w+) to (\w+)", listed):
                order = "ABCDE" if low.isalpha() else [str(n) for n in range(20)]
                found |= {kind + item for item in order[order.index(low) : order.index(high)]}
    return found


def test_every_experiment_of_both_papers_has_a_recipe():
    assert cited(GAP) == {f"T{n}" for n in range(1, 6)} | {f"F{n}" for n in range(5, 16)}
    assert cited(PLASTICITY) == {"TA", "TB", "TC"} | {f"F{n}" for n in "1234ACDE"}


@pytest.mark.parametrize("name", GAP)
def test_the_stability_gap_recipes_follow_its_protocol(name):
    assert {spec.seed for spec in specs(name)} == {0, 1, 2}
    for spec in specs(name):
        data, training = spec.data, spec.training
        assert (training.epochs, training.batch_size, training.schedule) == (100, 128, "linear")
        assert (training.optimizer, training.momentum, training.weight_decay) == ("sgd", 0, 0)
        assert training.lr == (
            0.05 if (spec.method.name, data.name) == ("ssil", "imagenet100") else 0.1
        )
        assert (spec.model.head, spec.model.head_init) == ("linear", "zeros")
        assert getattr(spec.model, "stem", "imagenet") == "imagenet"
        assert (data.augment, data.pad) == ("resized_crop", 4 * (data.name == "cifar100"))
        assert spec.memory.selection == "random"
        assert spec.memory.rounding == "ceil" or not spec.memory.total
        order = {"cifar100": "icarl", "imagenet100": "natural"}.get(data.name, "shuffled")
        assert spec.scenario.class_order == order
        assert spec.model.pretrained == (data.name in ("cub200", "aircraft"))


def test_the_plasticity_recipes_follow_its_protocol():
    for spec in specs(*PLASTICITY):
        assert (spec.data.name, spec.data.size, spec.model.backbone) == (
            "imagenet",
            224,
            "resnet18",
        )
        expected = {"exploit": None, "retrain": "all"}.get(spec.method.name, 20)
        assert spec.memory.per_class == expected
        assert ("probe" in spec.analysis, spec.analysis_options.probe_recipe) == (True, "paper")
    main, longer = specs("plasticity-imagenet"), specs("plasticity-10-steps")
    assert {tuple(outline(spec, 1000)) for spec in main} == {(500, *[100] * 5)}
    assert {tuple(outline(spec, 1000)) for spec in longer} == {(500, *[50] * 10), (100,) * 10}
    assert len({spec.method.name for spec in main}) == 11
    recipe = [{repr((s.method, s.model, s.training)) for s in group} for group in (main, longer)]
    assert recipe[0] == recipe[1]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    options = {"train": 4, "val": 2, "size": (20, 24), "noise": 40}
    for name in ("cifar10", "cifar100", "mnist"):
        miniatures.split_folders(root / name, miniatures.wnids(6), 8, 2, size=(32, 32), noise=40)
    for name in ("imagenet", "imagenet_r", "imagenet_a"):
        miniatures.imagenet(root / name, miniatures.wnids(6), **options)
    miniatures.imagenet(root / "imagenet100", CMC_CLASSES.read_text().split(), **options)
    miniatures.cub(root / "cub200", 6)
    miniatures.aircraft(root / "aircraft", list("abcdef"))
    miniatures.cars(root / "cars", list("abcdef"))
    miniatures.domainnet(root / "domainnet", classes=list("abcdef"))
    texts = [(text, f"{label}_{n % 2}") for n, (text, label) in enumerate(sentences(12))]
    for name in ("banking77", "clinc150"):
        for split in ("train", "test"):
            write_csv(root / name / f"{split}.csv", ["text", "label"], texts)
    return root


@register_model
def thin_vit(**_):
    """With as many blocks as the methods' defaults reach."""
    return VisionTransformer(16, 8, embed_dim=64, depth=6, num_heads=2, mlp_ratio=1, num_classes=0)


def shrunk(name):
    """A few classes and epochs, and a tiny network unless it is the subject."""
    first = specs(name)[0]
    words = ["seeds=[0]", "resources.cpus=1", "data.download=false", "model.pretrained=false"]
    if first.scenario.name == "class":
        words += ["scenario={}", "scenario.tasks=3"]
    elif first.scenario.name == "task":
        words += ["scenario.tasks=3"]
    elif getattr(first.scenario, "permutations", None):
        words += ["scenario.permutations=3"]
    words += ["scenario.classes=6"]
    if not first.training.online:
        words += ["training.epochs=2", "training.first_task_epochs=2"]
    if name.startswith(("pretrained-", "table-pilot-")):
        words += ["model.backbone=timm/thin_vit", "data.size=16", "data.resize=18"]
        words += ["keep_weights=none", "training.epochs=1", "training.first_task_epochs=1"]
    elif name.startswith("text-"):
        words += ["model.pretrained=true"]
    elif name in ("table-seq-cifar10", "table-pycil-cifar100"):  # never run whole, so as they are
        words += ["data.size=8", "data.train_per_class=3", "training.lr=0.001"]
        words += ["training.epochs=1", "training.first_task_epochs=1"]
    elif first.model.backbone == "mlp":
        words += ["model.hidden=16", "data.size=16"]
    elif name != "gap-backbones":
        words += ["model.backbone=small", "model.width=4", "data.size=16"]
    else:  # so few images cannot hold these networks steady at the paper's rate
        words += ["training.lr=0.001", "keep_weights=none", "scenario={tasks: 2, classes: 4}"]
        words += ["training.epochs=1", "training.first_task_epochs=1", "data.train_per_class=2"]
    if name in PLASTICITY:
        words += ["analysis_options.probe_epochs=1", "analysis_options.cka_passes=1"]
    if name == "plasticity-corruptions":
        words += ["data.corruptions=[gaussian_noise, blur]"]
    return runs(with_overrides(read(RECIPES[name].text), words))


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_every_variant_of_every_recipe_runs_when_shrunk(name, root):
    for run in shrunk(name):
        spec = run.spec.model_dump(mode="json")
        if spec["method"].get("projection"):  # RanPAC solves a system of that size
            spec["method"]["projection"] = 64
        if spec["method"].get("bias_epochs"):
            spec["method"]["bias_epochs"] = 2
        spec["training"]["head_warmup_epochs"] = min(spec["training"]["head_warmup_epochs"], 2)
        events = list(stabgap.train(spec, data_root=root, device="cpu"))
        assert events[-1].kind == "finished", run.variant
        assert last(tables(events), "head")["task"] == len(outline(run.spec, 6))
        made = {table for event in events if event.kind == "analysis" for table in event.data}
        assert made >= ({"probes", "cka", "tsne"} if name in PLASTICITY else set())
