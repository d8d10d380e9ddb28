"""Weights & Biases, online or offline."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import wandb

from stabgap_api.trackers.copying import Run, Series


class Tracker:
    """An offline run cannot be asked what it holds, so a file beside W&B's own keeps count."""

    def __init__(self, place: str | None) -> None:
        self._project = place or os.environ.get("WANDB_PROJECT") or "stabgap"
        self._counts = Path(os.environ.get("WANDB_DIR", "."), "wandb", "stabgap", self._project)

    def held(self, run: Run) -> Mapping[str, int]:
        file = self._counts / f"{run.key}.json"
        return dict(json.loads(file.read_text())) if file.exists() else {}

    def add(self, run: Run, series: Series) -> None:
        if not series:
            return
        rows: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
        for name, points in series.items():
            for update, alike in groupby(points, lambda point: point.update):
                for repeat, point in enumerate(alike):
                    rows[update, repeat][name] = point.value
        # This machine's load and files have nothing to do with the run.
        settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, silent=True)
        with wandb.init(
            project=self._project,
            id=run.key,
            name=run.name,
            group=run.experiment,
            config=run.settings,
            resume="allow",
            settings=settings,
        ) as target:
            target.define_metric("*", step_metric="update")
            for (update, _), values in sorted(rows.items()):
                target.log(values | {"update": update})
        counts = {**self.held(run), **{name: own[-1].place + 1 for name, own in series.items()}}
        self._counts.mkdir(parents=True, exist_ok=True)
        (self._counts / f"{run.key}.json").write_text(json.dumps(counts))
