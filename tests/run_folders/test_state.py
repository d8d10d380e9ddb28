"""A run folder and the database follow the same rules, whatever happens to a run."""

import random
from pathlib import PurePosixPath

import pytest

from stabgap.runs.events import Event
from stabgap.runs.folder import RunFolder, read
from stabgap_service import tables
from stabgap_service.importing import import_folder
from stabgap_service.store import jobs
from stabgap_service.store.tokens import Holder
from support.events import claim, rows, send, started, submit

TASKS, EPOCHS = 3, 2
FAILED = ("failed", {"reason": "a bug", "traceback": "here"})


def unbroken_events(attempt):
    """Each attempt's losses and files are its own, so that it shows whose were kept."""

    def file(kind, task, epoch, ended):
        path = f"{kind}-task{task}-epoch{epoch}-{attempt:016x}.safetensors"
        place = {"task": task, "epoch": epoch, "task_end": ended}
        return "artifact", {"kind": kind, "path": path, "bytes": 0} | place

    events = [file("frozen", 1, 1, False)]
    for task in range(1, TASKS + 1):
        for epoch in range(1, EPOCHS + 1):
            loss = {"task": task, "epoch": epoch, "term": "ce", "value": float(attempt)}
            events.append(("losses", {"losses": [loss]}))
            if epoch == EPOCHS:
                events.append(file("weights", task, epoch, True))
            events.append(file("checkpoint", task, epoch, epoch == EPOCHS))
    return [*events, ("trained", {}), ("finished", {})]


def random_attempts(chance):
    """Yield each attempt's events, and all that count after it.

    An attempt resumes from one of the last two checkpoints or from none, and stops anywhere.
    """
    counted = []
    for attempt in range(1, chance.randint(2, 6)):
        saved = [n for n, (_, data) in enumerate(counted, 1) if data.get("kind") == "checkpoint"]
        usable = [n for n in saved[-2:] if counted[n - 1][1]["path"]]
        start = chance.choice([0, *usable, *usable])
        whole = unbroken_events(attempt)
        anywhere = chance.randint(start + 1, len(whole))
        in_analyses = len(whole) - 1
        new = whole[start : chance.choice([*[anywhere] * 4, in_analyses, len(whole)])]
        checkpoint = counted[start - 1][1]["path"] if start else None
        counted = counted[:start] + new
        # A checkpoint that was the third newest has been deleted, even if later ones roll back.
        saved = [n for n, (_, data) in enumerate(counted) if data.get("kind") == "checkpoint"]
        for n in saved[:-2]:
            counted[n] = ("artifact", counted[n][1] | {"path": None})
        ending = [] if new[-1][0] == "finished" else [FAILED]
        yield [started(checkpoint), *new, *ending], counted
        if ("trained", {}) in new:
            return


def expected_files(counted, keep):
    files = [data for kind, data in counted if kind == "artifact" and data["path"]]
    if ("trained", {}) in counted:
        files = [file for file in files if file["kind"] != "checkpoint"]
    if ("finished", {}) in counted:
        files = {"all": files, "last": [files[0], files[-1]], "none": []}[keep]
    return {file["path"] for file in files}


def stored(database, run_id):
    (run,) = rows(database, tables.runs, id=run_id)
    paths = [file.path for file in rows(database, tables.artifacts, run_id=run_id)]
    return {
        "status": run.status,
        "losses": [row.value for row in rows(database, tables.losses, run_id=run_id)],
        "analyses": [row.status for row in rows(database, tables.analyses, run_id=run_id)],
        "files": {PurePosixPath(path).name for path in paths},
    }


@pytest.mark.parametrize("keep", ["all", "last", "none"])
def test_both_stores_agree_after_every_attempt(site, tmp_path, keep):
    database, endings = site.database, set()
    run_ids = submit(database, keep_weights=keep, analysis=["probe"], seeds=list(range(15)))
    for seed, run_id in enumerate(run_ids):
        spec, path = rows(database, tables.runs, id=run_id)[0].spec, tmp_path / str(seed)
        with RunFolder.create(path, name="folders", variant=keep, seed=seed, spec=spec) as folder:
            for events, counted in random_attempts(random.Random(f"{keep} {seed}")):
                with database.write() as conn:
                    jobs.retry(conn, tables.runs.c.id == run_id)
                send(database, claim(database, run_id), events)
                for kind, data in events:
                    folder.append(Event(kind, data))

                live, state = stored(database, run_id), read(path).state
                # Only a folder can try a failed analysis again, from its checkpoint.
                files = state.weights_files if state.status == "succeeded" else state.files
                assert live["files"] == {file["path"] for file in files}
                assert live["files"] == expected_files(counted, keep)
                trained = ("trained", {}) in counted
                assert live["status"] == state.status == ("succeeded" if trained else "failed")
                losses = [data["losses"][0]["value"] for kind, data in counted if kind == "losses"]
                assert live["losses"] == losses
        imported_id, _ = import_folder(database, path, weights=False, holder=Holder(None, "admin"))
        assert stored(database, imported_id) == live | {"files": set()}
        endings.add((live["status"], *live["analyses"]))
    assert endings == {("succeeded",), ("succeeded", "failed"), ("failed",)}
