"""What a report is made from: each variant's runs, and where the succeeded ones ended."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from sqlalchemy import Connection, case, select

from stabgap.rows import Cadence
from stabgap.spec.expand import Overrides
from stabgap_service.reasons import Code
from stabgap_service.reports.labels import VariantKey, label_variants
from stabgap_service.reports.reading import near_zero_gaps, of_runs
from stabgap_service.reports.setups import Setup, read_setups
from stabgap_service.reports.shapes import MEASURES
from stabgap_service.reports.updates import last_rows
from stabgap_service.results.classifiers import Entry, scored
from stabgap_service.tables import SUCCEEDED, results, runs

HALVED = Code.HALVED.value
"""Counted as a status of its own, since such a run is not missing by accident."""


@dataclass(frozen=True)
class Final:
    """One classifier at the end of one run, in one series."""

    run_id: int
    task: int
    values: Mapping[str, float | None]
    sg_near_zero: bool
    avg_sg_near_zero: bool = False

    @property
    def whole_sg(self) -> float | None:
        """The SG, if it covers every old task."""
        return self.values["sg"] if self.values["sg_tasks"] == self.task - 1 else None


Finals = dict[str, dict[int, Final]]
"""By classifier, then seed."""


@dataclass
class Variant:
    experiment_id: int
    name: str
    label: str
    split: str
    dataset: str
    setup: Setup
    overrides: Overrides
    statuses: Counter[str] = field(default_factory=Counter)
    runs: list[int] = field(default_factory=list)
    succeeded: list[int] = field(default_factory=list)
    classifiers: list[Entry] = field(default_factory=list)
    """Those with results, in the spec's order."""
    finals: Finals = field(default_factory=lambda: defaultdict(dict))
    step_finals: Finals = field(default_factory=lambda: defaultdict(dict))
    """Of a whole step series."""

    @property
    def head(self) -> str | None:
        return next((entry.label for entry in self.classifiers if entry.is_head), None)

    @property
    def oracle(self) -> str | None:
        return next((entry.label for entry in self.classifiers if entry.is_oracle), None)

    @property
    def tasks(self) -> int | None:
        return max((f.task for own in self.finals.values() for f in own.values()), default=None)

    def series(self, cadence: Cadence) -> Finals:
        return self.finals if cadence == "epoch" else self.step_finals

    def values(self, classifier: str, measure: str) -> dict[int, float | None]:
        return {seed: final.values[measure] for seed, final in self.finals[classifier].items()}


def read_variants(conn: Connection, names: dict[int, str]) -> list[Variant]:
    """Those of the named experiments, in order."""
    labelled, own = label_variants(conn, names), runs.c
    setups = read_setups(conn, [variant.first_run for variant in labelled.values()])
    found: dict[VariantKey, Variant] = {}
    whole: dict[int, tuple[Variant, int]] = {}
    status_of = case((own.reason_code == HALVED, HALVED), else_=own.status)
    columns = own.id, own.experiment_id, own.variant, own.seed, status_of, own.split, own.dataset
    query = select(*columns).where(own.experiment_id.in_(names))
    for run, number, name, seed, status, split, dataset in conn.execute(query.order_by(own.id)):
        if (key := (number, name)) not in found:
            label, first, stated = labelled[key]
            found[key] = Variant(number, name, label, split, dataset, setups[first], stated)
        variant = found[key]
        variant.statuses[status] += 1
        variant.runs.append(run)
        if status == SUCCEEDED:
            variant.succeeded.append(run)
            whole |= {run: (variant, seed)} if variant.setup.every_steps else {}
    _add_finals(conn, found)
    _add_step_finals(conn, whole)
    for variant in found.values():
        variant.classifiers = scored(variant.setup.classifiers, variant.finals)
    return [found[key] for key in labelled]


def succeeded_ids(variants: Iterable[Variant]) -> list[int]:
    return [run_id for variant in variants for run_id in variant.succeeded]


def _add_finals(conn: Connection, variants: Mapping[VariantKey, Variant]) -> None:
    ids = succeeded_ids(variants.values())
    in_task = near_zero_gaps(conn, ids)
    in_any_task = {(run, label) for run, label, _ in in_task}
    keys = ("experiment_id", "variant", "seed", "run_id", "classifier", "task")
    query = select(*(results.c[name] for name in (*keys, *MEASURES)))
    for row in of_runs(conn, query, results.c.run_id, ids):
        experiment_id, name, seed, run, label, task, *values = row
        variants[experiment_id, name].finals[label][seed] = Final(
            run,
            task,
            dict(zip(MEASURES, values, strict=True)),
            sg_near_zero=(run, label, task) in in_task,
            avg_sg_near_zero=(run, label) in in_any_task,
        )


def _add_step_finals(conn: Connection, whose: Mapping[int, tuple[Variant, int]]) -> None:
    """`whose` gives each run's variant and seed."""
    near_zero = near_zero_gaps(conn, list(whose), "step")
    for run, label, task, values in last_rows(conn, list(whose)):
        variant, seed = whose[run]
        variant.step_finals[label][seed] = Final(run, task, values, (run, label, task) in near_zero)
