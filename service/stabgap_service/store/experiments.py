"""Storing, reading and deleting experiments."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, TypeVar, cast

from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)

from stabgap.spec.expand import Overrides, check_size, flatten, size_of, tuning_of
from stabgap.spec.parse import Document
from stabgap_service.db.database import now
from stabgap_service.db.rows import insert_rows, rows_of
from stabgap_service.errors import ConflictError, NotFoundError
from stabgap_service.reasons import Code
from stabgap_service.store import code, files, shapes, stream
from stabgap_service.tables import (
    QUEUED,
    RUNNING,
    STATUSES,
    experiments,
    run_params,
    runs,
)

T = TypeVar("T")
_NAMED = [experiments.c[name] for name in shapes.ExperimentName.__annotations__]
_POSTED = [experiments.c[name] for name in shapes.PostedExperiment.__annotations__]
_RUNS_AT_ONCE = 100
_PARAMS_AT_ONCE = 5000
# Sorted, since PostgreSQL reorders a stored spec's keys and equal settings must be equal text.
_as_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, sort_keys=True).encode


@dataclass(frozen=True)
class Variant:
    """What its runs share. They differ in the seed alone, so one spec serves them all."""

    label: str
    spec: Document
    usual_cpus: int
    """The most that `resources.cpus: auto` gives it."""
    overrides: Overrides | None
    warnings: Sequence[str] = ()

    def spec_with(self, seed: int) -> Document:
        return self.spec | {"seeds": [seed]}


def create(
    conn: Connection,
    posted: Document,
    variants: Sequence[Variant],
    seeds: Sequence[int],
    key: str | None = None,
    owner: str | None = None,
    source: code.Source = code.NONE,
) -> int:
    if source.code:
        code.hold(conn, source.code)
    first = variants[0].spec
    methods = dict.fromkeys(variant.spec["method"]["name"] for variant in variants)
    name = first["name"] or "-".join([first["data"]["name"], *list(methods)[:3]])
    values = {"name": name, "tags": first["tags"], "spec": posted, "owner": owner}
    values |= asdict(source) | {"idempotency_key": _owners_key(key, owner) if key else None}
    statement = insert(experiments).values(created_at=now(), **values).returning(experiments.c.id)
    experiment_id: int = conn.execute(statement).scalar_one()
    _add_runs(conn, experiment_id, [(variant, seed) for seed in seeds for variant in variants])
    if stop := tuning_of(posted).next_stop():
        conn.execute(update(runs).filter_by(experiment_id=experiment_id).values(until_task=stop))
    return experiment_id


def _owners_key(key: str, owner: str | None) -> str:
    """Two people may choose the same. A header cannot hold the line break that parts them."""
    return f"{owner}\n{key}" if owner else key


def submitted_before(
    conn: Connection, key: str, owner: str | None, posted: Document, digest: str | None
) -> int | None:
    row = conn.execute(
        select(experiments).filter_by(idempotency_key=_owners_key(key, owner))
    ).first()
    if row and (row.spec, row.code) != (posted, digest):
        other = "another spec" if row.spec != posted else "other code"
        raise ConflictError(
            f"this Idempotency-Key made experiment {row.id} from {other}; use a new key."
        )
    return row.id if row else None


def stored_variants(conn: Connection, experiment_id: int) -> list[Variant]:
    """Each as it was resolved, so that later seeds get the very same settings."""
    firsts = select(func.min(runs.c.id)).where(runs.c.experiment_id == experiment_id)
    query = select(runs.c.variant, runs.c.spec, runs.c.cpus, runs.c.overrides).order_by(runs.c.id)
    rows = conn.execute(query.where(runs.c.id.in_(firsts.group_by(runs.c.variant))))
    return [Variant(*row) for row in rows]


def is_imported(conn: Connection, experiment_id: int) -> bool:
    own = select(runs.c.id).where(runs.c.experiment_id == experiment_id, runs.c.imported)
    return bool(conn.scalar(select(own.exists())))


def lock(conn: Connection, experiment_id: int) -> None:
    """Hold its row against others who add runs, until the transaction ends."""
    edit(conn, experiment_id, {"name": experiments.c.name})


def add_seeds(
    conn: Connection, experiment_id: int, variants: Sequence[Variant], seeds: Sequence[int]
) -> None:
    lock(conn, experiment_id)
    require(conn, experiment_id)
    check_size(len(variants) * len(seeds))
    taken = _run_ids(conn, experiment_id)
    missing = [(v, seed) for seed in seeds for v in variants if (v.label, seed) not in taken]
    if missing:
        count = Counter([*(label for label, _ in taken), *(v.label for v, _ in missing)])
        check_size(count.total(), sum(count[v.label] * size_of(v.spec) for v in variants))
        _add_runs(conn, experiment_id, missing)


def add_variants(
    conn: Connection, experiment_id: int, stated: Document, variants: Sequence[Variant]
) -> None:
    """With each seed that the experiment has."""
    lock(conn, experiment_id)
    before, taken = require(conn, experiment_id), _run_ids(conn, experiment_id)
    if twice := {label for label, _ in taken} & {variant.label for variant in variants}:
        raise ConflictError(f"experiment {experiment_id} has the variant {min(twice)} already.")
    seeds = sorted({seed for _, seed in taken})
    check_size(len(taken) + len(variants) * len(seeds))
    _add_runs(conn, experiment_id, [(variant, seed) for seed in seeds for variant in variants])
    edit(conn, experiment_id, {"added_variants": (before["added_variants"] or {}) | stated})


def edit(conn: Connection, experiment_id: int, values: Mapping[str, Any]) -> None:
    if values:
        conn.execute(update(experiments).filter_by(id=experiment_id).values(values))


def remove(conn: Connection, experiment_id: int) -> list[int]:
    """Delete its rows. Returns the runs that may have files, now marked for sweeping."""
    require(conn, experiment_id)
    gone = delete(runs).where(runs.c.experiment_id == experiment_id)
    rows = conn.execute(gone.returning(runs.c.id, runs.c.attempt, runs.c.imported))
    run_ids = [run.id for run in rows if run.attempt or run.imported]
    conn.execute(delete(experiments).where(experiments.c.id == experiment_id))
    code.drop_unused(conn)
    files.sweep_later(conn, [(run_id, files.run_folder(run_id)) for run_id in run_ids])
    return run_ids


def require(conn: Connection, experiment_id: int) -> shapes.PostedExperiment:
    query = select(*_POSTED).where(experiments.c.id == experiment_id)
    if not (found := rows_of(conn, query)):
        raise NotFoundError(f"there is no experiment {experiment_id}; `stabgap list` shows them.")
    return cast(shapes.PostedExperiment, found[0])


def get(conn: Connection, experiment_id: int) -> shapes.Experiment:
    return {**require(conn, experiment_id), **_standings(conn, [experiment_id])[experiment_id]}


def page(
    conn: Connection,
    before: int | None,
    limit: int,
    filters: Sequence[ColumnElement[bool]] = (),
) -> list[shapes.ListedExperiment]:
    """Newest first."""
    query = select(*_NAMED).where(*filters).order_by(experiments.c.id.desc()).limit(limit)
    if before is not None:
        query = query.where(experiments.c.id < before)
    named: list[shapes.ExperimentName] = rows_of(conn, query)
    standings = _standings(conn, [row["id"] for row in named])
    return [{**row, **standings[row["id"]]} for row in named]


def run_row(variant: Variant, seed: int) -> dict[str, Any]:
    """The columns of `runs` that a resolved spec gives."""
    spec = variant.spec_with(seed)
    cpus, gpus = spec["resources"]["cpus"], spec["resources"]["gpus"]
    return {
        "variant": variant.label,
        "seed": seed,
        "method": spec["method"]["name"],
        "dataset": spec["data"]["name"],
        "backbone": spec["model"]["backbone"],
        "split": spec["evaluation"]["split"],
        "spec": spec,
        "overrides": variant.overrides,
        "priority": spec["priority"],
        "cpus": variant.usual_cpus if cpus == "auto" else cpus,
        "cpus_auto": cpus == "auto",
        "gpus": None if gpus == "auto" else gpus,
    }


def param_rows(run_id: int, spec: Document) -> list[dict[str, Any]]:
    """A run's rows of `run_params`."""
    rows = []
    for key, value in flatten({k: v for k, v in spec.items() if k != "seeds"}).items():
        number = float(value) if type(value) in (int, float) else None
        text = value if value is None or isinstance(value, str) else _as_json(value)
        rows.append({"run_id": run_id, "key": key, "value": text, "number": number})
    return rows


def _standings(conn: Connection, ids: Sequence[int]) -> dict[int, shapes.Standing]:
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    own, keys = runs.c.experiment_id.in_(ids), (runs.c.experiment_id, runs.c.status)
    halved: Counter[int] = Counter()
    stopped = func.count().filter(runs.c.reason_code == Code.HALVED.value)
    for experiment_id, status, n, cut in conn.execute(
        select(*keys, func.count(), stopped).where(own).group_by(*keys)
    ):
        counts[experiment_id][status] = n
        halved[experiment_id] += cut
    partly: dict[int, float] = defaultdict(float)
    active = select(runs.c.experiment_id, runs.c.progress).where(own, runs.c.status == RUNNING)
    for experiment_id, progress in conn.execute(active):
        partly[experiment_id] += progress["fraction"] if progress else 0
    return {number: _standing(counts[number], partly[number], halved[number]) for number in ids}


def _standing(count: Counter[str], partly_done: float, halved: int) -> shapes.Standing:
    unfinished = count[QUEUED] + count[RUNNING]
    status: shapes.Status
    if unfinished:
        status = "queued" if count[QUEUED] == count.total() else "running"
    else:
        cancelled = count["cancelled"] > halved
        status = "failed" if count["failed"] else "cancelled" if cancelled else "succeeded"
    return {
        "counts": cast(shapes.Counts, {name: count[name] for name in STATUSES}),
        "status": status,
        "fraction": (count.total() - unfinished + partly_done) / count.total(),
    }


def _run_ids(conn: Connection, experiment_id: int) -> dict[tuple[str, int], int]:
    own = select(runs.c.variant, runs.c.seed, runs.c.id)
    found = conn.execute(own.where(runs.c.experiment_id == experiment_id))
    return {(label, seed): run_id for label, seed, run_id in found}


def _add_runs(conn: Connection, experiment_id: int, new: Sequence[tuple[Variant, int]]) -> None:
    # One moment for all, so that the queue orders them by id.
    shared = {"experiment_id": experiment_id, "created_at": conn.scalar(select(now()))}
    statement = insert(runs).values(status=QUEUED, **shared)
    for rows in _batches((run_row(*run) for run in new), _RUNS_AT_ONCE):
        conn.execute(statement, rows)
    ids, members = _run_ids(conn, experiment_id), defaultdict(list)
    for variant, seed in new:
        members[variant.label].append(ids[variant.label, seed])
    variants = {variant.label: variant for variant, _ in new}.values()
    _add_params(conn, variants, members)
    warnings = {
        run_id: [("log", {"level": "warning", "message": text}) for text in variant.warnings]
        for variant in variants
        for run_id in members[variant.label]
    }
    stream.append_to_many(conn, warnings)


def _add_params(
    conn: Connection, variants: Iterable[Variant], members: Mapping[str, list[int]]
) -> None:
    """Sent for each variant's first run. The database copies them to the rest far quicker."""
    firsts = (row for v in variants for row in param_rows(members[v.label][0], v.spec))
    for rows in _batches(firsts, _PARAMS_AT_ONCE):
        insert_rows(conn, run_params, rows)
    own = run_params.c
    copies = (
        select(runs.c.id, own.key, own.value, own.number)
        .join_from(runs, run_params, own.run_id == bindparam("first"))
        .where(runs.c.id.in_(bindparam("others")))
    )
    copy = insert(run_params).from_select(["run_id", "key", "value", "number"], copies)
    for first, *others in members.values():
        if others:
            conn.execute(copy, {"first": first, "others": others})


def _batches(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while batch := list(islice(items, size)):
        yield batch
