"""The forms that real models and loaders take, and what `Monitor(explain=True)` makes of them."""

import random
from collections import OrderedDict, namedtuple
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler, TensorDataset

import stabgap
from evaluation.test_monitor_model import CLASSIFIERS, TASKS, images, network
from evaluation.test_monitor_steps import events, table, through_a_file
from stabgap.evaluation.monitor import Monitor
from support.tiny_runs import changed, weights

LABELS = torch.arange(4).repeat_interleave(10)
X = F.one_hot(LABELS).float() + 0.1
X[32:] = X[:8]
"""Whatever follows the largest number is right on 80%, and wrong on the last 8."""
Named = namedtuple("Named", "aux logits")


class Model(nn.Module):
    def __init__(self, wrap=lambda logits, features: logits, head=None):
        super().__init__()
        self.body, self.fc, self.wrap = nn.ReLU(), head or nn.Linear(4, 4, bias=False), wrap
        self.unused = nn.Linear(4, 9)
        nn.init.eye_(self.fc.weight.view(4, 4))

    def forward(self, x):
        features = self.body(x)
        return self.wrap(self.fc(features), features)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.empty(4, 4)), nn.Parameter(torch.ones(1))

    def forward(self, x):
        return {"logits": self.scale * F.linear(F.normalize(x), F.normalize(self.weight))}


def accuracies(model, test=((X, LABELS),), classifiers=("head", "nmc"), train=None, **options):
    monitor = Monitor(None, classifiers=classifiers)
    monitor.begin_task(range(4))
    train = [(torch.eye(4), range(4))] if train is None else train
    rows = monitor.observe_model(model, step=1, test=test, available=train, **options)
    return {row["acc"] for row in rows}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits, features: {"features": features, "logits": logits},
        lambda logits, features: (logits, features),
        lambda logits, features: [features, logits, [features]],
        lambda logits, features: Named(-logits, logits),
        lambda logits, features: logits.double(),
        lambda logits, features: {"logits": logits / 2, "features": features},
    ],
)
def test_the_logits_and_the_head_are_found_in_any_output(wrap):
    assert accuracies(Model(wrap)) == {0.8}


def test_a_head_need_not_be_linear():
    assert accuracies(Model(lambda out, h: out, Cosine())) == {0.8}
    convolution = nn.Conv2d(4, 4, 1, bias=False)
    model = Model(lambda logits, features: logits.flatten(1), convolution)
    maps = [(X[..., None, None], LABELS)]
    assert accuracies(model, maps, train=[(torch.eye(4)[..., None, None], range(4))]) == {0.8}


@pytest.mark.parametrize(
    ("wrap", "message", "options"),
    [
        (lambda z, h: (-z, z), "a tuple of 2.*pass logits=", {"logits": 1}),
        (lambda z, h: {"a": -z, "b": z}, "the keys a, b.*pass logits=", {"logits": "b"}),
        (lambda z, h: z[:, None], "pass logits=", {"logits": lambda out: out[:, 0]}),
        (lambda z, h: z / 2, "pass head=", {"head": "fc"}),
        (lambda z, h: Named(h, z / 2), "or features=", {"features": "aux"}),
    ],
)
def test_an_ambiguous_output_names_the_one_argument_that_settles_it(wrap, message, options):
    with pytest.raises(stabgap.DataError, match=message):
        accuracies(Model(wrap))
    assert accuracies(Model(wrap), **options) == {0.8}


@pytest.mark.parametrize(
    ("batch", "form"),
    [
        ((torch.arange(40), X, LABELS), None),
        ((["a.png"] * 40, X, LABELS), None),
        ({"pixel_values": X, "labels": LABELS, "index": torch.arange(40)}, None),
        ({"x": X, "mask": -X, "y": LABELS}, None),
        ({"image": X, "mask": -X, "label": LABELS}, ("image", "label")),
        ({"image": X, "kind": LABELS}, lambda batch: (batch["image"], batch["kind"])),
        ((LABELS, X), (1, 0)),
    ],
)
def test_batches_of_any_form_are_read_or_name_batch(batch, form):
    if form:
        with pytest.raises(stabgap.DataError, match="pass batch="):
            accuracies(Model(), [batch], ["head"])
    assert accuracies(Model(), [batch], ["head"], batch=form) == {0.8}


def test_a_training_loader_is_read_whole_or_refused():
    examples = TensorDataset(X, LABELS)
    batcher = BatchSampler(SubsetRandomSampler(range(40)), 16, drop_last=True)
    assert accuracies(Model(), DataLoader(examples, 16, drop_last=True)) == {0.8}
    assert accuracies(Model(), DataLoader(examples, 32, shuffle=True, drop_last=True)) == {0.8}
    assert accuracies(Model(), DataLoader(examples, batch_sampler=batcher)) == {0.8}
    with pytest.raises(stabgap.DataError, match="test has drop_last"):
        accuracies(Model(), type("Mine", (DataLoader,), {})(examples, 16, drop_last=True))


@pytest.mark.parametrize(
    ("layer", "shape", "channels"),
    [
        (nn.LayerNorm(4), (3, 3, 4), None),
        (nn.LayerNorm(4), (3, 4), None),
        (nn.BatchNorm1d(4), (4, 3), None),
        (nn.BatchNorm2d(4), (4, 4, 4), None),
        (nn.LayerNorm(4), (4, 4, 4), "last"),
        (nn.Identity(), (4, 3, 3), None),
        (nn.Identity(), (4, 3), "first"),
        (nn.GroupNorm(1, 4), (4, 4), "first"),
    ],
)
def test_a_layer_is_averaged_over_positions_wherever_its_channels_are(layer, shape, channels):
    def spread(x):
        last = isinstance(layer, nn.LayerNorm)
        view = [1] * (len(shape) - 1)
        return x.view(-1, *([*view, 4] if last else [4, *view])).expand(-1, *shape)

    data = {"test": [(spread(X), LABELS)], "train": [(spread(torch.eye(4)), range(4))]}
    options = data | {"classifiers": [{"name": "nmc", "layer": 1}], "layers": ["1"]}
    model = nn.Sequential(layer, nn.Identity())
    if channels:
        with pytest.raises(stabgap.DataError, match="pass channels="):
            accuracies(model, **options)
    assert accuracies(model, **options, channels=channels) == {0.8}


class Merging(nn.Linear):
    """It keeps its own flag for dropout, and merges an adapter into its weight for evaluation."""

    dropping, merged = True, False

    def train(self, mode=True):
        self.dropping = mode
        if mode == self.merged:
            self.weight.data += -1e3 if mode else 1e3
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(F.dropout(x, 0.9, self.dropping))


def test_a_models_own_train_is_obeyed_and_leaves_no_mark():
    model = Model(head=Merging(4, 4, bias=False))
    model.fc.weight.data *= 0.3
    before = weights(model)
    assert accuracies(model, classifiers=["head"]) == {0.8}
    assert not changed(weights(model), before)
    assert model.fc.dropping and not model.fc.merged


def test_an_evaluation_inside_an_autocast_block_leaves_training_its_gradients():
    model = Model()
    with torch.autocast("cpu"):
        assert accuracies(model) == {0.8}
        model(X).sum().backward()
    assert model.fc.weight.grad.any()
    assert accuracies(model.bfloat16()) == {0.8}


@pytest.mark.slow
def test_a_compiled_model_is_read_although_it_has_run_without_hooks():
    model = torch.compile(Model(), backend="eager").eval()
    with torch.no_grad():
        model(X)
    assert accuracies(model.train()) == accuracies(model, head="_orig_mod.fc") == {0.8}
    assert accuracies(nn.DataParallel(model), head="fc") == {0.8}


@pytest.mark.filterwarnings("ignore:.*jit")
def test_torchscript_gives_its_head_and_says_why_it_has_no_features():
    model = torch.jit.script(nn.Sequential(OrderedDict(fc=Model().fc, drop=nn.Dropout(0.9))))
    assert accuracies(model, classifiers=["head"]) == {0.8}
    with pytest.raises(stabgap.DataError, match=r"TorchScript.*features="):
        accuracies(model, head="fc")
    assert model.training


def test_an_evaluation_of_ones_own_leaves_no_mark():
    model, shuffler, (x, y) = network(), torch.Generator(), images(TASKS[0], 0)
    loader = DataLoader(TensorDataset(x, y), 8, shuffle=True, generator=shuffler)
    model[4].eval()
    model(x).sum().backward()

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        tensors += [torch.get_rng_state(), shuffler.get_state()]
        modes = [module.training for module in model.modules()]
        return [t.tolist() for t in tensors], modes, random.getstate(), np.random.get_state()[2]

    before = state()
    with pytest.raises(KeyError), Monitor(None).evaluating(model, loader):
        assert not model.training and not torch.is_grad_enabled()
        for batch, _ in loader:
            with torch.enable_grad():
                model.train()(batch).sum().backward()
        model[-1].weight.zero_()
        model[0] = nn.Identity()
        raise KeyError(random.random(), np.random.rand())
    assert state() == before


def explained(folder, *, frozen=False, resumes=False, **options):
    """Train two tasks, with a step series if there is a folder. Return the model at each step."""
    model, step, models = network(), 0, {}
    optimiser = torch.optim.SGD(model.parameters(), 0.3)
    options = {"classifiers": CLASSIFIERS[:4], "explain": True} | options
    monitor = folder and Monitor(folder, **options)
    for task, classes in enumerate(TASKS, 1):
        so_far = [label for earlier in TASKS[:task] for label in earlier]
        x, y = images(classes, 1)
        seen = [images(earlier, 1) for earlier in TASKS[:task]]
        loaders = {
            "test": [images(c, 0) for c in TASKS[:task]],
            "available": [(x, y)],
            "seen": seen,
        }
        if frozen and task == 2:
            model[:-1].eval().requires_grad_(False)
        if monitor:
            monitor.begin_task(so_far[-2:])
        for update in (1, 2, 3):
            optimiser.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimiser.step()
            step += 1
            models[step] = deepcopy(model).eval()
            if monitor:
                when = {"step": step, "cadence": "step", "task_end": update == 3}
                monitor.observe_model(model, **loaders, **when)
            if resumes:
                state = through_a_file(monitor.state_dict())
                monitor.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
                monitor = Monitor(folder, **options, resume=state)
    if monitor:
        monitor.close()
    return models


def parts_at(folder, step, view):
    rows = [row for row in table(folder, "drop_parts") if row["cadence"] == "step"]
    return {r["part"]: r["value"] for r in rows if (r["step"], r["view"]) == (step, view)}


def test_explain_splits_the_fall_in_both_views_and_leaves_training_alone(tmp_path):
    models, (x, y) = explained(tmp_path / "whole"), images(TASKS[0], 0)
    assert not changed(weights(models[6]), weights(explained(None)[6]))
    before = (torch.tensor(TASKS[0])[models[3](x)[:, TASKS[0]].argmax(1)] == y).double().mean()
    for step in (4, 5, 6):
        fall = float(before - (models[step](x).argmax(1) == y).double().mean())
        repair, cause = (parts_at(tmp_path / "whole", step, view) for view in ("repair", "cause"))
        assert [*repair] == ["head", "competition", "statistics", "features"]
        assert [*cause] == ["weights", "statistics", "old_rows", "new_classes"]
        assert sum(repair.values()) == pytest.approx(fall) == sum(cause.values())
    assert fall > 0.1

    def gradient(classes):
        x, y = images(classes, 1)
        parts = torch.autograd.grad(F.cross_entropy(models[4](x), y), [*models[4].parameters()])
        return torch.cat([part.flatten() for part in parts])

    old, new = map(gradient, TASKS)
    trace = [row["value"] for row in table(tmp_path / "whole", "scalars") if row["step"] == 4]
    wanted = [old.norm(), new.norm(), F.cosine_similarity(old, new, 0)]
    assert trace == pytest.approx([*map(float, wanted)], rel=1e-4)

    explained(tmp_path / "cut", resumes=True)
    assert events(tmp_path / "cut") == events(tmp_path / "whole")


def test_explain_blames_no_frozen_backbone_and_needs_the_short_form(tmp_path):
    explained(tmp_path, frozen=True)
    repair, cause = parts_at(tmp_path, 6, "repair"), parts_at(tmp_path, 6, "cause")
    assert (
        repair["features"] == repair["statistics"] == cause["weights"] == cause["statistics"] == 0
    )
    monitor = Monitor(None, explain=True)
    monitor.begin_task([0])
    with pytest.raises(stabgap.StabgapError, match="use observe_model"):
        monitor.observe(step=1, test=(None, [0]))
