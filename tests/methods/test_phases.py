"""Which phases share an optimiser, the options of one, and the hook between backward and update."""

from dataclasses import replace

import pytest
import torch

import stabgap
from stabgap.training.trainer import schedule
from support.tiny_runs import Run, artifacts, attempt, changed, tables, tiny, weights

pytestmark = pytest.mark.usefixtures("own_registry")
ONE_TASK = {"scenario.stop_after_task": 1, "training.checkpoint_seconds": 0}


def register(**hooks):
    stabgap.register("mine")(type("Mine", (stabgap.Method,), hooks))


@pytest.mark.parametrize("name", [{}, {"name": "a/b"}], ids=["unnamed", "one name"])
def test_phases_with_different_parameters_each_train_their_own_and_resume(name, tmp_path):
    def phases(self, task):
        head = replace(task.phase(self.net.head.parameters(), **name), span=1)
        backbone = replace(task.phase(self.net.extractor.parameters(), **name), span=1)
        return [head, backbone] * 2

    register(phases=phases)
    states = {}
    run = Run("mine", watch=lambda run, *_: states.update({run.place.epoch: weights(run.net)}))
    run.through(1)
    moved = [changed(states[epoch - 1], states[epoch]) for epoch in (2, 3, 4)]
    parts = [{key.partition(".")[0] for key in keys} for keys in moved]
    assert parts == [{"extractor"}, {"head"}, {"extractor"}]

    whole = attempt(tiny("mine", ONE_TASK), artifacts=str(tmp_path))
    middle = artifacts(whole, "checkpoint")[1]["path"]
    resumed = attempt(tiny("mine", ONE_TASK), artifacts=str(tmp_path), checkpoints=[middle])
    assert artifacts(resumed, "weights") == artifacts(whole, "weights")


@pytest.mark.parametrize(
    ("first", "second", "numbers"),
    [
        ({}, {}, [0, 1, 2, 3]),
        ({}, {"epochs": 1, "batch_size": 8}, [0, 1, 2]),
        ({}, {"lr": 0.001}, [0, 1, 0, 1]),
        ({"name": "tune", "lr": 0.001}, {"name": "tune"}, [0, 1, 2, 3]),
    ],
    ids=["again", "shorter", "another rate", "again by name"],
)
def test_a_phase_yielded_again_goes_on_and_no_two_epochs_share_random_keys(first, second, numbers):
    register(
        phases=lambda self, task: [task.phase(self.trainable(task), **o) for o in (first, second)]
    )
    run = Run("mine").begin(1)
    epochs = schedule(run.method, run.task)
    assert [epoch.number for epoch in epochs] == numbers
    assert len({epoch.optimiser for epoch in epochs}) == numbers.count(0)
    assert [epoch.purpose for epoch in epochs] == [("train", n) for n in range(len(numbers))]


@pytest.mark.parametrize("seed_by", ["epoch", "phase"])
def test_naming_a_phase_changes_its_batches_only_if_they_are_seeded_by_phase(seed_by):
    register(phases=lambda self, task: [task.phase(self.trainable(task), name="main")])
    settings = {"training.seed_by": seed_by, "data.augment": "crop_flip", "data.pad": 1}
    named, plain = (weights(Run(name, settings).through(2).net) for name in ("mine", "finetune"))
    assert bool(changed(named, plain)) == (seed_by == "phase")


@pytest.fixture(scope="module")
def begun():
    return Run().begin(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "task.phase.epoch: unknown key; did you mean epochs"),
        ({"lr": -1}, "task.phase.lr: -1 is not allowed"),
        ({"lr": float("nan")}, "task.phase.lr: nan is not allowed"),
        ({"epochs": 1.5}, "task.phase.epochs: 1.5 is not allowed"),
        ({"optimizer": "lion"}, "task.phase.optimizer: no optimizer named 'lion'.*adamw"),
        ({"precision": "bf16"}, "one phase cannot change this; set training.precision"),
    ],
    ids=str,
)
def test_a_bad_option_of_a_phase_is_refused(begun, options, message):
    with pytest.raises(stabgap.SpecError, match=message):
        begun.task.phase(begun.method.parameters(), **options)


def test_options_are_read_as_a_specs_and_may_switch_a_phase_off(begun):
    options = {"optimizer": "AdamW", "epochs": 0, "lr": 0, "batch_size": 1, "milestones": (0.5,)}
    found = begun.task.phase(begun.method.parameters(), **options).training
    expected = options | {"optimizer": "adamw", "milestones": [0.5]}
    assert found == begun.spec.training.model_copy(update=expected)


def test_a_phase_takes_each_parameter_once_and_nothing_else(begun):
    head = list(begun.net.head.parameters())
    assert len(begun.task.phase(head + head).parameters) == len(head)
    for wrong in (begun.net.head, head[0], [begun.net.head]):
        with pytest.raises(stabgap.StabgapError, match=r"list\(module.parameters\(\)\)"):
            begun.task.phase(wrong)


def test_after_backward_sets_the_gradients_that_are_then_clipped_and_applied():
    steps = []

    def after_backward(self, batch, out):
        steps.append(self.net.head.weights[0].grad.abs().sum() > 0)
        for parameter in self.parameters():
            parameter.grad.fill_(7)

    register(after_backward=after_backward)
    plain = {"training.momentum": 0, "training.weight_decay": 0, "training.epochs": 1}
    run = Run("mine", plain | {"training.clip_value": 0.5, "training.lr": 0.1})
    starts = []
    run.method.begin_task = lambda task: starts.append(run.net.head.weights[0].detach().clone())
    run.through(1)
    assert steps == [True] * 3
    torch.testing.assert_close(run.net.head.weights[0], starts[0] - 3 * 0.1 * 0.5)


def test_exemplars_selected_before_training_survive_a_resume(tmp_path):
    register(begin_task=lambda self, task: task.select_exemplars())
    memory = {"memory.selection": "herding", "memory.per_class": 3, "scenario.stop_after_task": 2}
    spec = tiny("mine", ONE_TASK | memory)
    whole = attempt(spec, artifacts=str(tmp_path))
    first = artifacts(whole, "checkpoint")[0]["path"]
    resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[first])
    assert tables(resumed)["losses"] == tables(whole)["losses"][1:]


def test_reading_the_exemplars_gives_the_selection_that_the_memory_then_takes():
    read = []

    def end_task(self, task):
        assert task.selected is None
        read.append(task.exemplars)
        self.net.reset()

    register(end_task=end_task)
    settings = {"memory.selection": "herding", "memory.per_class": 3}
    kept = Run("mine", settings).through(1).memory.indices.tolist()
    assert kept == read[0].tolist() == Run("finetune", settings).through(1).memory.indices.tolist()
