"""Resuming from stored files, as an actor does."""

import pytest

from stabgap import DataError
from stabgap.training.checkpoint import FORMAT, FROZEN, TensorFiles, pack, unpack
from support.tiny_runs import artifacts, attempt, messages, tables, tiny

SPEC = tiny(
    "lucir",
    {"training.checkpoint_seconds": 0, "evaluation.first_steps": 7, "data.augment": "resized_crop"},
)


@pytest.fixture
def unbroken(tmp_path):
    return attempt(SPEC, artifacts=str(tmp_path))


def after(found, checkpoint):
    return found[[event.data for event in found].index(checkpoint) + 1 :]


def resume(folder, *checkpoints, spec=SPEC):
    paths = [checkpoint["path"] for checkpoint in checkpoints]
    return attempt(spec, artifacts=str(folder), checkpoints=paths)


def test_every_checkpoint_resumes_to_the_same_rows_and_weights(unbroken, tmp_path):
    checkpoints = artifacts(unbroken, "checkpoint")
    assert [(file["task"], file["task_end"]) for file in checkpoints] == [
        (task, end) for task in (1, 2, 3) for end in (False, True)
    ]
    for checkpoint in checkpoints:
        resumed, rest = resume(tmp_path, checkpoint), after(unbroken, checkpoint)
        assert resumed[0].data["checkpoint"] == checkpoint["path"]
        assert tables(resumed) == tables(rest)
        # A file's name ends in the hash of its content.
        assert artifacts(resumed, "weights") == artifacts(rest, "weights")


@pytest.mark.parametrize(
    ("settings", "job", "tasks"),
    [({}, {}, []), ({}, {"until_task": 2}, [2]), ({"analysis": ["cka"]}, {}, [3])],
)
def test_before_it_is_due_there_is_one_only_where_an_attempt_may_begin(
    tmp_path, settings, job, tasks
):
    spec = tiny(settings=settings | {"training.checkpoint_seconds": 1e6})
    found = attempt(spec, artifacts=str(tmp_path), **job)
    assert [(file["task"], file["task_end"]) for file in artifacts(found, "checkpoint")] == [
        (task, True) for task in tasks
    ]


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: file.write_bytes(file.read_bytes()[:100]),
        lambda file: file.write_bytes(file.read_bytes()[:-4] + b"oops"),
    ],
    ids=["missing", "truncated", "overwritten"],
)
def test_an_unreadable_checkpoint_falls_back_to_the_one_before(unbroken, tmp_path, damage):
    older, newest = artifacts(unbroken, "checkpoint")[1:3]
    damage(tmp_path / newest["path"])
    resumed = resume(tmp_path, newest, older)
    assert resumed[0].data["checkpoint"] == older["path"]
    assert newest["path"] in messages(resumed)[0]
    assert tables(resumed) == tables(after(unbroken, older))


def test_with_no_usable_checkpoint_the_run_starts_again(unbroken, tmp_path):
    resumed = resume(tmp_path, {"path": "gone.safetensors"})
    assert resumed[0].data["checkpoint"] is None
    assert "No checkpoint is usable; starting again." in messages(resumed)
    assert tables(resumed) == tables(unbroken)


def test_a_checkpoint_of_other_data_is_refused(unbroken, tmp_path):
    other = tiny("lucir", {"data.train_per_class": 23})
    with pytest.raises(DataError, match="changed since this run's checkpoint"):
        resume(tmp_path, artifacts(unbroken, "checkpoint")[0], spec=other)


def test_a_file_of_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("stabgap.training.checkpoint.FORMAT", FORMAT + 1)
        content = pack({}, {FROZEN: {}})
    with pytest.raises(DataError, match="newer stabgap"):
        unpack(content, "the file")


@pytest.mark.parametrize(("keep", "tasks"), [("all", [1, 2, 3]), ("last", [3]), ("none", [])])
def test_keep_weights(tmp_path, keep, tasks):
    found = attempt(tiny(settings={"keep_weights": keep}), artifacts=str(tmp_path))
    assert [file["task"] for file in artifacts(found, "weights")] == tasks


def test_a_patient_run_waits_out_a_full_disk_and_says_why(tmp_path, monkeypatch):
    write, failures = TensorFiles.write, [OSError(28, "No space left on device")] * 2

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return write(*arguments)

    monkeypatch.setattr(TensorFiles, "write", flaky)
    monkeypatch.setattr("stabgap.training.checkpoint._RETRY_SECONDS", 0)
    found = attempt(tiny(), artifacts=str(tmp_path), patient=True)
    assert [event.data["reason"] for event in found if event.kind == "waiting"] == [
        "waiting for the artifact store: No space left on device",
        None,
    ]
    assert len(artifacts(found, "weights")) == 3
