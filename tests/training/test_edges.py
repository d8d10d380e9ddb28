"""One-class tasks, short classes, a last batch of one, and divergence."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stabgap
from stabgap.errors import DivergedError
from stabgap.methods.podnet import centres
from stabgap.methods.task import shuffled
from support.minute import COMPUTED_HEAD
from support.tiny_runs import METHODS, Run, events, messages, rows, tiny


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("ssil", "exploit")])
def test_a_task_of_one_class_with_one_image_still_has_a_loss(method):
    scenario = {"scenario.sizes": [3, 1, 1], "scenario.classes": 5, "data.train_per_class": 1}
    found = events(method, scenario | {"training.softmax": "seen"})
    assert found[-1].kind == "finished"
    for task in (2, 3) if method not in (*COMPUTED_HEAD, "ease") else ():
        terms = rows(found, "losses", task=task, epoch=1)
        assert sum(row["value"] for row in terms if row["term"] in ("ce", "nca", "replay")) > 0


def test_exploit_imprints_a_one_class_task():
    run = Run("exploit", {"scenario.sizes": [8, 1, 1]}).through(2)
    row, direction = run.net.head.weights[1], run.task.class_directions()
    assert torch.cosine_similarity(row, direction).item() == pytest.approx(1)
    (end,) = rows(run.events, "metrics", task=2, classifier="head")
    assert (end["phase"], end["epoch"], end["task_end"]) == ("none", 0, True)


def test_head_warmup_skips_a_one_class_task_and_says_so():
    phases = set()
    settings = {"scenario.sizes": [7, 1, 2], "training.head_warmup_epochs": 1}
    run = Run("finetune", settings, lambda r, phase, *_: phases.add((r.task.number, phase.name)))
    run.through(3)
    (message,) = [text for text in messages(events(settings=settings)) if "warm-up" in text]
    assert "Task 2 has one class" in message
    assert {task for task, name in phases if name == "head_warmup"} == {3}


@pytest.mark.parametrize("selection", ["random", "herding", "first"])
def test_a_class_below_its_quota_is_kept_whole_with_a_warning(selection):
    found = events(settings={"memory.per_class": 30, "memory.selection": selection})
    assert [row["memory_images"] for row in rows(found, "stages")] == [96, 168, 240]
    assert any("kept whole" in message for message in messages(found))


def test_too_few_images_for_the_proxies_repeat_their_centres():
    found = centres(torch.eye(3) * 4, 10, seed=0)
    assert found.shape == (10, 3)
    assert sorted(found.sum(0).round().tolist()) == [3, 3, 4]


@given(st.integers(2, 70), st.integers(2, 20))
def test_an_epoch_has_every_image_once_and_no_batch_of_one(images, size):
    batches = [d.indices for d in shuffled(np.arange(images), size, np.random.default_rng(0))]
    assert sorted(np.concatenate(batches)) == list(range(images))
    assert all(len(batch) == size for batch in batches[:-1])
    assert 2 <= len(batches[-1]) <= size + 1


def test_a_last_batch_of_one_trains_batchnorm_on_one_pixel():
    sizes = []
    settings = {"data.size": 4, "training.batch_size": 95}
    Run("finetune", settings, lambda *step: sizes.append(len(step[-1].y))).through(1)
    assert sizes == [96, 96]


def until_it_fails(spec):
    found = []
    with pytest.raises(DivergedError) as failure:
        found.extend(stabgap.train(spec))
    return found, str(failure.value)


def test_a_rate_too_high_fails_as_diverged():
    _, reason = until_it_fails(tiny(settings={"training.lr": 1e20}))
    assert reason.startswith("diverged in task 1 at step ")
    assert "training.lr" in reason


def test_divergence_names_the_step_and_term_and_earlier_rows_stand(own_registry):
    @stabgap.register("explodes")
    class Explodes(stabgap.Method):
        steps = 0

        def loss(self, batch, out):
            self.steps += 1
            extra = out.logits.mean() * (torch.inf if self.steps == 13 else 0)
            return super().loss(batch, out) | {"extra": extra}

    found, reason = until_it_fails(tiny("explodes"))
    assert reason.startswith("diverged in task 2 at step 13: the loss term 'extra'")
    assert [row["step"] for row in rows(found, "metrics", classifier="head")] == [3, 6, 11]
    assert np.isfinite([row["value"] for row in rows(found, "losses")]).all()


def test_weights_that_break_after_the_last_loss_are_not_scored(own_registry):
    @stabgap.register("breaks")
    class Breaks(stabgap.Method):
        def end_task(self, task):
            self.net.head.weights[0].data.fill_(torch.nan)

    found, reason = until_it_fails(tiny("breaks"))
    assert reason.startswith("diverged in task 1 at step 6: the network's output")
    assert not rows(found, "metrics", task_end=True)
