"""The shape of a report's JSON. docs/results.md says what each part means."""

from typing import TYPE_CHECKING, Any, Literal, NotRequired

from typing_extensions import TypedDict

from stabgap.spec.expand import Overrides
from stabgap_service.results.measures import (
    MEASURES,
    SHARES,
    Interval,
    Source,
    Spread,
    averaged_in,
)

Minima = Literal["in_task", "whole_run"]
FLAGS: dict[Source, tuple[str, ...]] = {
    "epoch": ("sg_near_zero", "sg_negative", "avg_sg_near_zero", "avg_sg_negative"),
    "step": ("step_sg_near_zero", "step_sg_negative"),
    "switches": (),
}
"""The columns that count the runs in which an SG could mislead."""
LEFT_OUT = ("failed", "cancelled", "unfinished")


def _summary_columns() -> dict[str, Any]:
    columns: dict[str, Any] = {"experiment_id": int, "variant": str, "label": str, "split": str}
    columns |= {"classifier": str | None, "n": int} | dict.fromkeys(LEFT_OUT, int)
    for source, flags in FLAGS.items():
        for name in averaged_in(source):
            columns |= {f"{name}_mean": float | None, f"{name}_std": float | None, f"{name}_n": int}
        columns |= dict.fromkeys(flags, int)
        columns |= {name: float | None for name in SHARES if MEASURES[name].source == source}
    return columns | {"predictor": bool}


SUMMARY_COLUMNS = _summary_columns()
"""Those of a cohort and a classifier, with their types. They are the CSV's columns too."""
SIDES = ("first", "first_classifier", "second", "second_classifier")
if TYPE_CHECKING:
    SummaryRow = dict[str, Any]
    Difference = dict[str, Any]
else:
    # Both also have keys for any scalar that was asked for by name.
    SummaryRow = TypedDict("SummaryRow", SUMMARY_COLUMNS)
    # The first less the second, in each measure that was compared.
    Difference = TypedDict(
        "Difference", dict.fromkeys(SIDES, str) | dict.fromkeys(MEASURES, NotRequired[Interval])
    )


def spread_of(row: SummaryRow, measure: str) -> Spread:
    if measure in SHARES:
        return {"mean": row[measure], "std": None, "n": row["n"]}
    return {"mean": row[f"{measure}_mean"], "std": row[f"{measure}_std"], "n": row[f"{measure}_n"]}


class ReportedExperiment(TypedDict):
    id: int
    name: str


class DataUsed(TypedDict):
    """What some of the variants trained on. Runs of early releases have no counts of images."""

    labels: list[str]
    dataset: str
    scenario: str | None
    online: bool
    tasks: int | None
    classes: int
    train_images: int | None
    test_images: int | None
    notes: list[str]
    setting: str
    """The data set, the scenario and the tasks, in a few words."""
    text: str


class HeadingSpan(TypedDict):
    title: str
    columns: int


class TextTable(TypedDict):
    name: str
    title: str
    caption: str
    """For a paper: the title, with the data, seeds, cadence and definitions."""
    spans: NotRequired[list[HeadingSpan]]
    """Headings above `header`, from the first column on."""
    header: list[str]
    labels: int
    """How many of the first columns are words, not figures."""
    rows: list[list[str]]
    best: NotRequired[list[tuple[int, int]]]
    """The row and column of each cell that is bold."""
    ahead: NotRequired[list[tuple[int, int]]]
    """Likewise, the best variant under each classifier. Only the dashboard marks these."""


class NumberTable(TypedDict):
    columns: list[str]
    rows: list[list[str | float | bool | None]]


class Contrast(TypedDict):
    """The settings and the code in which experiments differ, variant by variant."""

    tables: list[TextTable]
    notes: list[str]


class Report(TypedDict):
    experiments: list[ReportedExperiment]
    variants: dict[str, str]
    """The label of each variant with results, by a key that names it even after a rename."""
    what_differs: Contrast | None
    """If the variants are of several experiments."""
    minima: Minima
    unequal_tasks: bool
    summary: list[SummaryRow]
    differences: list[Difference]
    verdict: str | None
    """The opening sentences, with a line for each paragraph."""
    warnings: list[str]
    best: list[Overrides] | None
    """If only each group's best variant was asked for, what sets each apart."""
    data: list[DataUsed]
    evaluated: dict[str, str]
    """By cadence, in words: how often, and on which images."""
    title: str
    tables: list[TextTable]
    notes: list[str]
    pivot: NumberTable | None
    """The pivoted table, unrounded, if one was asked for."""
