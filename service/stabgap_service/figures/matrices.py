"""Task against task: the accuracy on each after each, and whose classes their images are given."""

from collections import defaultdict

from stabgap_service import tables
from stabgap_service.figures.data import ANY, Point, last_task, over_seeds
from stabgap_service.figures.style import Chart, Spec, channel, distinct, tips
from stabgap_service.figures.subject import Group, Subject

_MOST_NUMBERED = 10
_NONE, _ALL = "#f1f6fc", "#12508f"


def matrix(subject: Subject) -> Chart:
    rows = [cell for group in subject.groups for cell in _accuracies(subject, group)]
    shade = channel("mean", "quantitative", "Accuracy (%)")
    layers = _grid(rows, ("eval_task", "Tested on task"), ("task", "After task"), shade)
    title = f"{'Task-aware accuracy' if subject.task_aware else 'Accuracy'} on each task after each"
    columns = _columns(subject, rows)
    return Chart(title, rows, layers, "panel", columns, square=True, spread=False)


def confusion(subject: Subject) -> Chart:
    rows = [cell for group in subject.groups for cell in _shares(subject, group)]
    shade = channel("share", "quantitative", "% of the true task's images")
    layers = _grid(rows, ("predicted_task", "Predicted task"), ("true_task", "True task"), shade)
    when = f"task {subject.task}" if subject.task else "the last task"
    title, columns = f"Task confusion after {when}", _columns(subject, rows)
    return Chart(title, rows, layers, "panel", columns, square=True, ground=_NONE, spread=False)


def _columns(subject: Subject, rows: list[Point]) -> int | None:
    """A row of panels for each variant, unless it has only one."""
    classifiers = len(distinct(rows, "classifier"))
    return classifiers if classifiers > 1 and len(subject.groups) > 1 else None


def _grid(rows: list[Point], x: tuple[str, str], y: tuple[str, str], value: Spec) -> list[Spec]:
    """`x` and `y` are a field and its title."""
    tasks = sorted(distinct(rows, y[0]))
    flat = {"labelAngle": 0, "domain": False, "ticks": False, "labelOverlap": True}
    # Late in a long run empty cells are not stored, so a task may be in no cell's column.
    every = {"axis": flat, "scale": {"domain": tasks}}
    place = {"x": channel(x[0], "ordinal", x[1], **every)}
    place["y"] = channel(y[0], "ordinal", y[1], **every)
    shade = value | {"scale": {"range": [_NONE, _ALL], "domain": [0, 100]}}
    tooltip = [*tips(y[0], x[0]), value | {"format": ".1f"}]
    cells: Spec = {"mark": "rect", "encoding": place | {"color": shade, "tooltip": tooltip}}
    if len(tasks) > _MOST_NUMBERED:
        return [cells]
    dark = {"test": f"datum.{value['field']} > 55", "value": "white"}
    numbers = {"text": value | {"format": ".0f"}, "color": {"condition": dark, "value": "#1c2330"}}
    size = {"expr": "min(11, 0.55 * bandwidth('x'))"}
    return [cells, {"mark": {"type": "text", "fontSize": size}, "encoding": place | numbers}]


def _accuracies(subject: Subject, group: Group) -> list[Point]:
    table, ends = tables.task_metrics, tables.metrics
    moment = ("run_id", "cadence", "classifier", "task", "epoch", "step")
    ended = ends.select().where(ends.c.task_end, *(ends.c[k] == table.c[k] for k in moment))
    keys, where = ("classifier", "task", "eval_task"), (table.c.cadence == "epoch", ended.exists())
    cells = over_seeds(subject, group, table, 100 * subject.accuracy(table), keys, *where)
    return [cell | {"panel": subject.panel(group, cell["classifier"])} for cell in cells]


def _shares(subject: Subject, group: Group) -> list[Point]:
    """From sums over seeds, since a mean would skip the seeds in which a cell is not stored."""
    table, keys = tables.confusion, ("classifier", "true_task", "predicted_task")
    at = table.c.task == last_task(subject, group, table)
    cells = over_seeds(subject, group, table, 1.0 * table.c.images, keys, at, bounds=ANY)
    totals: dict[tuple[str, int], float] = defaultdict(float)
    for cell in cells:
        totals[cell["classifier"], cell["true_task"]] += cell["mean"] * cell["seeds"]
    seeds = max((cell["seeds"] for cell in cells), default=0)
    return [
        {
            "classifier": cell["classifier"],
            "true_task": cell["true_task"],
            "predicted_task": cell["predicted_task"],
            "variant": group.label,
            "seeds": seeds,
            "share": 100
            * (cell["mean"] * cell["seeds"] / totals[cell["classifier"], cell["true_task"]]),
            "panel": subject.panel(group, cell["classifier"]),
        }
        for cell in cells
    ]
