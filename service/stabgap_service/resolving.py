"""Checking specs against the components that are registered in this process."""

from dataclasses import dataclass
from pathlib import Path

from stabgap import registry
from stabgap.errors import SpecError, suggest
from stabgap.spec.expand import Tuning, tuning_of
from stabgap.spec.parse import Document
from stabgap.spec.schema import RunSpec
from stabgap_service.results.classifiers import entries
from stabgap_service.store.adding import ResolvedVariant

Paths = dict[str, str]
"""The files that some specs read, each with the field that names it."""


@dataclass(frozen=True)
class SubmissionPlan:
    """The runs that a spec asks for: one for each seed and variant."""

    variants: list[ResolvedVariant]
    seeds: list[int]
    paths: Paths


def plan(document: Document, root: Path) -> SubmissionPlan:
    from stabgap.resolve.runs import resolve

    resolved = resolve(document, root)
    runs = {run.variant: run for run in resolved}.values()
    variants = [
        ResolvedVariant(
            run.variant,
            run.spec.model_dump(mode="json"),
            registry.find("backbone", run.spec.model.backbone).component.cpus,
            run.overrides,
        )
        for run in runs
    ]
    specs = [run.spec for run in runs]
    _check_halving(tuning_of(document), specs)
    seeds = list(dict.fromkeys(run.spec.seed for run in resolved))
    return SubmissionPlan(variants, seeds, _paths(specs))


def check_stored(specs: list[Document]) -> Paths:
    from stabgap.resolve.runs import resolve_stored

    return _paths([resolve_stored(spec) for spec in specs])


def _check_halving(tuning: Tuning, specs: list[RunSpec]) -> None:
    if not tuning.halve_after:
        return
    for spec in specs:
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
