"""An actor trains one job after another on its share of the GPU."""

import pytest
import torch

from stabgap.resolve.runs import resolve_one
from stabgap.runs.events import Event
from stabgap.training.job import Job
from support.tiny_runs import attempt, tables, tiny

pytest.importorskip("psutil")
from stabgap_workers.actor import Slot

SETTINGS = {"training.deterministic": True, "scenario.stop_after_task": 2}


def pull_all(slot, fence, job):
    found = []
    while not found or found[-1].kind not in ("finished", "failed"):
        found += [Event(*event[1:]) for event in slot.pull(fence, len(found), job).events]
    return found


@pytest.mark.usefixtures("whole_memory_afterwards")
def test_each_job_gives_the_rows_of_a_run_in_this_process(device):
    slot = Slot(gpus=0 if device == "cpu" else 0.5)
    for method in ("lwf", "derpp"):
        spec = tiny(method, SETTINGS)
        found = pull_all(slot, method, Job(resolve_one(spec).model_dump(mode="json"), threads=1))
        assert found[-1].kind == "finished", found[-1].data["traceback"]
        assert (found[0].data["device"] == "cpu") == (device == "cpu")
        assert tables(found)["metrics"] and tables(found) == tables(attempt(spec, device=device))
    assert device == "cpu" or torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.5)
