"""`evaluation.every_steps`: the step series through the whole run."""

import pytest
import torch

import stabgap
from stabgap.errors import DivergedError
from stabgap.evaluation import evaluator, features
from stabgap.testing.methods import _OneDevice
from support.tiny_runs import MLP, Run, artifacts, attempt, changed, events, rows, tiny, weights

SMALL = {
    "scenario.stop_after_task": 2,
    "evaluation.step_test_per_class": 4,
    "evaluation.step_train_per_class": 5,
}
EVERY = SMALL | {"evaluation.every_steps": 1}
AVERAGED = {"name": "head", "weights": "ema", "label": "ema"}
MANY = {
    "evaluation.classifiers": ["head", "nmc", "nmc_oracle", "knn", "sdc", "ridge", AVERAGED],
    "evaluation.metrics": ["loss", "ece"],
}
STREAM = {"training.online": True, "training.epochs": None, "memory.total": 12}


def step_rows(found):
    return [rows(found, table, cadence="step") for table in ("metrics", "task_metrics", "scalars")]


def steps_of(found):
    return [row["step"] for row in rows(found, "metrics", cadence="step", classifier="head")]


@pytest.mark.parametrize(
    ("method", "settings"), [("finetune", MANY), ("er", STREAM), ("exploit", {})], ids=str
)
def test_rows_equal_those_made_step_by_step_from_fresh_images(method, settings, monkeypatch):
    batched = events(method, EVERY | settings)
    monkeypatch.setattr(features, "_MOST_HELD_NUMBERS", 0)
    singly = events(method, SMALL | settings | {"evaluation.first_steps": 1000})
    assert step_rows(batched) == step_rows(singly)
    steps = steps_of(batched)
    assert steps == list(range(1, steps[-1] + 1))

    def evaluations(found):
        return [len(steps_of([event])) for event in found if event.kind == "evaluation"]

    assert max(evaluations(singly)) == 1 < max(evaluations(batched))


def test_a_full_queue_gives_its_rows_at_once_and_changes_none(monkeypatch):
    whole = events(settings=EVERY)
    monkeypatch.setattr(evaluator, "_MOST_QUEUED", 2)
    cut = events(settings=EVERY)
    assert step_rows(cut) == step_rows(whole)
    assert max(len(steps_of([event])) for event in cut) == 2


def test_training_and_the_epoch_series_are_the_same_with_and_without_it():
    augmented = MANY | {"data.augment": "resized_crop"}
    plain, watched = (Run("icarl", steps | augmented).through(2) for steps in (SMALL, EVERY))
    assert not changed(weights(plain.method), weights(watched.method))
    for table in ("metrics", "task_metrics", "scalars"):
        assert rows(plain.events, table) == rows(watched.events, table, cadence="epoch")


def test_updates_are_counted_from_each_tasks_start_and_a_stride_is_no_hole():
    found = events(
        settings=SMALL | MLP | {"evaluation.every_steps": 4, "evaluation.first_steps": 1}
    )
    assert steps_of(found) == [1, 4, 6, 7, 10, 14, 16]
    first = {"cadence": "step", "classifier": "head", "task": 1}
    curve = [row["acc"] for row in rows(found, "metrics", **first)]
    assert curve[0] == min(curve) < max(curve) == curve[-1]
    assert rows(found, "metrics", **first)[-1]["wp10"] == pytest.approx(curve[-1] - curve[0])


def test_tasks_before_from_task_are_scored_at_their_end_only():
    found = events(settings=EVERY | {"evaluation.from_task": 2})
    assert steps_of(found) == list(range(6, 17))


def test_no_step_waits_for_the_device():
    # The meta device raises at any attempt to read a value.
    waitless = [entry for entry in MANY["evaluation.classifiers"] if entry != "ridge"]
    settings = EVERY | MANY | {"evaluation.classifiers": [*waitless, "nmc_euclidean"]}
    run = Run(settings=settings, device=torch.device("meta")).begin(1)
    list(run.evaluator.evaluate_step(run.snapshot()))
    with _OneDevice():
        for _ in range(2):
            assert not list(run.evaluator.evaluate_step(run.snapshot()))
    with pytest.raises(NotImplementedError, match="meta"):
        list(run.evaluator.flush())


def test_the_subsets_inputs_are_made_once_a_task():
    run = Run(settings=EVERY | {"evaluation.classifiers": ["head"]})
    made, plain = [], run.data.test.pipeline.plain
    run.data.test.pipeline.plain = lambda pixels: made.append(len(pixels)) or plain(pixels)
    run.through(1)
    assert made.count(4 * 4) == 1 and len(steps_of(run.events)) == 6


def test_a_backbone_that_changes_its_input_does_not_spoil_the_next_evaluation(monkeypatch):
    def found():
        run = Run(settings=EVERY)
        run.net.extractor.register_forward_pre_hook(lambda _, inputs: inputs[0].neg_())
        return step_rows(run.through(1).events)

    held = found()
    monkeypatch.setattr(features, "_MOST_HELD_NUMBERS", 0)
    assert held == found()


@pytest.mark.parametrize("classifier", ["head", "fecam"])
def test_a_divergence_names_its_step_and_keeps_the_rows_before_it(classifier):
    def spoil(run, *_):
        if run.place.step == 4:
            next(run.net.extractor.parameters()).data.fill_(torch.nan)

    settings = EVERY | {"evaluation.classifiers": [classifier]}
    found = []
    with pytest.raises(DivergedError, match="step 5: the network's output"):
        for item in Run(settings=settings, watch=spoil).train(1):
            found += [item] if isinstance(item, stabgap.Event) else []
    assert [row["step"] for row in rows(found, "metrics", cadence="step")] == [1, 2, 3, 4]


@pytest.mark.parametrize(("method", "settings"), [("finetune", {}), ("er", STREAM)], ids=str)
def test_a_resumed_run_gives_the_rest_of_the_rows(method, settings, tmp_path):
    spec = tiny(method, EVERY | settings | {"training.checkpoint_seconds": 0})
    unbroken = attempt(spec, artifacts=str(tmp_path))
    checkpoint = next(file for file in artifacts(unbroken, "checkpoint") if file["task"] == 2)
    assert not checkpoint["task_end"]
    rest = unbroken[[event.data for event in unbroken].index(checkpoint) :]
    resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[checkpoint["path"]])
    assert step_rows(resumed) == step_rows(rest)
    assert steps_of(resumed) and steps_of(unbroken) == list(range(1, steps_of(resumed)[-1] + 1))
