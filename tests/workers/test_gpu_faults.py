"""A GPU's errors, in the words of torch's sources, raised on a CPU."""

import sys
from urllib.error import HTTPError

import httpx
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

import stabgap
from run_folders.commands import command, write_spec
from stabgap.errors import DataError, GpuFaultError, UnsupportedGpuError
from stabgap.evaluation.classifiers.nmc import NMC
from stabgap.gpu_faults import gpu_error, printed_gpu_fault
from stabgap.nets.backbones import hugging_face
from stabgap_workers.probe import GPU_FAULT, examine
from stabgap_workers.work import describe_failure
from support.runs import tiny

HINT = "\nCUDA kernel errors might be asynchronously reported at some other API call."
ECC = f"CUDA error: uncorrectable ECC error encountered{HINT}"
CUBLAS = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(handle)`"
CUDNN = "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"
NO_KERNEL = f"CUDA error: no kernel image is available for execution on the device{HINT}"
SPEC = tiny("training.epochs=1", "scenario.stop_after_task=1")


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def hidden_behind_a_data_error(error):
    try:
        raise error
    except Exception:
        try:
            raise DataError("cannot load it") from None
        except DataError as wrapper:
            return wrapper


def failure_of(error):
    return describe_failure(error, {"batch_size": 64}, 1)


@pytest.fixture
def card(monkeypatch):
    """A V100, as torch's build for CUDA 13 describes it."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (16 << 30, 16 << 30))


@pytest.mark.parametrize(
    "error", [torch.AcceleratorError(ECC), RuntimeError(CUBLAS), RuntimeError(CUDNN)]
)
def test_a_fault_is_the_gpus_and_is_retried_whoever_caught_it(monkeypatch, error):
    reason = f"the GPU failed ({str(error).splitlines()[0]})"
    monkeypatch.setattr(NMC, "scores", raising(error))
    with pytest.raises(GpuFaultError) as caught:
        list(stabgap.train(SPEC, device="cpu"))
    for seen in (caught.value, error, hidden_behind_a_data_error(error)):
        failure = failure_of(seen)
        assert (failure["reason"], failure["retry"], failure["code"]) == (reason, True, GPU_FAULT)
    assert "the classifier" not in failure_of(caught.value)["traceback"]
    assert str(printed_gpu_fault(f"Traceback\nRuntimeError: {error}")) == reason


def test_a_runs_own_mistakes_are_not_retried():
    failure = failure_of(torch.AcceleratorError(f"CUDA error: device-side assert triggered{HINT}"))
    assert "out of range" in failure["reason"] and not failure["retry"]
    for message in (
        "cusolver error: CUSOLVER_STATUS_INVALID_VALUE. It may appear if the input contains NaN.",
        "CUDA error: operation not permitted when stream is capturing",
        "mat1 and mat2 shapes cannot be multiplied",
    ):
        assert gpu_error(RuntimeError(message)) is None


def test_train_starts_no_run_after_a_fault_and_the_same_command_goes_on(monkeypatch, tmp_path):
    words = ("train", write_spec(tmp_path, SPEC | {"seeds": [0, 1]}), "--out", tmp_path / "runs")
    with monkeypatch.context() as patch:
        patch.setattr(NMC, "scores", raising(RuntimeError(CUBLAS)))
        said = command(*words, status=1)
    assert "it failed: the GPU failed" in said and "no other run starts" in said
    assert not (tmp_path / "runs/default-seed1").exists()
    assert "Run 2 of 2" in command(*words)


def test_a_card_without_kernels_is_told_what_to_install_before_any_data_is_read(card, monkeypatch):
    monkeypatch.setattr(torch, "ones", raising(torch.AcceleratorError(NO_KERNEL)))
    monkeypatch.setattr("stabgap.training.attempt.prepare", raising(AssertionError))
    with pytest.raises(UnsupportedGpuError) as caught:
        list(stabgap.train(SPEC, device="cpu"))
    release = torch.__version__.partition("+")[0]
    install = f"{sys.executable} -m uv pip install --torch-backend=cu126 torch=={release}+cu126 "
    assert "Tesla V100" in str(caught.value) and install in str(caught.value)
    assert not failure_of(caught.value)["retry"]
    assert examine(1) == (str(caught.value), True)
    assert printed_gpu_fault(NO_KERNEL) is None


@pytest.mark.parametrize(("found", "needs_525"), [(12020, False), (11040, True)])
def test_train_says_that_the_driver_is_too_old(monkeypatch, tmp_path, found, needs_525):
    refusal = f"The NVIDIA driver on your system is too old (found version {found}). Please update"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError(refusal)))
    words = ("train", write_spec(tmp_path, SPEC), "--out", tmp_path / "runs")
    said = command(*words, "--device", "cuda", status=1)
    assert "--torch-backend=cu126" in said and ("525 or newer" in said) == needs_525
    assert "too old" in command(*words)


def test_a_probe_finds_an_occupied_card_by_the_share_that_is_asked_for(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (6 << 30, 16 << 30))
    monkeypatch.setattr("stabgap.gpu_faults.try_computing", lambda _: None)
    problem = examine(1)
    assert "6.0 of the GPU's 16.0 GiB" in problem.reason and not problem.lasting
    assert examine(0.5) is None


def test_a_probe_finds_an_error_and_a_wrong_answer(monkeypatch):
    assert examine(0) is None
    monkeypatch.setattr(torch.nn.functional, "conv2d", raising(RuntimeError(CUDNN)))
    assert examine(0) == (f"the GPU failed ({CUDNN})", False)
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda *_: torch.zeros(1))
    assert "wrong answer" in examine(0).reason


def refused(status):
    """What the hub's client raises when the list of a model's files is refused."""
    request = httpx.Request("GET", "http://127.0.0.1")
    answer = httpx.Response(status, request=request)
    error = LocalEntryNotFoundError("it is not in the cache")
    error.__cause__ = httpx.HTTPStatusError("refused", request=request, response=answer)
    return error


def test_a_download_that_was_refused_as_too_frequent_is_tried_again(monkeypatch, tmp_path):
    for error in (refused(429), HTTPError("http://127.0.0.1", 429, "slow down", {}, None)):
        assert failure_of(hidden_behind_a_data_error(error))["retry"]
    assert not failure_of(hidden_behind_a_data_error(refused(404)))["retry"]

    statuses = [429, 429, 200, 404]

    def snapshot_download(*_, **__):
        if (status := statuses.pop(0)) != 200:
            raise refused(status)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: None)
    assert hugging_face._folder("lab/busy", None) == tmp_path
    with pytest.raises(LocalEntryNotFoundError):
        hugging_face._folder("lab/absent", None)
