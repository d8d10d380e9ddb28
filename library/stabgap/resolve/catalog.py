"""The built-ins and plug-ins that are installed, and those that a run uses."""

import inspect
import pkgutil
from collections.abc import Container
from importlib import import_module
from operator import attrgetter
from typing import Any

import stabgap.data.sets
import stabgap.methods
import stabgap.nets.backbones
import stabgap.scenarios
from stabgap import registry
from stabgap.evaluation.classifiers.base import Classifier
from stabgap.evaluation.entries import classifier_entries, metric_entries
from stabgap.evaluation.score_metrics import Metric
from stabgap.optimizers import Optimizer, optimizer_config
from stabgap.recipes.tables import checked_against
from stabgap.resolve.plugins import load_plugins as load_plugins
from stabgap.resolve.plugins import require_plugins as require_plugins
from stabgap.spec.keys import KIND_OF
from stabgap.spec.schema import SECTIONS, RunSpec

# Each built-in method registers itself as its file is imported.
for _module in pkgutil.iter_modules(stabgap.methods.__path__):
    import_module(f"stabgap.methods.{_module.name}")


def plugin_digests(spec: RunSpec) -> dict[str, str]:
    """Return the hash of each plug-in that a run uses, as it was loaded."""
    names = [(kind, attrgetter(field)(spec)) for kind, field in registry.NAME_FIELDS.items()]
    names += [("classifier", c.name) for c in classifier_entries(spec.evaluation.classifiers)]
    names += [("metric", c.name) for c in metric_entries(spec.evaluation.metrics)]
    names.append(("optimizer", optimizer_config(spec.training.optimizer).name))
    used = [(kind, registry.find(kind, name)) for kind, name in names]
    return {f"{kind} {entry.name}": entry.digest for kind, entry in used if entry.digest}


def describe() -> dict[str, list[dict[str, Any]]]:
    """Return the catalog: each component's name, summary, options and defaults, by kind."""
    shared = {kind: SECTIONS[section] for section, kind in KIND_OF.items()}
    shared |= {"classifier": Classifier.Config, "metric": Metric.Config}
    shared["optimizer"] = Optimizer.Config
    return {
        f"{kind}s": [_describe(entry, model.model_fields) for entry in registry.entries(kind)]
        for kind, model in shared.items()
    }


def _describe(entry: registry.Entry, shared: Container[str]) -> dict[str, Any]:
    component = entry.component
    options = component.Config.model_json_schema()["properties"]
    family = entry.name.endswith("/")
    is_our_method = component.kind == "method" and entry.file is None
    return {
        "name": entry.name + "<name>" * family,
        "summary": inspect.cleandoc(component.__doc__ or "").partition("\n")[0],
        "options": {name: schema for name, schema in options.items() if name not in shared},
        "defaults": {} if family else dict(component.defaults_for({})),
        "plugin": entry.digest,
        "checked": checked_against(entry.name) if is_our_method else None,
    }
