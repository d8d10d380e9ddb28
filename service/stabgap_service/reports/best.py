"""Each group's best variant, by its final ACC."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from stabgap.errors import SpecError
from stabgap.spec.expand import groups_of
from stabgap_service.reports.variants import Variant


def winners(variants: Sequence[Variant], classifiers: Sequence[str]) -> list[Variant]:
    """Under the first of `classifiers`, or else each one's own first. The earlier wins a tie."""
    groups: dict[tuple[int, str | None], list[Variant]] = defaultdict(list)
    for number in dict.fromkeys(variant.experiment_id for variant in variants):
        own = [variant for variant in variants if variant.experiment_id == number]
        for name, variant in zip(groups_of([v.overrides for v in own]), own, strict=True):
            groups[number, name].append(variant)
    found = []
    for members in groups.values():
        if len({variant.split for variant in members}) > 1:
            raise SpecError("best", "these variants were scored on different splits; name some.")
        scores = [_accuracy(variant, classifiers) for variant in members]
        if max(scores) >= 0:
            found.append(members[scores.index(max(scores))])
    return found


def _accuracy(variant: Variant, classifiers: Sequence[str]) -> float:
    """Below 0 without a result. A failed seed counts as 0, as in halving."""
    label = next(iter(classifiers or [entry.label for entry in variant.classifiers]), "")
    finals = [final.values["acc"] or 0 for final in variant.finals.get(label, {}).values()]
    return fmean(finals + [0] * variant.statuses["failed"]) if finals else -1


def cautions(chosen: Sequence[Variant], unfinished: bool) -> Iterator[str]:
    if any(variant.split == "test" for variant in chosen):
        yield (
            "the best variants were chosen on test data, so their figures are too good and must "
            "not be reported; tune with evaluation.split: validation."
        )
    elif chosen:
        yield (
            "these are the validation figures by which the variants were chosen, so they flatter "
            "them; `stabgap rerun ID --best` trains them for the test split."
        )
    if unfinished:
        yield "some runs have not ended, so the best may still change."
