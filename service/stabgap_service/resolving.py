"""Checking specs against the components that are registered in this process."""

from dataclasses import dataclass
from pathlib import Path

from stabgap import registry
from stabgap.errors import SpecError, suggest
from stabgap.spec.expand import Tuning, tuning_of
from stabgap.spec.parse import Document
from stabgap.spec.schema import RunSpec
from stabgap_service.results.classifiers import entries
from stabgap_service.store.adding import Variant

Paths = dict[str, str]
"""The files that some specs read, each with the field that names it."""


@dataclass(frozen=True)
class Plan:
    """A run for each seed and variant."""

    variants: list[Variant]
    seeds: list[int]
    paths: Paths


def plan(document: Document, root: Path) -> Plan:
    from stabgap.resolve.runs import resolve

    resolved = resolve(document, root)
    variants = [
        Variant(
            label,
            run.spec.model_dump(mode="json"),
            registry.find("backbone", run.spec.model.backbone).component.cpus,
            run.overrides,
        )
        for label, run in {run.variant: run for run in resolved}.items()
    ]
    _check_halving(tuning_of(document), [run.spec for run in resolved[: len(variants)]])
    seeds = list(dict.fromkeys(run.spec.seed for run in resolved))
    return Plan(variants, seeds, _paths([run.spec for run in resolved[: len(variants)]]))


def check_stored(specs: list[Document]) -> Paths:
    from stabgap.resolve.runs import resolve_stored

    return _paths([resolve_stored(spec) for spec in specs])


def _check_halving(tuning: Tuning, specs: list[RunSpec]) -> None:
    for spec in specs if tuning.halve_after else ():
        if spec.evaluation.split != "validation":
            raise SpecError(
                "tuning.halve_after",
                "halving chooses between variants, which must not be done on test data; "
                "set evaluation.split: validation, and data.validation: 0.1 if there is none.",
            )
        labels = [entry.label for entry in entries(spec.evaluation.classifiers)]
        if (label := tuning.classifier) and label not in labels:
            raise SpecError(
                "tuning.classifier", f"no run scores {label!r}; {suggest(label, labels)}"
            )


def _paths(specs: list[RunSpec]) -> Paths:
    paths = {spec.data.path or spec.data.name: "data.path" for spec in specs}
    return paths | {file: "model.pretrained" for spec in specs if (file := spec.model.weights_file)}
