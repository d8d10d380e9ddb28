"""A spec's classifiers and metrics, against the rest of the spec."""

from collections.abc import Sequence

from stabgap import registry
from stabgap.errors import SpecError
from stabgap.evaluation.entries import as_stored, classifier_entries, metric_entries
from stabgap.spec.schema import Evaluation, RunSpec


def with_full_entries(evaluation: Evaluation) -> Evaluation:
    """Return the section with the defaults of every classifier and metric filled in."""
    classifiers = [as_stored(config) for config in classifier_entries(evaluation.classifiers)]
    metrics = [as_stored(config) for config in metric_entries(evaluation.metrics)]
    return evaluation.model_copy(update={"classifiers": classifiers, "metrics": metrics})


def check_classifiers(spec: RunSpec, sizes: Sequence[int] | None) -> None:
    """Refuse a classifier that the backbone or the memory cannot serve."""
    backbone, scenario = spec.model.backbone, spec.scenario
    stages = registry.find("backbone", backbone).component.stages
    one_task = 1 in (scenario.stop_after_task, len(sizes) if sizes else scenario.tasks)
    task_classes = registry.find("scenario", scenario.name).component.task_classes
    all_at_hand = one_task or task_classes == "same"
    for config in classifier_entries(spec.evaluation.classifiers):
        field = f"{registry.LIST_FIELDS['classifier']}.{config.name}"
        if config.layer and config.layer > stages:
            raise SpecError(
                f"{field}.layer",
                f"{backbone} has no stage {config.layer}; its last is {stages}. "
                "Lower it, or remove it for the final features.",
            )
        copes = all_at_hand or registry.find("classifier", config.name).component.keeps_classes
        if config.fit_on == "available" and spec.memory.empty and not copes:
            raise SpecError(
                f"{field}.fit_on",
                f"without a memory, {config.label} would have no features of earlier classes; "
                f"write {{name: {config.name}, fit_on: stored}}, or `seen` for an oracle.",
            )
