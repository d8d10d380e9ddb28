"""The parts that figures share: marks, and the pens that tell lines apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stabgap.runs.events import Cadence
from stabgap_service.results.classifiers import HEAD, NMC, ORACLE
from stabgap_service.results.figures.subject import Point, Subject

Spec = dict[str, Any]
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
_STROKE = {"symbolType": "stroke", "symbolSize": 800, "symbolStrokeWidth": 1.8, "clipHeight": 14}
_PENS = len(_COLOURS)
DOT = {"type": "circle", "size": 26, "opacity": 1}
POINTER = {"type": "circle", "size": 160, "opacity": 0, "clip": True}
"""An unseen mark that has a tooltip. It is clipped, or it would push panels apart."""


@dataclass
class Chart:
    """A figure before it is given a size and a theme."""

    title: str
    rows: list[Point]
    layers: list[Spec]
    panels: tuple[str, ...] = ()
    """One or two fields. Each value, or pair of values, has a small chart."""
    numbers: Spec | None = None
    """A layer that writes each cell's value, where the cells are large enough."""
    square: bool = False
    framed: bool = False
    ground: str | None = None
    """The colour behind the marks."""
    notes: list[str] = field(default_factory=list)
    unshared: tuple[str, ...] = ()
    """The axes on which each panel has its own scale."""
    cadence: Cadence | None = None
    """The series that it follows through training."""
    spread: bool = True
    """Whether it shows the seeds' deviation too."""

    @property
    def legends(self) -> dict[str, list[str]]:
        """The entries of each legend, by its field."""
        return {
            shown["field"]: shown["scale"]["domain"]
            for shown in map(self.layers[-1]["encoding"].get, ("color", "shape"))
            if shown and shown["type"] == "nominal" and shown["legend"] is not None
        }

    @property
    def names(self) -> list[str]:
        """What the legends, the panels and a named axis say, and so what a user can rename."""
        x = self.layers[-1]["encoding"]["x"]
        fields = [*self.legends, *self.panels]
        if x["type"] == "nominal":
            fields.append(x["field"])
        found = dict.fromkeys(name for shown in fields for name in distinct(self.rows, shown))
        return [name for name in found if name != "default"]


def distinct(rows: Sequence[Mapping[str, object]], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows))


def channel(name: str, kind: str, title: str | None = None, **more: Any) -> Spec:
    return {"field": name, "type": kind, "title": title, **more}


def tips(*names: str) -> list[Spec]:
    return [channel(name, "nominal", name.replace("_", " ")) for name in names]


def tooltip_fields(rows: Sequence[Point], *names: str) -> tuple[str, ...]:
    """Put the variant first, if there are several."""
    return ("variant", *names) if len(distinct(rows, "variant")) > 1 else names


def counting_axis(name: str, title: str, rows: Sequence[Point]) -> Spec:
    """Return an axis of whole numbers, from the first to the last."""
    values = sorted(distinct(rows, name))
    ticks = {"values": values} if len(values) <= 8 else {"tickMinStep": 1}
    axis = {"grid": False, "format": "d", **ticks}
    scale = {"nice": False, "zero": False, "padding": 8}
    return channel(name, "quantitative", title, axis=axis, scale=scale)


def banded(
    x: Spec, y_title: str | None, pens: Spec, told: Sequence[str], *, dots: bool, **shared: Spec
) -> list[Spec]:
    """Draw a mean line in a band of one deviation over seeds. `told` is for the tooltip."""
    base, lines = {"x": x, "color": pens["color"], **shared}, pens["color"]["scale"]["domain"]
    y = channel("mean", "quantitative", y_title, scale={"zero": False})
    tooltip = [*tips(*told), channel("mean", "quantitative", y_title or "value", format=".3~f")]
    return [
        {
            "mark": {"type": "area", "opacity": 0.15 if len(lines) <= 4 else 0.05},
            "encoding": base | {"y": y | {"field": "low"}, "y2": {"field": "high"}},
        },
        {
            "mark": {"type": "line", "strokeWidth": 1.8, "strokeJoin": "round"},
            "encoding": base | {"y": y, "strokeDash": pens["strokeDash"]},
        },
        {
            "mark": DOT if dots else POINTER,
            "encoding": base | {"y": y, "tooltip": [*tooltip, *tips("seeds")]},
        },
    ]


def ranged(x: Spec, y_title: str, pens: Spec, told: Sequence[str]) -> list[Spec]:
    """Draw a dot on a bar of one deviation, since a line would suggest that `x` has an order."""
    bar, _, dot = banded(x | {"scale": {"paddingInner": 0.6}}, y_title, pens, told, dots=True)
    hue = pens["color"] | {"legend": pens["shape"]["legend"]}
    beside = {"xOffset": channel(hue["field"], "nominal", sort=hue["scale"]["domain"])}
    beside["color"] = hue
    return [
        {"mark": {"type": "rule", "strokeWidth": 1.8}, "encoding": bar["encoding"] | beside},
        {
            "mark": {"type": "point", "filled": True, "size": 70, "opacity": 1},
            "encoding": dot["encoding"] | beside | {"shape": pens["shape"]},
        },
    ]


def uprights(x: Spec, places: str) -> Spec:
    """Draw dashed lines at the values of an expression.

    `x` must state its domain: Vega-Lite cannot always take one from this layer across panels.
    """
    return {
        # From the rows, not from data of its own, so that every panel gets them.
        "transform": [
            {"aggregate": [{"op": "count", "as": "n"}]},
            {"calculate": places, "as": x["field"]},
            {"flatten": [x["field"]]},
        ],
        "mark": {"type": "rule", "strokeDash": [3, 4], "opacity": 0.45},
        "encoding": {"x": x},
    }


def pens_by(
    rows: Sequence[Point],
    name: str,
    places: Mapping[str, int] | None = None,
    colours: Sequence[str] = _COLOURS,
) -> Spec:
    """Return the channels that tell a field's values apart: a colour, a dash and a shape."""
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
    return pens_by(rows, name, {cohort.label: cohort.place for cohort in subject.everything})


def classifier_pens(subject: Subject, rows: Sequence[Point], name: str = "classifier") -> Spec:
    """The paper's three have the first pens in every figure; others follow in the spec's order."""
    order = dict.fromkeys([*_USUAL_CLASSIFIERS, *subject.names.values()])
    return pens_by(rows, name, {label: n for n, label in enumerate(order)}, _CLASSIFIER_COLOURS)


def has_too_many_classifiers(rows: Sequence[Point]) -> bool:
    return len(distinct(rows, "classifier")) > _PENS


def by_classifier(
    subject: Subject, rows: list[Point], places: Mapping[str, int] | None = None
) -> tuple[Spec, tuple[str, ...]]:
    """Return the pens and the panels: a pen for each classifier if that will do, else a panel."""
    if len(distinct(rows, "variant")) > 1 or has_too_many_classifiers(rows):
        pens = pens_by(rows, "variant", places) if places else variant_pens(subject, rows)
        return pens, ("classifier",)
    return classifier_pens(subject, rows), ()


def _numbers(values: Sequence[str], places: Mapping[str, int]) -> list[int]:
    """Give each value the pen of its place or, if that is taken, the first that is free."""
    owners: dict[int, str] = {}
    for value in sorted(set(values) & set(places), key=places.__getitem__):
        owners.setdefault(places[value] % _PENS, value)
    numbers = {value: number for number, value in owners.items()}
    free = [number for number in range(_PENS) if number not in owners] or list(range(_PENS))
    rest = [value for value in values if value not in numbers]
    numbers |= {value: free[n % len(free)] for n, value in enumerate(rest)}
    return [numbers[value] for value in values]
