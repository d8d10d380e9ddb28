"""Copying to TensorBoard's event files."""

import json
import shutil
import uuid
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from stabgap_api.trackers.copying import Curves, HeldCurve, TrackedRun, plain_name


class TensorboardTracker:
    def __init__(self, folder: str | None) -> None:
        self._root = self.lock_folder = Path(folder or "tensorboard").expanduser()

    def held(self, run: TrackedRun) -> Mapping[str, HeldCurve]:
        if not (folder := self._folder(run)).exists():
            return {}
        events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
        return {
            name: HeldCurve.of([(point.step, point.value) for point in events.Scalars(name)])
            for name in events.Tags()["scalars"]
        }

    def add(self, run: TrackedRun, curves: Curves, start: Mapping[str, int]) -> None:
        # An update's points share one record, since each record takes long to write.
        new: dict[int, list[tuple[str, float]]] = defaultdict(list)
        for name, curve in curves.items():
            for update, value in curve[start[name] :]:
                new[update].append((name, value))
        if not new:
            return
        folder = self._folder(run)
        is_new = not folder.exists()
        with closing(SummaryWriter(str(folder), filename_suffix=uuid.uuid4().hex)) as writer:
            if is_new:  # indented, so that Markdown shows it as it is
                lines = json.dumps(run.settings, indent=1).splitlines()
                writer.add_text("settings", "\n".join(f"    {line}" for line in lines))
            assert writer.file_writer is not None
            for update, points in sorted(new.items()):
                values = [Summary.Value(tag=name, simple_value=value) for name, value in points]
                writer.file_writer.add_summary(Summary(value=values), update)

    def remove(self, run: TrackedRun) -> None:
        shutil.rmtree(self._folder(run))

    def _folder(self, run: TrackedRun) -> Path:
        return self._root / plain_name(run.experiment) / f"{plain_name(run.name)}-{run.key[:6]}"
