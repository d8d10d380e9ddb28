"""Run this to store folders of a new format. Those of a released one are never remade."""

from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np

from stabgap import Monitor
from stabgap.runs.events import Event
from stabgap.runs.folder import RunFolder, read
from stabgap.runs.schema import FORMAT, new_identity, read_lines
from stabgap.training.planning import plan
from stabgap.training.run import train_in_folder

OUT = Path(__file__).with_name(f"format-{FORMAT}")
SPEC = {
    "data": {"name": "digits", "train_per_class": 16, "test_per_class": 4},
    "scenario": {"tasks": 2},
    "model": {"backbone": "small", "width": 2},
    "memory": {"per_class": 2},
    "training": {"epochs": 2, "batch_size": 64, "checkpoint_seconds": 0},
    "evaluation": {"metrics": ["ece"], "explain": True},
    "analysis": ["probe", "cka", "tsne"],
    "analysis_options": {"cka_passes": 1, "tsne_classes": 2, "tsne_images": 4},
    "resources": {"cpus": 1},
    "seeds": [0, 1],
}


def train(run, until=None):
    """Stop at the first event of this kind in task 2's second epoch."""
    with closing(train_in_folder(run, Path(), "cpu")) as events:
        for event in events:
            if event.kind == until and any(
                (row["task"], row["epoch"]) == (2, 2) for row in event.data[until]
            ):
                return


def main():
    OUT.mkdir()
    finished, unfinished = plan(SPEC, OUT, Path())
    train(unfinished, until="losses")
    train(finished, until="losses")
    with RunFolder(finished.path) as folder:
        folder.resume(read(finished.path))
        folder.fail(MemoryError("out of memory"))
    train(finished)

    # As a bundle has it: the rows until the first task's end, and the experiment's edited fields.
    history = read(finished.path)
    edited = {"seed": 2, "spec": history.header.spec | {"seeds": [2]}, "index": 2}
    edited |= {"tags": ["paper"], "notes": "For table 2."}
    with RunFolder(OUT / "halved") as folder:
        folder.begin(history.header.model_copy(update=new_identity() | edited))
        for line in read_lines(history.path, history.header):
            if line.event.kind != "artifact":
                folder.append(line.event)
            if line.event.kind == "stage":
                break
        folder.append(Event("halved", {"reason": "stopped after task 1"}))

    with Monitor(OUT / "monitor", name="mine", classifiers=["nmc"]) as monitor:
        for task, classes in enumerate([[7, 3], [5, 1]], 1):
            monitor.begin_task(classes)
            labels = np.array([7, 3, 5, 1][: 2 * task])
            pair = (np.eye(8)[labels], labels)
            monitor.observe(step=task, task_end=True, test=pair, available=pair)
    for lock in OUT.glob("*/.lock"):
        lock.unlink()


if __name__ == "__main__":
    with mock.patch("platform.node", return_value="node"):
        main()
