"""Which runs share a mean. Reports, pivots, figures and `--best` all get their runs from here."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sqlalchemy import Connection, select

from stabgap.errors import SpecError, suggest
from stabgap.runs.events import Cadence, ProgressData
from stabgap.spec.expand import Overrides, expand, groups_of
from stabgap.spec.keys import as_text
from stabgap.spec.parse import Document
from stabgap_service.results import conditions
from stabgap_service.results.classifiers import deciding_classifier
from stabgap_service.results.conditions import Facts, Setup
from stabgap_service.results.labels import qualified, swept_label, value_text, variant_label
from stabgap_service.results.measures import Measure
from stabgap_service.results.reading import of_runs
from stabgap_service.store import experiments
from stabgap_service.tables import RUNNING, SUCCEEDED, runs


class RunRecord(NamedTuple):
    id: int
    experiment_id: int
    variant: str
    seed: int
    status: str
    attempt: int
    progress: ProgressData | None
    split: str
    dataset: str
    imported: bool


@dataclass(frozen=True)
class Origin:
    """A variant as its experiment defines it."""

    experiment_id: int
    name: str
    """As its runs store it."""
    label: str
    overrides: Overrides
    rivals: str | None
    """The group of its experiment's variants that it competes with."""
    tuned_by: str | None
    """The experiment's `tuning.classifier`."""

    @property
    def key(self) -> str:
        """A name for links, such as `12/lwf`. Unlike the label, a rename does not change it."""
        return f"{self.experiment_id}/{self.name}"


@dataclass
class Cohort:
    """The runs of one variant that are alike, and so may be averaged. Most variants are one."""

    origin: Origin
    runs: list[RunRecord]
    shown: list[RunRecord]
    """The runs that succeeded or, until one has, those that have started."""
    setup: Setup
    facts: Facts
    qualifier: str
    """What sets it apart from its variant's other cohorts, if there are any."""
    place: int = 0
    """Among all cohorts of its experiments, chosen or not. It fixes a figure's colour."""
    data_group: int = 0
    """It is the same for cohorts on the same data and tasks, and only those are compared."""

    @cached_property
    def label(self) -> str:
        return qualified(self.origin.label, self.qualifier)

    @cached_property
    def key(self) -> str:
        return qualified(self.origin.key, self.qualifier)

    @cached_property
    def names(self) -> set[str]:
        """All that it may be asked for by. Its variant's other cohorts share some of these."""
        return {self.key, self.label, self.origin.key, self.origin.label, self.origin.name}

    @property
    def first(self) -> RunRecord:
        """The run whose settings stand for all."""
        return (self.shown or self.runs)[0]

    @property
    def ids(self) -> list[int]:
        return [run.id for run in self.shown]

    @cached_property
    def succeeded(self) -> list[RunRecord]:
        return [run for run in self.shown if run.status == SUCCEEDED]

    @cached_property
    def statuses(self) -> Counter[str]:
        return Counter(run.status for run in self.runs)

    @property
    def tasks(self) -> int | None:
        return self.facts.get("tasks")

    def deciding_classifier(self, asked: Sequence[str] = ()) -> str:
        chosen = asked[0] if asked else self.origin.tuned_by
        return deciding_classifier(self.setup.classifiers, self.setup.predictor, chosen)

    @cached_property
    def cadences(self) -> dict[Cadence, str]:
        """How each series was evaluated. Minima are compared only where these words agree."""
        return conditions.cadences(self.setup, self.facts)

    @property
    def densest_series(self) -> Cadence:
        """The series whose switches are reported."""
        return "step" if self.cadences["step"] else "epoch"

    @property
    def has_whole_step_series(self) -> bool:
        """Whether it runs through all of training, with no hole after a task's first updates."""
        return bool(
            self.cadences["step"] and (self.setup.every_steps or not self.setup.first_steps)
        )

    def series_of(self, measure: Measure) -> Cadence:
        return self.densest_series if measure.source == "switches" else measure.source

    def cadence_of(self, measure: Measure) -> str:
        """Return the words that must agree for a measure to be compared."""
        return self.cadences[self.series_of(measure)] if measure.timed else ""

    @property
    def sees_only_task_ends(self) -> bool:
        """Whether the epoch series has no evaluation within a task, and so no real minimum."""
        epochs, every = self.facts.get("training.epochs"), self.facts.get("evaluation.every_epochs")
        too_short = bool(epochs and every and epochs <= every)
        return too_short or self.cadences["epoch"].endswith(conditions.AT_TASK_ENDS)


def experiment_names(conn: Connection, ids: Sequence[int]) -> dict[int, str]:
    """Return names that tell the experiments apart, by id."""
    names = {number: experiments.require(conn, number)["name"] for number in ids}
    if len(set(names.values())) < len(names):
        return {number: f"{name} #{number}" for number, name in names.items()}
    return names


def read_cohorts(
    conn: Connection, names: Mapping[int, str], only_run: int | None = None
) -> list[Cohort]:
    """Return the cohorts of some experiments, in order.

    Args:
        conn: The database.
        names: The experiments, from `experiment_names`.
        only_run: Return just this run, as a cohort of one.
    """
    query = select(*(runs.c[name] for name in RunRecord._fields)).order_by(runs.c.id)
    by_variant: dict[tuple[int, str], list[RunRecord]] = defaultdict(list)
    for row in conn.execute(query.where(runs.c.experiment_id.in_(names))):
        by_variant[row.experiment_id, row.variant].append(RunRecord(*row))
    origins = _origins(conn, names, [members[0] for members in by_variant.values()])
    places = {key: place for place, key in enumerate(by_variant)}
    if only_run is not None:
        by_variant = {key: [r for r in by_variant[key] if r.id == only_run] for key in places}
    setups, facts = _conditions(conn, list(by_variant.values()))
    found, data_groups, unused_place = [], list[Facts](), len(places)
    for key, origin in origins.items():
        for number, cohort in enumerate(_cohorts(origin, by_variant[key], setups, facts)):
            if only_run is not None:
                cohort.shown = cohort.runs
            cohort.place = unused_place if number else places[key]
            unused_place += bool(number)
            data = conditions.about_data(cohort.facts)
            cohort.data_group = conditions.join_alike(data_groups, data)
            found.append(cohort)
    return found


def picked(cohorts: Sequence[Cohort], asked: Sequence[str]) -> list[Cohort]:
    """Return the cohorts that `asked` names, by key, label or variant; all, if it is empty."""
    known, wanted = {name for cohort in cohorts for name in cohort.names}, set(asked)
    if unknown := [name for name in asked if name not in known]:
        fix = suggest_variant(unknown[0], cohorts)
        raise SpecError("variant", f"no variant is {unknown[0]!r}; {fix}")
    return [cohort for cohort in cohorts if not wanted or cohort.names & wanted]


def suggest_variant(typed: str, cohorts: Sequence[Cohort]) -> str:
    known = {name for cohort in cohorts for name in (cohort.label, cohort.origin.name)}
    return suggest(typed, known)


def _conditions(
    conn: Connection, variants: list[list[RunRecord]]
) -> tuple[dict[int, Setup], dict[int, Facts]]:
    # The service gives all of a variant's runs one spec, whereas an imported run brings its own.
    spec_of: dict[int, int] = {}
    for members in variants:
        submitted = next((run.id for run in members if not run.imported), 0)
        spec_of |= {run.id: run.id if run.imported else submitted for run in members}
    read = conditions.read_setups(conn, sorted(set(spec_of.values())))
    setups = {run: read[source] for run, source in spec_of.items()}
    everyone = [run for members in variants for run in members]
    seeds = {run.id: run.seed for run in everyone}
    succeeded = [run.id for run in everyone if run.status == SUCCEEDED]
    facts = conditions.read_facts(conn, setups, seeds, succeeded)
    for run in everyone:
        facts[run.id]["evaluation.split"] = run.split
    return setups, facts


def _cohorts(
    origin: Origin, members: list[RunRecord], setups: dict[int, Setup], facts: dict[int, Facts]
) -> Iterator[Cohort]:
    """Split the runs that have results. Each of the others is counted where it fits best."""
    if not members:
        return
    shown = (
        [run for run in members if run.status == SUCCEEDED]
        or [run for run in members if run.status == RUNNING]
        or [run for run in members if run.attempt]
    )
    groups: list[Facts] = []
    places = {run.id: conditions.join_alike(groups, facts[run.id]) for run in shown or members[:1]}
    for run in members:
        if run.id not in places:
            fitting = (
                n for n, group in enumerate(groups) if conditions.are_alike(facts[run.id], group)
            )
            places[run.id] = next(fitting, 0)
    qualifiers = conditions.qualifiers(groups) if len(groups) > 1 else [""]
    for place, (group, qualifier) in enumerate(zip(groups, qualifiers, strict=True)):
        counted = [run for run in members if places[run.id] == place]
        with_results = [run for run in shown if places[run.id] == place]
        setup = setups[(with_results or counted)[0].id]
        yield Cohort(origin, counted, with_results, setup, group, qualifier)


def _origins(
    conn: Connection, names: Mapping[int, str], firsts: list[RunRecord]
) -> dict[tuple[int, str], Origin]:
    """`firsts` holds the first run of each variant."""
    query = select(runs.c.id, runs.c.overrides)
    stored = {
        row.id: row.overrides for row in of_runs(conn, query, runs.c.id, [r.id for r in firsts])
    }
    found = {}
    for number in names:
        posted = experiments.require(conn, number)["spec"]
        variants = {run.variant: stored[run.id] for run in firsts if run.experiment_id == number}
        expanded = {} if all(variants.values()) else _expanded(posted)
        overrides = [
            stated or expanded.get(name) or Overrides(name=name, sweep={}, set={})
            for name, stated in variants.items()
        ]
        labels = list(map(_plain_label, variants, overrides))
        uses, tuned_by = Counter(labels), experiments.tuning_classifier(posted)
        for name, label, stated, rivals in zip(
            variants, labels, overrides, groups_of(overrides), strict=True
        ):
            # A sweep may hold both 16 and 16.0.
            shown = variant_label(names, number, name if uses[label] > 1 else label)
            found[number, name] = Origin(number, name, shown, stated, rivals, tuned_by)
    return found


def _plain_label(name: str, overrides: Overrides) -> str:
    if all(as_text(value) == value_text(value) for value in overrides["sweep"].values()):
        return name
    return swept_label(overrides["name"], overrides["sweep"])


def _expanded(posted: Document) -> dict[str, Overrides]:
    """For runs stored without their overrides, since `run_params` cannot say what was swept."""
    with suppress(SpecError):  # an imported experiment's spec need not be a whole one
        return {variant.label: variant.overrides for variant in expand(posted)[0]}
    return {}
