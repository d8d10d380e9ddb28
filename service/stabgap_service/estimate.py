"""What planned runs will take, from like runs that this service has trained."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from sqlalchemy import Connection, select
from typing_extensions import TypedDict

from stabgap.spec.parse import Document
from stabgap_service.store import files
from stabgap_service.store import runs as run_store
from stabgap_service.store.adding import Variant
from stabgap_service.tables import SUCCEEDED, runs

_NEWEST = 50


class Estimate(TypedDict):
    """The sums are over the `runs` that have a like one."""

    runs: int
    like_runs: list[int]
    seconds: float
    """Of training and evaluation, one run after another."""
    bytes: int | None
    """Of weights. None if a like run kept none to go by."""


def estimate(conn: Connection, variants: Sequence[Variant], seeds: int) -> Estimate:
    costs = list(_costs(conn, variants))
    sizes = [size for *_, size in costs if size is not None]
    return {
        "runs": seeds * len(costs),
        "like_runs": sorted({run for run, *_ in costs}),
        "seconds": seeds * sum(seconds for _, seconds, _ in costs),
        "bytes": seeds * sum(sizes) if len(sizes) == len(costs) else None,
    }


def _costs(
    conn: Connection, variants: Sequence[Variant]
) -> Iterator[tuple[int, float, int | None]]:
    @cache
    def newest(method: str, dataset: str, backbone: str) -> list[tuple[int, Document]]:
        query = select(runs.c.id, runs.c.spec).filter_by(status=SUCCEEDED, imported=False)
        query = query.filter_by(method=method, dataset=dataset, backbone=backbone)
        return [(n, spec) for n, spec in conn.execute(query.order_by(-runs.c.id).limit(_NEWEST))]

    @cache
    def cost(run_id: int) -> tuple[float, int, int | None, int]:
        run, stored = run_store.get(conn, run_id), files.weights_files(conn, run_id)
        last = next((own["bytes"] for own in stored[::-1] if own["kind"] == "weights"), None)
        frozen = sum(own["bytes"] for own in stored if own["kind"] == "frozen")
        return run["work_seconds"] or 0, len(run["stages"]), last, frozen

    for spec in (variant.spec for variant in variants):
        others = newest(spec["method"]["name"], spec["data"]["name"], spec["model"]["backbone"])
        if like := next((own for own in others if _work(own[1]) == _work(spec)), None):
            seconds, tasks, last, frozen = cost(like[0])
            kept = {"all": tasks, "last": 1, "none": 0}[spec["keep_weights"]]
            size = kept and last and kept * last + frozen
            yield like[0], seconds * _epochs(spec, tasks) / _epochs(like[1], tasks), size


def _work(spec: Document) -> list[Any]:
    """What must be equal. The time that any other setting adds or saves is not foreseen."""
    sections = [spec.get(name) for name in ("data", "scenario", "model", "evaluation", "resources")]
    keys = ("online", "updates_per_batch", "batch_size", "precision")
    return [*sections, *map(spec.get("training", {}).get, keys)]


def _epochs(spec: Document, tasks: int) -> int:
    training = spec["training"]
    return int(
        (training["first_task_epochs"] or training["epochs"]) + (tasks - 1) * training["epochs"]
    )
