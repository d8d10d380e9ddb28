"""What a figure is asked to show: the runs of each variant, and their classifiers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, select

from stabgap.errors import SpecError
from stabgap.rows import Cadence, ProgressData
from stabgap.spec.expand import Overrides
from stabgap_service.reports.labels import Labelled, experiment_names, label_variants, picked
from stabgap_service.reports.setups import Setup, read_setups
from stabgap_service.results.classifiers import Entry, labels_of, shown_names
from stabgap_service.store import runs as run_store
from stabgap_service.tables import RUNNING, SUCCEEDED, runs

MOST_VARIANTS = 10
"""As many as can be told apart by colour."""


class Run(NamedTuple):
    id: int
    experiment_id: int
    variant: str
    status: str
    attempt: int
    progress: ProgressData | None
    split: str


@dataclass(frozen=True)
class Group:
    """The runs of one variant."""

    label: str
    runs: list[Run]
    setup: Setup
    overrides: Overrides
    place: int
    """Among all its experiments' variants, drawn or not, which fixes its colour."""
    names: Mapping[str, str]
    """What the figure calls each classifier."""
    experiments: dict[int, str]
    """The names of all that the figure shows."""

    @property
    def ids(self) -> list[int]:
        return [run.id for run in self.runs]

    @property
    def classifiers(self) -> list[Entry]:
        return self.setup.classifiers

    def name(self, classifier: str) -> str:
        return self.names.get(classifier) or shown_names([classifier])[classifier]


@dataclass(frozen=True)
class Subject:
    conn: Connection
    everything: list[Group]
    variants: list[str]
    """Every label, chosen or not."""
    task: int | None = None
    task_aware: bool = False
    key: str | None = None
    reference_run: int | None = None
    classifiers: Sequence[str] = ()
    """Only these, by label or shown name."""
    cadence: Cadence | None = None

    @property
    def groups(self) -> list[Group]:
        return self.everything[:MOST_VARIANTS]

    @property
    def firsts(self) -> dict[int, Group]:
        """By its first run, which stands for a variant since its runs share their settings."""
        return {group.runs[0].id: group for group in self.everything}

    @property
    def overrides(self) -> dict[str, Overrides]:
        """By variant."""
        return {group.label: group.overrides for group in self.everything}

    @property
    def names(self) -> Mapping[str, str]:
        """What the figure calls each classifier, chosen or not."""
        return self.everything[0].names if self.everything else {}

    @cached_property
    def _chosen(self) -> list[str]:
        return labels_of(self.classifiers, self.names) if self.everything else []

    @property
    def series(self) -> Cadence:
        """The one that was asked for, or else the step series if every variant's is whole."""
        whole = all(group.setup.every_steps for group in self.groups)
        return self.cadence or ("step" if whole else "epoch")

    @property
    def swept(self) -> list[str]:
        return list(dict.fromkeys(key for own in self.overrides.values() for key in own["sweep"]))

    def only_chosen(self, classifier: ColumnElement[Any]) -> list[ColumnElement[bool]]:
        return [classifier.in_(self._chosen)] if self._chosen else []

    def accuracy(self, table: Table) -> ColumnElement[Any]:
        return table.c.acc_task_aware if self.task_aware else table.c.acc

    def panel(self, group: Group, name: str) -> str:
        return f"{group.label}, {name}" if len(self.groups) > 1 else name


def choose(
    conn: Connection, experiment_ids: Sequence[int], run_id: int | None, variants: Sequence[str]
) -> tuple[list[Group], list[str]]:
    """The groups to draw, and every variant's label.

    Of experiments, succeeded runs are drawn; others stand in only until a variant has one.
    """
    if (run_id is None) == (not experiment_ids):
        raise SpecError("experiment", "say which experiments to draw, or else which run.")
    query = select(*(runs.c[name] for name in Run._fields)).order_by(runs.c.id)
    if run_id is not None:
        experiment_ids = [run_store.require(conn, run_id)["experiment_id"]]
        query = query.where(runs.c.id == run_id)
    names = experiment_names(conn, experiment_ids)
    labelled, by_variant = label_variants(conn, names), defaultdict(list)
    for row in conn.execute(query.where(runs.c.experiment_id.in_(names))):
        by_variant[row.experiment_id, row.variant].append(Run(*row))
    found = [(own, by_variant[key]) for key, own in labelled.items() if key in by_variant]
    wanted = picked([(own.label, members[0].variant) for own, members in found], variants)
    chosen = [
        (own, usable)
        for own, members in found
        if own.label in wanted
        if (usable := members if run_id else _best(members))
    ]
    firsts = sorted(own.first_run for own in labelled.values())
    return _groups(conn, chosen, firsts, names), [own.label for own, _ in found]


def _best(own: list[Run]) -> list[Run]:
    by_status = ([run for run in own if run.status == s] for s in (SUCCEEDED, RUNNING))
    return next(filter(None, by_status), [run for run in own if run.attempt])


def _groups(
    conn: Connection,
    chosen: list[tuple[Labelled, list[Run]]],
    firsts: list[int],
    experiments: dict[int, str],
) -> list[Group]:
    setups = read_setups(conn, [own.first_run for own, _ in chosen])
    names = shown_names(entry.label for own in setups.values() for entry in own.classifiers)
    places = {run: place for place, run in enumerate(firsts)}
    return [
        Group(label, members, setups[first], overrides, places[first], names, experiments)
        for (label, first, overrides), members in chosen
    ]
