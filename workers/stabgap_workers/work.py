"""One job on the device that a slot was granted, with its events put in the outbox."""

import os
from dataclasses import replace
from functools import cache

from stabgap import stored_code
from stabgap.data.cache import cache_folder
from stabgap.data.source import data_root_of
from stabgap.events import Event, log, typed
from stabgap.training.devices import default_device, limit_memory, require_gpu
from stabgap.training.job import Job
from stabgap.training.run import execute
from stabgap_workers import failures
from stabgap_workers.outbox import Outbox
from stabgap_workers.text import storable


def work(job: Job, outbox: Outbox, gpus: float, *, fake_gpus: bool) -> Event:
    """Returns the last event, `finished` or `failed`, for the slot to send once it is free."""
    paused = job.until_task is not None
    try:
        if gpus and not fake_gpus:
            require_gpu(gpus)
        # An actor granted no GPU still sees them all, so the grant decides.
        device = default_device() if gpus else "cpu"
        limit_memory(device, gpus)
        root = str(data_root_of(os.environ.get("STABGAP_DATA_ROOT") or job.data_root))
        plugins = [*job.plugins, *(_installed(job.code) if job.code else ())]
        for event in execute(replace(job, device=device, data_root=root, plugins=plugins)):
            if event.kind == "log":
                outbox.put("log", event.data | {"message": storable(event.data["message"])})
            elif event.kind == "finished":
                paused = False
            else:
                outbox.put(event.kind, event.data)
            if event.kind == "started":
                outbox.put("log", _whereabouts(event).data)
    except BaseException as error:  # a plug-in may even call sys.exit
        return typed("failed", failures.describe(error, job.spec["training"]["batch_size"], gpus))
    return Event("finished", {"paused": paused})


@cache  # the dispatcher gives a slot no other code
def _installed(code: bytes) -> list[str]:
    """In a folder named by its content, since a killed slot cannot remove one of its own."""
    folder = cache_folder() / "code" / stored_code.digest(stored_code.unpack(code))
    return stored_code.install(code, folder)


def _whereabouts(started: Event) -> Event:
    node, device, threads = (started.data[key] for key in ("node", "device", "threads"))
    return log(f"Running on {node} (process {os.getpid()}), {device}, {threads} threads.")
