"""fp32 has no TF32, and follows the CPU."""

import pytest
import torch
import torch.nn.functional as F

import stabgap
from support.tiny_runs import events, rows

ONE_TASK = {"scenario.stop_after_task": 1}
ROUNDED = 5e-5
"""On these sums float32 errs by under a part in a million, and TF32 by about 300 parts."""


def error(operation, shape, device):
    a, b = torch.randn(2, *shape, device=device)
    exact = operation(a.cpu().double(), b.cpu().double())
    return float((operation(a, b).cpu() - exact).norm() / exact.norm())


@pytest.fixture
def errors_in_a_run(own_registry, device):
    """The precision that a run records, and the errors of a product and a convolution in it."""
    found = []

    @stabgap.register("rounds")
    class Rounds(stabgap.Method):
        def end_task(self, task):
            found.append(error(torch.matmul, (512, 512), device))
            found.append(error(lambda x, w: F.conv2d(x, w[..., :3, :3]), (64, 64, 16, 16), device))

    def run(precision):
        started = events("rounds", ONE_TASK | {"training.precision": precision}, device=device)[0]
        return started.data["precision"], *found

    return run


def test_fp32_is_whole_even_if_the_caller_allowed_tf32(errors_in_a_run):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        recorded, product, convolution = errors_in_a_run("fp32")
    finally:
        torch.set_float32_matmul_precision(before)
    assert recorded == "fp32" and product < ROUNDED and convolution < ROUNDED


def test_tf32_is_used_and_recorded_where_the_device_has_it(errors_in_a_run, device):
    has_it = device != "cpu" and torch.cuda.is_tf32_supported()
    recorded, product, _ = errors_in_a_run("tf32")
    assert (recorded, product > ROUNDED) == ("tf32" if has_it else "fp32", has_it)


def test_float32_training_follows_the_cpu(device):
    settings = ONE_TASK | {"training.precision": "fp32", "data.augment": "resized_crop"}
    here, on_cpu = (
        [row["value"] for row in rows(events("lwf", settings, device=name), "losses")]
        for name in (device, "cpu")
    )
    assert here and here == pytest.approx(on_cpu, rel=0.02)
