"""An interrupted deterministic run resumes exactly."""

from contextlib import closing

import pytest

from stabgap.resolve.runs import resolve_one
from stabgap.training.job import Job
from stabgap.training.run import execute
from support.pretend_cuda import has_shim
from support.tiny_runs import artifacts, attempt, rows, tables, tiny

SETTINGS = {
    "training.deterministic": True,
    "training.checkpoint_seconds": 0,
    "data.augment": "crop_flip",
    "data.pad": 1,
    "scenario.stop_after_task": 2,
}
RESNET = {"model.backbone": "resnet18", "model.width": None, "data.size": 32, "training.lr": 0.01}
KEEP_STATE = ["nmc", "sdc", "ldc", {"name": "head", "weights": "ema"}]
CASES = {
    "resnet": ("lwf", RESNET | {"data.train_per_class": 8, "data.test_per_class": 2}),
    "adamw": ("ewc", {"training.optimizer": "adamw", "training.lr": 0.001}),
    "fp16": ("si", {"training.precision": "fp16"}),
    "classifiers": ("finetune", {"evaluation.classifiers": KEEP_STATE}),
} | {method: (method, {}) for method in ("aanet", "der", "derpp", "podnet")}

"""A pretended card is slow, and takes one case for each kind of state."""


def until_inside_task_2(job):
    with closing(execute(job)) as found:
        for event in found:
            yield event
            if any(saved["task"] == 2 for saved in artifacts([event], "checkpoint")):
                return


@pytest.mark.parametrize("case", ["adamw", "fp16", "classifiers", "derpp"] if has_shim() else CASES)
def test_it_ends_with_the_undisturbed_rows_and_weights(device, tmp_path, case):
    method, settings = CASES[case]
    if (case, device) == ("resnet", "cpu"):  # ResNet-18 alone would take half a minute
        settings = settings | {"model.backbone": "resnet32", "data.size": 8}
    spec, whole, cut = tiny(method, SETTINGS | settings), tmp_path / "whole", tmp_path / "cut"
    undisturbed = attempt(spec, device=device, artifacts=str(whole))

    place = {"device": device, "artifacts": str(cut)}
    job = Job(resolve_one(spec).model_dump(mode="json"), threads=1, **place)
    before = list(until_inside_task_2(job))
    after = attempt(spec, checkpoints=[before[-1].data["path"]], **place)

    assert rows(before, "losses", task=2) and rows(after, "losses", task=2)
    assert tables(before + after) == tables(undisturbed)
    resumed_file, whole_file = (
        artifacts(found, "weights")[-1]["path"] for found in (after, undisturbed)
    )
    same = (cut / resumed_file).read_bytes() == (whole / whole_file).read_bytes()
    assert same, "the weights differ"
