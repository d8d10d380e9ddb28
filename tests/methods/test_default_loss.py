"""`training.softmax`: the logits that the default loss covers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stabgap import SpecError
from stabgap.resolve.inspect import inspect_data
from support.tiny_runs import Run, changed, weights


def test_new_images_are_scored_among_new_classes_and_replayed_ones_among_all():
    run = Run("finetune", {"training.softmax": "new"}).begin(2)
    batch, out = run.forward()
    new = batch.y >= 4
    assert new.any() and not new.all()
    total = F.cross_entropy(out.logits[new, 4:], batch.y[new] - 4, reduction="sum")
    total += F.cross_entropy(out.logits[~new], batch.y[~new], reduction="sum")
    loss = run.method.loss(batch, out)["ce"]
    assert loss.item() == pytest.approx(total.item() / len(new))
    (slope,) = torch.autograd.grad(loss, out.logits)
    assert not slope[new, :4].any() and slope[~new].all()


def test_the_first_task_is_the_same_under_either():
    one, other = (Run(settings={"training.softmax": over}).through(1) for over in ("seen", "new"))
    assert not changed(weights(one.net), weights(other.net))


def test_a_task_of_one_class_is_refused():
    with pytest.raises(SpecError, match="task 2 has one class"):
        Run(settings={"training.softmax": "new", "scenario.sizes": [2, 1, 7]})


def test_checking_a_users_data_finds_a_task_of_one_class(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(50, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "five.npz", x=images, y=np.arange(50) % 5)
    spec = {"data": {"path": "five.npz"}, "model": "small", "scenario.tasks": 3, "method": "lwf"}
    with pytest.raises(SpecError, match="task 3 has one class"):
        inspect_data(spec, tmp_path)
