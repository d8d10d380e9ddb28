"""A method, a backbone or a data set of the user's own, loaded in this process."""

import hashlib
import sys

import pytest

import stabgap
from stabgap import registry
from stabgap.resolve import plugins
from stabgap.resolve.catalog import describe, load_plugins, plugin_digests
from stabgap.resolve.plugins import Sources
from support.inputs import QUICK, failure, last, refusal, resolved, runs, tables

SOURCE = '''
import numpy as np
from pydantic import Field
from torch import nn

import stabgap


@stabgap.register("cooled")
class Cooled(stabgap.Method):
    """Cross-entropy at a temperature."""

    defaults = {"memory.per_class": 3, "model.head_bias": False}

    class Config(stabgap.Method.Config):
        T: float = Field(2.0, gt=0, description="The temperature.")

    def loss(self, batch, out):
        return {"cooled": nn.functional.cross_entropy(out.logits / self.config.T, batch.y)}


@stabgap.register("mlp")
class Mlp(stabgap.Backbone):
    """One hidden layer."""

    class Config(stabgap.Backbone.Config):
        units: int = Field(16, ge=1)

    def build(self, channels, size):
        layer = nn.Linear(channels * size[0] * size[1], self.config.units)
        return [nn.Sequential(nn.Flatten(), layer)]


@stabgap.register("stripes")
class Stripes(stabgap.Dataset):
    """One white row."""

    classes = 4
    defaults = {"model.backbone": "mlp"}

    class Config(stabgap.Dataset.Config):
        first_label: int = 0
        labels: int = 40

    def load(self, path):
        images = np.tile(255 * np.eye(4, dtype=np.uint8)[:, :, None, None], (10, 1, 4, 1))
        images[:, :, 0] ^= np.arange(40, dtype=np.uint8)[:, None, None] // 4  # no two are equal
        labels = [self.config.first_label + n % 4 for n in range(self.config.labels)]
        return stabgap.Source(list("wxyz"), stabgap.Split(images, labels))
'''
DIGEST = hashlib.sha256(SOURCE.encode()).hexdigest()[:16]
SPEC = {"data": "stripes", "method": {"name": "cooled", "T": 3}, "training.epochs": 2}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_entries", {k: dict(v) for k, v in registry._entries.items()})
    monkeypatch.setattr(plugins, "_sources", Sources())
    yield
    plugins._entry_points.cache_clear()
    sys.modules.pop("lab_methods", None)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "lab_methods.py").write_text(SOURCE)
    return tmp_path / "lab_methods.py"


@pytest.mark.parametrize("way", ["file", "module", "entry point"])
def test_all_three_kinds_train_and_their_hash_is_recorded(file, monkeypatch, way):
    if way == "entry point":
        (installed := file.with_name("lab-1.0.dist-info")).mkdir()
        (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n")
        (installed / "entry_points.txt").write_text("[stabgap.plugins]\nlab = lab_methods\n")
        plugins._entry_points.cache_clear()
    else:
        monkeypatch.setenv("STABGAP_PLUGINS", f"{file}, {file}" if way == "file" else file.stem)
    if way != "file":
        monkeypatch.syspath_prepend(file.parent)
    events = list(stabgap.train(SPEC, device="cpu"))
    used = ("dataset stripes", "backbone mlp", "method cooled")
    assert events[0].data["plugins"] == dict.fromkeys(used, DIGEST)
    assert {row["term"] for row in tables(events)["losses"]} == {"cooled"}
    assert last(tables(events))["acc"] == 1


def test_options_are_validated_swept_and_stored_like_a_built_ins(file):
    assert not load_plugins([str(file)])
    found = runs(SPEC | {"sweep": {"method.T": [1, 4], "model.units": [5]}})
    assert [(r.spec.method.T, r.spec.model.units) for r in found] == [(1, 5), (4, 5)]
    spec = found[1].spec
    assert (spec.memory.per_class, spec.model.head_bias) == (3, False)
    assert resolved(spec.model_dump(mode="json")) == spec
    assert refusal(SPEC | {"method.T": 0})[0] == "method.T"
    assert "did you mean units?" in refusal(SPEC | {"model.unit": 3})[1]
    assert "4 classes cannot fill 5 tasks" in refusal(SPEC | {"scenario.tasks": 5})[1]


def test_the_catalog_lists_a_plug_in_beside_the_built_ins(file):
    load_plugins([str(file)])
    methods = {entry["name"]: entry for entry in describe()["methods"]}
    cooled = methods["cooled"]
    assert (cooled["summary"], cooled["plugin"]) == ("Cross-entropy at a temperature.", DIGEST)
    assert cooled["options"]["T"]["default"] == 2
    assert methods["lwf"]["plugin"] is None
    assert plugin_digests(resolved("data: digits")) == {}


def test_the_hash_is_always_that_of_the_loaded_code(file):
    def loaded():
        entry = registry.find("method", "cooled")
        return entry.component.Config().T, entry.digest

    load_plugins([str(file)])
    file.write_text(SOURCE.replace("2.0", "3.0"))
    assert loaded() == (2, DIGEST)
    assert not load_plugins([str(file)])
    assert loaded() == (3, hashlib.sha256(file.read_bytes()).hexdigest()[:16])


def test_a_plug_in_wins_over_a_built_in_with_a_note(file, caplog):
    built_in = registry.find("classifier", "knn")
    file.write_text("import stabgap\n@stabgap.register('kNN')\nclass Mine(stabgap.Classifier): ...")
    assert not load_plugins([str(file)])
    assert "the classifier kNN is the plug-in Mine, which hides the built-in" in caplog.text
    stabgap.register("knn")(built_in.component)  # as when the plug-in is imported first
    assert registry.find("classifier", "knn").component.__name__ == "Mine"
    file.write_text(file.read_text().replace("kNN", "mine"))
    assert not load_plugins([str(file)])
    assert registry.find("classifier", "knn") == built_in


def test_no_built_in_name_is_reserved(file):
    file.write_text("import stabgap\n@stabgap.register('LwF')\nclass Mine(stabgap.Method): ...")
    assert not load_plugins([str(file)])
    assert list(plugin_digests(resolved("{data: digits, method: lwf}"))) == ["method LwF"]


def test_a_methods_default_may_ask_for_pretrained_weights():
    @stabgap.register("frozen")
    class Frozen(stabgap.Method):
        defaults = {"model.pretrained": True}  # noqa: RUF012

    spec = resolved("{data: digits, method: frozen}")
    assert (spec.model.backbone, spec.model.pretrained, spec.data.size) == ("resnet18", True, 224)
    assert resolved("{data: digits, method: frozen, model.pretrained: no}").data.size is None


BROKEN = {
    "SyntaxError": "def (",
    "No module named 'absent_library'": "import absent_library",
    "SystemExit": "raise SystemExit(2)",
    "'a' is taken": "@register('a')\nclass A(Method): ...\n@register('a')\nclass B(Method): ...",
    'as in @register("my_method")': "@register\nclass A(Method): ...",
    "must subclass stabgap.Method": "@register('a')\nclass A: ...",
    "must subclass Method.Config": "@register('a')\nclass A(Method):\n    class Config: ...",
}


@pytest.mark.parametrize("words", BROKEN)
def test_a_broken_plug_in_is_named_with_the_cause(file, monkeypatch, words):
    file.write_text(f"from stabgap import Method, register\n{BROKEN[words]}\n")
    monkeypatch.setenv("STABGAP_PLUGINS", str(file))
    with pytest.raises(stabgap.StabgapError, match=r"lab_methods\.py failed to load") as caught:
        stabgap.train(QUICK | {"data": "digits"})
    assert words in str(caught.value)
    with pytest.raises(stabgap.StabgapError) as caught:
        plugins.require_plugins()
    assert words in f"{type(caught.value.__cause__).__name__}: {caught.value.__cause__}"


def test_a_missing_plug_in_is_named(tmp_path):
    (message,) = load_plugins([str(tmp_path / "absent.py")])
    assert "absent.py failed to load" in message
    assert "no such file" in message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"first_label": 1}, "labels must be whole numbers, 0 to 3"),
        ({"first_label": -1}, "labels must be whole numbers, 0 to 3"),
        ({"labels": 39}, "40 train images but 39 labels"),
    ],
)
def test_a_data_set_that_would_mislabel_images_is_refused(file, options, words):
    load_plugins([str(file)])
    assert words in failure(file.parent, {"name": "stripes"} | options)
