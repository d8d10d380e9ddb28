"""The entries of `evaluation.classifiers` and `evaluation.metrics`, with their defaults."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from stabgap import registry
from stabgap.errors import SpecError, suggest
from stabgap.evaluation.classifiers.base import Classifier
from stabgap.evaluation.score_metrics import Metric
from stabgap.spec.keys import tidy_keys
from stabgap.spec.schema import FIRST_CLASSIFIERS, MAX_ENTRIES, NameOrOptions
from stabgap.spec.section import Section, build

StatedEntries = Iterable[str | Mapping[str, Any]]


def classifier_entries(stated: StatedEntries) -> list[Classifier.Config]:
    """Check the listed classifiers, and fill in their defaults."""
    configs: list[Classifier.Config] = _configs("classifier", stated)
    field = registry.LIST_FIELDS["classifier"]
    if not configs:
        raise SpecError(field, "list at least one, such as head.")
    if label := _repeat(config.label for config in configs):
        raise SpecError(
            field,
            f"two entries have the label {label!r}; list each one once, "
            "or give each its own, as in {name: nmc, layer: 2, label: nmc_2}.",
        )
    for config in configs:
        if config.fit_on is None and config.name != "head":
            raise SpecError(
                f"{field}.{config.name}.fit_on",
                "this key has no value; give one, or remove the key for its default.",
            )
    return configs


def with_predictor(
    stated: Sequence[NameOrOptions], predictor: str | None
) -> tuple[list[Classifier.Config], str | None]:
    """Return the listed classifiers, with the predictor added if they lack it, and its label."""
    configs = classifier_entries(stated)
    labels = [config.label for config in configs]
    if predictor is None or predictor in labels:
        return configs, predictor
    try:
        (added,) = classifier_entries([predictor])
    except SpecError:
        known = [*labels, *(entry.name for entry in registry.entries("classifier"))]
        raise SpecError(
            "evaluation.predictor",
            f"{predictor!r} is not a listed classifier, or one that needs no options; "
            f"{suggest(predictor, dict.fromkeys(known))}",
        ) from None
    return configs if added.label in labels else [*configs, added], added.label


def metric_entries(stated: StatedEntries) -> list[Metric.Config]:
    """Check the listed metrics, and fill in their defaults."""
    configs: list[Metric.Config] = _configs("metric", stated)
    if name := _repeat(config.name for config in configs):
        raise SpecError(registry.LIST_FIELDS["metric"], f"{name} is repeated; list each one once.")
    return configs


def build_metrics(stated: StatedEntries) -> list[Metric]:
    return [registry.find("metric", c.name).component(c) for c in metric_entries(stated)]


def as_stored(config: Classifier.Config | Metric.Config) -> NameOrOptions:
    """Return an entry as a resolved spec holds it: a bare name only if that says everything."""
    values = config.model_dump(mode="json")
    if isinstance(config, Metric.Config):
        return config.name if len(values) == 1 else values
    plain = config.name in FIRST_CLASSIFIERS and [config] == classifier_entries([config.name])
    return config.name if plain else values


def _configs(kind: str, stated: StatedEntries) -> list[Any]:
    field = registry.LIST_FIELDS[kind]
    listed = [stated] if isinstance(stated, str | Mapping) else list(stated)
    if len(listed) > MAX_ENTRIES:
        raise SpecError(
            field, f"{len(listed):,} entries pass the limit of {MAX_ENTRIES}; drop some."
        )
    return [_config(kind, item) for item in listed]


def _config(kind: str, item: str | Mapping[str, Any]) -> Section:
    field = registry.LIST_FIELDS[kind]
    options = tidy_keys(item, field) if isinstance(item, Mapping) else {"name": item}
    if not isinstance(typed := options.pop("name", None), str):
        raise SpecError(
            field, f"{reprlib.repr(item)} names no {kind}; write a name, or {{name: ..., ...}}."
        )
    found = registry.find(kind, typed)
    name = found.name + typed.partition("/")[2]
    return _built(found, name, options) if options else _plain(found, name)


def _built(found: registry.Entry, name: str, options: Mapping[str, Any]) -> Section:
    kind = found.component.kind
    names = {"name": name, "label": name} if kind == "classifier" else {"name": name}
    where = f"{registry.LIST_FIELDS[kind]}.{name}"
    config: Section = build(found.component.Config, {**names, **options}, where)
    return config


@lru_cache(maxsize=MAX_ENTRIES)  # every variant of a sweep asks again
def _plain(found: registry.Entry, name: str) -> Section:
    return _built(found, name, {})


def _repeat(words: Iterable[str]) -> str | None:
    listed = list(words)
    return next((word for word in listed if listed.count(word) > 1), None)
