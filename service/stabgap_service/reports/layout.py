"""A report as titled tables of text and notes, which every format then shows alike."""

from stabgap.events import Row
from stabgap_service.reports.statistics import CONFIDENCE

CLASSIFIER_NAMES = {"head": "head", "nmc": "NMC", "nmc_oracle": "oracle NMC", None: "–"}
_MINIMA = {
    "in_task": "min-ACC and WC-ACC are over the last task's training, as in the paper's tables.",
    "whole_run": "min-ACC and WC-ACC are over everything since each task was learned.",
}
_PROBED = {"probe_first": "M′ first", "probe_delta": "ΔM′"}


def lay_out(report: Row) -> Row:
    """Adds `title`, `tables` and `notes`. A table's first `labels` columns are text."""
    suffix = "_in_task" if report["minima"] == "in_task" else ""
    headline = {f"wc_acc{suffix}": "WC-ACC", f"min_acc{suffix}": "min-ACC"}
    headline |= {"sg": "SG", "acc": "ACC"}
    summary = report["summary"]
    named = {row["label"] for row in summary} != {"default"}
    splits = " and ".join(sorted({row["split"] for row in summary}))

    title = f"At the end of training, on the {splits} split, in % (mean ± std)"
    tables = [_means(title, summary, headline | {"ltb": "LTB"}, named)]
    # The second paper's measures have a table of their own; one for all would not fit a page.
    further = {"acc_pooled": "pooled ACC"} if report["unequal_tasks"] else {}
    probed = _PROBED if any(row["probe_delta_n"] for row in summary) else {}
    if further or probed:
        columns = further | {"avg_inc_acc": "avg. inc. ACC"} | probed
        title = f"Over all images and stages, on the {splits} split, in % (mean ± std)"
        tables.append(_means(title, [row for row in summary if row["n"]], columns, named))
    # Unasked, a difference is worth its lines only once it has an interval.
    if pairs := [d for d in report["differences"] if d["acc"]["n"] > 1 or _is_asked(d)]:
        tables.append(_differences(pairs, headline, named))

    names = ", ".join(f"{row['name']} (experiment {row['id']})" for row in report["experiments"])
    done = any(row["n"] for row in summary)
    notes = [_MINIMA[report["minima"]] if done else "No run has succeeded."]
    return report | {"title": names, "tables": tables, "notes": notes}


def _means(title: str, summary: list[Row], columns: dict[str, str], named: bool) -> Row:
    mixed = len({row["split"] for row in summary}) > 1
    labels = ["variant"] * named + ["split"] * mixed + ["classifier"]
    rows, previous = [], None
    for row in summary:
        first, previous = row["label"] != previous, row["label"]
        words = {"variant": row["label"] if first else "", "split": row["split"] if first else ""}
        words["classifier"] = CLASSIFIER_NAMES[row["classifier"]]
        # A probe scores the features, so it is the same for every classifier.
        figures = [_figure(row, m) if first or m not in _PROBED else "" for m in columns]
        rows.append([*(words[label] for label in labels), *figures, _count(row, first)])
    header = [*labels, *columns.values(), "n"]
    return {"title": title, "header": header, "labels": len(labels), "rows": rows}


def _figure(row: Row, measure: str) -> str:
    mean, std, n = (row[f"{measure}_{name}"] for name in ("mean", "std", "n"))
    if mean is None:
        return "–"
    text = f"{100 * mean:z.1f}" + ("" if std is None else f" ± {100 * std:.1f}")
    return text + (f" (n={n})" if n < row["n"] else "")


def _count(row: Row, first: bool) -> str:
    missing = [f"{row[why]} {why}" for why in ("failed", "cancelled", "unfinished") if row[why]]
    return str(row["n"]) + (f" ({', '.join(missing)})" if missing and first else "")


def _differences(pairs: list[Row], columns: dict[str, str], named: bool) -> Row:
    title = f"Differences paired by seed, in points, with {CONFIDENCE:.0%} intervals"
    if _is_asked(pairs[0]):
        title = f"{pairs[0]['first']} − {pairs[0]['second']}: {title[0].lower()}{title[1:]}"
        label, names = "classifier", [CLASSIFIER_NAMES[row["first_classifier"]] for row in pairs]
    elif named:
        title = f"NMC − head: {title[0].lower()}{title[1:]}"
        label, names = "variant", [row["first"] for row in pairs]
    else:
        label, names = "difference", ["NMC − head"]
    rows = [
        [name, *(_interval(row[m], row["acc"]["n"]) for m in columns), str(row["acc"]["n"])]
        for name, row in zip(names, pairs, strict=True)
    ]
    return {"title": title, "header": [label, *columns.values(), "n"], "labels": 1, "rows": rows}


def _is_asked(pair: Row) -> bool:
    """Of two variants, not of two classifiers."""
    return bool(pair["first_classifier"] == pair["second_classifier"])


def _interval(found: Row, seeds: int) -> str:
    if found["mean"] is None:
        return "–"
    text = f"{100 * found['mean']:+z.1f}"
    if found["low"] is not None:
        text += f" [{100 * found['low']:z.1f}, {100 * found['high']:z.1f}]"
    return text + (f" (n={found['n']})" if found["n"] < seeds else "")
