"""Reading the checkpoints and weights that earlier releases wrote."""

from typing import Any


def tensor_file(tensors: dict[str, Any], header: dict[str, Any]) -> None:
    """Bring the content of a file of format 1 or 2 up to date, in place."""
    # A fingerprint that was not recorded cannot be checked.
    header.setdefault("data", None)
    header.setdefault("content", None)
    if "place" not in header:  # weights, not a checkpoint
        return
    header.setdefault("logbook", {"names": [], "sums": {}})
    header["place"].setdefault("seconds", {})
    for name in [name for name in tensors if name.startswith("evaluator/ema/")]:
        tensors[name.removeprefix("evaluator/")] = tensors.pop(name)

    means = tensors.pop("means")
    if len(means):
        tensors["evaluator/exported/means"] = means
        if "evaluator" not in header and "nmc/epoch" in header["series"]:
            # The first release kept no other state of a classifier. nmc follows only the head.
            tensors[f"evaluator/classifiers/{int('head/epoch' in header['series'])}/means"] = means

    for series in header["series"].values():
        if "anytime" in series:  # the mean, where there is now the sum
            series["area"] = series.pop("anytime") * (series["step"] or series["evaluations"])
        # The first release remembered only baselines and minima, and so only the last task's
        # accuracy at its own end.
        series.setdefault("whole", False)
        series.setdefault("learned", series["baseline"][-1:])
