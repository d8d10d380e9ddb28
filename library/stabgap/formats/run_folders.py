"""Reading the run folders, and the records of `sync`, that earlier releases wrote."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stabgap.runs.schema import EventLine, RunHeader


def format_1_header(header: "RunHeader") -> "RunHeader":
    """Mark the posted spec as older text. It stays as typed, so `train` knows the same command."""
    return header.model_copy(update={"spec_format": 1})


def format_1_lines(lines: Iterable["EventLine"]) -> Iterator["EventLine"]:
    """Leave out the `finished` that a Monitor wrote when it was closed in the middle of a task."""
    task_ended = False
    for line in lines:
        if line.event.kind in ("classes", "evaluation", "stage"):
            task_ended = line.event.kind == "stage"
        if task_ended or line.event.kind != "finished":
            yield line


def wandb_record(stored: dict[str, Any], run_key: str) -> dict[str, Any]:
    """Return what `sync` noted of a W&B run. It used to note only each curve's length."""
    if "curves" in stored:
        return stored
    return {"id": run_key, "curves": {name: [points, None] for name, points in stored.items()}}
