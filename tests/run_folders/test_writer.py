"""A folder stays readable, whatever stops its writer."""

import resource

import pytest

from run_folders.commands import events_of
from stabgap.runs.events import Event, log
from stabgap.runs.folder import RunFolder, read
from stabgap.runs.schema import FolderError
from support.events import started

RUN = {"name": "mine", "variant": "replay", "seed": 0, "spec": {}}


def messages(folder):
    return [event["data"]["message"] for event in events_of(folder)]


def test_a_second_writer_is_refused_during_and_after_the_first(tmp_path):
    with RunFolder.create(tmp_path, **RUN) as folder:
        folder.append(log("first"))
        with pytest.raises(FolderError, match="another process is writing"):
            RunFolder.create(tmp_path, **RUN)
    with pytest.raises(FolderError, match="already holds a run"):
        RunFolder.create(tmp_path, **RUN)
    assert messages(tmp_path) == ["first"]


def test_where_locks_do_not_reach_the_later_writer_takes_over(tmp_path):
    with RunFolder.create(tmp_path, **RUN) as first:
        first.append(log("kept"))
        (tmp_path / ".lock").unlink()  # as on a disk that locks within each machine only
        with RunFolder(tmp_path) as second:
            history = read(tmp_path)
            first.append(log("too late to be read"))
            second.resume(history)
            second.append(log("next"))
            with pytest.raises(FolderError, match="another process has taken over"):
                first.append(log("refused"))
            second.append(log("last"))
    assert messages(tmp_path) == ["kept", "next", "last"]
    assert not list(tmp_path.glob("*.partial"))


def test_a_line_torn_at_any_byte_is_ignored_and_then_replaced(tmp_path):
    with RunFolder.create(tmp_path, **RUN) as folder:
        folder.append(log("kept"))
        whole = folder.history.size
        folder.append(log("törn"))
    content = (tmp_path / "events.jsonl").read_bytes()
    for size in range(whole, len(content)):
        (tmp_path / "events.jsonl").write_bytes(content[:size])
        assert read(tmp_path).lines == 1
    with RunFolder(tmp_path) as folder:
        folder.resume(read(tmp_path))
        folder.append(log("next"))
    assert messages(tmp_path) == ["kept", "next"]


def test_a_write_that_fails_halfway_leaves_no_half_line(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with RunFolder.create(tmp_path, **RUN) as folder:
        folder.append(log("kept"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (folder.history.size + 20, limits[1]))
        try:
            with pytest.raises(FolderError, match="cannot write"):
                folder.append(log("lost"))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        folder.append(log("next"))
    assert messages(tmp_path) == ["kept", "next"]


def test_any_message_can_be_written_and_progress_is_not(tmp_path):
    with RunFolder.create(tmp_path, **RUN) as folder:
        folder.append(Event("progress", {"fraction": 0.5}))
        folder.fail(OSError("caf\udce9\0"))
    history = read(tmp_path)
    assert (history.lines, history.failure["reason"]) == (1, r"OSError: caf\udce9\0")


@pytest.mark.parametrize("wrong", [{"name": ""}, {"seed": -1}, {"variant": "v" * 501}])
def test_a_header_that_could_not_be_imported_is_refused_at_once(tmp_path, wrong):
    with pytest.raises(FolderError, match=next(iter(wrong))):
        RunFolder.create(tmp_path / "run", **RUN | wrong)
    assert not (tmp_path / "run").exists()


def test_a_row_that_could_not_be_imported_is_refused_at_once(tmp_path):
    with RunFolder.create(tmp_path, **RUN) as folder:
        folder.append(Event(*started()))
        with pytest.raises(FolderError, match="a name has at most 1,000 bytes"):
            folder.add_classes(1, ["x" * 1001])
        place = {"classifier": "head", "cadence": "epoch", "task": 1, "epoch": 1, "step": 1}
        scalars = [place | {"name": name, "value": 0.5} for name in ("a\0", "b")]
        rows = {"metrics": [], "task_metrics": [], "confusion": [], "scalars": scalars}
        with pytest.raises(FolderError, match="no NUL"):
            folder.append(Event("evaluation", rows))
        point = {"task": 1, "image": 0, "class_name": "cat", "x": float("nan"), "y": 0.0}
        with pytest.raises(FolderError, match=r"tsne\.0\.x"):
            folder.append(Event("analysis", {"tsne": [point], "stages": []}))
    assert read(tmp_path).lines == 1
