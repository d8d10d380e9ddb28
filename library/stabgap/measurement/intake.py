"""What a user passes to `Monitor.observe`, as an observation that is whole and consistent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stabgap.errors import DataError, some
from stabgap.measurement.classes import Classes
from stabgap.measurement.inputs import features_of
from stabgap.measurement.measurer import Measurer
from stabgap.measurement.observation import Layer, Observation, Sample

Widths = Mapping[Layer, int]


def require(measurer: Measurer, classes: Classes, **given: object) -> None:
    """Refuse those of these arguments that are None, but that a classifier uses."""
    for fitter in measurer.fitters:
        needed: list[str] = [fitter.source or "logits"]
        if fitter.follows_drift and classes.tasks > 1:
            needed += ["available", "before"]
        for name in needed:
            if name in given and given[name] is None:
                raise DataError(
                    f"the classifier {fitter.config.label} needs {name}=; give it, or leave "
                    "that classifier out of the Monitor's."
                )


def observation_of(
    measurer: Measurer, classes: Classes, ended: Widths, test: Any, **given: Any
) -> Observation:
    """`ended` is how wide the features were at the last task's end."""
    require(measurer, classes, **given)
    layers = measurer.layers
    tested = classes.sample("test", test, layers("test"))
    widths = widths_of(tested)
    for layer, width in ended.items():
        if widths[layer] < width:
            raise DataError(
                f"test's features are {widths[layer]} wide, but were {width} at the last task's "
                "end; features may be added at the end of each row, but never taken away."
            )

    drifting = layers("drift") if classes.tasks > 1 else []
    available = seen = drift = None
    if wanted := layers("available") + drifting:
        available = classes.sample("available", given["available"], wanted)
        _match("available", available, widths, "test's are")
        _require_old_classes(measurer, classes, available)
    if wanted := layers("seen"):
        seen = classes.sample("seen", given["seen"], wanted)
        _match("seen", seen, widths, "test's are")
    if available and drifting:
        features = features_of("before", given["before"], len(available.labels), drifting)
        before = Sample({"live": features}, available.labels)
        _match("before", before, ended, "those at the last task's end were")
        new = classes.of_current_task(available)
        drift = before.where(new), available.where(new)
    logits = {}
    if measurer.reads_logits:
        logits["live"] = classes.logits(given["logits"], len(tested.labels))
    return Observation(tested, logits, available, seen, drift)


def widths_of(sample: Sample) -> Widths:
    return {layer: own.shape[1] for layer, own in sample.features["live"].items()}


def _match(name: str, sample: Sample, widths: Widths, theirs: str) -> None:
    for layer, width in widths_of(sample).items():
        if width != widths[layer]:
            raise DataError(
                f"{name}'s features are {width} wide, but {theirs} {widths[layer]}; "
                "take both from the same layer."
            )


def _require_old_classes(measurer: Measurer, classes: Classes, available: Sample) -> None:
    absent = np.delete(classes.labels, available.labels)
    for fitter in measurer.fitters if len(absent) else ():
        if fitter.config.fit_on == "available" and not fitter.classifier.keeps_classes:
            raise DataError(
                f"available has no images of the classes {some(map(str, absent))}, which the "
                f"classifier {fitter.config.label} needs; add exemplars of them, or set its "
                "fit_on to stored or seen."
            )
