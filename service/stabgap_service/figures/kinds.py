"""Each kind of figure: its query and its chart."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import altair as alt
from sqlalchemy import ColumnElement, Connection, Table, func, select

from stabgap.errors import SpecError, suggest
from stabgap.events import Row
from stabgap_service import tables
from stabgap_service.figures.data import MOST_VARIANTS, Group, along_tasks, over_seeds
from stabgap_service.figures.style import (
    CLASSIFIER_ORDER,
    DATA,
    Chart,
    banded,
    colour,
    distinct,
    finish,
    panels,
)
from stabgap_service.reports.layout import CLASSIFIER_NAMES
from stabgap_service.reports.statistics import spread
from stabgap_service.store.runs import rows_of
from stabgap_service.tables import metrics, run_params, task_metrics

Drawn = tuple[Chart, list[Row], str]
"""The chart, its rows and its title."""


@dataclass
class Figure:
    conn: Connection
    everything: list[Group]
    task: int | None
    task_aware: bool
    key: str | None
    width: int
    groups: list[Group] = field(init=False)

    def __post_init__(self) -> None:
        self.groups = self.everything[:MOST_VARIANTS]

    def draw(self, kind: str, theme: str) -> dict[str, Any]:
        """A Vega-Lite spec. Its dataset `rows` is empty if there is nothing to draw yet."""
        chart, rows, title = KINDS[kind](self)
        splits = sorted({run["split"] for group in self.groups for run in group.runs})
        notes = [f"{' and '.join(splits)} split"] if kind != "loss" else []
        if (seeds := max((row.get("seeds", 1) for row in rows), default=1)) > 1:
            notes.append(f"mean{' ± std' * (kind != 'confusion')} over {seeds} seeds")
        if len(self.groups) < len(self.everything) and kind != "sweep":
            notes.append(f"the first {len(self.groups)} of {len(self.everything)} variants")
        return finish(chart, rows, title, "; ".join(notes), theme)

    def accuracy(self) -> Drawn:
        task = self.task or 1
        title = f"{'Task-aware accuracy' if self.task_aware else 'Accuracy'} on task {task}"
        value, own = self._accuracy(task_metrics), task_metrics.c.eval_task == task
        return *self._through_training(task_metrics, value, "Accuracy (%)", own), title

    def average(self) -> Drawn:
        title = f"Average {'task-aware ' * self.task_aware}accuracy over the tasks seen"
        return *self._through_training(metrics, self._accuracy(metrics), "ACC (%)"), title

    def gap(self) -> Drawn:
        return *self._through_training(metrics, metrics.c.sg, "SG (%)"), "Stability gap"

    def ltb(self) -> Drawn:
        return *self._through_training(metrics, metrics.c.ltb, "LTB (%)"), "Latest-task bias"

    def loss(self) -> Drawn:
        losses, keys = tables.losses, ("term", "task", "epoch")
        found = over_seeds(self.conn, self.groups, losses, losses.c.value, keys, scale=1)
        rows = along_tasks(found, self.groups, "term")
        layers = self._task_layers(rows, "Loss", colour("term", distinct(rows, "term")), "term")
        return (
            panels(layers, "variant", distinct(rows, "variant"), self.width),
            rows,
            "Training loss",
        )

    def steps(self) -> Drawn:
        """Old tasks' accuracy by update; update 0 is the end of the task before."""
        own = task_metrics.c
        keys = ("classifier", "task", "step")
        where = (own.cadence == "step", own.eval_task == (self.task or 1))
        found = over_seeds(
            self.conn, self.groups, task_metrics, self._accuracy(task_metrics), keys, *where
        )
        by_task: dict[tuple[str, str, int], list[Row]] = defaultdict(list)
        for point in found:
            by_task[point["variant"], point["classifier"], point["task"]].append(point)
        rows = []
        for (variant, classifier, task), points in by_task.items():
            if before := by_task.get((variant, classifier, task - 1)):
                for update, point in enumerate([before[-1], *points]):
                    if point["step"] == before[-1]["step"] + update:  # not the distant task end
                        panel = f"{variant}, " * (len(self.groups) > 1) + f"during task {task}"
                        rows.append(point | {"update": update, "panel": panel})
        x = alt.X(
            "update:Q", title="Updates into the task", axis=alt.Axis(tickMinStep=1, grid=False)
        )
        hue = colour("classifier", distinct(rows, "classifier"))
        layers = banded(x, "Accuracy (%)", hue, ["classifier:N", "update:Q"], dots=False)
        chart = panels(layers, "panel", distinct(rows, "panel"), self.width)
        return chart, rows, f"Accuracy on task {self.task or 1}, update by update"

    def confusion(self) -> Drawn:
        own, rows = tables.confusion.c, []
        for group in self.groups:
            mine = own.run_id.in_(group.ids)
            task = self.task or self.conn.scalar(select(func.max(own.task)).where(mine))
            keys = ("classifier", "true_task", "predicted_task")
            cells = over_seeds(
                self.conn, [group], tables.confusion, own.images * 1.0, keys, own.task == task
            )
            totals: dict[tuple[str, int], float] = defaultdict(float)
            for cell in cells:
                totals[cell["classifier"], cell["true_task"]] += cell["mean"]
            for cell in sorted(cells, key=lambda cell: CLASSIFIER_ORDER.index(cell["classifier"])):
                share = 100 * cell["mean"] / totals[cell["classifier"], cell["true_task"]]
                panel = f"{group.label}, " * (len(self.groups) > 1) + cell["classifier"]
                rows.append(cell | {"share": share, "panel": panel})
        flat = alt.Axis(labelAngle=0, domain=False, ticks=False)
        base = alt.Chart().encode(
            x=alt.X("predicted_task:O", title="Predicted task", axis=flat),
            y=alt.Y("true_task:O", title="True task", axis=flat),
        )
        shade = alt.Color("share:Q", title="% of the true task's images").scale(
            scheme="blues", domain=[0, 100]
        )
        layers = [
            base.mark_rect().encode(color=shade, tooltip=[alt.Tooltip("share:Q", format=".1f")])
        ]
        if len(distinct(rows, "true_task")) <= 10:
            ink = (
                alt.when("datum.share > 50")
                .then(alt.value("white"))
                .otherwise(alt.value("#1c2330"))
            )
            layers.append(
                base.mark_text(fontSize=10).encode(
                    text=alt.Text("share:Q", format=".0f"), color=ink
                )
            )
        when = f"task {self.task}" if self.task else "the last task"
        return (
            panels(layers, "panel", distinct(rows, "panel"), self.width),
            rows,
            f"Task confusion after {when}",
        )

    def sweep(self) -> Drawn:
        settings = {group.label: self._settings(group) for group in self.everything}
        keys = {key for own in settings.values() for key in own}
        swept = sorted(k for k in keys if any(f"{k}=" in label for label in settings))
        key = self.key or next(iter(swept), None)
        if self.key and self.key not in keys and keys:
            raise SpecError(
                "key", f"no setting is named {self.key!r}; {suggest(self.key, swept or keys)}"
            )
        rows: list[Row] = []
        for group in self.everything if key else ():
            text, number = settings[group.label].get(key or "", (None, None))
            rest = " ".join(group.label.replace(f"{key}={text}", "").split()) or "all"
            finals: dict[str, list[float]] = defaultdict(list)
            query = select(tables.results).where(tables.results.c.run_id.in_(group.ids))
            for result in rows_of(self.conn, query) if text is not None else ():
                finals[result["classifier"]].append(
                    100 * result["acc_task_aware" if self.task_aware else "acc"]
                )
            for classifier, values in finals.items():
                found = spread(values)
                mean, std = found["mean"], found["std"] or 0
                point = {
                    "variant": rest,
                    "classifier": CLASSIFIER_NAMES[classifier],
                    "seeds": found["n"],
                }
                point |= {"value": text if number is None else number}
                rows.append(point | {"mean": mean, "low": mean - std, "high": mean + std})
        values = distinct(rows, "value")
        x = alt.X("value:N", title=key, sort=values, axis=alt.Axis(labelAngle=0))
        if values and all(isinstance(value, float) for value in values):
            wide = min(values) > 0 and max(values) / min(values) >= 10
            scale = alt.Scale(type="log" if wide else "linear", zero=False, nice=False, padding=12)
            x = alt.X("value:Q", title=key, scale=scale, axis=alt.Axis(values=values, format="~g"))
        hue, panel, order = self._hue(rows)
        layers = banded(
            x, "Final ACC (%)", hue, ["variant:N", "classifier:N", "value:N"], dots=True
        )
        return panels(layers, panel, order, self.width), rows, f"Final accuracy against {key}"

    def probe(self) -> Drawn:
        return *self._probe(
            tables.probes.c.eval_task == 0
        ), "Probe accuracy on all classes, Acc(M′)"

    def probe_tasks(self) -> Drawn:
        return *self._probe(tables.probes.c.eval_task > 0), "Probe accuracy on each task's classes"

    def cka(self) -> Drawn:
        own, rows = tables.cka.c, []
        for group in self.groups:
            task = self.task or self.conn.scalar(
                select(func.max(own.task)).where(own.run_id.in_(group.ids))
            )
            alike = (own.task == task, own.reference_run_id == own.run_id, own.reference_task == 1)
            keys = ("branch", "layer_index", "layer")
            found = over_seeds(self.conn, [group], tables.cka, own.cka, keys, *alike, scale=1)
            branched = len(distinct(found, "branch")) > 1
            if len(self.groups) > 1 and branched:  # a comparison shows one curve for each variant
                last = "fused" if "fused" in distinct(found, "branch") else str(task)
                found = [point for point in found if point["branch"] == last]
            for point in found:
                words = [group.label] * (len(self.groups) > 1 or not branched)
                rows.append(
                    point | {"series": ", ".join(words + [f"branch {point['branch']}"] * branched)}
                )
        x = alt.X("layer_index:Q", title="Layer", axis=alt.Axis(tickMinStep=1, grid=False)).scale(
            nice=False, zero=False
        )
        layers = banded(
            x, "CKA", colour("series", distinct(rows, "series")), ["series:N", "layer:N"], dots=True
        )
        when = f"stage {self.task}" if self.task else "the last stage"
        return panels(layers, None, (), self.width), rows, f"CKA of {when} with the first, by layer"

    def tsne(self) -> Drawn:
        rows = []
        for (
            group
        ) in self.groups:  # embeddings cannot be averaged, so the first seed stands for each
            own = tables.tsne.c
            first = select(func.min(own.run_id)).where(own.run_id.in_(group.ids)).scalar_subquery()
            points = rows_of(
                self.conn, select(tables.tsne).where(own.run_id == first).order_by(own.task)
            )
            rows += [
                p | {"variant": group.label, "stage": f"after task {p['task']}"} for p in points
            ]
        dots = (
            alt.Chart(DATA)
            .mark_point(size=42, filled=True, opacity=0.85)
            .encode(
                x=alt.X("x:Q", axis=None),
                y=alt.Y("y:Q", axis=None),
                color=colour("class_name", distinct(rows, "class_name"), "Class"),
                shape=alt.Shape("stage:N", title="Extractor").scale(range=["circle", "cross"]),
                tooltip=["class_name:N", "stage:N", "image:Q"],
            )
        )
        chart = panels([dots], "variant", distinct(rows, "variant"), self.width)
        if len(distinct(rows, "variant")) > 1:
            chart = chart.resolve_scale(x="independent", y="independent")
        return chart, rows, "t-SNE of the last task's classes, before and after"

    def _accuracy(self, table: Table) -> ColumnElement[Any]:
        return table.c.acc_task_aware if self.task_aware else table.c.acc

    def _hue(self, rows: list[Row]) -> tuple[alt.Color, str | None, list[str]]:
        """Classifiers by colour for one variant; for several, a panel for each classifier."""
        variants, classifiers = distinct(rows, "variant"), distinct(rows, "classifier")
        if len(variants) > 1:
            return (
                colour("variant", variants),
                "classifier",
                [c for c in CLASSIFIER_ORDER if c in classifiers],
            )
        return colour("classifier", classifiers), None, []

    def _through_training(
        self, table: Table, value: ColumnElement[Any], y_title: str, *where: ColumnElement[bool]
    ) -> tuple[Chart, list[Row]]:
        keys = ("classifier", "task", "epoch")
        found = over_seeds(
            self.conn, self.groups, table, value, keys, table.c.cadence == "epoch", *where
        )
        rows = along_tasks(found, self.groups, "classifier")
        hue, panel, order = self._hue(rows)
        return panels(
            self._task_layers(rows, y_title, hue, "classifier"), panel, order, self.width
        ), rows

    def _task_layers(
        self, rows: list[Row], y_title: str, hue: alt.Color, series: str
    ) -> list[Chart]:
        planned = (
            run["progress"]["tasks"] for g in self.groups for run in g.runs if run["progress"]
        )
        tasks = max([1, *planned, *distinct(rows, "task")])
        middles = [task + 0.5 for task in range(0, tasks, -(-tasks // 20))]
        axis = alt.Axis(
            values=middles, labelExpr="ceil(datum.value)", grid=False, ticks=False, labelPadding=6
        )
        x = alt.X(
            "x:Q",
            title="Task being trained",
            axis=axis,
            scale=alt.Scale(domain=[0, tasks], nice=False),
        )
        edges = (
            alt.Chart()
            .mark_rule(strokeDash=[3, 4], opacity=0.5)
            .transform_aggregate(groupby=["task"], n="count()")
        )
        edges = (
            edges.transform_calculate(x="datum.task - 1")
            .transform_filter("datum.x > 0")
            .encode(x=x)
        )
        return [
            edges,
            *banded(
                x,
                y_title,
                hue,
                ["variant:N", f"{series}:N", "task:Q", "epoch:Q"],
                dots=len(rows) < 30,
            ),
        ]

    def _probe(self, which: ColumnElement[bool]) -> tuple[Chart, list[Row]]:
        probes = tables.probes
        found = over_seeds(
            self.conn, self.groups, probes, probes.c.acc, ("eval_task", "task"), which
        )
        rows = [point | {"panel": f"task {point['eval_task']}"} for point in found]
        x = alt.X("task:O", title="Extractor after task", axis=alt.Axis(labelAngle=0)).scale(
            padding=0.2
        )
        hue = colour("variant", distinct(rows, "variant"))
        if len(self.groups) == 1:
            hue = hue.legend(None)
        layers = banded(x, "Accuracy (%)", hue, ["variant:N", "task:O"], dots=True)
        return panels(layers, "panel", distinct(rows, "panel"), self.width), rows

    def _settings(self, group: Group) -> dict[str, tuple[str | None, float | None]]:
        query = select(run_params).where(run_params.c.run_id == group.ids[0])
        return {row.key: (row.value, row.number) for row in self.conn.execute(query)}


KINDS: dict[str, Callable[[Figure], Drawn]] = {
    "accuracy": Figure.accuracy,
    "average": Figure.average,
    "gap": Figure.gap,
    "ltb": Figure.ltb,
    "loss": Figure.loss,
    "steps": Figure.steps,
    "confusion": Figure.confusion,
    "sweep": Figure.sweep,
    "probe": Figure.probe,
    "probe-tasks": Figure.probe_tasks,
    "cka": Figure.cka,
    "tsne": Figure.tsne,
}
