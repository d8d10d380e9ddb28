"""Each measure's heading in a table, its better direction, and what a reader must be told."""

from typing import NamedTuple

from stabgap.errors import SpecError, suggest

HIGHER, LOWER, NEITHER = 1, -1, 0
OF_STEPS = "step_"
"""Before a measure's name: that of the step series."""

_IN_TASK = "min-ACC and WC-ACC are over the last task's training, as in Łapacz et al."
_WHOLE_RUN = "min-ACC and WC-ACC are over everything since each task was learned."
_SG = "SG is the gap during the last task alone, as a share of each old task's accuracy."
_POINTS = "SG points is the same drop, not divided."
_AVERAGE = "avg. SG is the mean SG of every task from the second."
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


KNOWN = {
    "acc": Measure("ACC", HIGHER),
    "acc_pooled": Measure("pooled ACC", HIGHER),
    "acc_task_aware": Measure("task-aware ACC", HIGHER),
    "min_acc": Measure("min-ACC", HIGHER, _WHOLE_RUN),
    "wc_acc": Measure("WC-ACC", HIGHER, _WHOLE_RUN),
    "min_acc_in_task": Measure("min-ACC", HIGHER, _IN_TASK),
    "wc_acc_in_task": Measure("WC-ACC", HIGHER, _IN_TASK),
    "sg": Measure("SG", LOWER, _SG),
    "ltb": Measure("LTB", LOWER),
    "forgetting": Measure("forgetting", LOWER),
    "avg_inc_acc": Measure("avg. inc. ACC", HIGHER),
    "probe_first": Measure("M′ first", HIGHER),
    "probe_last": Measure("M′ last", HIGHER),
    "probe_delta": Measure("ΔM′", HIGHER),
    "sg_points": Measure("SG points", LOWER, _POINTS),
    "avg_sg": Measure("avg. SG", LOWER, _AVERAGE),
    "bwt": Measure("BWT", HIGHER),
    "fwt": Measure("FWT", HIGHER),
    "aaa": Measure("AAA", HIGHER),
    "wf10": Measure("WF10", LOWER),
    "wf100": Measure("WF100", LOWER),
    "wp10": Measure("WP10", HIGHER),
    "wp100": Measure("WP100", HIGHER),
    "head_share": Measure("head's share", NEITHER),
    "step_acc": Measure("ACC", HIGHER, _STEPS),
    "step_min_acc": Measure("min-ACC", HIGHER, _STEPS),
    "step_wc_acc": Measure("WC-ACC", HIGHER, _STEPS),
    "step_wf10": Measure("WF10", LOWER, _STEPS),
    "step_aaa": Measure("AAA", HIGHER, _STEPS),
    "step_sg": Measure("SG", LOWER, _SG),
    "step_fall": Measure("fall", LOWER, _FALL),
    "step_fall_by_epoch": Measure("by epoch", LOWER, _FALL),
    "step_missed": Measure("missed", NEITHER, _FALL),
    "step_head_share": Measure("head's share", NEITHER),
}


def measure_named(typed: str) -> str:
    """Letter case and hyphens are forgiven, so a heading such as `min-ACC` will do."""
    if (name := typed.lower().replace("-", "_")) not in KNOWN:
        raise SpecError("metrics", f"no measure is {typed!r}; {suggest(name, KNOWN)}")
    return name
