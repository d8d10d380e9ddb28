"""What planned runs will take, from similar runs that this service has trained."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from sqlalchemy import Connection, select
from typing_extensions import TypedDict

from stabgap.spec.command import is_command
from stabgap.spec.parse import Document
from stabgap_service.store import files
from stabgap_service.store import runs as run_store
from stabgap_service.store.adding import ResolvedVariant
from stabgap_service.tables import SUCCEEDED, runs

_NEWEST = 50


class Estimate(TypedDict):
    """The sums are over the `runs` that have a similar one."""

    runs: int
    like_runs: list[int]
    seconds: float
    """Of training and evaluation, one run after another."""
    bytes: int | None
    """Of weights. None if a similar run kept none to go by."""


def estimate(conn: Connection, variants: Sequence[ResolvedVariant], seeds: int) -> Estimate:
    costs = list(_costs(conn, variants))
    sizes = [size for *_, size in costs if size is not None]
    return {
        "runs": seeds * len(costs),
        "like_runs": sorted({run for run, *_ in costs}),
        "seconds": seeds * sum(seconds for _, seconds, _ in costs),
        "bytes": seeds * sum(sizes) if len(sizes) == len(costs) else None,
    }


def _costs(
    conn: Connection, variants: Sequence[ResolvedVariant]
) -> Iterator[tuple[int, float, int | None]]:
    """Yield the newest similar run of each variant that has one, with its seconds and bytes."""

    @cache
    def newest(method: str, dataset: str, backbone: str) -> list[tuple[int, Document]]:
        query = select(runs.c.id, runs.c.spec).filter_by(status=SUCCEEDED, imported=False)
        query = query.filter_by(method=method, dataset=dataset, backbone=backbone)
        return [(n, spec) for n, spec in conn.execute(query.order_by(-runs.c.id).limit(_NEWEST))]

    @cache
    def cost(run_id: int) -> tuple[float, int, int | None, int]:
        run, stored = run_store.get(conn, run_id), files.weights_files(conn, run_id)
        last = next((file["bytes"] for file in stored[::-1] if file["kind"] == "weights"), None)
        frozen = sum(file["bytes"] for file in stored if file["kind"] == "frozen")
        return run["work_seconds"] or 0, len(run["stages"]), last, frozen

    for spec in (variant.spec for variant in variants if not is_command(variant.spec)):
        others = newest(spec["method"]["name"], spec["data"]["name"], spec["model"]["backbone"])
        for run_id, earlier in others:
            if _work(earlier) != _work(spec):
                continue
            seconds, tasks, last, frozen = cost(run_id)
            kept = {"all": tasks, "last": 1, "none": 0}[spec["keep_weights"]]
            size = kept and last and kept * last + frozen
            yield run_id, seconds * _epochs(spec, tasks) / _epochs(earlier, tasks), size
            break


def _work(spec: Document) -> list[Any]:
    """Return the settings in which similar runs agree. The cost of any other is not foreseen."""
    sections = [spec.get(name) for name in ("data", "scenario", "model", "evaluation", "resources")]
    keys = ("online", "updates_per_batch", "batch_size", "precision")
    return [*sections, *map(spec.get("training", {}).get, keys)]


def _epochs(spec: Document, tasks: int) -> int:
    training = spec["training"]
    return int(
        (training["first_task_epochs"] or training["epochs"]) + (tasks - 1) * training["epochs"]
    )
