"""The shape of a report's JSON. docs/results.md says what each part means."""

from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from stabgap.spec.expand import Overrides
from stabgap_service.reports.measures import OF_STEPS

Minima = Literal["in_task", "whole_run"]


class Spread(TypedDict):
    mean: float | None
    std: float | None
    n: int


class Interval(TypedDict):
    mean: float | None
    low: float | None
    high: float | None
    n: int


class SummaryRow(TypedDict):
    """A variant and a classifier. These are the CSV's columns too, so new ones go last."""

    experiment_id: int
    variant: str
    label: str
    split: str
    classifier: str | None
    n: int
    failed: int
    cancelled: int
    unfinished: int
    acc_mean: float | None
    acc_std: float | None
    acc_n: int
    acc_pooled_mean: float | None
    acc_pooled_std: float | None
    acc_pooled_n: int
    acc_task_aware_mean: float | None
    acc_task_aware_std: float | None
    acc_task_aware_n: int
    min_acc_mean: float | None
    min_acc_std: float | None
    min_acc_n: int
    wc_acc_mean: float | None
    wc_acc_std: float | None
    wc_acc_n: int
    min_acc_in_task_mean: float | None
    min_acc_in_task_std: float | None
    min_acc_in_task_n: int
    wc_acc_in_task_mean: float | None
    wc_acc_in_task_std: float | None
    wc_acc_in_task_n: int
    sg_mean: float | None
    sg_std: float | None
    sg_n: int
    sg_tasks_mean: float | None
    sg_tasks_std: float | None
    sg_tasks_n: int
    ltb_mean: float | None
    ltb_std: float | None
    ltb_n: int
    forgetting_mean: float | None
    forgetting_std: float | None
    forgetting_n: int
    avg_inc_acc_mean: float | None
    avg_inc_acc_std: float | None
    avg_inc_acc_n: int
    probe_first_mean: float | None
    probe_first_std: float | None
    probe_first_n: int
    probe_last_mean: float | None
    probe_last_std: float | None
    probe_last_n: int
    probe_delta_mean: float | None
    probe_delta_std: float | None
    probe_delta_n: int
    sg_points_mean: float | None
    sg_points_std: float | None
    sg_points_n: int
    avg_sg_mean: float | None
    avg_sg_std: float | None
    avg_sg_n: int
    bwt_mean: float | None
    bwt_std: float | None
    bwt_n: int
    fwt_mean: float | None
    fwt_std: float | None
    fwt_n: int
    aaa_mean: float | None
    aaa_std: float | None
    aaa_n: int
    wf10_mean: float | None
    wf10_std: float | None
    wf10_n: int
    wf100_mean: float | None
    wf100_std: float | None
    wf100_n: int
    wp10_mean: float | None
    wp10_std: float | None
    wp10_n: int
    wp100_mean: float | None
    wp100_std: float | None
    wp100_n: int
    sg_near_zero: int
    sg_negative: int
    avg_sg_near_zero: int
    avg_sg_negative: int
    head_share: float | None
    step_acc_mean: float | None
    step_acc_std: float | None
    step_acc_n: int
    step_min_acc_mean: float | None
    step_min_acc_std: float | None
    step_min_acc_n: int
    step_wc_acc_mean: float | None
    step_wc_acc_std: float | None
    step_wc_acc_n: int
    step_wf10_mean: float | None
    step_wf10_std: float | None
    step_wf10_n: int
    step_aaa_mean: float | None
    step_aaa_std: float | None
    step_aaa_n: int
    step_sg_mean: float | None
    step_sg_std: float | None
    step_sg_n: int
    step_fall_mean: float | None
    step_fall_std: float | None
    step_fall_n: int
    step_fall_by_epoch_mean: float | None
    step_fall_by_epoch_std: float | None
    step_fall_by_epoch_n: int
    step_sg_near_zero: int
    step_sg_negative: int
    step_missed: float | None
    step_head_share: float | None


_SPREAD = [key.removesuffix("_std") for key in SummaryRow.__annotations__ if key.endswith("_std")]
MEASURES = [name for name in _SPREAD if not name.startswith(OF_STEPS)]
STEP_MEASURES = [name.removeprefix(OF_STEPS) for name in _SPREAD if name.startswith(OF_STEPS)]
SHARES = ("head_share", "step_missed", "step_head_share")
"""Each is a ratio of means, and so has no deviation."""


def spread_of(row: SummaryRow, measure: str) -> Spread:
    if measure in SHARES:
        return cast("Spread", {"mean": row.get(measure), "std": None, "n": row["n"]})
    return cast("Spread", {name: row.get(f"{measure}_{name}") for name in ("mean", "std", "n")})


class Difference(TypedDict):
    """The first less the second, with the minima that the report was asked for."""

    first: str
    first_classifier: str
    second: str
    second_classifier: str
    wc_acc: NotRequired[Interval]
    min_acc: NotRequired[Interval]
    wc_acc_in_task: NotRequired[Interval]
    min_acc_in_task: NotRequired[Interval]
    sg: Interval
    acc: Interval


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


class Findings(TypedDict):
    experiments: list[ReportedExperiment]
    minima: Minima
    unequal_tasks: bool
    summary: list[SummaryRow]
    differences: list[Difference]
    verdict: str | None
    warnings: list[str]
    best: list[Overrides] | None
    """If only each group's best variant was asked for, what sets each apart."""
    data: list[DataUsed]
    evaluated: dict[str, str]
    """By cadence, in words: how often, and on which images."""


class Span(TypedDict):
    title: str
    columns: int


class TextTable(TypedDict):
    name: str
    title: str
    caption: str
    """For a paper: the title, with the data, seeds, cadence and definitions."""
    spans: NotRequired[list[Span]]
    """Headings above `header`, from the first column on."""
    header: list[str]
    labels: int
    """How many of the first columns are words, not figures."""
    rows: list[list[str]]
    best: NotRequired[list[tuple[int, int]]]
    """The row and column of each cell that is bold."""
    ahead: NotRequired[list[tuple[int, int]]]
    """Likewise, the best variant under each classifier. Only the dashboard marks these."""


class Numbers(TypedDict):
    columns: list[str]
    rows: list[list[str | float | bool | None]]


class Report(Findings):
    """The findings, laid out as every format shows them."""

    title: str
    tables: list[TextTable]
    notes: list[str]
    pivot: Numbers | None
    """The pivoted table, unrounded, if one was asked for."""


def headline(minima: str) -> list[str]:
    """The measures of the first table, which are also those that are compared."""
    suffix = "_in_task" if minima == "in_task" else ""
    return [f"wc_acc{suffix}", f"min_acc{suffix}", "sg", "acc"]
