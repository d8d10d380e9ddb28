import threading

from stabgap import pulse
from stabgap.resolve.runs import resolve_one
from stabgap.training.job import Job
from stabgap_workers.actor import Slot
from stabgap_workers.outbox import Outbox
from stabgap_workers.text import storable
from support.processes import until
from support.runs import tiny


def test_a_full_outbox_pauses_without_looking_stalled():
    outbox = Outbox(capacity=2)
    writer = threading.Thread(target=lambda: [outbox.put("log", {}) for _ in range(3)])
    before = pulse.count()
    writer.start()
    until(lambda: pulse.count() > before + 3)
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


def test_text_is_made_storable_and_loses_passwords():
    assert storable("s3://key:secret@bucket \0 \ud800") == "s3://key:***@bucket \\0 \\ud800"
