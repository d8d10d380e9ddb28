"""Each method's loss against its formula, written again one sample at a time in NumPy."""

from math import exp, log, sqrt

import numpy as np
import pytest
import torch

from stabgap.methods.losses import distillation, nca, soft_cross_entropy, unit_distance
from stabgap.methods.podnet import pooled
from stabgap.methods.task import Batch
from stabgap.nets.net import Output
from support.tiny_runs import Run

Y = [7, 8, 9, 7, 0, 5]
"""In the third of the tasks 0–3, 4–6 and 7–9: four new images, then two old ones."""
OLD, NEW = slice(0, 7), slice(7, 10)


def random(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def plain(tensor):
    return tensor.detach().double().numpy()


class Case:
    """A method in its third task, untrained, with made-up outputs."""

    def __init__(self, method, settings=None, y=Y):
        learner = Run(method, settings).learner
        for number in (1, 2, 3):
            learner.enter(number)
        self.method, self.head = learner.method, learner.net.head
        self.batch = Batch(torch.zeros(6, 1, 8, 8), torch.tensor(y), None, np.random.default_rng(0))
        self.out, self.teacher = (
            Output(
                random(seed, 6, classes).requires_grad_(),
                random(seed + 1, 6, self.head.dim),
                [random(seed + 2, 6, width, 2, 3) for width in (8, 16, 32, 32)],
            )
            for seed, classes in ((0, 10), (10, 7))
        )
        self.out.teacher = self.teacher
        self.z, self.z_star = plain(self.out.logits), plain(self.teacher.logits)
        self.h, self.h_star = plain(self.out.features), plain(self.teacher.features)

    def terms(self, loss=None):
        found = (loss or self.method.loss)(self.batch, self.out)
        return {name: term.item() for name, term in found.items()}

    def stages(self):
        return zip(map(plain, self.out.maps), map(plain, self.teacher.maps), strict=True)


def close(terms):
    return pytest.approx(terms, rel=1e-5, abs=1e-6)


def softmax(z):
    return np.exp(z) / np.exp(z).sum()


def unit(v):
    return v / sqrt((v * v).sum())


def ce(z, y=Y):
    return np.mean([-log(softmax(row)[label]) for row, label in zip(z, y, strict=True)])


def kd(case, columns):
    pairs = zip(case.z_star[:, columns] / 2, case.z[:, columns] / 2, strict=True)
    return 4 * np.mean([(softmax(t) * np.log(softmax(t) / softmax(s))).sum() for t, s in pairs])


def tkd(case):
    return kd(case, slice(0, 4)) + kd(case, slice(4, 7))


def flat(case):
    return np.mean([1 - unit(a) @ unit(b) for a, b in zip(case.h, case.h_star, strict=True)])


def nca_by_hand(z):
    return np.mean(
        [
            -row[g] + log(exp(row.max()) + np.exp(np.delete(row, g)).sum())
            for row, g in zip(z, Y, strict=True)
        ]
    )


@pytest.mark.parametrize("method", ["finetune", "joint", "retrain", "er", "exploit"])
def test_plain_cross_entropy(method):
    case = Case(method)
    assert case.terms() == close({"ce": ce(case.z)})


def test_lwf():
    case = Case("lwf", {"method.strength": 3, "training.softmax": "seen"})
    expected = {"ce": ce(case.z), "kd": 3 * tkd(case)}
    assert case.terms() == close(expected)
    case.out.logits = case.out.logits + torch.tensor([0] * 4 + [5] * 3 + [0] * 3)
    assert case.terms()["kd"] == close(expected["kd"])


def test_icarl():
    case = Case("icarl")
    assert case.terms() == close({"ce": ce(case.z), "kd": 0.25 * kd(case, OLD)})


@pytest.mark.parametrize("method", ["wa", "bic"])
def test_blended_distillation(method):
    case = Case(method)
    pairs = zip(case.z_star / 2, case.z[:, OLD] / 2, strict=True)
    sce = np.mean([-(softmax(t) * np.log(softmax(s))).sum() for t, s in pairs])
    assert case.terms() == close({"ce": 0.3 * ce(case.z), "kd": 0.7 * sce})


def test_ssil_keeps_its_softmaxes_apart():
    case = Case("ssil", {"method.replay_batch_size": 2})
    case.batch.parts = {"stream": 4, "replay": 2}
    separate = (4 * ce(case.z[:4, NEW], [0, 1, 2, 0]) + 2 * ce(case.z[4:, OLD], [0, 5])) / 6
    expected = close({"ce": separate, "kd": tkd(case)})
    assert case.terms() == expected
    (slope,) = torch.autograd.grad(case.method.loss(case.batch, case.out)["ce"], case.out.logits)
    assert not slope[:4, OLD].any() and not slope[4:, NEW].any()
    assert slope[:4, NEW].all() and slope[4:, OLD].all()
    case.out.logits = case.out.logits + torch.tensor([0] * 7 + [5] * 3)
    assert case.terms() == expected


def test_ewc_penalty_and_its_gradient():
    case = Case("ewc", {"method.strength": 6, "training.softmax": "seen"})
    method, parameters = case.method, list(case.method.net.extractor.parameters())
    method.fisher.copy_(random(0, len(method.fisher)).abs())
    assert case.terms()["ewc"] == 0
    drift = random(1, len(method.fisher)) / 10
    method.anchor.sub_(drift)
    fisher, drift = plain(method.fisher), plain(drift)
    assert case.terms() == close({"ce": ce(case.z), "ewc": 3 * (fisher * drift**2).sum()})
    slopes = torch.autograd.grad(method.loss(case.batch, case.out)["ewc"], parameters)
    slope = np.concatenate([plain(part).ravel() for part in slopes])
    np.testing.assert_allclose(slope, 6 * fisher * drift, atol=1e-5)


@pytest.mark.parametrize("method", ["lucir", "aanet"])
@pytest.mark.parametrize(("negatives", "ranked"), [(2, 2), (9, 3)])
def test_lucir(method, negatives, ranked):
    case = Case(method, {"method.negatives": negatives})
    rows, hinges = plain(torch.cat(list(case.head.weights))), []
    with torch.no_grad():
        case.head.scale.fill_(7)  # the margin is on unscaled cosines
    for h, label in zip(case.h[4:], Y[4:], strict=True):
        cosines = [unit(h) @ unit(row) for row in rows]
        hinges += [max(0, 0.5 - cosines[label] + c) for c in sorted(cosines[NEW])[-ranked:]]
    features = 5 * sqrt(7 / 3) * flat(case)
    assert case.terms() == close(
        {"ce": ce(case.z), "features": features, "margin": np.mean(hinges)}
    )


def test_lucir_has_no_margin_without_old_images():
    assert Case("lucir", y=[7, 8, 9, 7, 8, 9]).terms()["margin"] == 0


def test_podnet():
    def v(maps):
        return unit(np.concatenate([(maps**2).sum(2).ravel(), (maps**2).sum(1).ravel()]))

    case, weight = Case("podnet"), sqrt(10 / 3)
    spatial = [[np.linalg.norm(v(a[n]) - v(b[n])) for n in range(6)] for a, b in case.stages()]
    expected = {"spatial": 3 * weight * np.mean(spatial), "flat": weight * flat(case)}
    assert case.terms() == close({"nca": nca_by_hand(case.z)} | expected)
    case.out.maps = [3 * maps for maps in case.out.maps]
    assert case.terms()["spatial"] == close(expected["spatial"])


def test_afc():
    case, stages, start = Case("afc"), [], 0
    importance = plain(case.method.importance.copy_(random(0, 88).abs()))
    for a, b in case.stages():
        drifts = [
            importance[start + c] * np.linalg.norm(unit(a[n, c] ** 2) - unit(b[n, c] ** 2))
            for n, c in np.ndindex(a.shape[:2])
        ]
        stages.append(np.mean(drifts))
        start += a.shape[1]
    channels = 4 * sqrt(10 / 3) * np.mean(stages)
    assert case.terms() == close({"nca": nca_by_hand(case.z), "channels": channels})


@pytest.mark.parametrize("method", ["der", "pder"])
def test_der(method):
    case = Case(method)
    auxiliary = case.h[:, -32:] @ plain(case.method.auxiliary.weight).T
    assert auxiliary.shape == (6, 4)
    assert case.terms() == close({"ce": ce(case.z), "auxiliary": ce(auxiliary, [1, 2, 3, 1, 0, 0])})
    _, balance = case.method.phases(case.method.task)
    assert case.terms(balance.loss) == close({"ce": ce(case.z / 5)})


def test_exploit_has_a_softmax_over_the_new_rows_alone():
    case = Case("exploit", y=[7, 8, 9, 7, 8, 9])
    (phase,) = case.method.phases(case.method.task)
    assert case.terms(phase.loss) == close({"ce": ce(case.z[:, NEW], [0, 1, 2] * 2)})


@pytest.mark.parametrize(("alpha", "beta"), [(0.3, 0.5), (0, 0)])
def test_derpp_compares_the_stored_columns_only(alpha, beta):
    case = Case("derpp", {"method.alpha": alpha, "method.beta": beta})
    method = case.method
    method.logits.copy_(random(5, 200, 10))
    method.covered[3, :4] = method.covered[8, :7] = 1
    case.batch.parts = {"stream": 2, "dark": 2, "replay": 2}
    case.batch.arrays = {"read": torch.tensor([3, 8])}
    stored = plain(method.logits)
    errors = np.concatenate([case.z[2, :4] - stored[3, :4], case.z[3, :7] - stored[8, :7]])
    assert case.terms() == close(
        {
            "ce": ce(case.z[:2], Y[:2]),
            "logits": alpha * np.mean(errors**2),
            "replay": beta * ce(case.z[4:], Y[4:]),
        }
    )


def test_cutmix_weighs_each_label_by_its_pixels():
    case, shares = Case("gdumb", {"method.cutmix": 1}), set()
    for _ in range(20):
        case.batch.x = torch.arange(6.0).view(6, 1, 1, 1).repeat(1, 1, 8, 8)
        case.method.before_step(case.batch)
        images = plain(case.batch.x)
        (share,) = {(image == n).mean() for n, image in enumerate(images)}
        pasted = [Y[int(max(image.flat, key=lambda v: v != n))] for n, image in enumerate(images)]
        assert case.terms() == close({"ce": share * ce(case.z) + (1 - share) * ce(case.z, pasted)})
        shares.add(share)
    assert len(shares) > 8


@pytest.mark.parametrize(
    ("method", "terms"),
    [
        ("lwf", ["kd"]),
        ("ssil", ["kd"]),
        ("icarl", ["kd"]),
        ("lucir", ["features"]),
        ("aanet", ["features"]),
        ("podnet", ["spatial", "flat"]),
        ("afc", ["channels"]),
    ],
)
def test_distillation_is_zero_with_finite_gradients_while_the_student_is_the_teacher(method, terms):
    run = Run(method).begin(2)
    batch, out = run.forward()
    loss = run.method.loss(batch, out)
    assert [loss[term].item() for term in terms] == pytest.approx([0] * len(terms), abs=1e-5)
    # The teacher rounds differently, and only a distance of exactly 0 could give a NaN.
    out.teacher.features, out.teacher.maps = out.features.detach(), [m.detach() for m in out.maps]
    sum(run.method.loss(batch, out).values()).backward()
    assert all(p.grad.isfinite().all() for p in run.net.extractor.parameters())


def test_soft_cross_entropy_of_equals_has_a_value_and_no_gradient():
    logits = random(0, 4, 5).requires_grad_()
    loss = soft_cross_entropy(logits, logits.detach(), 2)
    assert loss > 1
    assert torch.autograd.grad(loss, logits)[0].abs().max() < 1e-7


def test_values_small_enough_to_work_on_paper():
    student, teacher = torch.zeros(1, 2), torch.tensor([[2 * log(3), 0]])
    assert distillation(student, teacher, 2).item() == close(3 * log(1.5) + log(0.5))
    # A correct sample gives plain cross-entropy; a wrong one counts the top score twice.
    logits = torch.tensor([[log(3), 0]])
    assert nca(logits, torch.tensor([0])).item() == close(log(4 / 3))
    assert nca(logits, torch.tensor([1])).item() == close(log(6))
    assert pooled(torch.tensor([[[[1.0, 2], [3, 4]]]])).tolist() == [[5, 25, 10, 20]]
    assert unit_distance(torch.tensor([2.0, 0]), torch.tensor([0, 5.0])).item() == close(sqrt(2))
