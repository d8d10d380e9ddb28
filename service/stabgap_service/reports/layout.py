"""A report as titled tables of text and notes, which every format then shows alike."""

from stabgap.events import Row
from stabgap_service.reports.statistics import CONFIDENCE

CLASSIFIER_NAMES = {"head": "head", "nmc": "NMC", "nmc_oracle": "oracle NMC", None: "–"}
_MINIMA = {
    "in_task": "min-ACC and WC-ACC are over the last task's training, as in the paper's tables.",
    "whole_run": "min-ACC and WC-ACC are over everything since each task was learned.",
}


def lay_out(report: Row) -> Row:
    """Adds `title`, `tables` and `notes`. A table's first `labels` columns are text."""
    suffix = "_in_task" if report["minima"] == "in_task" else ""
    headline = {
        f"wc_acc{suffix}": "WC-ACC",
        f"min_acc{suffix}": "min-ACC",
        "sg": "SG",
        "acc": "ACC",
    }
    summary = report["summary"]
    columns = headline | ({"acc_pooled": "pooled ACC"} if report["unequal_tasks"] else {})
    columns["ltb"] = "LTB"
    if any(row["probe_delta_n"] for row in summary):
        columns |= {"avg_inc_acc": "avg. inc. ACC", "probe_first": "M′ first", "probe_delta": "ΔM′"}
    named = {row["label"] for row in summary} != {"default"}
    splits = sorted({row["split"] for row in summary})
    labels = ["variant"] * named + ["split"] * (len(splits) > 1) + ["classifier"]

    rows, previous = [], None
    for row in summary:
        first = row["label"] != previous
        words = {"variant": row["label"] if first else "", "split": row["split"] if first else ""}
        words["classifier"] = CLASSIFIER_NAMES[row["classifier"]]
        figures = [_figure(row, measure) for measure in columns]
        rows.append([*(words[label] for label in labels), *figures, _count(row, first)])
        previous = row["label"]
    title = f"At the end of training, on the {' and '.join(splits)} split, in % (mean ± std)"
    tables = [
        {
            "title": title,
            "header": [*labels, *columns.values(), "n"],
            "labels": len(labels),
            "rows": rows,
        }
    ]

    if differences := [d for d in report["differences"] if d["acc"]["n"] > 1]:
        tables.append(
            {
                "title": f"Differences paired by seed, in points, with {CONFIDENCE:.0%} intervals",
                "header": ["difference", *headline.values(), "n"],
                "labels": 1,
                "rows": [
                    [
                        _pair(row, named),
                        *(_interval(row[m]) for m in headline),
                        str(row["acc"]["n"]),
                    ]
                    for row in differences
                ],
            }
        )
    names = ", ".join(f"{row['name']} (experiment {row['id']})" for row in report["experiments"])
    return report | {"title": names, "tables": tables, "notes": [_MINIMA[report["minima"]]]}


def _figure(row: Row, measure: str) -> str:
    mean, std, n = (row[f"{measure}_{name}"] for name in ("mean", "std", "n"))
    if mean is None:
        return "–"
    text = f"{100 * mean:z.1f}" + ("" if std is None else f" ± {100 * std:.1f}")
    return text + (f" (n={n})" if n < row["n"] else "")


def _count(row: Row, first: bool) -> str:
    missing = [f"{row[why]} {why}" for why in ("failed", "cancelled", "unfinished") if row[why]]
    return str(row["n"]) + (f" ({', '.join(missing)})" if missing and first else "")


def _pair(row: Row, named: bool) -> str:
    one, other = (CLASSIFIER_NAMES[row[f"{side}_classifier"]] for side in ("first", "second"))
    if one == other:
        return f"{row['first']} − {row['second']}, {one}"
    return (f"{row['first']}: " if named else "") + f"{one} − {other}"


def _interval(found: Row) -> str:
    if found["mean"] is None:
        return "–"
    bounds = (
        "" if found["low"] is None else f" [{100 * found['low']:z.1f}, {100 * found['high']:z.1f}]"
    )
    return f"{100 * found['mean']:+z.1f}{bounds}"
