"""Differences between variants or classifiers, paired by seed, and what they show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stabgap.errors import SpecError, some
from stabgap_service.results import conditions
from stabgap_service.results.frame import Frame
from stabgap_service.results.labels import counted, few
from stabgap_service.results.measures import (
    CONFIDENCE,
    FEWEST_SEEDS,
    PARTS,
    described,
    holm,
    paired,
)
from stabgap_service.results.shapes import Difference
from stabgap_service.results.variants import Cohort, suggest_variant


class Side(NamedTuple):
    cohort: Cohort
    classifier: str


Pair = tuple[Side, Side]
"""The first, and the second that is taken from it."""


def against_classifier(
    frame: Frame, cohorts: Sequence[Cohort], label: str | None = None
) -> list[Pair]:
    """Pair each variant's other classifiers with one, or else with the head.

    The oracle NMC is left out, since it is no real rival.
    """
    return [
        (Side(cohort, entry.label), Side(cohort, second))
        for cohort in cohorts
        if (second := label or frame.head(cohort)) and frame.finals(cohort, second)
        for entry in frame.classifiers(cohort)
        if entry.label != second and not entry.is_oracle
    ]


def two_variants(frame: Frame, cohorts: Sequence[Cohort], compare: Sequence[str]) -> list[Pair]:
    """Pair two variants as each predicts, and under each classifier that both have."""
    if len(compare) != 2:
        raise SpecError("compare", "name exactly two variants.")
    first, second = (named(cohorts, name, "compare") for name in compare)
    if first is second:
        raise SpecError("compare", "both names are of one variant; name two.")
    if differing := data_differences(first, second):
        raise SpecError(
            "compare",
            f"{first.label!r} and {second.label!r} differ in {some(differing, 5)}, so their runs "
            "cannot be paired; compare variants that share their data and tasks.",
        )
    pairs = _variant_pairs(frame, first, second, [e.label for e in frame.classifiers(first)])
    as_they_predict = _variant_pairs(frame, first, second, ())
    return [(a, b) for a, b in as_they_predict if a.classifier != b.classifier] + pairs


def against_variant(
    frame: Frame, cohorts: Sequence[Cohort], baseline: Cohort, classifiers: Sequence[str]
) -> list[Pair]:
    """Pair every variant on its data with a baseline: under `classifiers`, or as each predicts."""
    rivals = [c for c in cohorts if c is not baseline and not data_differences(c, baseline)]
    if not rivals:
        raise SpecError(
            "against",
            f"no other variant here has the data and tasks of {baseline.label!r}, so none can be "
            "paired with it.",
        )
    return [
        pair for cohort in rivals for pair in _variant_pairs(frame, cohort, baseline, classifiers)
    ]


def _variant_pairs(
    frame: Frame, first: Cohort, second: Cohort, classifiers: Sequence[str]
) -> list[Pair]:
    labels = [(label, label) for label in classifiers]
    return [
        (Side(first, a), Side(second, b))
        for a, b in labels or [(frame.deciding(first), frame.deciding(second))]
        if frame.finals(first, a) and frame.finals(second, b)
    ]


def data_differences(first: Cohort, second: Cohort) -> list[str]:
    return conditions.differences([conditions.about_data(c.facts) for c in (first, second)])


def named(cohorts: Sequence[Cohort], name: str, option: str) -> Cohort:
    exact = [cohort for cohort in cohorts if name in (cohort.key, cohort.label)]
    found = exact or [cohort for cohort in cohorts if name in cohort.names]
    if not found:
        fix = suggest_variant(name, cohorts)
        raise SpecError(option, f"no variant is labelled {name!r}; {fix}")
    if len(found) > 1:
        labels = [cohort.label for cohort in found]
        raise SpecError(option, f"{name!r} stands for several rows; use one of {labels}.")
    return found[0]


def differences(frame: Frame, pairs: Sequence[Pair], measures: Sequence[str]) -> list[Difference]:
    """Return each pair's differences, with each measure's p-values corrected over all the pairs."""
    found: list[Difference] = [
        {"first": first.cohort.label, "first_classifier": first.classifier}
        | {"second": second.cohort.label, "second_classifier": second.classifier}
        for first, second in pairs
    ]
    for name in measures:
        measure, intervals = described(name), []
        for difference, (first, second) in zip(found, pairs, strict=True):
            if first.cohort.cadence_of(measure) == second.cohort.cadence_of(measure):
                sides = [first, second]
                if first.cohort is not second.cohort and any(name in p for p in PARTS.values()):
                    # Parts are of the head's fall, whatever the method predicts with.
                    sides = [Side(cohort, frame.head(cohort) or "") for cohort, _ in sides]
                difference[name] = paired(*(frame.by_seed(*side, name) for side in sides))
                intervals.append(difference[name])
        for interval, corrected in zip(intervals, holm([i["p"] for i in intervals]), strict=True):
            interval["p_holm"] = corrected
    return found


def conclusion(
    found: Sequence[Difference], names: Sequence[str], measures: Sequence[str], baseline: str
) -> str:
    """Say which differences are clear, and for how many the seeds are too few to tell.

    Args:
        found: The differences.
        names: What to call the first side of each.
        measures: Those that were compared.
        baseline: What to call the second side.
    """
    clear = defaultdict[tuple[str, str], list[str]](list)
    unclear: list[int] = []
    for measure in measures:
        for name, difference in zip(names, found, strict=True):
            interval = difference.get(measure)
            if interval is None or interval["mean"] is None:
                continue
            if interval["p_holm"] is not None and interval["p_holm"] < 1 - CONFIDENCE:
                way = "higher" if interval["mean"] > 0 else "lower"
                clear[described(measure).heading, way].append(name)
            elif interval["p"] is None or interval["low"] != interval["high"]:  # or they are equal
                unclear.append(interval["n"])
    said = [f"{heading} is {way} in {few(who)}" for (heading, way), who in clear.items()]
    said += _too_few(unclear, other=bool(clear))
    if not said:
        shared = any(
            difference[m]["n"] for difference in found for m in measures if m in difference
        )
        said = ["nothing differs" if shared else "there is no value of a shared seed to compare"]
    return " ".join(f"Against {baseline}, {'; '.join(said)}.".split())


def _too_few(seeds: list[int], *, other: bool) -> Iterator[str]:
    if not seeds:
        return
    least, most = min(seeds), max(seeds)
    amount = (f"{least} to " if least < most else "") + counted(most, "seed")
    rest = "difference" if len(seeds) == 1 else counted(len(seeds), "difference")
    which = f"the other {rest}" if other else "any difference"
    text = f"{amount} {'is' if most == 1 else 'are'} too few to tell {which} from chance"
    yield text + (f" (a test takes {FEWEST_SEEDS})" if least < FEWEST_SEEDS else "")
