"""Telling the user when a run is held up by reading its images."""

from collections.abc import Iterator

import torch

from stabgap.data.prepare import RunData
from stabgap.events import Event, log
from stabgap.rows import StageRow
from stabgap.spec.sections import DataConfig

_NOTABLE_SHARE = 0.3
_NOTABLE_SECONDS = 10


def waited_seconds(data: RunData) -> float:
    """So far, for both splits."""
    return sum(pipeline.waited_seconds for pipeline in {data.train.pipeline, data.test.pipeline})


def bottleneck_notes(stage: StageRow, config: DataConfig, *, photographs: bool) -> Iterator[Event]:
    """`photographs` says whether the set could have a pre-scaled copy."""
    waited = stage.get("data_seconds") or 0
    whole = (stage.get("train_seconds") or 0) + (stage.get("eval_seconds") or 0)
    if waited < max(_NOTABLE_SECONDS, _NOTABLE_SHARE * whole):
        return
    remedies = [f"raise resources.cpus from {torch.get_num_threads()}"]
    if config.loading == "stream":
        remedies.append("set data.loading: auto")
    elif photographs and config.loading != "prescaled":
        remedies.append("set data.loading: prescaled")
    if config.loading == "prescaled":
        remedies.append("put STABGAP_CACHE on a local disk")
    elif photographs:
        remedies.append("copy the images to a local disk")
    if config.randaugment:
        remedies.append("do without data.randaugment")
    yield log(
        f"Task {stage['task']} spent {waited / whole:.0%} of its time ({waited:,.0f} s) waiting "
        f"for images. To go faster, {', or '.join(remedies)}.",
        "warning",
    )
