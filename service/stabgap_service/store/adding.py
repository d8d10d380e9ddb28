"""Storing an experiment, and the runs that are added to it."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from stabgap.formats import upgrade
from stabgap.spec.command import command_part, is_command
from stabgap.spec.expand import Overrides, check_size, size_of, tuning_of
from stabgap.spec.keys import flatten, tidy_keys
from stabgap.spec.parse import Document
from stabgap.spec.rewrite import with_variants
from stabgap_service.db.database import insert_rows, now
from stabgap_service.errors import ConflictError
from stabgap_service.store import code, halving
from stabgap_service.store.experiments import edit, lock, require
from stabgap_service.tables import QUEUED, experiments, run_params, runs

T = TypeVar("T")
_RUNS_AT_ONCE = 100
_PARAMS_AT_ONCE = 5000
# Sorted, since PostgreSQL reorders a stored spec's keys and equal settings must be equal text.
_as_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, sort_keys=True).encode


@dataclass(frozen=True)
class ResolvedVariant:
    """A variant with every default filled in. Its runs differ in the seed alone."""

    label: str
    spec: Document
    usual_cpus: int
    """The most that `resources.cpus: auto` gives it."""
    overrides: Overrides | None

    def spec_with(self, seed: int) -> Document:
        return self.spec | {"seeds": [seed]}


def create(
    conn: Connection,
    posted: Document,
    variants: Sequence[ResolvedVariant],
    seeds: Sequence[int],
    key: str | None = None,
    owner: str | None = None,
    source: code.CodeOrigin = code.NONE,
) -> int:
    if source.code:
        code.hold(conn, source.code)
    first = variants[0].spec
    name = (first["name"] or "").strip() or _default_name([variant.spec for variant in variants])
    values = {"name": name, "tags": first["tags"], "spec": posted, "owner": owner}
    values |= asdict(source) | {"idempotency_key": _owners_key(key, owner) if key else None}
    values["spec_format"] = upgrade.SPEC_FORMAT
    statement = insert(experiments).values(created_at=now(), **values).returning(experiments.c.id)
    experiment_id: int = conn.execute(statement).scalar_one()
    _add_runs(conn, experiment_id, [(variant, seed) for seed in seeds for variant in variants])
    halving.enter(conn, experiment_id, tuning_of(posted))
    return experiment_id


def _default_name(specs: Sequence[Document]) -> str:
    datasets = [spec["data"]["name"] for spec in specs if not is_command(spec)]
    methods = ["command" if is_command(spec) else spec["method"]["name"] for spec in specs]
    return "-".join([*datasets[:1], *list(dict.fromkeys(methods))[:3]])


def _owners_key(key: str, owner: str | None) -> str:
    """Keep owners' idempotency keys apart. No HTTP header can hold the line break between."""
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


def stored_variants(conn: Connection, experiment_id: int) -> list[ResolvedVariant]:
    """Return the variants as they were resolved, so that later seeds get the same settings."""
    firsts = select(func.min(runs.c.id)).where(runs.c.experiment_id == experiment_id)
    query = select(runs.c.variant, runs.c.spec, runs.c.cpus, runs.c.overrides).order_by(runs.c.id)
    rows = conn.execute(query.where(runs.c.id.in_(firsts.group_by(runs.c.variant))))
    return [
        ResolvedVariant(label, command_part(spec) if is_command(spec) else spec, cpus, overrides)
        for label, spec, cpus, overrides in rows
    ]


def seeds_of(conn: Connection, experiment_id: int) -> set[int]:
    return set(conn.scalars(select(runs.c.seed).filter_by(experiment_id=experiment_id).distinct()))


def whole_spec(conn: Connection, experiment_id: int) -> Document:
    """Return an experiment's spec with its added variants, as it must be written today."""
    posted = require(conn, experiment_id)
    document = with_variants(posted["spec"], posted["added_variants"])
    if _spec_format(conn, experiment_id) < upgrade.SPEC_FORMAT:
        resolved = {variant.label: variant.spec for variant in stored_variants(conn, experiment_id)}
        document = upgrade.posted_spec(document, resolved)
    return tidy_keys(document, "")


def _spec_format(conn: Connection, experiment_id: int) -> int:
    query = select(experiments.c.spec_format).filter_by(id=experiment_id)
    return int(conn.execute(query).scalar_one())


def add_seeds(conn: Connection, experiment_id: int, seeds: Sequence[int]) -> None:
    """Queue those of the seeds that each of the experiment's variants lacks."""
    lock(conn, experiment_id)
    # They are read under the lock, since another request may just have added one.
    variants = stored_variants(conn, experiment_id)
    check_size(len(variants) * len(seeds))
    taken = _run_ids(conn, experiment_id)
    missing = [(v, seed) for seed in seeds for v in variants if (v.label, seed) not in taken]
    if missing:
        _check_room(variants, taken, missing)
        _add_runs(conn, experiment_id, missing)


def add_variants(
    conn: Connection, experiment_id: int, stated: Document, variants: Sequence[ResolvedVariant]
) -> None:
    """Queue new variants, with each seed that the experiment has."""
    lock(conn, experiment_id)
    if _spec_format(conn, experiment_id) < upgrade.SPEC_FORMAT:  # one spec cannot be in two formats
        rewritten = {"spec": whole_spec(conn, experiment_id), "added_variants": None}
        edit(conn, experiment_id, rewritten | {"spec_format": upgrade.SPEC_FORMAT})
    before, taken = require(conn, experiment_id), _run_ids(conn, experiment_id)
    if twice := {label for label, _ in taken} & {variant.label for variant in variants}:
        raise ConflictError(f"experiment {experiment_id} has the variant {min(twice)} already.")
    seeds = sorted({seed for _, seed in taken})
    check_size(len(taken) + len(variants) * len(seeds))
    new = [(variant, seed) for seed in seeds for variant in variants]
    _check_room([*stored_variants(conn, experiment_id), *variants], taken, new)
    _add_runs(conn, experiment_id, new)
    edit(conn, experiment_id, {"added_variants": (before["added_variants"] or {}) | stated})


def _run_row(variant: ResolvedVariant, seed: int) -> dict[str, Any]:
    """Return the columns of `runs` that a resolved spec gives."""
    spec = variant.spec_with(seed)
    cpus, gpus = spec["resources"]["cpus"], spec["resources"]["gpus"]
    return {
        "variant": variant.label,
        "seed": seed,
        **_component_names(spec),
        "split": spec["evaluation"]["split"],
        "spec": spec,
        "overrides": variant.overrides,
        "priority": spec["priority"],
        "cpus": variant.usual_cpus if cpus == "auto" else cpus,
        "cpus_auto": cpus == "auto",
        "gpus": None if gpus == "auto" else gpus,
    }


def _component_names(spec: Document) -> dict[str, str]:
    """A command's are unknown until it has started."""
    return {
        "method": spec.get("method", {}).get("name", "unknown"),
        "dataset": spec.get("data", {}).get("name", "unknown"),
        "backbone": spec.get("model", {}).get("backbone", "unknown"),
    }


def set_command_settings(conn: Connection, run_id: int, described: Document) -> None:
    """Add to a run's spec what its command says of itself, in place of an earlier attempt's."""
    stored = conn.execute(select(runs.c.spec).filter_by(id=run_id)).scalar_one()
    spec = described | command_part(stored)
    conn.execute(update(runs).filter_by(id=run_id).values(spec=spec, **_component_names(spec)))
    conn.execute(delete(run_params).filter_by(run_id=run_id))
    insert_rows(conn, run_params, param_rows(run_id, spec))


def param_rows(run_id: int, spec: Document) -> list[dict[str, Any]]:
    """Return a run's rows of `run_params`."""
    rows = []
    for key, value in flatten({k: v for k, v in spec.items() if k != "seeds"}).items():
        number = float(value) if type(value) in (int, float) else None
        text = value if value is None or isinstance(value, str) else _as_json(value)
        rows.append({"run_id": run_id, "key": key, "value": text, "number": number})
    return rows


def _run_ids(conn: Connection, experiment_id: int) -> dict[tuple[str, int], int]:
    query = select(runs.c.variant, runs.c.seed, runs.c.id)
    found = conn.execute(query.where(runs.c.experiment_id == experiment_id))
    return {(label, seed): run_id for label, seed, run_id in found}


def _check_room(
    variants: Sequence[ResolvedVariant],
    taken: Iterable[tuple[str, int]],
    new: Sequence[tuple[ResolvedVariant, int]],
) -> None:
    """Refuse new runs that would take the whole experiment past its limits."""
    count = Counter([*(label for label, _ in taken), *(variant.label for variant, _ in new)])
    check_size(count.total(), sum(count[v.label] * size_of(v.spec) for v in variants))


def _add_runs(
    conn: Connection, experiment_id: int, new: Sequence[tuple[ResolvedVariant, int]]
) -> None:
    # One moment for all, so that the queue orders them by id.
    shared = {"experiment_id": experiment_id, "created_at": conn.scalar(select(now()))}
    statement = insert(runs).values(status=QUEUED, **shared)
    for rows in _batches((_run_row(*run) for run in new), _RUNS_AT_ONCE):
        conn.execute(statement, rows)
    ids, members = _run_ids(conn, experiment_id), defaultdict(list)
    for variant, seed in new:
        members[variant.label].append(ids[variant.label, seed])
    variants = {variant.label: variant for variant, _ in new}.values()
    _add_params(conn, variants, members)


def _add_params(
    conn: Connection, variants: Iterable[ResolvedVariant], members: Mapping[str, list[int]]
) -> None:
    """Insert the settings of each variant's first run, and have the database copy them."""
    firsts = (row for v in variants for row in param_rows(members[v.label][0], v.spec))
    for rows in _batches(firsts, _PARAMS_AT_ONCE):
        insert_rows(conn, run_params, rows)
    params = run_params.c
    copies = (
        select(runs.c.id, params.key, params.value, params.number)
        .join_from(runs, run_params, params.run_id == bindparam("first"))
        .where(runs.c.id.in_(bindparam("others")))
    )
    copy = insert(run_params).from_select(["run_id", "key", "value", "number"], copies)
    for first, *others in members.values():
        if others:
            conn.execute(copy, {"first": first, "others": others})


def _batches(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while batch := list(islice(items, size)):
        yield batch
