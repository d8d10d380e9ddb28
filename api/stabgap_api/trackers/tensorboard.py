"""TensorBoard's event files."""

import json
import uuid
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from stabgap_api.trackers.copying import Run, Series, plain_name


class Tracker:
    def __init__(self, place: str | None) -> None:
        self._root = Path(place or "tensorboard").expanduser()

    def held(self, run: Run) -> Mapping[str, int]:
        if not (folder := self._folder(run)).exists():
            return {}
        events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
        return {tag: len(events.Scalars(tag)) for tag in events.Tags()["scalars"]}

    def add(self, run: Run, series: Series) -> None:
        if not series:
            return
        is_new = not (folder := self._folder(run)).exists()
        with closing(SummaryWriter(str(folder), filename_suffix=uuid.uuid4().hex)) as writer:
            if is_new:  # indented, so that Markdown shows it as it is
                lines = json.dumps(run.settings, indent=1).splitlines()
                writer.add_text("settings", "\n".join(f"    {line}" for line in lines))
            for name, points in series.items():
                for point in points:
                    writer.add_scalar(name, point.value, point.update)

    def _folder(self, run: Run) -> Path:
        return self._root / plain_name(run.experiment) / f"{plain_name(run.name)}-{run.key[:6]}"
