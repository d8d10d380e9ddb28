"""The conditions under which a run was made, which decide what it may be averaged or paired with.

A run's conditions are a mapping of facts: its settings, its counts of tasks and classes, the hashes
of its data and plug-ins, its precision, and how often it was evaluated. Two runs are unlike if they
disagree on a fact that both have. A missing fact is no difference, since a Monitor or an early
release records few.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Text, cast, func, select

from stabgap.runs.events import Cadence
from stabgap_service.results.classifiers import ListedClassifier, entries
from stabgap_service.results.labels import counted, value_text
from stabgap_service.results.reading import of_runs
from stabgap_service.tables import attempts, metrics, run_classes, runs, stages

Facts = dict[str, Any]
"""A fact that can be compared only in some context has a key such as `data @ CONTEXT`."""

AT_TASK_ENDS = "at each task's end"
_SECTIONS = ("scenario", "data", "model", "method", "memory", "training", "evaluation")
DERIVED = ("model.architecture", "model.blocks")
"""Settings that follow from the backbone, and so are never shown as a difference."""
_NO_EFFECT = {"data.download", "training.checkpoint_seconds", "training.precision", *DERIVED}
"""Settings that change no result. The precision that counts is the one that was really used."""
_FRAMING = ("data.size", "data.resize", "data.interpolation", "data.loading")
_TREATMENTS = {
    *_FRAMING,
    *("data.augment", "data.randaugment", "data.pad", "data.mean", "data.std"),
    *("data.skip_unreadable", "data.keep_overlap", "data.legacy_reading"),
    *("data.standardize", "data.max_tokens", "data.crop_rounding"),
}
"""Settings of `data` that say how the examples are handled, and not which they are."""
_ABOUT_DATA = ("data.", "data @", "scenario.", "class_order @", "train_examples", "test_examples")
_SCENARIOS = {name: f"{name}-incremental" for name in ("class", "task", "domain")}
_AUTO = "auto"
_SAME_SPACING = 1.25
_HASH_LETTERS = 8
OBSERVED: dict[Cadence, str] = {"epoch": "evaluated", "step": "evaluated_by_update"}
"""The facts that say how another's loop was evaluated, where its spec does not tell that truly."""


@dataclass(frozen=True)
class Setup:
    """What a run's stored spec says. That of an imported run may say little."""

    settings: Facts
    classifiers: list[ListedClassifier]
    scenario: str | None

    @property
    def online(self) -> bool:
        return bool(self.settings.get("training.online"))

    @property
    def regime(self) -> str:
        """Words such as `online class-incremental`, or none."""
        scenario = _SCENARIOS.get(self.scenario or "", self.scenario or "")
        return f"online {scenario}".strip() if self.online else scenario

    @property
    def is_foreign(self) -> bool:
        """Whether a user's own loop or code base trained it."""
        return self.settings.keys().isdisjoint(("training.epochs", "training.online"))

    @property
    def predictor(self) -> str | None:
        return self.settings.get("evaluation.predictor")

    @property
    def has_default_schedule(self) -> bool:
        return self.settings.get("evaluation.first_steps") == _AUTO

    @property
    def first_steps(self) -> int:
        """How many of a task's first updates are all scored. The default schedule has no count."""
        return 0 if self.has_default_schedule else self.settings.get("evaluation.first_steps", 0)

    @property
    def noun(self) -> str:
        """What its inputs are called. Another's loop does not say which kind it has."""
        return "example" if self.is_foreign or "data.inputs" in self.settings else "image"

    @property
    def every_steps(self) -> int:
        return int(self.settings.get("evaluation.every_steps", 0))

    @property
    def from_task(self) -> int:
        return int(self.settings.get("evaluation.from_task", 1))

    def evaluated(self, series: Cadence) -> str | None:
        """Say when a series has its evaluations, if the spec tells."""
        if series == "step":
            first = None
            if self.has_default_schedule:
                first = "after updates 1, 2, 3, 4, 6, 8… of a task"
            elif self.first_steps:
                first = f"after each task's first {counted(self.first_steps, 'update')}"
            if not self.every_steps:
                return first
            every = _every(self.every_steps, "update")
            return f"{first}, then {every}" if first and self.every_steps > 1 else every
        if self.online:
            return AT_TASK_ENDS
        epochs = self.settings.get("evaluation.every_epochs")
        return _every(epochs, "epoch") if epochs else None


def read_setups(conn: Connection, ids: list[int]) -> dict[int, Setup]:
    query = select(runs.c.id, *(cast(runs.c.spec[name], Text) for name in _SECTIONS))
    return {run: _setup(texts) for run, *texts in of_runs(conn, query, runs.c.id, ids)}


def setup_of(spec: Mapping[str, Any]) -> Setup:
    return _setup([json.dumps(spec.get(name)) for name in _SECTIONS])


def _setup(texts: Sequence[str | None]) -> Setup:
    sections = dict(zip(_SECTIONS, texts, strict=True))
    settings = {"scenario.name": "class"}  # which a Monitor leaves unsaid
    for name, text in sections.items():
        settings |= _section(name, text)
    scenario = settings["scenario.name"] if _section("scenario", sections["scenario"]) else None
    return Setup(settings, _classifiers(sections["evaluation"]), scenario)


@lru_cache(maxsize=1024)  # the thousands of variants in a sweep share most sections
def _section(name: str, text: str | None) -> Facts:
    stated = json.loads(text or "null")
    if not isinstance(stated, dict):
        return {}
    settings = {f"{name}.{key}": value for key, value in stated.items()}
    return {key: value for key, value in settings.items() if key not in _NO_EFFECT}


@lru_cache(maxsize=256)
def _classifiers(evaluation: str | None) -> list[ListedClassifier]:
    return entries(_section("evaluation", evaluation).get("evaluation.classifiers"))


def regimes(setups: Iterable[Setup]) -> list[str]:
    return list(dict.fromkeys(filter(None, (setup.regime for setup in setups))))


def evaluation_text(setup: Setup, series: Cadence) -> str:
    """Return words such as `evaluated every update, on up to 50 images a class`, or none."""
    if not (when := setup.evaluated(series)):
        return ""
    size = setup.settings.get("evaluation.step_test_per_class")
    if series == "epoch" or not size:
        return f"evaluated {when}"
    subset = "a fixed subset" if size == _AUTO else f"up to {counted(size, setup.noun)} a class"
    return f"evaluated {when}, on {subset}"


def read_facts(
    conn: Connection, setups: Mapping[int, Setup], seeds: Mapping[int, int], succeeded: list[int]
) -> dict[int, Facts]:
    """Return the conditions of each run in `setups`. Some are known only once it has succeeded."""
    found: dict[int, Facts] = {
        run: {"scenario.name": setup.settings["scenario.name"]} for run, setup in setups.items()
    }
    for name, table, amount in (
        ("tasks", stages, func.max(stages.c.task)),
        ("classes", run_classes, func.count()),
    ):
        query = select(table.c.run_id, amount).group_by(table.c.run_id)
        for run, number in of_runs(conn, query, table.c.run_id, succeeded):
            found[run][name] = number
    for run, setup in setups.items():
        found[run] |= setup.settings
    _add_attempts(conn, found, seeds)
    if any(setups[run].is_foreign for run in succeeded):
        _add_class_orders(conn, found, {run: seeds[run] for run in succeeded})
        for run, setup in setups.items():
            if setup.settings.get("data.path"):  # then the name may be only that of a reader
                found[run].pop("data.name", None)
        for series in OBSERVED:
            _add_observed_cadence(conn, found, {run: setups[run] for run in succeeded}, series)
    return found


def _add_class_orders(conn: Connection, found: dict[int, Facts], seeds: Mapping[int, int]) -> None:
    """Another's code reads its data itself, so only the classes tell if a seed saw the same."""
    row, classes = run_classes.c, defaultdict(list)
    query = select(row.run_id, row.task, row.name, row.train_images, row.test_images)
    for run, *described in of_runs(conn, query, row.run_id, list(seeds)):
        classes[run].append(described)
    for run, rows in classes.items():
        order = sorted((task, name) for task, name, _, _ in rows)
        # Labels that are mere numbers say nothing about classes that have names.
        context = (seeds[run], all(name.isdigit() for _, name in order))
        digest = hashlib.sha256(json.dumps(order).encode()).hexdigest()
        found[run][f"class_order @ {context}"] = digest[:_HASH_LETTERS]
        for place, split in ((2, "train"), (3, "test")):
            if None not in (counts := [one[place] for one in rows]):
                found[run][f"{split}_examples @ {seeds[run]}"] = sum(counts)


def _add_attempts(conn: Connection, found: dict[int, Facts], seeds: Mapping[int, int]) -> None:
    tried = attempts.c
    query = select(tried.run_id, tried.source, tried.data, tried.precision, tried.plugins)
    rows = of_runs(conn, query.order_by(tried.number), tried.run_id, list(found))
    for run, source, content, precision, plugins in rows:
        facts = found[run]
        if source:
            facts["data"] = source[:_HASH_LETTERS]
        if content:
            facts.pop("data.path", None)  # the same images may lie anywhere
            # This hash is of the images as they were framed and dealt to the tasks.
            context = [facts.get(key) for key in _FRAMING]
            if _dealt_by_seed(facts):
                context.append(seeds[run])
            facts[f"data @ {context}"] = content[:_HASH_LETTERS]
        used = {name: digest[:_HASH_LETTERS] for name, digest in (plugins or {}).items()}
        if precision:
            used["precision"] = precision
        for name, value in used.items():  # a run that resumed may have had several
            facts[name] = facts.get(name, frozenset()) | {value}


def _dealt_by_seed(facts: Facts) -> bool:
    by_class = facts["scenario.name"] in ("class", "task")
    return not by_class or facts.get("scenario.class_order") == "shuffled"


class _Rhythm(NamedTuple):
    """How a run's last task was evaluated."""

    evaluations: int
    updates_between: float

    def matches(self, other: "_Rhythm") -> bool:
        """Loops that evaluate each epoch agree in the count; those that count updates, in those."""
        least, most = sorted((self.updates_between, other.updates_between))
        both_watch = min(self.evaluations, other.evaluations) > 1
        return self.evaluations == other.evaluations or (
            both_watch and most <= _SAME_SPACING * least
        )

    @property
    def words(self) -> str:
        return f"about {_every(max(1, round(self.updates_between)), 'update')}"


def _add_observed_cadence(
    conn: Connection, found: dict[int, Facts], setups: Mapping[int, Setup], series: Cadence
) -> None:
    """Read from its rows how another's loop was evaluated, and name like cadences alike."""
    row = metrics.c
    keys = (row.run_id, row.classifier, row.task)
    query = select(*keys, func.count(row.step.distinct()), func.max(row.step))
    query = query.where(row.cadence == series).group_by(*keys).order_by(row.task)
    ends = defaultdict[tuple[int, str], int](int)
    last_tasks = defaultdict[int, dict[str, _Rhythm]](dict)
    for run, label, _, evaluations, end in of_runs(conn, query, row.run_id, list(setups)):
        last_tasks[run][label] = _Rhythm(evaluations, (end - ends[run, label]) / evaluations)
        ends[run, label] = end
    # A method may have no head to score in mid-task, so the seldomest classifier counts.
    rhythms = {run: min(last_tasks[run].values()) for run in sorted(last_tasks)}
    named = {
        rhythm: said for run, rhythm in rhythms.items() if (said := setups[run].evaluated(series))
    }
    for run, setup in sorted(setups.items()):
        if not setup.is_foreign:
            continue
        rhythm = rhythms.get(run)
        if rhythm is None or (series == "step" and rhythm.evaluations == 1):
            found[run][OBSERVED[series]] = None
        elif rhythm.evaluations == 1:
            found[run][OBSERVED[series]] = AT_TASK_ENDS
        elif not setup.evaluated(series):
            like = next((other for other in named if rhythm.matches(other)), rhythm)
            found[run][OBSERVED[series]] = named.setdefault(like, rhythm.words)


def has_only_scores(facts: Facts) -> bool:
    """Tell whether a finished run gave a score for each task, and knew no classes."""
    return "tasks" in facts and "classes" not in facts


def cadences(setup: Setup, facts: Facts) -> dict[Cadence, str]:
    """Say how each series was evaluated. The text is empty for one that a run lacks."""
    found = {series: evaluation_text(setup, series) for series in OBSERVED}
    if has_only_scores(facts) and found["step"]:  # which are of no subset of classes' examples
        found["step"] = f"evaluated {setup.evaluated('step')}"
    for series, key in OBSERVED.items():
        if key in facts:
            found[series] = f"evaluated {facts[key]}" if facts[key] else ""
    return found


def about_data(facts: Facts) -> Facts:
    """Return the facts that say which images were trained on and scored, and in which tasks."""
    return {key: value for key, value in facts.items() if _is_about_data(key)}


@lru_cache(maxsize=4096)
def _is_about_data(key: str) -> bool:
    if key in ("tasks", "classes", "data", "evaluation.split"):
        return True
    return key.startswith(_ABOUT_DATA) and key not in _TREATMENTS


def are_alike(first: Facts, second: Facts) -> bool:
    return all(second.get(key, value) == value for key, value in first.items())


def join_alike(groups: list[Facts], facts: Facts) -> int:
    """Add `facts` to the first group that is like them, or else to a new one; return its place."""
    for place, group in enumerate(groups):
        if are_alike(facts, group):
            group.update(facts)
            return place
    groups.append(dict(facts))
    return len(groups) - 1


def differences(groups: Sequence[Facts]) -> list[str]:
    """Return the names of the facts on which some of the groups disagree."""
    return list(dict.fromkeys(map(_name, _disputed(groups))))


def qualifiers(groups: Sequence[Facts]) -> list[str]:
    """Return words such as `tasks=2` for each group: as few as tell all of them apart."""
    said: list[tuple[str, ...]] = [()] * len(groups)
    for key in _disputed(groups):
        longer = [
            (*words, f"{_name(key)}={_fact_text(facts[key])}") if key in facts else words
            for words, facts in zip(said, groups, strict=True)
        ]
        if len(set(longer)) > len(set(said)):
            said = longer
    return [", ".join(words) for words in said]


def changed_on_resuming(facts: Facts) -> list[str]:
    return [key for key, value in facts.items() if isinstance(value, frozenset) and len(value) > 1]


def _disputed(groups: Sequence[Facts]) -> list[str]:
    first: Facts = {}
    disputed = set()
    for facts in groups:
        disputed |= {key for key, value in facts.items() if first.setdefault(key, value) != value}
    return [key for key in first if key in disputed]


def _name(key: str) -> str:
    return key.partition(" @ ")[0]


def _fact_text(value: Any) -> str:
    return "+".join(sorted(value)) if isinstance(value, frozenset) else value_text(value)


def _every(n: int, noun: str) -> str:
    return f"every {noun if n == 1 else counted(n, noun)}"
