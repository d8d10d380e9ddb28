"""What a run asks of the process and its devices, and what it gives back."""

import pytest
import torch

import stabgap
from stabgap.runtime import float32_math
from stabgap.training import attempt
from support.tiny_runs import events, tiny

SHORT = {"scenario.stop_after_task": 1, "training.epochs": 1}
BACKENDS = torch.backends
CUDA = (BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn)
OLDER = (
    torch.get_float32_matmul_precision,
    lambda: BACKENDS.cuda.matmul.allow_tf32,
    lambda: BACKENDS.cudnn.allow_tf32,
)


def flags():
    found = [operation.fp32_precision for operation in (*CUDA, BACKENDS.mkldnn.matmul)]
    for read in OLDER:
        try:
            found.append(read())
        except RuntimeError:
            found.append("disagrees")
    return found


WHOLE = ["ieee", "ieee", "ieee", "ieee", "highest", False, False]
ROUNDED = ["tf32", "tf32", "tf32", "ieee", "high", True, True]


@pytest.mark.parametrize(("precision", "expected"), [("fp32", WHOLE), ("tf32", ROUNDED)])
def test_tf32_is_on_only_by_choice_and_only_within_the_run(
    own_registry, monkeypatch, precision, expected
):
    monkeypatch.setattr(attempt, "precision_of", lambda *_: precision)  # as on a GPU that has both
    inside, before = [], flags()

    @stabgap.register("looks")
    class Looks(stabgap.Method):
        def before_step(self, batch):
            inside.append(flags())

    for _ in stabgap.train(tiny("looks", SHORT | {"training.precision": precision})):
        assert flags() == before
    assert inside == [expected] * 3


CALLERS = {
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "older": lambda: setattr(BACKENDS.cudnn, "allow_tf32", True),
    "newer matmul": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "newer conv": lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("caller", CALLERS)
def test_a_callers_own_precision_comes_back_even_after_an_error(caller, tf32):
    with float32_math(tf32=False):
        CALLERS[caller]()
        before = flags()
        with pytest.raises(KeyError), float32_math(tf32=tf32):
            assert flags() == (ROUNDED if tf32 else WHOLE)
            raise KeyError
        assert flags() == before


@pytest.mark.parametrize(
    ("asked", "used"), [("auto", "fp32"), ("fp32", "fp32"), ("tf32", "fp32"), ("bf16", "bf16")]
)
def test_started_says_the_precision_that_a_cpu_really_uses(asked, used):
    started = next(stabgap.train(tiny(settings={"training.precision": asked})))
    assert started.data["precision"] == used


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("gpus", [1, 0.25])
def test_a_stated_gpu_that_torch_cannot_see_fails_unless_a_device_is_given(gpus):
    spec = tiny(settings={"resources.gpus": gpus})
    with pytest.raises(stabgap.StabgapError, match=r"on a GPU, but.*reports: .") as found:
        stabgap.train(spec)
    assert torch.__version__ in str(found.value)
    assert next(stabgap.train(spec, device="cpu")).data["device"] == "cpu"
    assert next(stabgap.train(tiny(settings={"resources.gpus": "auto"}))).data["device"] == "cpu"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_slurm_granted_is_never_replaced_by_the_cpu(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    auto = tiny(settings={"resources.gpus": "auto"})
    assert next(stabgap.train(auto)).data["device"] == "cpu"
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    with pytest.raises(stabgap.StabgapError, match=r"on a GPU, but.*reports: ."):
        next(stabgap.train(auto))
    assert next(stabgap.train(tiny(settings={"resources.gpus": 0}))).data["device"] == "cpu"


def test_a_stated_gpu_fails_in_a_slurm_job_that_was_granted_none(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # the node's, for other jobs
    with pytest.raises(stabgap.StabgapError, match="Slurm granted this job no GPU"):
        next(stabgap.train(tiny(settings={"resources.gpus": 1})))


def test_trained_comes_between_training_and_analyses_and_only_there(tmp_path):
    found = events(settings=SHORT | {"analysis": ["probe"]}, artifacts=tmp_path)
    kinds = [event.kind for event in found if event.kind != "progress"]
    assert kinds[-4:] == ["artifact", "trained", "analysis", "finished"]
    assert "trained" not in [event.kind for event in events(settings=SHORT)]
