"""The running metrics against their definitions, worked out from the whole history."""

import json
from dataclasses import asdict
from statistics import fmean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evaluation.series import Outcome, counted, counts_of, observe
from stabgap.evaluation.metrics import COLUMNS, Series
from stabgap.evaluation.scoring import rows_of
from stabgap.formats.upgrade import tensor_file
from support.tiny_runs import REFERENCE

WINDOWED = ["wf10", "wf100", "wp10", "wp100"]
GOLDEN = json.loads((REFERENCE / "continual-evaluation.json").read_text())["cases"]


def from_older_checkpoint(series):
    header = {"place": {"ended": False}, "series": {"head/epoch": series}}
    tensor_file({"means": []}, header)
    return Series(**header["series"]["head/epoch"])


@st.composite
def histories(draw):
    """Each task's evaluations. Few images make zero accuracies and ties common."""
    images = draw(st.lists(st.integers(1, 6), min_size=1, max_size=5))

    def evaluation(tasks):
        given_to = [
            draw(st.lists(st.integers(0, tasks - 1), min_size=n, max_size=n))
            for n in images[:tasks]
        ]
        confusion = [[given.count(task) for task in range(tasks)] for given in given_to]
        correct = [draw(st.integers(0, confusion[i][i])) for i in range(tasks)]
        aware = [draw(st.integers(correct[i], images[i])) for i in range(tasks)]
        return Outcome(correct, aware, confusion)

    return [
        [evaluation(tasks) for _ in range(draw(st.integers(1, 3)))]
        for tasks in range(1, len(images) + 1)
    ]


def observed(history, from_task=1, *, stored=False):
    series = Series(from_task)
    for task, evaluations in enumerate(history, 1):
        for n, counts in enumerate(evaluations, 1):
            if stored:
                series = Series(**json.loads(json.dumps(asdict(series))))
            yield task, n, observe(series, counts, task_end=n == len(evaluations))[0]


def by_definition(history, task, n):
    def acc(counts, i):
        return counts.correct[i] / sum(counts.confusion[i])

    so_far = [*history[: task - 1], history[task - 1][:n]]
    now, old = so_far[-1][-1], range(task - 1)
    images = [sum(row) for row in now.confusion]
    row = dict.fromkeys(COLUMNS) | {
        "acc": fmean(acc(now, i) for i in range(task)),
        "acc_pooled": sum(now.correct) / sum(images),
        "acc_task_aware": fmean(now.correct_task_aware[i] / images[i] for i in range(task)),
    }
    every = [counts for of_task in so_far for counts in of_task]
    row["aaa"] = fmean(sum(c.correct) / sum(map(sum, c.confusion)) for c in every)
    curves = [[acc(c, i) for c in every if i < len(c.correct)] for i in range(task)]
    for width in (10, 100):
        changes = [
            [a[n] - a[m] for n in range(len(a)) for m in range(n + 1) if n - m < width]
            for a in curves
        ]
        row[f"wf{width}"] = fmean(-min(of_task) for of_task in changes)
        row[f"wp{width}"] = fmean(max(of_task) for of_task in changes)
    if task == 1:
        return row
    ever = [min(acc(c, i) for later in so_far[i + 1 :] for c in later) for i in old]
    lately = [min(acc(c, i) for c in so_far[-1]) for i in old]
    before = [acc(so_far[-2][-1], i) for i in old]
    gaps = [(b - low) / b for b, low in zip(before, lately, strict=True) if b > 0]
    best = [max(acc(ended[-1], i) for ended in so_far[i:-1]) for i in old]
    return row | {
        "min_acc": fmean(ever),
        "wc_acc": acc(now, task - 1) / task + (1 - 1 / task) * fmean(ever),
        "min_acc_in_task": fmean(lately),
        "wc_acc_in_task": acc(now, task - 1) / task + (1 - 1 / task) * fmean(lately),
        "sg": fmean(gaps) if gaps else None,
        "sg_tasks": len(gaps),
        "ltb": fmean(now.confusion[i][task - 1] / images[i] for i in old),
        "forgetting": fmean(best[i] - acc(now, i) for i in old),
        "sg_points": fmean(b - low for b, low in zip(before, lately, strict=True)),
        "bwt": fmean(acc(now, i) - acc(so_far[i][-1], i) for i in old),
    }


@given(histories())
def test_every_column_equals_its_definition(history):
    for task, n, row in observed(history):
        assert row == pytest.approx(by_definition(history, task, n))


@given(histories())
def test_worst_cases_bound_each_other(history):
    slack = 1e-12
    for task, _, row in observed(history):
        assert row["acc"] <= row["acc_task_aware"] + slack
        if task > 1:
            assert 0 <= row["min_acc"] <= row["min_acc_in_task"] + slack
            assert row["wc_acc"] - slack <= row["wc_acc_in_task"] <= row["acc"] + slack
            assert row["sg"] is None or row["sg"] <= 1
            assert 0 <= row["ltb"] <= 1
            assert row["bwt"] >= -row["forgetting"] - slack
        assert 0 <= row["wf10"] <= row["wf100"] <= 1
        assert 0 <= row["wp10"] <= row["wp100"] <= 1


@given(histories(), st.integers(1, 5))
def test_a_minimum_is_null_where_from_task_left_a_hole_and_true_elsewhere(history, from_task):
    seen = [
        outcomes if task >= from_task else outcomes[-1:] for task, outcomes in enumerate(history, 1)
    ]
    for task, n, row in observed(seen, from_task):
        expected = by_definition(history, task, n if task >= from_task else len(history[task - 1]))
        if from_task > 2:
            expected |= dict.fromkeys(["min_acc", "wc_acc"])
        if from_task > task:
            expected |= dict.fromkeys(["min_acc_in_task", "wc_acc_in_task", "sg", "sg_tasks"])
            expected |= dict.fromkeys(["sg_points", *WINDOWED])
        # These two kinds describe the evaluations that were made, and so depend on which were.
        made = by_definition(seen, task, n)
        expected["aaa"] = made["aaa"]
        for column in WINDOWED if 1 < from_task <= task else ():
            assert row[column] <= made[column] + 1e-12
            expected[column] = row[column]
        assert row == pytest.approx(expected)


@given(histories())
def test_a_series_survives_being_stored(history):
    assert list(observed(history, stored=True)) == list(observed(history))


@given(histories(), st.integers(0, 8))
def test_a_series_from_the_first_release_gives_each_column_truly_or_not_at_all(history, stop):
    released = ("from_task", "baseline", "best", "lowest", "lowest_in_task")
    series, ended = Series(), None
    for done, (task, n, truth) in enumerate(observed(history)):
        if done == stop:
            series = from_older_checkpoint({key: getattr(series, key) for key in released})
            ended = task - 1
        row, _ = observe(series, history[task - 1][n - 1], task_end=n == len(history[task - 1]))
        lost = [] if ended is None else ["aaa", *WINDOWED, *["bwt"] * (ended > 1)]
        assert row == truth | dict.fromkeys(lost)


@given(histories(), st.integers(1, 3))
def test_no_value_depends_on_how_many_evaluations_come_at_once(history, from_task):
    series, found = Series(from_task), []
    for task, evaluations in enumerate(history, 1):
        if task < from_task:
            history[task - 1] = evaluations = evaluations[-1:]
        steps = series.step + 1 + np.arange(len(evaluations))
        found += rows_of(series.extend(counts_of(evaluations), steps, task_end=True)[0])
    assert found == [row for *_, row in observed(history, from_task)]


def outcome(*correct, images=200):
    confusion = (images * np.eye(len(correct), dtype=int)).tolist()
    return Outcome(correct, correct, confusion)


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_the_continual_evaluation_papers_values_are_reproduced(case):
    series, tasks = Series(windows=[int(width) for width in case["wf"]]), [*case["task"], None]
    for n, correct in enumerate(case["correct"]):
        counts = outcome(*correct, images=case["images_per_task"])
        row, _ = observe(series, counts, task_end=tasks[n + 1] != tasks[n])
        expected = {f"wf{width}": values[n] for width, values in case["wf"].items()}
        expected |= {f"wp{width}": values[n] for width, values in case["wp_definition"].items()}
        expected |= {"min_acc": case["min_acc"][n]}
        expected |= {"wc_acc" if tasks[n] > 1 else "acc": case["wc_acc"][n]}
        assert {column: row[column] for column in expected} == pytest.approx(expected, abs=2e-6)


def test_a_window_never_spans_a_hole():
    series = Series()
    for correct, hole in [(100, False), (90, False), (20, True), (50, False)]:
        row, _ = observe(series, outcome(correct), task_end=False, hole=hole)
    assert (row["wf100"], row["wp100"]) == pytest.approx((0.05, 0.15))


def test_a_task_seen_only_at_its_end_is_a_hole():
    history = [[outcome(200)], [outcome(100, 80)], [outcome(70, 80, 0)]]
    *_, (_, _, row) = observed(history, from_task=3)
    assert row["wf10"] == pytest.approx(0.15 / 3)


@pytest.mark.parametrize(
    ("steps", "expected"), [((1, 2, 10), 0.88), ((0, 0, 0), 0.6), ((0, 4, 4), 0.6)]
)
def test_the_anytime_average_weighs_evaluations_by_the_updates_before_them(steps, expected):
    series = Series()
    for correct, step in zip((40, 120, 200), steps, strict=True):
        row, _ = observe(series, outcome(correct), task_end=False, step=step)
    assert row["aaa"] == pytest.approx(expected)


def test_evaluations_before_any_update_weigh_alike_also_when_they_come_together():
    counts = counts_of([outcome(correct) for correct in (40, 120, 200)])
    found, _ = Series().extend(counts, [0, 0, 0], task_end=False)
    assert found["aaa"].tolist() == pytest.approx([0.2, 0.4, 0.6])


def test_a_stored_mean_is_carried_on_as_a_sum():
    stored = asdict(Series(step=4, evaluations=2))
    del stored["area"]
    row, _ = observe(from_older_checkpoint(stored | {"anytime": 0.5}), outcome(200), task_end=False)
    assert row["aaa"] == pytest.approx(0.6)


def test_the_gap_is_not_clamped():
    history = [[Outcome([2], [2], [[4]])], [Outcome([3, 4], [3, 4], [[4, 0], [0, 4]])]]
    *_, (_, _, row) = observed(history)
    assert (row["sg"], row["forgetting"]) == (-0.5, -0.25)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 1000))
def test_counting_agrees_with_a_plain_loop_for_unequal_tasks(sizes, seed):
    rng, task_of = np.random.default_rng(seed), [t for t, n in enumerate(sizes) for _ in range(n)]
    labels, scores = rng.integers(len(task_of), size=30), rng.normal(size=(30, len(task_of)))
    correct, aware = [0] * len(sizes), [0] * len(sizes)
    confusion = [[0] * len(sizes) for _ in sizes]
    for label, row in zip(labels, scores, strict=True):
        task = task_of[label]
        rivals = [c for c in range(len(task_of)) if task_of[c] == task]
        correct[task] += row.argmax() == label
        aware[task] += max(rivals, key=row.__getitem__) == label
        confusion[task][task_of[row.argmax()]] += 1
    assert counted(torch.tensor(scores), labels, sizes) == Outcome(correct, aware, confusion)
