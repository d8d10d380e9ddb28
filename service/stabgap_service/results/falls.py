"""A run's fall at its task switches, and the parts of that fall, as values of measures.

It reads plain rows of `switches` and `drop_parts`, which may come from SQL or from a run folder.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import fsum, isclose
from statistics import fmean
from typing import NamedTuple

from stabgap.runs.events import Cadence, DropPartRow, SwitchRow
from stabgap_service.results.measures import RunValues

_ROUNDING = 1e-9


class FallRows(NamedTuple):
    """One run's rows. Of `parts`, only those at the switches' lowest points are needed."""

    switches: Sequence[SwitchRow]
    parts: Sequence[DropPartRow]


def fall_values(
    runs: Sequence[FallRows], series: Cadence, from_task: int, head: str | None
) -> list[RunValues]:
    """Return each run's means over its switches, by classifier and measure.

    Args:
        runs: The runs of one variant.
        series: The series whose switches count.
        from_task: Earlier switches are left out, since only their tasks' ends were evaluated.
        head: The head's label. Its values also get the parts, under names such as `repair_head`.
    """
    found, troughs = [], {}
    for place, run in enumerate(runs):
        by_classifier = defaultdict(list)
        for switch in run.switches:
            if switch["cadence"] == series and switch["task"] >= from_task:
                by_classifier[switch["classifier"]].append(switch)
        found.append({label: _means(switches) for label, switches in by_classifier.items()})
        if head and head in by_classifier:
            troughs[place] = _parts_at_troughs(by_classifier[head], run.parts)
    names = {name for switches in troughs.values() for parts in switches for name in parts}
    for place, switches in troughs.items():
        means = found[place][head or ""]
        for name in names:
            # A switch with no fall adds 0 to each part. One that lacks the part leaves it unknown.
            if all(name in parts for parts in switches):
                means[name] = fsum(parts[name] for parts in switches) / (means["switches"] or 1)
    return found


def _drop(switch: SwitchRow) -> float:
    return switch["before"] - switch["lowest"]


def _falls(switches: Iterable[SwitchRow]) -> list[SwitchRow]:
    return [switch for switch in switches if _drop(switch) > _ROUNDING]


def _means(switches: list[SwitchRow]) -> dict[str, float | None]:
    falls = _falls(switches)
    waits = [steps for fall in falls if (steps := fall["recovery_steps"]) is not None]
    return {
        "switches": len(switches),
        "before": fmean(switch["before"] for switch in switches),
        "lowest": fmean(switch["lowest"] for switch in switches),
        "after": fmean(switch["after"] for switch in switches),
        "drop": fmean(map(_drop, switches)),
        "lowest_step": fmean(fall["lowest_step"] for fall in falls) if falls else None,
        "recovered": len(waits) / len(falls) if falls else None,
        "recovery_steps": fmean(waits) if waits else None,
    }


def _parts_at_troughs(
    switches: list[SwitchRow], rows: Iterable[DropPartRow]
) -> list[dict[str, float]]:
    """Return, for each switch that fell, the parts at its lowest point.

    That is the first evaluation whose parts add up to the drop. Its update alone would not name
    it, since a method may change the network without one.
    """
    drops = {(fall["cadence"], fall["task"]): _drop(fall) for fall in _falls(switches)}
    evaluations: dict[tuple[int, int, int, Cadence, str], dict[str, float]] = defaultdict(dict)
    for row in rows:
        if (row["cadence"], row["task"]) in drops:
            key = (row["task"], row["epoch"], row["step"], row["cadence"], row["view"])
            evaluations[key][f"{row['view']}_{row['part']}"] = row["value"]
    found: dict[int, dict[str, float]] = {task: {} for _, task in drops}
    for (task, _, _, cadence, _), parts in sorted(evaluations.items()):
        if isclose(fsum(parts.values()), drops[cadence, task], abs_tol=_ROUNDING):
            found[task] = parts | found[task]
    return list(found.values())
