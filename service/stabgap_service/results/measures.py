"""The table of measures, and their statistics over seeds.

A column of `metrics` that gets a row in `MEASURES` is averaged in every report, is written to its
CSV and JSON, and can be pivoted.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from typing_extensions import TypedDict

from stabgap.errors import SpecError, suggest
from stabgap.runs.events import Cadence

HIGHER, LOWER, NEITHER = 1, -1, 0
STEP = "step_"
"""The prefix of the step series' measures."""
NEAR_ZERO = 0.10
"""Divided by an accuracy under this, one point of change is over ten points of SG."""
CONFIDENCE = 0.95

_IN_TASK = "min-ACC and WC-ACC are over the last task's training, as in Łapacz et al."
_WHOLE_RUN = "min-ACC and WC-ACC are over everything since each task was learned."
_SG = "SG is the gap during the last task alone, as a share of each old task's accuracy."
_POINTS = "SG points is the same drop, not divided."
_AVERAGE = "avg. SG is the mean SG of every task from the second."
_SHARE = "The head's share is 1 − the oracle NMC's SG ÷ the head's: a comparison, not a cause."
_STEPS = (
    "Update by update, minima are over everything since each task was learned, and WF10 is the "
    "largest fall within ten evaluations, as in De Lange et al. That series scores a fixed subset, "
    "so its figures are not to be set against those of the whole split."
)
_FALL = (
    "The fall is from each old task's accuracy at its own end to its lowest since, in points. "
    "By epoch, only each epoch's last evaluation counts, on the same images; missed is the share "
    "of the fall that those do not show."
)


class Measure(NamedTuple):
    heading: str
    better: int
    note: str | None = None
    level: str | None = None
    """For a loss of accuracy, the measure of what is left. Who has little to lose loses little."""
    gap: str | None = None
    """The SG whose faults, such as dividing by an accuracy near 0, put this measure in doubt."""
    timed: bool = False
    """Whether it depends on how often a run is evaluated, as a minimum does."""


_timed = partial(Measure, timed=True)
# The order is that of the CSV's columns, so a new measure goes at the end of its series.
MEASURES = {
    "acc": Measure("ACC", HIGHER),
    "acc_pooled": Measure("pooled ACC", HIGHER),
    "acc_task_aware": Measure("task-aware ACC", HIGHER),
    "min_acc": _timed("min-ACC", HIGHER, _WHOLE_RUN),
    "wc_acc": _timed("WC-ACC", HIGHER, _WHOLE_RUN),
    "min_acc_in_task": _timed("min-ACC", HIGHER, _IN_TASK),
    "wc_acc_in_task": _timed("WC-ACC", HIGHER, _IN_TASK),
    "sg": _timed("SG", LOWER, _SG, "min_acc_in_task", "sg"),
    "sg_tasks": Measure("tasks in SG", NEITHER),
    "ltb": Measure("LTB", LOWER, level="acc"),
    "forgetting": Measure("forgetting", LOWER, level="acc"),
    "avg_inc_acc": Measure("avg. inc. ACC", HIGHER),
    "probe_first": Measure("M′ first", HIGHER),
    "probe_last": Measure("M′ last", HIGHER),
    "probe_delta": Measure("ΔM′", HIGHER),
    "sg_points": _timed("SG points", LOWER, _POINTS, "min_acc_in_task", "sg"),
    "avg_sg": _timed("avg. SG", LOWER, _AVERAGE, "min_acc", "avg_sg"),
    "bwt": Measure("BWT", HIGHER, level="acc"),
    "fwt": Measure("FWT", HIGHER),
    "aaa": _timed("AAA", HIGHER),
    "wf10": _timed("WF10", LOWER, level="acc"),
    "wf100": _timed("WF100", LOWER, level="acc"),
    "wp10": _timed("WP10", HIGHER),
    "wp100": _timed("WP100", HIGHER),
    "head_share": _timed("head's share", NEITHER, _SHARE),
    "step_acc": _timed("ACC", HIGHER, _STEPS),
    "step_min_acc": _timed("min-ACC", HIGHER, _STEPS),
    "step_wc_acc": _timed("WC-ACC", HIGHER, _STEPS),
    "step_wf10": _timed("WF10", LOWER, _STEPS, "step_acc"),
    "step_aaa": _timed("AAA", HIGHER, _STEPS),
    "step_sg": _timed("SG", LOWER, _SG, "step_min_acc", "step_sg"),
    "step_fall": _timed("fall", LOWER, _FALL, "step_min_acc"),
    "step_fall_by_epoch": _timed("by epoch", LOWER, _FALL, "step_min_acc"),
    "step_missed": _timed("missed", NEITHER, _FALL),
    "step_head_share": _timed("head's share", NEITHER, _SHARE),
}
SHARES = ("head_share", "step_missed", "step_head_share")
"""Each is a ratio of means, and so has no deviation."""


def series_of(measure: str) -> Cadence:
    return "step" if measure.startswith(STEP) else "epoch"


def averaged_in(series: Cadence) -> list[str]:
    """Return the measures of a series that have a value in each run."""
    return [name for name in MEASURES if series_of(name) == series and name not in SHARES]


def headline(minima: str) -> list[str]:
    """Return the measures of a report's first table, which are also those that are compared."""
    suffix = "_in_task" if minima == "in_task" else ""
    return [f"wc_acc{suffix}", f"min_acc{suffix}", "sg", "acc"]


def measure_named(typed: str) -> str:
    """Find a measure. Letter case and hyphens are forgiven, so `min-ACC` will do."""
    known = [name for name in MEASURES if name != "sg_tasks"]  # a count, not a percentage
    if (name := typed.lower().replace("-", "_")) not in known:
        raise SpecError("metrics", f"no measure is {typed!r}; {suggest(name, known)}")
    return name


class Spread(TypedDict):
    mean: float | None
    std: float | None
    n: int


class Interval(TypedDict):
    mean: float | None
    low: float | None
    high: float | None
    n: int


def spread(values: Iterable[float | None]) -> Spread:
    """Return the mean, the sample standard deviation and the count of the values that exist."""
    known = [value for value in values if value is not None]
    if (n := len(known)) < 2:
        return {"mean": float(known[0]) if known else None, "std": None, "n": n}
    mean = math.fsum(known) / n
    squares = math.fsum((value - mean) ** 2 for value in known)
    return {"mean": mean, "std": math.sqrt(squares / (n - 1)), "n": n}


def paired(first: Mapping[int, float | None], second: Mapping[int, float | None]) -> Interval:
    """Return first − second over the seeds that both have, with Student's t interval."""
    pairs = ((value, second.get(seed)) for seed, value in first.items())
    found = spread(a - b for a, b in pairs if a is not None and b is not None)
    mean, std, n = found["mean"], found["std"], found["n"]
    if mean is None or std is None:
        return {"mean": mean, "low": None, "high": None, "n": n}
    from scipy.special import stdtrit  # slow to import

    reach = float(stdtrit(n - 1, (1 + CONFIDENCE) / 2)) * std / n**0.5
    return {"mean": mean, "low": mean - reach, "high": mean + reach, "n": n}
