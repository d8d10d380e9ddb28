"""A figure as a table's cell shows it, and what a table's caption says of its figures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

from stabgap_service.reports.labels import counted, in_a_row
from stabgap_service.reports.measures import KNOWN, OF_STEPS
from stabgap_service.reports.reading import NEAR_ZERO
from stabgap_service.reports.shapes import SHARES, Findings, SummaryRow, spread_of

RESTS_ON_LITTLE, NEGATIVE, MISSING = "†", "‡", "–"
LEFT_OUT = ("failed", "cancelled", "unfinished")
_BRIEFLY = {
    RESTS_ON_LITTLE: f"In some run, divided by an accuracy under {NEAR_ZERO:.0%}.",
    NEGATIVE: "Negative in some run.",
}
_MOST_SETTINGS = 2


def figure(row: SummaryRow, measure: str, seeds: int) -> str:
    """It gives its own count of values if that is under `seeds`."""
    found = spread_of(row, measure)
    if measure in SHARES:
        return "" if found["mean"] is None else f"{100 * found['mean']:z.0f}"
    if found["mean"] is None:
        return MISSING
    parts = [f"{100 * found['mean']:z.1f}"]
    parts += [] if found["std"] is None else [f"± {100 * found['std']:.1f}"]
    parts += [f"(n={found['n']})"] if found["n"] < seeds else []
    return " ".join([*parts, _marks(row, measure)]).rstrip()


def best(rows: Mapping[int, SummaryRow], measure: str) -> list[int]:
    """The keys of the rows that are best as printed, so that equal figures are marked alike."""
    means = {key: spread_of(row, measure)["mean"] for key, row in rows.items()}
    better = KNOWN[measure].better
    scores = {key: better * round(100 * mean, 1) for key, mean in means.items() if mean is not None}
    if len(scores) < 2 or not better:
        return []
    top = max(scores.values())
    return [key for key, score in scores.items() if score == top]


def with_values(rows: Sequence[SummaryRow], measures: Iterable[str]) -> list[str]:
    """Without those that are NULL throughout, such as LTB where tasks share their classes."""
    return [m for m in measures if any(spread_of(row, m)["mean"] is not None for row in rows)]


def units(rows: Iterable[SummaryRow]) -> str:
    return f"on the {' and '.join(sorted({row['split'] for row in rows}))} split, in % (mean ± std)"


def notes_on(measures: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, (KNOWN[measure].note for measure in measures))))


def caption(
    report: Findings,
    title: str,
    rows: Sequence[SummaryRow],
    measures: Sequence[str],
    cells: Iterable[Sequence[str]],
) -> str:
    """All that a table must say when it stands alone in a paper."""
    if not (seeds := sorted({row["n"] for row in rows} - {0})):
        return f"{title}. No run has succeeded."
    labels = {row["label"] for row in rows}
    used = (data for data in report["data"] if not labels.isdisjoint(data["labels"]))
    settings = list(dict.fromkeys(filter(None, (data["setting"] for data in used))))
    if len(settings) > _MOST_SETTINGS:
        settings = [f"{len(settings)} settings of data and tasks"]
    facts = [*settings, f"{seeds[0]} to " * (len(seeds) > 1) + counted(seeds[-1], "seed")]
    variants = {row["label"]: cast("Mapping[str, int]", row) for row in rows}.values()
    lost = {why: sum(variant[why] for variant in variants) for why in LEFT_OUT}
    if words := [counted(n, f"{why} run") for why, n in lost.items() if n]:
        facts[-1] += f", without {in_a_row(words)}"
    cadences = dict.fromkeys("step" if m.startswith(OF_STEPS) else "epoch" for m in measures)
    facts += [text for cadence in cadences if (text := report["evaluated"].get(cadence))]
    written = "".join(cell for row in cells for cell in row)
    marks = [f"{mark} {meaning}" for mark, meaning in _BRIEFLY.items() if mark in written]
    stated = "; ".join(fact for fact in facts if fact not in title)
    return " ".join([f"{title}: {stated}.", *notes_on(measures), *marks])


def explained_marks(summary: Sequence[SummaryRow], measures: Iterable[str]) -> Iterator[str]:
    used = "".join(_marks(row, measure) for measure in measures for row in summary)
    if RESTS_ON_LITTLE in used:
        older = any(row["sg_points_n"] < row["sg_n"] for row in summary)
        yield (
            f"{RESTS_ON_LITTLE} marks an SG that in some run is divided by an old task's accuracy "
            f"under {NEAR_ZERO:.0%}, so that a few images swing it. SG points is not divided"
            + (", but runs stored before that column existed lack it." if older else ".")
        )
    if NEGATIVE in used:
        yield (
            f"{NEGATIVE} marks an SG that is negative in some run: old tasks stayed above where "
            "they began, and that gain offsets any drop in the mean."
        )


def _marks(row: SummaryRow, measure: str) -> str:
    near_zero, negative = row.get(f"{measure}_near_zero"), row.get(f"{measure}_negative")
    return RESTS_ON_LITTLE * bool(near_zero) + NEGATIVE * bool(negative)
