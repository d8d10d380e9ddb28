"""Which precision a run gets and keeps, and fp16's loss scale. See also tests/pretend_cuda."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import stabgap
from stabgap import runtime
from stabgap.nets.loss_scale import LossScale
from stabgap.nets.net import Backbone
from stabgap.resolve.runs import resolve_one
from stabgap.runs.folder import read
from stabgap.training import run as running
from support.tiny_runs import CPU, ROOT, Run, artifacts, messages, tables, tiny

SHORT = {"scenario.stop_after_task": 2, "training.epochs": 1, "data.train_per_class": 8}
FP16 = {"training.precision": "fp16"}


@pytest.fixture
def cpu_has_bf16(monkeypatch):
    """Sets whether the CPU has it."""
    return lambda has: monkeypatch.setattr(runtime, "cpu_has_bf16", lambda: has)


@pytest.fixture
def every_backbone_gains(monkeypatch):
    monkeypatch.setattr(Backbone, "gains_from_bf16", True)


def test_the_tests_see_no_bf16_on_any_cpu():
    assert not runtime.cpu_has_bf16()


@pytest.mark.parametrize(
    ("backbone", "with_bf16"),
    [
        *(("resnet32", "bf16"), ("resnet18", "bf16"), ("resnet18_slim", "bf16")),
        *(("small", "fp32"), ("mlp", "fp32"), ("mobilenet_v2", "fp32")),
        *(("timm/vit_tiny_patch16_224", "bf16"), ("timm/convnext_tiny", "bf16")),
        *(("timm/mobilenetv2_100", "fp32"), ("timm/efficientnet_b0.ra_in1k", "fp32")),
        ("timm/tf_efficientnet_b0_ns", "fp32"),  # an older name
    ],
)
def test_auto_takes_bf16_where_the_cpu_has_it_and_the_backbone_gains(
    cpu_has_bf16, backbone, with_bf16
):
    spec = resolve_one({"data": "digits", "model": backbone})
    for has, expected in ((True, with_bf16), (False, "fp32")):
        cpu_has_bf16(has)
        assert runtime.precision_of(spec, CPU) == expected


@pytest.mark.slow
def test_outside_the_tests_a_resnet_learns_in_the_precision_that_this_cpu_has(tmp_path):
    spec = tiny(settings={"model.backbone": "resnet32", "model.width": None, "training.lr": 0.01})
    spec["scenario"]["stop_after_task"] = 1
    program = "import sys, stabgap; list(stabgap.train(sys.argv[1], out=sys.argv[2]))"
    unlimited = {key: value for key, value in os.environ.items() if key != "ONEDNN_MAX_CPU_ISA"}
    subprocess.run(
        [sys.executable, "-c", program, json.dumps(spec), tmp_path], env=unlimited, check=True
    )
    (folder,) = tmp_path.iterdir()
    assert precisions(folder) == ["bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"]
    assert max(row["acc"] for row in read(folder).last_task_end) > 0.5


def test_without_its_kernels_a_cpu_rounds_bf16_as_hardware_does():
    x, kernel = (torch.randn(4, 8, 3, 3).bfloat16().requires_grad_() for _ in range(2))
    with runtime.half_math(CPU, "bf16"):
        maps = F.conv2d(x, kernel, padding=1)
        found = (maps, *torch.autograd.grad(maps, (x, kernel), maps))
    exact = F.conv2d(x.float(), kernel.float(), padding=1).bfloat16()
    expected = (exact, *torch.autograd.grad(exact, (x, kernel), exact))
    assert all(t.dtype == torch.bfloat16 for t in found) and all(map(torch.equal, found, expected))


# Keeping it


def train(out, seed=0):
    return stabgap.train(
        tiny(settings=SHORT | {"seeds": [seed], "training.checkpoint_seconds": 0}), out=out
    )


def precisions(folder):
    return [attempt.started["precision"] for attempt in read(folder).attempts]


@pytest.mark.usefixtures("every_backbone_gains")
@pytest.mark.parametrize("first", ["bf16", "fp32"])
def test_a_resume_and_a_later_seed_keep_the_first_precision(cpu_has_bf16, tmp_path, first):
    cpu_has_bf16(first == "bf16")
    whole = list(train(tmp_path / "whole"))
    cut, stopping = [], train(tmp_path / "cut")
    while not artifacts(cut, "checkpoint"):
        cut.append(next(stopping))
    stopping.close()

    cpu_has_bf16(first != "bf16")
    resumed, _ = list(train(tmp_path / "cut")), list(train(tmp_path / "cut", seed=1))
    assert tables(cut + resumed) == tables(whole)
    assert any(message.startswith(f"It keeps {first},") for message in messages(resumed))
    assert [precisions(f) for f in sorted(tmp_path.glob("cut/*"))] == [[first, first], [first]]


@pytest.mark.usefixtures("every_backbone_gains")
def test_seeds_that_start_at_once_on_unlike_machines_share_one(cpu_has_bf16, tmp_path, monkeypatch):
    def overtaken(job):
        """Seed 1 starts elsewhere after this run has chosen, and before it has said so."""
        monkeypatch.setattr(running, "execute", execute)
        for event in execute(job):
            cpu_has_bf16(False)
            next(train(tmp_path, seed=1))
            cpu_has_bf16(True)
            assert event.data["precision"] == "bf16"
            yield event

    execute = running.execute
    monkeypatch.setattr(running, "execute", overtaken)
    cpu_has_bf16(True)
    assert list(train(tmp_path))[-1].kind == "finished"
    assert [precisions(folder) for folder in sorted(tmp_path.iterdir())] == [["fp32"], ["fp32"]]


@pytest.mark.usefixtures("every_backbone_gains")
def test_a_folder_of_the_last_release_goes_on_in_fp32(cpu_has_bf16, tmp_path):
    runs = shutil.copytree(ROOT / "tests/run_folders/format-1", tmp_path / "runs")
    posted = read(runs / "default-seed1").header.posted
    cpu_has_bf16(True)
    for seed in (1, 7):
        found = stabgap.train(posted | {"seeds": [seed]}, out=runs)
        assert next(e for e in found if e.kind == "started").data["precision"] == "fp32"
        found.close()


# The loss scale


@pytest.mark.parametrize("size", [1e-9, 1, 1e4])
def test_gradients_in_fp16_are_true_whether_they_would_underflow_or_overflow(size):
    weight, unused = (torch.ones(3, requires_grad=True) for _ in range(2))
    scale, loss = LossScale(needed=True), weight.half().float().sum() * size
    expected = torch.full((3,), float(size))

    with torch.no_grad():  # as an evaluation asks
        gradient, none = scale.grad(loss, [weight, unused])
    assert torch.allclose(gradient, expected, rtol=1e-3, atol=0) and not none.any()
    assert scale == LossScale(needed=True)

    weight.grad = expected.clone()
    scale.backward(loss, [weight, unused])
    assert torch.allclose(weight.grad, 2 * expected, rtol=1e-3, atol=0) and unused.grad is None
    assert scale.scale == {1e-9: 2**16, 1: 2**12, 1e4: 1}[size]


def test_the_scale_doubles_after_200_steps_and_gives_up_on_a_diverged_loss():
    weight, scale = torch.ones(1, requires_grad=True), LossScale(needed=True, scale=4)
    for _ in range(200):
        scale.backward(weight.half().float().sum(), [weight])
    assert scale.scale == 8
    scale.backward(weight.sum() * torch.inf, [weight])
    assert weight.grad.isinf().all()


@pytest.mark.parametrize(
    ("method", "settings"),
    [(name, {}) for name in ("si", "ewc", "mas", "agem", "gem", "mir", "sgm")]
    # Several proxies start from k-means, whose clusters a last digit can change.
    + [("afc", {"model.proxies": 1})]
    + [("finetune", {"training.optimizer": "sam", "training.clip_norm": 1})],
)
def test_methods_that_read_or_replace_gradients_follow_fp32(method, settings):
    settings = SHORT | settings | {"training.lr": 0.01}
    exact, half = (Run(method, settings | more).through(2).method for more in ({}, FP16))
    for (name, expected), found in zip(
        exact.state_dict().items(), half.state_dict().values(), strict=True
    ):
        error = (found - expected).float().norm()
        assert error <= 0.1 * expected.float().norm() + 1e-6, name


def test_a_checkpoint_holds_the_scale():
    run, resumed = Run(settings=SHORT | FP16).through(1), Run(settings=SHORT | FP16)
    resumed.load_state_dict(*run.state_dict())
    assert resumed.net.loss_scale == run.net.loss_scale != LossScale(needed=True)
