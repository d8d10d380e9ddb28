"""The precision that each generation of card gets."""

import pytest

import stabgap
from support.pretend_cuda import pretend_cuda
from support.tiny_runs import artifacts, events, rows

H100, T4, P100 = (9, 0), (7, 5), (6, 0)
ONE_TASK = {"scenario.stop_after_task": 1, "training.epochs": 1}


@pytest.mark.parametrize(
    ("capability", "asked", "used"),
    [(H100, "auto", "bf16"), (T4, "auto", "fp16"), (P100, "auto", "fp32"), (T4, "tf32", "fp32")],
)
def test_a_card_trains_in_its_precision_and_exports_it(capability, asked, used, tmp_path):
    with pretend_cuda(capability=capability):
        settings = ONE_TASK | {"training.precision": asked}
        found = events(settings=settings, device="cuda", artifacts=tmp_path)
        file = tmp_path / artifacts(found, "weights")[0]["path"]
        assert found[0].data["precision"] == stabgap.load(file, "cuda")._net.precision == used
    assert rows(found, "metrics", classifier="nmc")[-1]["acc"] > 0.7
    assert stabgap.load(file)._net.precision == "fp32"
