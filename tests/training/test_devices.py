"""The GPU path: what the CPU can show of it. The rest is in tests/gpu."""

import pytest
import torch
from PIL import Image
from torch import nn

import stabgap
from stabgap import Draw, runtime
from stabgap.data.task_stream import prepare
from stabgap.nets.backbones.zoo import AdaptivePool, Vgg11, pool_by_products
from stabgap.resolve.runs import resolve_one
from stabgap.training import progress
from support.tiny_runs import CPU, Run, events, messages, rows, tiny

BF16 = {"training.precision": "bf16"}


def losses(found):
    return [row["value"] for row in rows(found, "losses")]


@pytest.mark.parametrize("method", ["lucir", "aanet", "afc", "podnet", "der", "derpp", "ewc"])
def test_bf16_runs_the_backbone_in_it_and_keeps_weights_and_scores_in_float32(method):
    run = Run(method, BF16).through(2)
    _, out = run.forward()
    assert out.maps[0].dtype == torch.bfloat16
    assert out.features.dtype == out.logits.dtype == torch.float32
    assert {p.dtype for p in run.method.parameters()} == {torch.float32}
    exact = losses(Run(method).through(1).events)
    assert losses(run.events)[: len(exact)] == pytest.approx(exact, rel=0.05)


def test_auto_precision_is_float32_on_a_cpu():
    assert Run().begin(1).forward()[1].maps[0].dtype == torch.float32


@pytest.mark.parametrize("method", ["finetune", "aanet", "der", "retrain"])
def test_inputs_kernels_and_maps_are_channels_last(method):
    run = Run(method, {"data.mean": [0.3] * 3, "data.augment": "crop_flip"}).through(2)
    batch, out = run.forward()
    kernels = [m.weight for m in run.net.modules() if isinstance(m, nn.Conv2d)]
    for tensor in (batch.x, *kernels, *out.maps):
        assert tensor.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("augment", ["none", "crop_flip", "resized_crop"])
def test_making_a_batch_does_not_wait_for_the_device(augment):
    # The meta device raises at any attempt to read a value.
    task = Run(settings={"data.augment": augment}, device=torch.device("meta")).begin(1).task
    batch = next(task.batches([Draw(task.data[:5])]))
    assert batch.x.is_meta and batch.y.is_meta and batch.x.shape == (5, 1, 8, 8)


@pytest.mark.parametrize("strict", [False, True])
def test_the_spec_sets_strict_determinism_for_the_run_alone(own_registry, monkeypatch, strict):
    def flags():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark

    @stabgap.register("looks")
    class Looks(stabgap.Method):
        def after_step(self, batch, out):
            inside.add(flags())

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    inside, before = set(), flags()
    between = {flags() for _ in stabgap.train(tiny("looks", {"training.deterministic": strict}))}
    assert inside == {(strict, not strict)}
    assert between == {before}


@pytest.mark.parametrize(
    ("gpus", "apple", "expected", "usable", "threads"),
    [
        (0, False, "cpu", ["cpu"], 4),
        (0, True, "mps", ["cpu", "mps"], 16),
        (2, False, "cuda", ["cpu", "cuda", "cuda:0", "cuda:1"], 12),
    ],
)
def test_the_default_device_and_its_threads(monkeypatch, gpus, apple, expected, usable, threads):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)
    monkeypatch.setattr(runtime.resource_limits, "cpus", lambda: 24)
    assert (runtime.default_device(), runtime.usable_devices()) == (expected, usable)
    assert runtime.default_threads(expected, 4) == threads


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (7, 7), (10, 14)], ids=str)
def test_pooling_by_products_is_torchs_adaptive_pooling(shape):
    maps, direction = torch.randn(2, 3, *shape, requires_grad=True), torch.randn(2, 3, 7, 7)
    by_products, by_torch = pool_by_products(maps, 7), nn.AdaptiveAvgPool2d(7)(maps)
    torch.testing.assert_close(by_products, by_torch)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, maps, direction) for y in (by_products, by_torch))
    )


def test_vgg_pools_in_a_way_that_every_device_has():
    config = resolve_one({"data": "cifar10", "model": "vgg11"}).model
    with torch.device("meta"):
        (model,) = Vgg11(config).build(3, (32, 32))
    assert type(model.avgpool) is AdaptivePool


@pytest.mark.parametrize(
    ("waited", "data", "advice"),
    [
        (20, {}, None),
        (60, {}, "or set data.loading: prescaled, or copy the images to a local disk."),
        (60, {"loading": "stream"}, "or set data.loading: auto"),
        (60, {"loading": "prescaled", "randaugment": True}, "disk, or do without data.randaugment"),
    ],
)
def test_the_log_says_what_to_do_when_images_are_the_bottleneck(waited, data, advice, tmp_path):
    for number, file in enumerate(
        tmp_path / f"{label}/{n}.png" for label in "ab" for n in range(5)
    ):
        file.parent.mkdir(exist_ok=True)
        Image.new("RGB", (16, 16), (20 * number, 0, 0)).save(file)
    source = {"name": "image_folder", "path": str(tmp_path), "size": 8} | data
    spec = resolve_one({"data": source, "scenario": {"sizes": [2]}, "model": "small"})
    timed = progress.Progress([1, 1], prepare(spec, tmp_path, CPU))
    timed.begin_task(2)
    timed.seconds = {"train": 70, "eval": 30, "data": waited}
    said = messages(timed.advice_on_waiting())
    assert len(said) == bool(advice)
    for message in said:
        assert message.startswith("Task 2 spent 60% of its time (60 s) waiting for images.")
        assert advice in message


def test_a_run_that_waited_for_images_logs_that_advice(monkeypatch):
    monkeypatch.setattr(progress, "_NOTABLE_WAIT_SECONDS", 1e-9)
    monkeypatch.setattr(progress, "_NOTABLE_WAIT_SHARE", 0)
    said = messages(events(settings={"data.randaugment": True}))
    assert sum("do without data.randaugment" in message for message in said) == 3
