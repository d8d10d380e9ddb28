"""While the backbone is frozen, evaluation embeds each image once."""

from collections import Counter

import torch
from torch import nn

import stabgap
from stabgap.evaluation.evaluator import Evaluator
from support.tiny_runs import Run, rows

SETTINGS = {
    "evaluation.classifiers": ["head", "nmc", "nmc_oracle", "sdc", {"name": "ldc", "layer": 2}],
    "evaluation.first_steps": 2,
    "evaluation.step_test_per_class": 3,
}


def embedded_and_rows(method, settings):
    """How often each image went through the backbone without gradient after the first task."""
    run, counts = Run(method, SETTINGS | settings).through(1), Counter()

    def note(_, inputs):
        if not torch.is_grad_enabled():
            counts.update(image.numpy().tobytes() for image in inputs[0] if image.any())

    run.net.extractor.register_forward_pre_hook(note)
    return counts, rows(run.through(3).events, "task_metrics")


def test_each_image_is_embedded_once_and_the_rows_are_the_same(monkeypatch):
    once, found = embedded_and_rows("exploit", {"method.later_epochs": 3})
    assert (len(once), set(once.values())) == (6 * (24 + 10), {1})
    monkeypatch.setattr(Evaluator, "_is_current", lambda *_: False)
    always, expected = embedded_and_rows("exploit", {"method.later_epochs": 3})
    assert always.total() > 5 * once.total()
    assert found == expected


def test_no_change_to_the_features_is_missed(own_registry, monkeypatch):
    @stabgap.register("sly")
    class Sly(stabgap.Method):
        """Leaves the backbone out of every optimiser, but changes its features in two ways."""

        def __init__(self, config, net):
            super().__init__(config, net)
            self.prompt = nn.Parameter(torch.zeros(8, 8))
            net.extractor.register_forward_pre_hook(lambda _, x: x[0] + 30 * self.prompt)

        def trainable(self, task):
            return [*self.net.head.parameters(), *[self.prompt] * (task.number == 2)]

        def after_step(self, batch, out):
            if self.task.number == 3:
                self.net.extractor.stages[0].bn1.running_mean.data += 0.1

    found = embedded_and_rows("sly", {})[1]
    monkeypatch.setattr(Evaluator, "_is_current", lambda *_: False)
    assert found == embedded_and_rows("sly", {})[1]
