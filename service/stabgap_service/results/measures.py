"""The table of measures, and their statistics over seeds.

A column of `metrics` that gets a row in `MEASURES` is averaged in every report, is written to its
CSV and JSON, and can be pivoted.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

from typing_extensions import TypedDict

from stabgap.errors import SpecError, suggest

HIGHER, LOWER, NEITHER = 1, -1, 0
STEP, SCALAR = "step_", "scalars."
"""The prefixes of the step series' measures, and of those that are rows of `scalars`."""
NEAR_ZERO = 0.10
"""Divided by an accuracy under this, one point of change is over ten points of SG."""
CONFIDENCE = 0.95
FEWEST_SEEDS = 3
"""For a p-value. Two differences in a count of right answers are too often equal by chance."""

RunValues = dict[str, dict[str, float | None]]
"""A run's values, by classifier and measure."""
Source = Literal["epoch", "step", "switches"]
"""A series of `metrics`, or the rows of `switches` in the densest series that a run has."""
View = Literal["repair", "cause"]

_IN_TASK = "min-ACC and WC-ACC are over the last task's training."
_WHOLE_RUN = "min-ACC and WC-ACC are over everything since each task was learned."
_SG = "SG is the gap during the last task alone, as a share of each old task's accuracy."
_POINTS = "SG points is the gap during the last task alone, in points."
_AVERAGE = "avg. SG is the mean SG of every task from the second."
_SHARE = "The head's share is 1 − the oracle NMC's SG ÷ the head's: a comparison, not a cause."
_STEPS = "The step series scores a fixed subset, and its minima are since each task was learned."
_FALL = (
    "The fall is from each old task's accuracy at its own end to its lowest since. By epoch, only "
    "epochs' ends count; missed is the share of the fall that those do not show."
)
_SWITCH = "Old tasks' mean accuracy is taken before each switch, at its lowest, and after the task."
_RECOVERED = "Recovered is the share of the falls that came back by nine tenths."
_RECOVERY = "Updates to recover are of the falls that came back by nine tenths, and no others."
_PARTS = "Parts are of the head's drop, at each switch's lowest point."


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
    source: Source = "epoch"
    percent: bool = True
    """Whether it is a fraction, which tables show in percent."""

    def text(self, value: float, sign: str = "") -> str:
        if self.percent:
            return format(100 * value, f"{sign}z.1f")
        return format(value, f"{sign}z.0f" if abs(value) >= 100 else f"{sign}z.3g")


_timed = partial(Measure, timed=True)
_stepped = partial(_timed, source="step")
_at_switches = partial(_timed, source="switches")
_part = partial(_at_switches, better=NEITHER, note=_PARTS)
# The order is that of the CSV's columns, so a new measure goes at the end of its source's.
MEASURES = {
    "acc": Measure("ACC", HIGHER),
    "acc_pooled": Measure("pooled ACC", HIGHER),
    "acc_task_aware": Measure("task-aware ACC", HIGHER),
    "min_acc": _timed("min-ACC", HIGHER, _WHOLE_RUN),
    "wc_acc": _timed("WC-ACC", HIGHER, _WHOLE_RUN),
    "min_acc_in_task": _timed("min-ACC", HIGHER, _IN_TASK),
    "wc_acc_in_task": _timed("WC-ACC", HIGHER, _IN_TASK),
    "sg": _timed("SG", LOWER, _SG, "min_acc_in_task", "sg"),
    "sg_tasks": Measure("tasks in SG", NEITHER, percent=False),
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
    "step_acc": _stepped("ACC", HIGHER, _STEPS),
    "step_min_acc": _stepped("min-ACC", HIGHER, _STEPS),
    "step_wc_acc": _stepped("WC-ACC", HIGHER, _STEPS),
    "step_wf10": _stepped("WF10", LOWER, _STEPS, "step_acc"),
    "step_aaa": _stepped("AAA", HIGHER, _STEPS),
    "step_sg": _stepped("SG", LOWER, _SG, "step_min_acc", "step_sg"),
    "step_fall": _stepped("fall", LOWER, _FALL, "step_min_acc"),
    "step_fall_by_epoch": _stepped("by epoch", LOWER, _FALL, "step_min_acc"),
    "step_missed": _stepped("missed", NEITHER, _FALL),
    "step_head_share": _stepped("head's share", NEITHER, _SHARE),
    "before": _at_switches("before", HIGHER, _SWITCH),
    "lowest": _at_switches("lowest", HIGHER, _SWITCH),
    "after": _at_switches("after", HIGHER, _SWITCH),
    "drop": _at_switches("drop", LOWER, _SWITCH, "lowest"),
    "lowest_step": _at_switches("updates to lowest", NEITHER, percent=False),
    "recovered": _at_switches("recovered", HIGHER, _RECOVERED, "after"),
    "recovery_steps": _at_switches(
        "updates to recover", LOWER, _RECOVERY, "recovered", percent=False
    ),
    "repair_head": _part("head"),
    "repair_competition": _part("competition"),
    "repair_statistics": _part("statistics"),
    "repair_features": _part("features"),
    "cause_weights": _part("weights"),
    "cause_statistics": _part("statistics"),
    "cause_old_rows": _part("old rows"),
    "cause_new_classes": _part("new classes"),
}
SHARES = ("head_share", "step_missed", "step_head_share")
"""Each is a ratio of means, and so has no deviation."""
PARTS = {
    view: [name for name in MEASURES if name.startswith(f"{view}_")] for view in ("repair", "cause")
}


def described(name: str) -> Measure:
    """Return a measure's row. Nothing is known of a scalar but its name."""
    return MEASURES.get(name) or Measure(name.removeprefix(SCALAR), NEITHER, percent=False)


def headings(names: Sequence[str]) -> list[str]:
    """Head columns of any measures. Two that would read alike keep their names."""
    short = [
        (f"{name.partition('_')[0]} " if name.startswith((STEP, *PARTS)) else "")
        + described(name).heading
        for name in names
    ]
    return [
        text if short.count(text) == 1 else name for name, text in zip(names, short, strict=True)
    ]


def averaged_in(source: Source) -> list[str]:
    """Return the measures of a source that have a value in each run."""
    return [name for name, row in MEASURES.items() if row.source == source and name not in SHARES]


def papers_measures(minima: str) -> list[str]:
    """Return the measures in the tables of Łapacz et al., but for LTB."""
    suffix = "_in_task" if minima == "in_task" else ""
    return [f"wc_acc{suffix}", f"min_acc{suffix}", "sg", "acc"]


def measure_named(typed: str, scalars: Collection[str] = ()) -> str:
    """Find a measure, or one of `scalars`. Case and hyphens are forgiven, so `min-ACC` will do."""
    if (name := typed.lower().replace("-", "_")) in MEASURES:
        return name
    if typed.removeprefix(SCALAR) not in scalars:
        fix = suggest(name, [*MEASURES, *scalars])
        raise SpecError("metrics", f"no measure is {typed!r}; {fix}")
    return SCALAR + typed.removeprefix(SCALAR)


class Spread(TypedDict):
    mean: float | None
    std: float | None
    n: int


class Interval(TypedDict):
    mean: float | None
    low: float | None
    high: float | None
    n: int
    p: float | None
    """Of the two-sided paired t-test."""
    p_holm: float | None
    """After Holm's correction for all of the report's differences in this measure."""


def spread(values: Iterable[float | None]) -> Spread:
    """Return the mean, the sample standard deviation and the count of the values that exist."""
    known = [value for value in values if value is not None]
    if (n := len(known)) < 2:
        return {"mean": float(known[0]) if known else None, "std": None, "n": n}
    mean = math.fsum(known) / n
    squares = math.fsum((value - mean) ** 2 for value in known)
    return {"mean": mean, "std": math.sqrt(squares / (n - 1)), "n": n}


def paired(first: Mapping[int, float | None], second: Mapping[int, float | None]) -> Interval:
    """Return first − second over the seeds that both have, with Student's t interval and test."""
    pairs = ((value, second.get(seed)) for seed, value in first.items())
    found = spread(a - b for a, b in pairs if a is not None and b is not None)
    mean, std, n = found["mean"], found["std"], found["n"]
    if mean is None or std is None:
        return {"mean": mean, "low": None, "high": None, "n": n, "p": None, "p_holm": None}
    from scipy.special import stdtr, stdtrit  # slow to import

    error = std / n**0.5
    reach = float(stdtrit(n - 1, (1 + CONFIDENCE) / 2)) * error
    p = None
    if n >= FEWEST_SEEDS:
        p = 2 * float(stdtr(n - 1, -abs(mean) / error)) if error else float(mean == 0)
    return {"mean": mean, "low": mean - reach, "high": mean + reach, "n": n, "p": p, "p_holm": p}


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Correct a family of p-values by Holm's step-down method, which SciPy lacks."""
    ranked = sorted((p, place) for place, p in enumerate(p_values) if p is not None)
    corrected, largest = list(p_values), 0.0
    for rank, (p, place) in enumerate(ranked):
        corrected[place] = largest = max(largest, min(1.0, (len(ranked) - rank) * p))
    return corrected
