"""Checking specs against the components that are registered in this process."""

from dataclasses import dataclass
from pathlib import Path

from stabgap import registry
from stabgap.errors import SpecError, suggest
from stabgap.spec.command import CommandSpec
from stabgap.spec.expand import Tuning, tuning_of
from stabgap.spec.parse import Document
from stabgap.spec.schema import RunSpec
from stabgap_service.results.classifiers import entries
from stabgap_service.store.adding import ResolvedVariant

Paths = dict[str, str]
"""The files that some specs read, each with the field that names it."""
_COMMAND_CPUS = 4


@dataclass(frozen=True)
class SubmissionPlan:
    """The runs that a spec asks for: one for each seed and variant."""

    variants: list[ResolvedVariant]
    seeds: list[int]
    paths: Paths


def plan(document: Document, root: Path) -> SubmissionPlan:
    from stabgap.resolve.runs import resolve_variants

    resolved, seeds = resolve_variants(document, root)
    tuning, variants, trained_here = tuning_of(document), [], []
    for variant, spec in resolved:
        if isinstance(spec, CommandSpec):
            _check_command(tuning, spec)
            usual_cpus = _COMMAND_CPUS
        else:
            trained_here.append(spec)
            usual_cpus = registry.find("backbone", spec.model.backbone).component.cpus
        settings = spec.model_dump(mode="json")
        variants.append(ResolvedVariant(variant.label, settings, usual_cpus, variant.overrides))
    _check_halving(tuning, trained_here)
    return SubmissionPlan(variants, seeds, _paths(trained_here))


def check_stored(specs: list[Document]) -> Paths:
    from stabgap.resolve.runs import resolve_stored

    return _paths([resolve_stored(spec) for spec in specs])


def _check_command(tuning: Tuning, spec: CommandSpec) -> None:
    from stabgap.integrations.forks import check_evaluation

    check_evaluation(spec.evaluation)
    if tuning.halve_after:
        raise SpecError(
            "tuning.halve_after", "halving pauses runs, and a command cannot be paused; remove it."
        )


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
