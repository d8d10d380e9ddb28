"""A `Series` fed one evaluation at a time, from plain lists."""

from dataclasses import dataclass

import numpy as np

from stabgap.evaluation.metrics import Counts
from stabgap.evaluation.predictions import Predictions
from stabgap.evaluation.scoring import (
    ClassLayout,
    Moment,
    Observation,
    Sample,
    rows_of,
)


@dataclass
class Outcome:
    correct: list
    correct_task_aware: list
    confusion: list


def counts_of(outcomes):
    correct, aware, confusion = (
        np.array([getattr(outcome, name) for outcome in outcomes]) for name in vars(outcomes[0])
    )
    return Counts(correct, aware, confusion[..., -1], confusion[0].sum(1))


def counted(scores, labels, sizes):
    layout = ClassLayout(len(sizes), sum(sizes), np.repeat(np.arange(len(sizes)), sizes))
    at = Moment(len(sizes), "train", 1, 1)
    predictions = Predictions(
        Observation(at, layout, Sample({}, labels), {"live": scores}), ["head"], 1
    )
    predictions.add_scores(0, scores)
    predictions.end_evaluation(at)
    predictions.fetch(1)
    (counts,), confusion = predictions.counts(), predictions.confusion(0)
    assert counts.given_latest.tolist() == [[row[-1] for row in confusion]]
    assert counts.images.tolist() == [sum(row) for row in confusion]
    return Outcome(counts.correct[0].tolist(), counts.correct_task_aware[0].tolist(), confusion)


def observe(series, outcome, *, step=None, **keywords):
    """The rows of `metrics` and of `task_metrics`."""
    steps = [series.step + 1 if step is None else step]
    whole, by_task = series.extend(counts_of([outcome]), steps, **keywords)
    return rows_of(whole)[0], rows_of(by_task)
