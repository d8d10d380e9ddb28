"""A step reuses the pages that the step before it freed."""

import platform
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

import stabgap
from support.tiny_runs import events, tiny


def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    blocks = [b"x" * (4 << 20) for _ in range(50)]
    del blocks
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_a_thread_keeps_its_freed_memory_as_the_main_one_does():
    events("finetune", {})
    with ThreadPoolExecutor(1) as thread:
        _, *later = [thread.submit(faults_of_a_step).result() for _ in range(4)]
    block = (4 << 20) // resource.getpagesize()
    assert max(later) < block


def test_without_speedups_the_allocator_is_left_alone(monkeypatch):
    """The settings cannot be undone, so an earlier test may have made them in this process."""
    calls = []
    monkeypatch.setattr("stabgap.training.run.keep_freed_memory", lambda: calls.append("tuned"))
    for speedups, expected in ((False, []), (True, ["tuned"])):
        next(stabgap.train(tiny(settings={"training.speedups": speedups})))
        assert calls == expected
