"""What runs were made of, their settings and code, and how that differs between experiments."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select
from typing_extensions import TypedDict

from stabgap import stored_code
from stabgap.errors import some
from stabgap_service.results.conditions import DERIVED
from stabgap_service.results.labels import few, value_text
from stabgap_service.results.reading import of_runs
from stabgap_service.results.shapes import Contrast, TextTable
from stabgap_service.results.tables import MISSING
from stabgap_service.results.variants import Cohort, experiment_names, read_cohorts
from stabgap_service.store import experiments
from stabgap_service.store.code import archive
from stabgap_service.tables import attempts, run_params

Values = dict[str, list[str]]
"""Each key with every value that some run has."""
_MOST_VALUES = 12


class Makeup(TypedDict):
    """Each key has every value that some run has."""

    settings: Values
    code: Values
    """Packages' versions, and digests of plug-ins and of each stored file."""


class _Record(NamedTuple):
    """The settings or the code of some runs."""

    values: Values
    recorder: str | None
    """What wrote them down, such as stabgap's own loop or a measured command."""

    def context(self, key: str) -> tuple[str | None, frozenset[str]]:
        """Return what decides whether a key can be there: the recorder, and the option's owner.

        A missing key is a difference only where this agrees. So `method.strength` is none between
        EWC and replay, whose `method.name` says it all.
        """
        section = key.partition(".")[0]
        return self.recorder, frozenset(self.values.get(f"{section}.name", ()))


_Sides = list[list[Cohort]]
"""For each experiment, the cohorts that are set beside the others'."""


def makeup_of(conn: Connection, experiment_id: int) -> Makeup:
    cohorts = read_cohorts(conn, experiment_names(conn, [experiment_id]))
    settings, code = _read_settings(conn, cohorts), _read_code(conn, cohorts)
    return {"settings": _pooled(settings, cohorts).values, "code": _pooled(code, cohorts).values}


def what_differs(
    conn: Connection, names: Mapping[int, str], cohorts: Sequence[Cohort]
) -> Contrast | None:
    """Compare the settings and the code of the variants that have one name in several experiments.

    Args:
        conn: The database.
        names: The experiments' names, by id.
        cohorts: The variants to compare. If they are all of one experiment, the result is None.
    """
    by_experiment = defaultdict(list)
    for cohort in cohorts:
        by_experiment[cohort.origin.experiment_id].append(cohort)
    if len(by_experiment) < 2:
        return None
    pairings, notes = _pair_variants(list(by_experiment.values()))
    contrast: Contrast = {"tables": [], "notes": notes}
    header = [names[number] for number in by_experiment]
    for name, plural, records in (
        ("setting", "settings", _read_settings(conn, cohorts)),
        ("code", "packages and plug-ins", _read_code(conn, cohorts)),
    ):
        pooled = {
            variant: [_pooled(records, side) if side else None for side in sides]
            for variant, sides in pairings.items()
        }
        rows, compared, left_out = _differing_rows(pooled)
        if rows:
            contrast["tables"].append(_table(name, f"The {plural} that differ", header, rows))
        elif compared:
            notes.append(f"Among the runs compared, the recorded {plural} are the same.")
        if not compared:
            notes.append(f"The {plural} cannot be compared, since too few runs recorded them.")
        elif left_out:
            notes.append(f"Left out: the {plural} that only one experiment has ({left_out:,}).")
    return contrast


def _pair_variants(by_experiment: _Sides) -> tuple[dict[str, _Sides], list[str]]:
    """Return the sides to compare under each variant's name, and notes on what has no partner.

    An experiment that shares no name, such as an imported run, takes part with all its variants.
    """
    by_name: list[dict[str, list[Cohort]]] = [defaultdict(list) for _ in by_experiment]
    for named, cohorts in zip(by_name, by_experiment, strict=True):
        for cohort in cohorts:
            named[cohort.origin.name].append(cohort)
    uses = Counter(name for named in by_name for name in named)
    shared = [name for name in uses if uses[name] > 1]
    pairings: dict[str, _Sides] = {name: [] for name in shared or ["all"]}
    unpaired, pooled = list[str](), list[str]()
    for named, cohorts in zip(by_name, by_experiment, strict=True):
        shares_a_name = any(uses[name] > 1 for name in named)
        for name, sides in pairings.items():
            sides.append(named.get(name, []) if shares_a_name else cohorts)
        if shares_a_name:
            unpaired += [cohort.label for cohort in cohorts if uses[cohort.origin.name] == 1]
        elif len(named) > 1:
            pooled += [cohort.label for cohort in cohorts]
    notes = []
    if unpaired:
        notes.append(f"Not compared, for want of a variant of the same name: {few(unpaired)}.")
    if pooled:
        notes.append(
            f"For want of variants of the same name, the values of {few(pooled)} are taken "
            "together within each experiment."
        )
    return pairings, notes


def _differing_rows(
    pairings: Mapping[str, Sequence[_Record | None]],
) -> tuple[list[list[str]], int, int]:
    """Return the rows that differ, and how many keys could and could not be compared."""
    variants_by_row = defaultdict(list)
    keys, compared = set[str](), set[str]()
    for variant, records in pairings.items():
        for key in {key for record in records if record for key in record.values}:
            keys.add(key)
            present = [record for record in records if record]
            contexts = {record.context(key) for record in present if key in record.values}
            known = [record for record in present if record.context(key) in contexts]
            if len(known) > 1:
                compared.add(key)
            if len({frozenset(record.values.get(key, ())) for record in known}) > 1:
                cells = (_cell(r, key) if r and r in known else MISSING for r in records)
                variants_by_row[key, *cells].append(variant)
    rows = [
        [key, "all" if len(variants) == len(pairings) else few(variants), *cells]
        for (key, *cells), variants in variants_by_row.items()
    ]
    return sorted(rows, key=lambda row: row[0]), len(compared), len(keys - compared)


def _cell(record: _Record, key: str) -> str:
    return some(record.values.get(key, ["not set"]), _MOST_VALUES)


def _table(name: str, title: str, names: list[str], rows: list[list[str]]) -> TextTable:
    header = [name, "variants", *names]
    if all(row[1] == "all" for row in rows):
        header, *rows = ([row[0], *row[2:]] for row in (header, *rows))
    return TextTable(
        name=name, title=title, caption=f"{title}.", header=header, labels=len(header), rows=rows
    )


def _pooled(records: Mapping[str, _Record], cohorts: Sequence[Cohort]) -> _Record:
    chosen = [records[cohort.key] for cohort in cohorts]
    pairs = ((key, v) for record in chosen for key, values in record.values.items() for v in values)
    return _Record(_gathered(pairs), next(filter(None, (r.recorder for r in chosen)), None))


def _gathered(pairs: Iterable[tuple[str, str]]) -> Values:
    found = defaultdict(list)
    for key, value in dict.fromkeys(pairs):
        found[key].append(value)
    return dict(sorted(found.items()))


def _read_settings(conn: Connection, cohorts: Sequence[Cohort]) -> dict[str, _Record]:
    param, stated = run_params.c, defaultdict(list)
    query = select(param.run_id, param.key, param.value, param.number)
    query = query.where(param.key.not_in(["name", "tags"]))  # no settings, and may be edited
    firsts = [cohort.first.id for cohort in cohorts]
    for run, key, text, number in of_runs(conn, query, param.run_id, firsts):
        if not key.startswith(DERIVED):
            shown = "none" if text is None else text
            stated[run].append((key, shown if number is None else value_text(number)))
    records = {}
    for cohort in cohorts:
        seeds = [("seeds", str(seed)) for seed in sorted(run.seed for run in cohort.runs)]
        values = _gathered([*stated[cohort.first.id], *seeds])
        trainer = "own loop" if cohort.setup.is_foreign else "stabgap"
        records[cohort.key] = _Record(values, "command" if "command" in values else trainer)
    return records


def _read_code(conn: Connection, cohorts: Sequence[Cohort]) -> dict[str, _Record]:
    used = defaultdict[int, list[tuple[str, str]]](list)
    query = select(attempts.c.run_id, attempts.c.versions, attempts.c.plugins)
    ids = [run.id for cohort in cohorts for run in cohort.runs]
    for run, *names in of_runs(conn, query.order_by(attempts.c.number), attempts.c.run_id, ids):
        used[run] += [pair for named in names for pair in (named or {}).items()]
    numbers = {cohort.origin.experiment_id for cohort in cohorts}
    files = {number: list(_stored_files(conn, number)) for number in numbers}
    records = {}
    for cohort in cohorts:
        pairs = [pair for run in cohort.runs for pair in used[run.id]]
        # A run records its code when it starts.
        recorder = ("import" if cohort.first.imported else "service") if pairs else None
        values = _gathered([*pairs, *files[cohort.origin.experiment_id]])
        records[cohort.key] = _Record(values, recorder)
    return records


def _stored_files(conn: Connection, experiment_id: int) -> Iterator[tuple[str, str]]:
    if digest := experiments.require(conn, experiment_id)["code"]:
        for name, content in stored_code.unpack(archive(conn, digest)).items():
            yield name, stored_code.digest({name: content})[:12]
