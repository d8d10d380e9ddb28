"""What tells lines apart: a colour and, for print in grey, a dash and a shape to go with it."""

from collections.abc import Mapping, Sequence

from stabgap_service.figures.data import Point
from stabgap_service.figures.style import Spec, channel, distinct
from stabgap_service.figures.subject import Subject
from stabgap_service.results.classifiers import HEAD, NMC, ORACLE

# After Okabe and Ito's colours for colour-blind readers, adjusted to show on near-black too.
_BLUE, _ORANGE, _GREEN = "#2a7fd4", "#e2622b", "#1fa187"
_OTHERS = ["#b569c9", "#d9a400", "#56b4e9", "#d6457d", "#8a6d4b", "#7f8a99", "#7fb83f"]
_COLOURS = [_BLUE, _ORANGE, _GREEN, *_OTHERS]
_CLASSIFIER_COLOURS = [_ORANGE, _BLUE, _GREEN, *_OTHERS]
_USUAL_CLASSIFIERS = (HEAD, NMC, ORACLE)
_DASHES = [[1, 0], [6, 3], [1.5, 2], [8, 2.5, 1.5, 2.5], [13, 3], [3.5, 5.5]]
_DASHES += [[7, 2, 1.5, 2, 1.5, 2], [1.5, 5], [13, 3, 4, 3], [1.5, 2, 1.5, 7]]
_SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down"]
_SHAPES += ["triangle-left", "triangle-right", "M-1,-1L1,1V-1L-1,1Z", "M-1,-1L1,1H-1L1,-1Z"]
_STROKE = {"symbolType": "stroke", "symbolSize": 800, "symbolStrokeWidth": 1.8}
_PENS = len(_COLOURS)


def pens_by(
    rows: Sequence[Point],
    name: str,
    places: Mapping[str, int] | None = None,
    colours: Sequence[str] = _COLOURS,
) -> Spec:
    """The channels that tell the field's values apart. One with a place keeps that place's pen."""
    values = distinct(rows, name)
    numbers = _numbers(values, places or {})
    named = values != ["default"]

    def each(choices: Sequence[object], legend: Spec) -> Spec:
        scale = {"domain": values, "range": [choices[number] for number in numbers]}
        return channel(name, "nominal", scale=scale, legend=legend if named else None)

    return {
        "color": each(colours, _STROKE),
        "strokeDash": each(_DASHES, _STROKE),
        "shape": each(_SHAPES, {}),
    }


def variant_pens(subject: Subject, rows: Sequence[Point], name: str = "variant") -> Spec:
    return pens_by(rows, name, {group.label: group.place for group in subject.everything})


def classifier_pens(subject: Subject, rows: Sequence[Point], name: str = "classifier") -> Spec:
    """The paper's three have the first pens in every figure; others follow in the spec's order."""
    order = dict.fromkeys([*_USUAL_CLASSIFIERS, *subject.names.values()])
    return pens_by(rows, name, {own: n for n, own in enumerate(order)}, _CLASSIFIER_COLOURS)


def has_too_many_classifiers(rows: Sequence[Point]) -> bool:
    return len(distinct(rows, "classifier")) > _PENS


def by_classifier(
    subject: Subject, rows: list[Point], places: Mapping[str, int] | None = None
) -> tuple[Spec, str | None]:
    """The pens and the panel: a pen for each classifier if that will do, else a panel."""
    if len(distinct(rows, "variant")) > 1 or has_too_many_classifiers(rows):
        pens = pens_by(rows, "variant", places) if places else variant_pens(subject, rows)
        return pens, "classifier"
    return classifier_pens(subject, rows), None


def _numbers(values: Sequence[str], places: Mapping[str, int]) -> list[int]:
    """Each value's pen. One whose own is taken, or that has none, gets the first that is free."""
    owners: dict[int, str] = {}
    for value in sorted(set(values) & set(places), key=places.__getitem__):
        owners.setdefault(places[value] % _PENS, value)
    numbers = {value: number for number, value in owners.items()}
    free = [number for number in range(_PENS) if number not in owners] or list(range(_PENS))
    rest = [value for value in values if value not in numbers]
    numbers |= {value: free[n % len(free)] for n, value in enumerate(rest)}
    return [numbers[value] for value in values]
