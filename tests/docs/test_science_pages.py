"""The pages on the science say what the code does."""

import re
import runpy

import pytest

import stabgap
from stabgap import registry
from stabgap.evaluation.metrics import COLUMNS
from stabgap.spec.schema import FIRST_CLASSIFIERS, AnalysisOptions
from support.tiny_runs import METHODS, ROOT, events, rows


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def written(value):
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, list):
        return f"[{', '.join(map(written, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_has_a_section_with_its_options_and_defaults(name):
    pages = page("methods")
    section = re.search(rf"^### `{name}`\n(.*?)(?=^#|\Z)", pages, re.M | re.S)
    assert section, f"neither page on methods has a section on {name}"
    method = registry.find("method", name).component
    options = {key: field.default for key, field in method.Config.model_fields.items()}
    del options["name"]
    listed = dict(re.findall(r"^\| `(\w+)` \| (\S+) \|", section[1], re.M))
    assert listed == {key: written(default) for key, default in options.items()}
    for key, value in method.defaults.items():
        assert f"`{key}: {written(value)}`" in section[1]


def test_every_metric_and_classifier_is_defined():
    assert [
        name for name in (*COLUMNS, *FIRST_CLASSIFIERS) if f"| `{name}` |" not in page("metrics")
    ] == []


def test_every_analysis_option_is_explained():
    assert [name for name in AnalysisOptions.model_fields if name not in page("metrics")] == []


def test_every_hook_is_explained():
    public = {name for name in vars(stabgap.Method) if not name.startswith("_")}
    public |= {name for name in vars(stabgap.Backbone) if not name.startswith("_")}
    hooks = public - {"kind", "Config", "enter", "all_but"}
    assert [hook for hook in hooks if f"`{hook}" not in page("plugins")] == []


def test_the_plugin_examples_run(own_registry, tmp_path):
    file = tmp_path / "from_the_docs.py"
    file.write_text("\n".join(re.findall(r"```python\n(.*?)```", page("plugins"), re.S)))
    runpy.run_path(str(file))["test_feature_anchor"]()
    plugins = {"data.name": "bars", "model.backbone": "shallow", "model.width": None}
    found = events("feature_anchor", plugins | {"scenario.sizes": [4, 4], "training.epochs": 5})
    assert rows(found, "losses", term="anchor")
    assert rows(found, "metrics", classifier="head")[-1]["acc"] > 0.9
