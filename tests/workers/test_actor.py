import threading

import pytest
import torch

from stabgap import heartbeat
from stabgap.resolve.runs import resolve_one
from stabgap.training.job import Job
from stabgap_workers import work
from stabgap_workers.actor import Outbox, Slot
from stabgap_workers.text import storable
from support.processes import until
from support.runs import tiny


def test_a_full_outbox_pauses_without_looking_stalled():
    outbox = Outbox(capacity=2)
    writer = threading.Thread(target=lambda: [outbox.put("log", {}) for _ in range(3)])
    before = heartbeat.count()
    writer.start()
    until(lambda: heartbeat.count() > before + 3)
    assert writer.is_alive()
    assert [event[0] for event in outbox.after(0, wait=0)] == [1, 2]
    outbox.after(1, wait=0)
    writer.join()
    assert [event[0] for event in outbox.after(1, wait=0)] == [2, 3]


def test_repeated_and_late_calls_start_a_job_once():
    slot, job = Slot(gpus=0), Job(resolve_one(tiny()).model_dump(mode="json"), threads=1)

    def drain(fence):
        until(lambda: (got := slot.pull(fence, 0, job).events) and got[-1][1] == "finished")
        return [kind for _, kind, _ in slot.pull(fence, 0, job).events]

    assert drain("first").count("started") == 1
    assert slot.pull("stranger", 0) is None
    assert drain("second").count("started") == 1
    assert slot.pull("first", 0, job) is None


def last_event(slot, spec):
    job = Job(resolve_one(spec).model_dump(mode="json"), threads=1)
    until(lambda: (got := slot.pull("a", 0, job).events) and got[-1][1] in ("finished", "failed"))
    return slot.pull("a", 0).events[-1][1:]


@pytest.mark.parametrize("asked", [1, "auto"])
def test_a_granted_gpu_that_torch_cannot_use_fails_the_run_with_the_remedy(monkeypatch, asked):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    spec = tiny(f"resources.gpus={asked}", "scenario.stop_after_task=1")
    kind, data = last_event(Slot(gpus=1), spec)
    assert kind == "failed"
    assert "CUDA 12.2, too old" in data["reason"] and not data["retry"]
    assert "--torch-backend=cu126" in data["reason"]
    assert last_event(Slot(gpus=1, fake_gpus=True), spec)[0] == "finished"


def test_a_slots_jobs_all_run_in_one_thread(monkeypatch):
    threads = []
    monkeypatch.setattr(work, "execute", lambda _: threads.append(threading.current_thread()) or [])
    slot, job = Slot(gpus=0), Job(resolve_one(tiny()).model_dump(mode="json"))
    for fence in "ab":
        until(lambda fence=fence: slot.pull(fence, 0, job).events)
    assert threads[0] is threads[1]


@pytest.mark.parametrize("gpu", ["cuda", "mps"])
@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_a_job_gets_the_granted_gpu_and_that_share_of_its_memory(monkeypatch, gpu, share):
    devices, limits = [], []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu == "cuda")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: gpu == "mps")
    monkeypatch.setattr(getattr(torch, gpu), "set_per_process_memory_fraction", limits.append)
    monkeypatch.setattr(work, "execute", lambda job: devices.append(job.device) or [])
    assert last_event(Slot(gpus=share), tiny(f"resources.gpus={share}"))[0] == "finished"
    assert (devices, limits) == ([gpu if share else "cpu"], [0.25] if share == 0.25 else [])


@pytest.mark.parametrize(
    ("share", "reserved", "retry"), [(0.25, 95, True), (1, 40, True), (1, 95, False)]
)
def test_running_out_of_gpu_memory_is_retried_where_a_neighbour_may_be_why(
    monkeypatch, share, reserved, retry
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1, 100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: reserved)
    error = torch.OutOfMemoryError("CUDA out of memory")
    failure = work.describe_failure(error, {"batch_size": 512}, share)
    assert failure["retry"] is retry
    assert f"before or between tasks, with resources.gpus={share}" in failure["reason"]
    assert ("code" in failure) == (reserved == 40)


def test_text_is_made_storable_and_loses_passwords():
    assert storable("s3://key:secret@bucket \0 \ud800") == "s3://key:***@bucket \\0 \\ud800"
